"""What a job does around a model of transformers: choosing it, resuming, verifying, exporting and failing."""

import json
import math
import os

import pytest
import torch
import transformers
from hosted.plain_loop import Case, batch_of, load, sweep
from safetensors.torch import load_file
from support import tiny
from support.jobs import Job, random_rows, shardrun, write_config, write_rows
from support.parity import TOLERANCE

# It counts its batches in a buffer that changes its output, and builds another in its constructor.
OWN_CODE = """
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

class OwnConfig(PreTrainedConfig):
    model_type = "own"

class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.words = torch.nn.Embedding(config.vocab_size, 8)
        self.gain = torch.nn.Parameter(torch.ones(8))
        self.dropout = torch.nn.Dropout(0.3)
        self.head = torch.nn.Linear(8, config.vocab_size)
        self.register_buffer("batches", torch.zeros((), dtype=torch.long))
        self.register_buffer("ramp", torch.arange(8) / 8, persistent=False)
        self.post_init()

    def forward(self, input_ids, **rest):
        if self.training:
            self.batches += 1
            assert self.batches < self.config.most_batches, "too many batches"
        hidden = self.dropout(self.words(input_ids)) * self.gain + self.ramp * self.batches
        return CausalLMOutput(logits=self.head(hidden))
"""


def own_job(folder, most_batches=100, **keys):
    model = folder / "model"
    model.mkdir(parents=True)
    (model / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = {"model_type": "own", "vocab_size": 101, "auto_map": classes, "most_batches": most_batches}
    # This is written as transformers 4 wrote it, which is no JSON.
    config |= {"limits": [-math.inf, math.inf], "note": 'a " NaN'}
    (model / "config.json").write_text(json.dumps(config))
    return Job(folder, model_name_or_path=model, nproc_per_node=1, trust_remote_code=True, **keys)


@pytest.fixture(autouse=True)
def _own_modules(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))


def test_a_models_own_code_trains_from_scratch_and_resumes_exactly_with_its_buffers(tmp_path):
    job = own_job(tmp_path, save_steps=3, zero_stage=3).train()
    unbroken = job.model_bytes()
    assert load_file(job.output / "model.safetensors")["batches"].item() == 6
    assert (job.output / "own.py").read_text() == OWN_CODE
    assert json.loads((job.output / "config.json").read_text())["auto_map"]["AutoConfig"] == "own.OwnConfig"
    config = transformers.PreTrainedConfig.from_pretrained(job.output)
    assert (config.limits, config.note) == ([-math.inf, math.inf], 'a " NaN')

    shardrun("export", job.output / "checkpoint-3", tmp_path / "half", "--dtype", "bf16")
    half = load_file(tmp_path / "half/model.safetensors")
    assert (half["batches"].dtype, half["gain"].dtype) == (torch.float32, torch.bfloat16)

    job.update(resume_from_checkpoint=job.output / "checkpoint-3", output_dir=tmp_path / "resumed").train()
    assert "continuing from" in job.console
    assert job.model_bytes() == unbroken


def test_an_exception_in_the_model_fails_the_job_and_names_its_line(tmp_path):
    job = own_job(tmp_path, most_batches=2, max_restarts=0).train(expect=1)
    assert "the model raised AssertionError at own.py:25: too many batches" in job.console
    assert "Traceback" in shardrun("logs", job.output)


