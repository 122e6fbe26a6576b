"""The speed benchmark still runs, and its report follows from its launches. No time is asserted."""

import importlib
import json
import subprocess
import sys

import pytest
from support.jobs import DEADLINE, ROOT

BENCH = ROOT / "scripts/bench"


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module


def launch(trainer, seconds, **rest):
    fields = {"workload": "w", "trainer": trainer, "precision": "bf16", "brief": False}
    fields |= {"step_seconds": seconds, "peak_bytes": 100, "first_step_at": 10.0}
    return fields | {"losses": [4.0, 3.0], "grad_norms": [2.0, 1.0]} | rest


def test_it_runs_on_a_tiny_model(tmp_path):
    options = ["--tiny", "--workloads=distilgpt2", "--device=cpu", "--rounds=1", "--steps=2"]
    options += [
        "--cache",
        tmp_path,
        "--json",
        tmp_path / "out.json",
        "--contenders",
        "shardrun",
        "fsdp2:bf16",
    ]
    text = subprocess.check_output(
        [sys.executable, BENCH / "speed.py", *options], text=True, timeout=DEADLINE
    )
    ours, theirs = json.loads((tmp_path / "out.json").read_text())["launches"]
    assert ours["losses"][0] == pytest.approx(6.2, abs=0.2)
    assert f"{ours['peak_bytes'] / theirs['peak_bytes']:.2f}x fsdp2" in text


def test_ratios_are_against_the_best_peer(bench):
    launches = [launch("shardrun", seconds, peak_bytes=90, first_step_at=1.0) for seconds in (1, 2, 4)]
    launches += [launch("module", 4), launch("ddp", 4), launch("fsdp2", 5, first_step_at=6.0)]
    workloads = {"w": {"title": "W", "required": 1.5, "ragged": False}}
    lines = bench("speed_report").requirements({"launches": launches, "workloads": workloads}).splitlines()
    assert [line.split(" | ")[-1].removesuffix(" |") for line in lines[2:]] == [
        "2.00x (1.00-4.00) ddp: met",
        "1.25x fsdp2: **short**",
        "0.90x (0.90-0.90) fsdp2: **short**",
        "6.00x (6.00-6.00) fsdp2: met",
    ]


@pytest.mark.parametrize(
    "fault", [{"losses": [4.0, 4.0]}, {"losses": [4.0, None]}, {"grad_norms": [4.0, 2.0]}, {"error": "gone"}]
)
def test_a_contender_that_trains_something_else_is_named(bench, fault):
    launches = [launch("shardrun", 1), launch("ddp", 1, losses=[4.1, 2.9]), launch("fsdp2", 1, **fault)]
    (problem,) = bench("speed_report").problems({"launches": launches})
    assert problem.startswith("w, fsdp2 in bf16")


@pytest.mark.parametrize("name", ["distilbert", "distilgpt2"])
def test_the_flops_are_those_that_pytorch_counts(bench, name):
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    workloads = bench("speed_workloads")
    workload = workloads.WORKLOADS[name].tiny()
    rows = workloads.random_rows(workload, 3)
    causal = workload.task == "causal_lm"
    kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForSequenceClassification
    model = kind.from_config(
        transformers.AutoConfig.for_model(**workload.config()), attn_implementation="eager"
    )
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor([row["input_ids"] for row in rows])).logits.sum().backward()
    assert workload.flops(rows) == counter.get_total_flops()
