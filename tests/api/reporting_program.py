"""A user's script for test_program_reports.py. It takes JSON, and keeps its checkpoints in saved/."""

import json
import os
import sys
import time
from pathlib import Path

import shardrun
import torch

CONFIG = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}}


def main(steps, config=None, crash_after=None):
    torch.manual_seed(0)
    engine, *_ = shardrun.initialize(model=torch.nn.Linear(4, 3), config=CONFIG | (config or {}))
    engine.load_checkpoint("saved")
    while engine.global_steps < steps:
        loss = engine(torch.ones(2, 4)).square().mean()
        engine.backward(loss)
        engine.step()
        step = engine.global_steps
        Path(f"loss-{step}").write_text(str(loss.item()))
        if step == 3:
            engine.save_checkpoint("saved")
        if step == crash_after and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            # The launcher is to have recorded the steps that are lost.
            metrics = Path("out/metrics.jsonl")
            while not metrics.exists() or len(metrics.read_text().splitlines()) < step:
                time.sleep(0.01)
            os._exit(1)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
