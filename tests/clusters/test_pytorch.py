"""Scripts written for torchrun and for deepspeed, unchanged under `shardrun run`.

scripts/check-run runs these with 20 kills, and with DeepSpeed.
"""

import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support.jobs import DEADLINE, command, shardrun, wait_for

PROGRAMS = Path(__file__).with_name("programs")
KILLS = int(os.environ.get("SHARDRUN_TEST_KILLS", 2))


def assert_trained(folder, steps):
    """The weights are those of one process, up to the order of the sums."""
    import torch
    from clusters.programs.regression import train_alone

    torch.testing.assert_close(torch.load(folder / "weights.pt"), train_alone(steps), rtol=0, atol=1e-5)


def test_ddp_survives_the_kill_of_any_worker(tmp_path):
    steps = 200 + 20 * KILLS
    rng = random.Random(0)
    flags = ["--nproc_per_node=2", f"--max_restarts={KILLS}", f"--log_dir={tmp_path / 'job'}"]
    log = tmp_path / "job/logs/rank-0.log"
    (tmp_path / "hold").touch()

    def workers_after(restarts):
        assert process.poll() is None
        status = json.loads(shardrun("status", tmp_path / "job", "--json"))
        living = [worker["pid"] for worker in status["workers"] if worker["alive"]]
        return status["restarts"] == restarts and len(living) == 2 and living

    with subprocess.Popen(command("run", *flags, PROGRAMS / "ddp.py", tmp_path, steps)) as process:
        try:
            wait_for(log.exists, "the job to start")
            for kill in range(KILLS):
                pids = wait_for(lambda kill=kill: workers_after(kill), f"restart {kill}")
                # One kill in four comes while the workers start.
                if kill % 4 != 3:
                    seen = log.read_text().count("step")
                    wait_for(lambda seen=seen: log.read_text().count("step") > seen + 1, "two more steps")
                time.sleep(rng.uniform(0, 0.2))
                os.kill(pids[kill % 2], signal.SIGKILL)
            (tmp_path / "hold").unlink()
            assert process.wait(DEADLINE) == 0
        finally:
            process.kill()
    status = json.loads(shardrun("status", tmp_path / "job", "--json"))
    assert status["restarts"] == KILLS
    assert [fault["rank"] for fault in status["faults"]] == [kill % 2 for kill in range(KILLS)]
    assert_trained(tmp_path, steps)


def test_fsdp2(tmp_path):
    shardrun("run", "--standalone", "--nproc-per-node=2", PROGRAMS / "fsdp2.py", tmp_path, 10)
    assert_trained(tmp_path, 10)


def test_deepspeed(tmp_path):
    python = os.environ.get("SHARDRUN_TEST_DEEPSPEED")
    if not python:
        pytest.skip("needs DeepSpeed; scripts/check-run installs it")
    environment = {
        "PATH": f"{Path(python).parent}:{os.environ['PATH']}",
        "DS_ACCELERATOR": "cpu",
        "TORCHDYNAMO_DISABLE": "1",
    }
    shardrun("run", "--num_gpus=2", PROGRAMS / "zero2.py", tmp_path, 10, env=environment)
    assert_trained(tmp_path, 10)