def test_without_transformers_only_a_model_that_is_not_built_in_fails(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['transformers'] = None")
    without = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"}
    job = Job(tmp_path / "job", nproc_per_node=1, max_steps=1).train(env={"SHARDRUN_PYTHON": "/bin/false"})

    write_config(tmp_path / "job/model", activation_function="laplace")
    console = shardrun("plan", job.file, expect=2, env=without)
    assert "activation_function" in console
    assert "-m pip install 'transformers>=5.10'" in console
    assert "remove model_impl" in shardrun("plan", job.file, "--model_impl", "builtin", expect=2)


def test_plan_says_that_it_could_not_trace_a_model(tmp_path):
    job = own_job(tmp_path)
    code = OWN_CODE.replace("self.words(input_ids)", "self.words(torch.tensor(input_ids.tolist()))")
    (tmp_path / "model/own.py").write_text(code.replace("if self.training", "if False"))
    assumed = [line for line in shardrun("plan", job.file).splitlines() if line.startswith("Assumed:")]
    assert len(assumed) == 1
    assert "those of a usual transformer" in assumed[0]
    assert "at own.py:26" in assumed[0]


def test_verify_passes_for_experts_in_16_bits(tmp_path):
    case = Case(tmp_path, "glm4_moe", "causal_lm", stage=3, ranks=1, bf16=True, gradient_checkpointing=True)
    assert "verified" in shardrun("verify", case.job.file)


@sweep
def test_a_new_head_and_dropout_are_the_same_after_a_fault_and_on_other_ranks(tmp_path):
    model = tiny.save_tiny_model(tmp_path / "model", "electra", "masked_lm", hidden_dropout_prob=0.2)
    keys = {"model_name_or_path": model, "task": "classification", "save_steps": 2, "optim": "sgd"}
    one = Job(tmp_path / "one", nproc_per_node=1, gradient_accumulation_steps=2, zero_stage=0, **keys).train()
    assert "New head, starting from scratch: classifier." in one.console

    fault = {"SHARDRUN_INJECT": "kill:rank=1,step=4,phase=forward,generation=0"}
    two = Job(tmp_path / "two", zero_stage=3, **keys).train(env=fault)
    assert [fault["rank"] for fault in two.status()["faults"]] == [1]
    assert two.metrics("loss") == pytest.approx(one.metrics("loss"), rel=1e-5)

    two.update(resume_from_checkpoint=two.output / "checkpoint-2", output_dir=tmp_path / "resumed")
    two.update(nproc_per_node=1, gradient_accumulation_steps=2).train()
    torch.testing.assert_close(*(load(job.output, "classification").state_dict() for job in (one, two)))


@sweep
def test_an_adapter_of_fused_experts_merges_as_in_peft(tmp_path):
    case = Case(tmp_path, "mixtral", "causal_lm", stage=1, ranks=1, use_peft=True, learning_rate=1)
    shardrun("export", case.job.train().output, tmp_path / "merged", "--merge")
    merged = case.exported().merge_and_unload()
    torch.testing.assert_close(load(tmp_path / "merged", "causal_lm").state_dict(), merged.state_dict())


@pytest.mark.parametrize(("model_type", "ranks"), [("t5", 1), pytest.param("marian", 2, marks=sweep)])
def test_a_merge_that_parts_tied_weights_keeps_the_logits(tmp_path, model_type, ranks):
    """T5 scales them if its weights are tied. Marian has a buffer, and constants that no file holds."""
    keys = {"use_peft": True, "lora_modules_to_save": ["lm_head"], "save_strategy": "no"}
    case = Case(tmp_path, model_type, "seq2seq", stage=3, ranks=ranks, **keys)
    shardrun("export", case.job.train().output, tmp_path / "merged", "--merge")
    batch, _ = batch_of("seq2seq", case.rows)
    logits = [model(**batch).logits for model in (load(tmp_path / "merged", "seq2seq"), case.exported())]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


@sweep
def test_a_built_in_type_gives_the_same_losses_by_way_of_transformers(tmp_path):
    changes = {"changes": {"pad_token_id": None}}
    job = Case(tmp_path, "llama", "classification", stage=2, ranks=1, **changes).job
    built_in = job.train().metrics("loss")
    job.update(model_impl="transformers", output_dir=tmp_path / "other").train()
    assert "llama of transformers" in job.console
    assert job.metrics("loss") == pytest.approx(built_in, rel=1e-4)


@sweep
def test_fp16_keeps_the_layers_in_fp32_that_transformers_does(tmp_path):
    case = Case(tmp_path, "t5", "seq2seq", stage=3, ranks=1, fp16=True, max_steps=1)
    model = load(case.model, "seq2seq")
    layer = model.encoder.block[0].layer[1].DenseReluDense
    with torch.no_grad():
        layer.wi.weight *= 300
        layer.wo.weight *= 3000
    model.save_pretrained(case.model)
    batch, _ = batch_of("seq2seq", case.rows[:2])
    assert layer(torch.ones(32)).abs().max() > torch.finfo(torch.float16).max

    assert case.job.train().metrics("loss") == pytest.approx([model(**batch).loss.item()], TOLERANCE["fp16"])


@sweep
def test_plan_needs_no_weights_for_a_large_model(tmp_path):
    transformers.AutoConfig.for_model("mixtral").save_pretrained(tmp_path)
    rows = write_rows(tmp_path / "rows.jsonl", random_rows(8))
    flags = ["--train_file", rows, "--bf16", "--device_memory", 80, "--world_size", 16, "--json"]
    plan = json.loads(shardrun("plan", "--model_name_or_path", tmp_path, *flags))
    assert plan["parameters"] == 46_702_792_704
    assert plan["fastest"]["fits"]
