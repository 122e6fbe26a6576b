"""Accelerate imports `deepspeed` in jobs that never use it, so the import must leave no trace."""

import subprocess
import sys
from pathlib import Path

import shardrun

PROGRAM = """
import sys, torch
sys.path.insert(0, sys.argv[1])
backward = torch.autograd.backward
import deepspeed
assert not torch.distributed.is_initialized() and torch.autograd.backward is backward
assert not hasattr(torch.nn.Linear(1, 1).weight, "ds_id")
print("imported", file=sys.stderr)
for _ in range(2):
    with deepspeed.zero.Init():
        model = torch.nn.Linear(1, 1)
    assert model.weight.ds_numel == 1
    deepspeed.initialize(model=model, config={"train_batch_size": 1})
    torch.distributed.destroy_process_group()
"""


def test_the_import_starts_nothing_and_the_first_use_names_the_engine_once():
    facade = Path(shardrun.__file__).with_name("facade")
    done = subprocess.run([sys.executable, "-c", PROGRAM, facade], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = [line for line in done.stderr.splitlines() if line.startswith(("imported", "shardrun"))]
    assert lines == ["imported", "shardrun: the engine is shardrun, in place of DeepSpeed 0.19.6"]
