"""8-bit AdamW and Muon in `shardrun train`."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import reference
from support.jobs import Job, shardrun, write_config
from support.parity import STEPS, Case

# Each MLP matrix has enough elements for 8 bits, and no whole number of blocks.
WIDE = {"gpt2": {"n_inner": 211}, "bert": {"intermediate_size": 211}}
# Ranks, stage and offload.
LAYOUTS = [(3, 0, "none"), (2, 1, "cpu"), (3, 2, "nvme"), (2, 3, "none")]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("gpt2"), "gpt2", "causal_lm", **WIDE["gpt2"])


def one_row_a_step(case, folder, ranks=1, stage=2, offload="none", **keys):
    """Only one rank has data, so the gradient has the same bits at any world size."""
    layout = {"nproc_per_node": ranks, "offload_optimizer": offload, "nvme_path": folder}
    batch = {"global_batch_size": 1, "per_device_train_batch_size": 1, "gradient_accumulation_steps": None}
    return case.job(folder, stage, **{"learning_rate": 1e-2} | layout | batch | keys)


def saved_state(job):
    files = (job.output / f"checkpoint-{job.keys['max_steps']}").glob("shard-*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


class MuonBesideAdamW:
    def __init__(self, model, is_hidden, rate, adam_rate, **settings):
        matrices = {p for name, p in model.named_parameters() if p.dim() == 2 and is_hidden(name)}
        groups = [
            {
                "params": [p for p in model.parameters() if p not in matrices and p.dim() == dim],
                "weight_decay": decay,
            }
            for dim, decay in [(2, 0.1), (1, 0)]
        ]
        self.both = (
            torch.optim.Muon(list(matrices), rate, **settings),
            torch.optim.AdamW(groups, adam_rate, eps=1e-4),
        )
        self.zero_grad = model.zero_grad

    def step(self):
        for optimizer in self.both:
            optimizer.step()


@pytest.mark.parametrize(
    ("model", "task", "body", "settings"),
    [
        ("gpt2", "causal_lm", (".h.",), {}),
        (
            "bert",
            "classification",
            (".layer.", ".pooler."),
            {"adjust_lr_fn": "match_rms_adamw", "nesterov": False, "momentum": 0.8, "ns_steps": 3},
        ),
    ],
)
def test_muon_follows_pytorch(tmp_path, model, task, body, settings):
    """The gradients differ in their last bits, which five iterations in bf16 make into a few percent.

    tests/python/test_muon.py gives both the same gradients, and compares more closely.
    """
    case = Case(tmp_path, model, task, **WIDE[model])
    arguments = ",".join(f"{key}={value}" for key, value in (settings | {"adam_lr": 1e-4}).items())
    keys = {
        "learning_rate": 1e-3,
        "weight_decay": 0.1,
        "adam_epsilon": 1e-4,
        "per_device_train_batch_size": 4,
    }
    job = case.job(tmp_path, 3, optim="muon", optim_args=arguments, nproc_per_node=3, **keys).train()

    def make(model):
        return MuonBesideAdamW(model, lambda name: any(part in name for part in body), 1e-3, 1e-4, **settings)

    run = reference.train(case.model, task, case.rows, 12, STEPS, make)
    assert job.metrics("loss") == pytest.approx(run.losses, rel=1e-4)
    assert max(reference.update_errors(job, run).values()) < 4e-2


@pytest.mark.parametrize("optim", ["adamw_8bit", "muon"])
def test_no_layout_or_resume_changes_a_bit(gpt2, tmp_path, optim):
    whole = one_row_a_step(gpt2, tmp_path / "whole", optim=optim, max_steps=2 * len(LAYOUTS)).train()
    for index, layout in enumerate(LAYOUTS, 1):
        keys = {"max_steps": 2 * index, "save_strategy": "steps", "save_steps": 2}
        job = one_row_a_step(gpt2, tmp_path / "resumed", *layout, optim=optim, **keys).train()
    assert job.metrics("step") == whole.metrics("step")
    assert job.model_bytes() == whole.model_bytes()


def test_8_bits_follow_adamw_and_leave_embeddings_and_small_tensors_alone(gpt2, tmp_path):
    model = write_config(tmp_path / "model", vocab_size=200, **WIDE["gpt2"])
    keys = {"model_name_or_path": model, "learning_rate": 1e-4, "save_strategy": "steps", "save_steps": 1}
    full, small = (
        one_row_a_step(gpt2, tmp_path / optim, optim=optim, max_steps=1, **keys).train()
        for optim in ("adamw_torch", "paged_adamw_8bit")
    )
    exact, rounded = saved_state(full), saved_state(small)
    assert {name: t.nbytes for name, t in exact.items()} == {name: t.nbytes for name, t in rounded.items()}
    different = {name for name in exact if not exact[name].equal(rounded[name])}
    assert different == {name for name in exact if "mlp" in name and "weight" in name and "exp_avg" in name}

    start = exact
    exact, rounded = (saved_state(job.update(max_steps=12, save_steps=12).train()) for job in (full, small))
    for name in (name for name in exact if name.startswith("master/") and "mlp" in name):
        # A moment is rounded by about 4% in each step.
        assert (rounded[name] - exact[name]).norm() < 0.1 * (exact[name] - start[name]).norm(), name


def test_a_run_hears_of_another_optimizer_or_is_refused(gpt2, tmp_path):
    job = one_row_a_step(
        gpt2, tmp_path, optim="adamw_torch", max_steps=1, save_strategy="steps", save_steps=1
    ).train()
    assert (
        "optimizer was adam and is now adam8bit"
        in job.update(optim="adamw_8bit", max_steps=2).train().console
    )
    assert (
        "muon keeps (master, momentum_buffer)"
        in job.update(optim="muon", max_steps=3).train(expect=2).console
    )


@pytest.mark.parametrize(("ranks", "stage"), [(1, 3), (2, 2)])
def test_gradient_sums_in_bf16_differ_only_by_rounding(tmp_path, ranks, stage):
    """The embedding is longer than the slice that a rank widens at a time."""
    model = write_config(tmp_path / "model", vocab_size=50_000, tie_word_embeddings=False)
    keys = {
        "model_name_or_path": model,
        "nproc_per_node": ranks,
        "zero_stage": stage,
        "bf16": True,
        "optim": "sgd",
    }
    keys |= {"gradient_accumulation_steps": 3, "max_steps": 1}
    start, exact, rounded = (
        load_file(Job(tmp_path / str(index), **keys | more).train().output / "model.safetensors")
        for index, more in enumerate(
            [{"learning_rate": 0}, {"learning_rate": 1}, {"learning_rate": 1, "gradient_sums": "bf16"}]
        )
    )
    errors = [
        ((rounded[name] - exact[name]).norm() / (exact[name] - start[name]).norm()).item() for name in exact
    ]
    assert 0 < max(errors) < 3 * 2**-8


SEVEN_BILLION = {
    "llama": {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_key_value_heads": 32,
        "vocab_size": 32000,
    },
    "mistral": {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "vocab_size": 32000,
    },
    "qwen2": {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_key_value_heads": 4,
        "vocab_size": 152064,
    },
}


@pytest.mark.parametrize("model_type", SEVEN_BILLION)
def test_plan_leads_a_7b_model_onto_one_80_gb_gpu(tmp_path, model_type):
    sizes = SEVEN_BILLION[model_type]
    depth = dict.fromkeys(("num_hidden_layers", "num_attention_heads"), sizes["hidden_size"] // 128)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | sizes | depth))

    def plan(*flags):
        job = ["--model_name_or_path", tmp_path, "--bf16", "--gradient_accumulation_steps", 4]
        return json.loads(
            shardrun("plan", *job, "--device_memory", 80, "--host_memory", 500, "--json", *flags)
        )

    advice = plan()["with_8_bits"].split()
    assert plan("--optim", "adamw_8bit")["answer"].endswith("It fits with " + " ".join(advice[2:]))
    job = plan(*advice)["job"]
    assert (job["fits"], job["offload_optimizer"], job["offload_param"]) == (True, "none", "none")
