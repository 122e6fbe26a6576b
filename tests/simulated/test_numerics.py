"""Which kernels a GPU would run, what `train` reports of it, and what it refuses."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import graphs, reference, simulated
from support.adapters import assert_trains_as_peft, new_adapter
from support.jobs import VOCABULARY, Job, random_rows, shardrun, write_rows
from support.models import HARDLY
from support.parity import FP32_TOLERANCE, RATE, TOLERANCE, Case, assert_follows
from torch.utils.flop_counter import FlopCounterMode

ON_A_GPU = {"device": "cuda", "nproc_per_node": 1, "max_restarts": 0}
TASKS = {"gpt2": "causal_lm", "bert": "masked_lm", "llama": "causal_lm", "mistral": "causal_lm"}


def logged(log, kind):
    return [line.split()[1:] for line in log.read_text().splitlines() if line.startswith(kind)]


def unaligned_multiplications(log):
    return sum(int(size) for size, alignment, *_ in logged(log, "matmul") if alignment == "unaligned")


def job_in(precision, case, folder, **keys):
    job = case.job(folder, 2, **ON_A_GPU | keys)
    blocks = {"bf16": {"enabled": precision == "bf16"}}
    blocks["fp16"] = {"enabled": precision == "fp16", "initial_scale_power": 12}
    return job.update(deepspeed=job.keys["deepspeed"] | blocks)


@pytest.mark.parametrize(
    ("capability", "precision", "kind", "fields", "rows", "kernel"),
    [
        (90, "bf16", "llama", {"head_dim": 8}, 3, "flash ragged"),
        (90, "bf16", "llama", {"head_dim": 8}, 1, "flash"),
        (90, "fp32", "llama", {"head_dim": 8}, 3, "efficient ragged"),
        (90, "fp32", "llama", {"head_dim": 6}, 1, "efficient"),
        (90, "bf16", "llama", {"head_dim": 264}, 1, "efficient"),
        (90, "bf16", "mistral", {"head_dim": 8, "sliding_window": 3}, 4, "efficient"),
        (70, "fp16", "llama", {"head_dim": 8}, 3, "efficient ragged"),
        (70, "fp16", "llama", {"head_dim": 8}, 1, "efficient"),
        (75, "fp16", "bert", {"hidden_size": 16}, 3, "efficient ragged"),
        (75, "fp16", "gpt2", {"n_embd": 22}, 3, "efficient"),
    ],
)
def test_attention_is_fused_and_matches_pytorch(tmp_path, capability, precision, kind, fields, rows, kernel):
    case = Case(tmp_path, kind, TASKS[kind], **fields)
    job = job_in(precision, case, tmp_path / "job", per_device_train_batch_size=rows)
    log = tmp_path / "log"
    case.check(job, TOLERANCE.get(precision, FP32_TOLERANCE), simulated.environment(1, capability, log=log))
    assert {" ".join(words) for words in logged(log, "attention")} == {kernel}


def test_uneven_rows_that_need_padding_are_grouped_by_length(tmp_path):
    """Only the rows that are longer than the window need the kernel that pads."""
    case = Case(tmp_path, "mistral", "causal_lm", head_dim=8, sliding_window=140, max_position_embeddings=200)
    case.rows = [{"input_ids": [1 + i * n % 97 for i in range(n)]} for n in (5, 200, 9, 160, 30, 2)]
    keys = {"per_device_train_batch_size": 6, "train_file": write_rows(tmp_path / "uneven.jsonl", case.rows)}
    log = tmp_path / "log"
    job = job_in("fp32", case, tmp_path / "job", **keys)
    case.check(job, FP32_TOLERANCE, simulated.environment(1, 90, log=log))
    assert {" ".join(words) for words in logged(log, "attention")} == {"efficient", "efficient ragged"}


def test_an_adapter_trains_as_in_peft(tmp_path):
    case = Case(tmp_path, "qwen3", "causal_lm", head_dim=8)
    model = new_adapter(case, target_modules=["q_proj", "down_proj", "embed_tokens", "lm_head"])
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    job = case.job(tmp_path / "job", 3, model_name_or_path=tmp_path / "adapter", **ON_A_GPU)
    assert_trains_as_peft(case, job.train(env=simulated.environment(1, 90)), model)


def test_rows_with_attention_dropout_are_padded_for_the_efficient_kernel(tmp_path):
    case = Case(tmp_path, "bert", "masked_lm", hidden_size=16)
    job = job_in("fp16", case, tmp_path / "job", per_device_train_batch_size=3)
    config = json.loads((case.model / "config.json").read_text())
    (case.model / "config.json").write_text(json.dumps(config | {"attention_probs_dropout_prob": HARDLY}))
    log = tmp_path / "log"
    case.check(job, TOLERANCE["fp16"], simulated.environment(1, 75, log=log))
    kernels = [" ".join(words) for words in logged(log, "attention")]
    # The trial batch at the end has no dropout, and two layers.
    assert (set(kernels[:-2]), kernels[-2:]) == ({"efficient"}, 2 * ["efficient ragged"])


@pytest.mark.parametrize(
    ("kind", "precision", "words", "rows"),
    [("gpt2", "bf16", 50257, 1), ("bert", "fp32", 1030, 3), ("gpt2", "fp32", 81, 190)],
)
def test_an_odd_vocabularys_matmuls_are_aligned_but_for_a_tail(tmp_path, kind, precision, words, rows):
    """The last batch has more than a chunk of labelled tokens."""
    narrow = {"gpt2": {"n_embd": 16, "n_inner": 16}, "bert": {"hidden_size": 16, "intermediate_size": 16}}
    case = Case(tmp_path, kind, TASKS[kind], vocab_size=words, num_hidden_layers=1, **narrow[kind])
    torch.manual_seed(0)
    # The tail's words and the aligned ones before them.
    ids = torch.randint(words - 80, words, (rows, 23)).tolist()
    case.rows = [{"input_ids": row} | ({"labels": row[::-1]} if kind == "bert" else {}) for row in ids]
    write_rows(case.train_file, case.rows)
    job = job_in(precision, case, tmp_path / "job", per_device_train_batch_size=rows, max_steps=1)
    log = tmp_path / "log"
    job.train(env=simulated.environment(1, log=log, log_matmuls=1))

    run = reference.train(
        case.model, case.task, case.rows, rows, 1, lambda model: torch.optim.SGD(model.parameters(), lr=RATE)
    )
    assert_follows(job, run, TOLERANCE.get(precision, FP32_TOLERANCE))
    labels = rows * (23 if kind == "bert" else 22)
    # Three matmuls in the step, and one in the trial batch at the end.
    assert unaligned_multiplications(log) == 4 * labels * 16 * (words % 64)


def test_a_graphs_tied_vocabulary_is_aligned_too(tmp_path):
    model = graphs.shaken(graphs.Transformer("gpt2", "causal_lm", n_inner=32))
    keys = {
        "model_name_or_path": graphs.export(model, tmp_path / "graph/net.onnx"),
        "optim": "sgd",
        "max_steps": 2,
    }
    log = tmp_path / "log"
    cpu = Job(tmp_path / "cpu", nproc_per_node=1, **keys).train()
    gpu = Job(tmp_path / "gpu", **ON_A_GPU | keys).train(env=simulated.environment(1, log=log, log_matmuls=1))
    assert gpu.metrics("grad_norm") == pytest.approx(cpu.metrics("grad_norm"), rel=FP32_TOLERANCE)
    labels = [tokens - 2 for tokens in gpu.metrics("tokens")]
    assert unaligned_multiplications(log) == (3 * sum(labels) + labels[-1]) * 24 * (VOCABULARY % 64)
    assert ["math"] not in logged(log, "attention")


@pytest.mark.parametrize(
    ("command", "keys", "modes"),
    [
        ("train", {}, ["exact", "free"]),
        ("train", {"tf32": True, "full_determinism": True}, ["tf32", "deterministic"]),
        ("verify", {}, ["exact", "deterministic"]),
    ],
)
def test_tf32_and_determinism_are_on_only_when_asked_for(tmp_path, command, keys, modes):
    log = tmp_path / "log"
    job = Case(tmp_path, "gpt2", "causal_lm").job(tmp_path / "job", 2, max_steps=1, **ON_A_GPU | keys)
    shardrun(command, job.file, env=simulated.environment(1, log=log, log_matmuls=1))
    assert logged(log, "matmul")[-1][2:] == modes


def test_a_scatter_that_multiplies_trains_unless_determinism_is_asked_for(tmp_path):
    text = """net (int64[B, L] input_ids) => (float[B, 3] logits) {
        found = Gather(table, input_ids)
        mean = ReduceMean<axes=[1], keepdims=0>(found)
        shape = Shape(mean)
        columns = Expand(targets, shape)
        logits = ScatterElements<axis=1, reduction="mul">(mean, columns, mean)
    }"""
    table = np.random.default_rng(0).normal(1, 1, (VOCABULARY, 3)).astype(np.float32)
    graph = graphs.write(tmp_path / "net/net.onnx", text, table=table, targets=np.array([[0, 0, 2]]))
    keys = {"task": "classification", "model_name_or_path": graph, "nproc_per_node": 1, "max_steps": 2}
    cpu = Job(tmp_path / "cpu", full_determinism=True, **keys).train()
    gpu = Job(tmp_path / "gpu", device="cuda", **keys).train(env=simulated.environment(1))
    assert gpu.metrics("grad_norm") == pytest.approx(cpu.metrics("grad_norm"), rel=FP32_TOLERANCE)

    refused = Job(tmp_path / "refused", device="cuda", full_determinism=True, **keys)
    console = refused.train(expect=1, env=simulated.environment(1)).console
    assert "restart" not in console
    last_line = console.splitlines()[-1]
    assert "ScatterElements" in last_line and "train without full_determinism" in last_line


def test_bf16_is_refused_before_ampere(tmp_path):
    old = simulated.environment(2, 75)
    console = Job(tmp_path, device="cuda", bf16=True).train(expect=2, env=old).console
    assert console.count("has 7.5; use --fp16") == 1 and "restart" not in console

    program = """if True:
        import shardrun, torch
        config = {"train_batch_size": 1, "bf16": {"enabled": True}, "optimizer": {"type": "SGD"}}
        shardrun.initialize(model=torch.nn.Linear(2, 2), config=config)
    """
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | old, capture_output=True, text=True
    )
    assert done.returncode == 1 and "has 7.5; use --fp16" in done.stderr


def test_a_pytorch_without_cuda_does_not_train_on_the_cpu_of_a_gpu_host_unless_told_to(tmp_path):
    # The driver and our kernels see GPUs, and LibTorch does not.
    host = simulated.environment(2) | {"LD_PRELOAD": ""}
    job = Job(tmp_path, device=None, max_steps=1)
    console = job.train(expect=2, env=host).console
    assert console.count("--device cpu") == 1 and "install" in console and "restart" not in console
    assert job.metrics() == []
    assert "tf32 has no effect" in job.train("--device", "cpu", "--tf32", env=host).console
    assert job.metrics()[0].keys().isdisjoint({"mfu", "peak_device_bytes"})


@pytest.mark.parametrize(
    ("kind", "as_graph", "keys", "teraflops"),
    [("llama", False, {"bf16": True}, 312), ("gpt2", False, {"tf32": True}, 156), ("gpt2", True, {}, 19.5)],
)
def test_mfu_counts_what_pytorch_does(tmp_path, kind, as_graph, keys, teraflops):
    model = graphs.Transformer(kind, "causal_lm", "eager")
    if as_graph:
        source = graphs.export(model, tmp_path / "graph/net.onnx")
    else:
        model.model.save_pretrained(source := tmp_path / "model")
    rows = random_rows(4)
    with FlopCounterMode(display=False) as counter:
        for row in rows:
            # A row's last token predicts nothing.
            ids = torch.tensor([row["input_ids"]])
            model.model(ids, logits_to_keep=torch.arange(ids.numel() - 1)).logits.sum().backward()
    # The rotation's angles are a matmul there.
    angles = sum(
        sum(counts.values()) for name, counts in counter.flop_counts.items() if name.endswith("rotary_emb")
    )

    keys |= {"model_name_or_path": source, "train_file": write_rows(tmp_path / "rows.jsonl", rows)}
    job = Job(tmp_path, device="cuda", max_steps=1, **keys)
    [line] = job.train(env=simulated.environment(2, 80, name="NVIDIA A100-SXM4-80GB")).metrics()
    flops = line["mfu"] * line["step_seconds"] * 2 * teraflops * 1e12
    assert flops == pytest.approx(counter.get_total_flops() - angles, rel=1e-9)
    assert line["tokens_per_second"] == pytest.approx(line["tokens"] / line["step_seconds"])
    assert line["peak_device_bytes"] > 8 * sum(parameter.numel() for parameter in model.parameters())
    assert "% MFU" in job.console
