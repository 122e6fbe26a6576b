"""A user's program saves, stops and recovers as `shardrun train` does."""

import json
import os
import random
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from support.jobs import DEADLINE, command, shardrun, wait_for
from support.running import signal_each

SCRIPT = Path(__file__).with_name("script.py")
RUN = ("run", "--nproc_per_node", 2, "--log_dir", "logs")

pytestmark = pytest.mark.xdist_group("programs")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    shardrun(*RUN, SCRIPT, cwd=folder)
    return torch.load(folder / "weights.pt")


def assert_ends_as(expected):
    torch.testing.assert_close(torch.load("weights.pt"), expected, rtol=0, atol=0)


def status(target="logs"):
    answer = subprocess.run(command("status", target, "--json"), capture_output=True)
    return json.loads(answer.stdout) if answer.returncode == 0 else {}


def starts():
    return sorted(int(path.name.removeprefix("began-")) for path in Path().glob("began-*"))


def checkpoints(folder):
    return sorted(path.name for path in Path(folder).glob("*checkpoint-*"))


@contextmanager
def slow_job(*habits, line=RUN, target=lambda: "logs"):
    """It is past the step at which some habits save, and must then end as a stopped job does."""
    Path("slow").touch()
    with Path("console").open("w") as console:
        job = subprocess.Popen(command(*line, SCRIPT, *habits), stdout=console, stderr=console)
    try:
        wait_for(lambda: job.poll() is not None or status(target()).get("step", 0) >= 5, "step 5")
        yield job
        assert job.wait(DEADLINE) == 75, Path("console").read_text()
    finally:
        job.kill()
        job.wait()
        Path("slow").unlink()


@pytest.mark.parametrize(
    ("habits", "folder"),
    [
        (["--loads"], "saved"),
        ([], "logs"),
        (["--loads", "--tags"], "saved"),
        (["--loads", "--counts", "--registers"], "saved"),
        (["--loads", "--counts", "--asks"], "saved"),
        (["--loads", "--steps_optimizer"], "saved"),
    ],
    ids=lambda value: "".join(value),
)
def test_save_and_stop_lose_no_step(unbroken, habits, folder):
    with slow_job(*habits):
        saved = Path(shardrun("save", "logs").removeprefix("saved ").strip())
        assert saved.parent == Path(folder).absolute() and (saved / "manifest.json").exists()
        shardrun("stop", "logs")
    last = status()
    assert last["checkpoint_step"] == last["step"] > 5
    assert "Traceback" not in Path("console").read_text()
    shardrun(*RUN, SCRIPT, *habits)
    assert starts() == [0, last["step"]]
    assert_ends_as(unbroken)


@pytest.mark.parametrize("habits", [["--loads"], ["--stage=1"]], ids="".join)
def test_a_job_that_is_killed_at_random_ends_with_the_bits_of_an_unbroken_one(unbroken, habits):
    choose = random.Random(len(habits[0]))
    kills = [
        f"kill:generation={generation},rank={choose.randrange(2)},step={step},"
        f"phase={choose.choice(['forward', 'backward', 'optimizer', 'saving'])}"
        for generation, step in enumerate(sorted(choose.sample(range(5, 40, 5), 3)))
    ]
    flags = ("--max_restarts", 3, "--save_seconds", 1e-9)
    shardrun(*RUN, *flags, SCRIPT, *habits, env={"SHARDRUN_INJECT": ";".join(kills)})
    assert status()["restarts"] == 3 and len(starts()) == 4
    assert_ends_as(unbroken)
    assert [json.loads(line)["step"] for line in Path("logs/metrics.jsonl").read_text().splitlines()] == list(
        range(1, 41)
    )
    assert checkpoints("saved") + checkpoints("logs") == [], "only the clock had asked for them"


def test_a_program_that_does_not_count_by_the_engine_starts_again(unbroken):
    env = {"SHARDRUN_INJECT": "kill:generation=0,rank=1,step=9"}
    console = shardrun(*RUN, "--max_restarts", 1, "--save_seconds", 1e-9, SCRIPT, "--ignores_steps", env=env)
    assert "training starts from the beginning" in console
    assert_ends_as(unbroken)


def test_a_finished_job_and_another_command_start_afresh():
    with slow_job():
        shardrun("stop", "logs")
    shardrun(*RUN, SCRIPT, "--stage=2")
    shardrun(*RUN, SCRIPT)
    assert starts() == [0]


def test_a_program_is_never_given_a_stale_count_of_its_own(unbroken):
    with slow_job("--loads", "--counts"):
        assert "without-client-state" in shardrun("stop", "logs", expect=1)
    assert checkpoints("saved/without-client-state") == [f"checkpoint-{status()['step']}"]
    shardrun(*RUN, SCRIPT, "--loads", "--counts")
    assert starts() == [0, 3]
    assert_ends_as(unbroken)


