"""One script under `shardrun run`, under torchrun and on its own."""

import json
import subprocess
import sys

import torch
from python.ranks import free_port
from support.jobs import DEADLINE, command, shardrun, wait_for

from python import program


def expected_weights(steps):
    model = program.make_model()
    optimizer = torch.optim.SGD(model.parameters(), **program.CONFIG["optimizer"]["params"])
    for step in range(steps):
        optimizer.zero_grad()
        program.loss_on(model, step).backward()
        optimizer.step()
    return model.state_dict()


def status_of(folder):
    answer = subprocess.run(command("status", folder, "--json"), capture_output=True)
    return json.loads(answer.stdout) if answer.returncode == 0 else {}


def test_a_run_shows_in_status_and_continues_under_other_launchers_and_world_sizes(tmp_path):
    folder, logs = tmp_path / "out", tmp_path / "logs"
    folder.mkdir()
    (folder / "hold").touch()
    arguments = command("run", "--nproc_per_node", 2, "--log_dir", logs, program.__file__, folder, 3)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as launcher:
        try:
            wait_for(
                lambda: launcher.poll() is not None or (folder / "checkpoint-3").exists(), "a checkpoint"
            )
            wait_for(lambda: launcher.poll() is not None or status_of(logs).get("step") == 3, "step 3")
            status = status_of(logs)
        finally:
            (folder / "hold").unlink()
        console = launcher.communicate(timeout=DEADLINE)[0]
    assert launcher.returncode == 0, console
    assert (status["state"], status["step"], len(status["workers"])) == ("running", 3, 2)
    assert json.loads(shardrun("status", logs, "--json"))["state"] == "succeeded"
    # The agent's heading, and PyTorch's greeting.
    printed = (logs / "logs/rank-0.log").read_text().splitlines()
    assert [line for line in printed if not line.startswith(("--- ", "[Gloo] "))] == []
    torch.testing.assert_close(torch.load(folder / "weights.pt"), expected_weights(3))

    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=3", f"--master_port={free_port()}"]
    for steps, launch in [(5, torchrun), (6, [])]:
        subprocess.run(
            [sys.executable, *launch, program.__file__, folder, str(steps)], check=True, timeout=DEADLINE
        )
        torch.testing.assert_close(torch.load(folder / "weights.pt"), expected_weights(steps))