def test_a_count_that_was_never_saved_is_not_taken_for_zero(unbroken):
    habits = ("--loads", "--counts", "--saves_at=30")
    with slow_job(*habits):
        shardrun("stop", "logs")
    assert "register_client_state" in shardrun(*RUN, "--max_restarts", 1, SCRIPT, *habits)
    assert starts() == [0] and len(checkpoints("saved/without-client-state")) == 1
    assert_ends_as(unbroken)


def test_programs_that_a_script_runs_in_turn_keep_apart(unbroken):
    first = f"python {SCRIPT} --tags --saves_at=40"
    shardrun(*RUN, "sh", "-c", f"{first} && python {SCRIPT}")
    assert starts() == [0]
    assert_ends_as(unbroken)


def test_saves_by_the_clock_keep_out_of_a_programs_way():
    console = shardrun(*RUN, "--save_seconds", 1e-9, SCRIPT.with_name("best_model.py"))
    assert "cannot be pickled" in console
    assert status()["step"] == 8


@pytest.mark.parametrize("whom", ["launcher", "one rank", "all"])
def test_a_signal_saves(whom):
    with slow_job("--loads") as job:
        ranks = [worker["pid"] for worker in status()["workers"]]
        pids = {"launcher": [job.pid], "one rank": ranks[1:], "all": [*ranks, job.pid]}[whom]
        signal_each(pids, signal.SIGTERM)
    assert checkpoints("saved") == [f"checkpoint-{status()['step']}"]
    assert status()["faults"] == []


def test_a_programs_own_handler_runs_after_the_save():
    with slow_job("--loads", "--handles") as job:
        job.terminate()
    assert Path("handled-0").exists() and len(checkpoints("saved")) == 1


def test_a_signal_saves_without_a_launcher():
    Path("slow").touch()
    env = os.environ | {"SHARDRUN_SAVE_SECONDS": "0.7"}
    with subprocess.Popen([sys.executable, SCRIPT, "--loads"], env=env) as process:
        (by_the_clock,) = wait_for(
            lambda: checkpoints("saved")[-1:] and list(Path("saved").glob("checkpoint-*")), "a save"
        )
        process.terminate()
        assert process.wait(DEADLINE) == 75
    assert len(checkpoints("saved")) == 1 and not by_the_clock.exists()


def test_with_nowhere_to_save_the_commands_say_so_and_fail(tmp_path, monkeypatch):
    def folder():
        return next(Path("temporary").glob("shardrun-run*"), "nowhere")

    Path("temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    with slow_job(line=RUN[:3], target=folder):
        assert "there is no --log_dir" in shardrun("save", folder(), expect=1)
        assert "were not saved" in shardrun("stop", folder(), expect=1)


def test_a_program_without_the_engine_cannot_be_saved():
    with subprocess.Popen(command(*RUN, "sleep", DEADLINE)) as job:
        wait_for(lambda: status().get("state") == "running", "the job")
        assert "not training on shardrun's engine" in shardrun("save", "logs", "--no-wait", expect=1)
        assert "without a save" in shardrun("stop", "logs")
    assert job.returncode == 75


def test_a_save_that_fails_is_reported_and_training_goes_on():
    with slow_job("--loads"):
        Path("saved").touch(0o777)
        assert "cannot create" in shardrun("save", "logs", expect=1)
        Path("saved").unlink()
        wait_for(lambda: not status()["cannot_save"], "the refusal to pass")
        shardrun("stop", "logs")
    assert len(checkpoints("saved")) == 1


def test_nothing_listens_on_the_master_port():
    with slow_job():
        environment = Path(f"/proc/{status()['workers'][0]['pid']}/environ").read_text().split("\0")
        port = int(dict(entry.split("=", 1) for entry in environment if entry)["MASTER_PORT"])
        sockets = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.open()]
        assert not any(local.endswith(f":{port:04X}") and state == "0A" for _, local, _, state, *_ in sockets)
        shardrun("stop", "logs")


@pytest.mark.parametrize(("ranks", "named"), [("rank=1,", "rank 1 on"), ("", "ranks 0-1")])
def test_a_hang_is_named(ranks, named):
    env = {"SHARDRUN_INJECT": f"hang:{ranks}step=4,phase=backward"}
    console = shardrun(
        *RUN, "--step_timeout", 20 if os.getenv("SHARDRUN_SANITIZER") else 8, SCRIPT, env=env, expect=1
    )
    assert named in console and "hung: no progress" in console and "at step 4 (backward)" in console
