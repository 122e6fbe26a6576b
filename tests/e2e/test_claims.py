"""A job's hold on its folder, and the user's files there. The workers are fakes."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support.jobs import DEADLINE, Job, command, shardrun, wait_for
from support.running import endless_fake_job, fake_worker


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def replace_by_a_copy(folder):
    shutil.copytree(folder.rename(folder.with_name("moved")), folder)


LOSSES = {
    "deleted": shutil.rmtree,
    "moved": lambda folder: folder.rename(folder.with_name("moved")),
    "replaced": replace_by_a_copy,
    "unlocked": lambda folder: (folder / ".shardrun/lock").unlink(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_job_that_has_lost_its_folder_leaves_the_next_jobs_alone(tmp_path, loss):
    freeze = {"SHARDRUN_INJECT": "freeze:rank=0,phase=saving,after=save"}
    with endless_fake_job(tmp_path, save_steps=2, heartbeat_timeout=DEADLINE, env=freeze) as run:
        job = run.job
        saver = run.worker_pids()[0]
        wait_for(lambda: "T (stopped)" in Path(f"/proc/{saver}/status").read_text(), "a save")
        wait_for((job.output / "report.html").exists, "the first report")
        run.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, run.process.pid, os.WSTOPPED)
        # It now waits for leave to publish its checkpoint.
        os.kill(saver, signal.SIGCONT)
        LOSSES[loss](job.output)
        job.train("--max_steps=4", env=fake_worker())
        written = contents(job.output)
        run.process.send_signal(signal.SIGCONT)
        run.ends_with(1)
    assert "was deleted, moved or replaced" in run.console.splitlines()[-1]
    assert "restarting" not in run.console
    assert contents(job.output) == written
    if loss == "moved":
        assert "was deleted, moved or replaced" in shardrun("status", tmp_path / "moved")


def test_a_job_notices_by_itself_and_does_not_make_the_folder_again(tmp_path):
    with endless_fake_job(tmp_path, env={"SHARDRUN_INJECT": "hang:step=3"}) as run:
        LOSSES["moved"](run.job.output)
        run.ends_with(1)
    assert not run.job.output.exists()


def test_a_job_restarts_though_its_logs_were_deleted(tmp_path):
    with endless_fake_job(tmp_path) as run:
        shutil.rmtree(run.job.output / "logs")
        os.kill(run.worker_pids()[0], signal.SIGKILL)
        run.until_step(1, restarts=1)


def test_a_program_goes_on_without_its_folder_and_keeps_out_of_the_next_jobs(tmp_path):
    script = "touch ready; until [ -e go ]; do sleep 0.02; done; echo first; exit 7"
    line = command("run", "--log_dir=job", "sh", "-c", script)
    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as first:
        try:
            wait_for((tmp_path / "ready").exists, "the program")
            LOSSES["unlocked"](tmp_path / "job")
            shardrun("run", "--log_dir=job", "echo", "second", cwd=tmp_path)
            written = contents(tmp_path / "job")
        finally:
            (tmp_path / "go").touch()
        console = first.communicate(timeout=DEADLINE)[1]
    assert console.count("writes nothing more there") == 1
    assert "exited with code 7" in console.splitlines()[-1]
    assert contents(tmp_path / "job") == written


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text('{"step": 0}\n')
    return [folder / name for name in names]


def test_only_shardruns_own_files_are_replaced_or_removed(tmp_path):
    job = Job(tmp_path, max_restarts=0).train(env=fake_worker())
    names = [
        "report.html",
        "report.html.old.partial",
        "failure.json",
        "notes.txt.1.partial",
        "logs/train.log",
    ]
    names += ["runs/events.out.tfevents.1700000000.node7.123.0", "profile/rank-list.json"]
    users = plant(job.output, names)
    names = ["report.html.123.partial", "predict_results.txt.4.partial", ".shardrun/status.json.5.partial"]
    names += ["logs/memory.txt.6.partial", "profile/rank-0.trace.json.7.partial"]
    names += ["predict_results.txt", "profile/rank-12.json", "all_results.json"]
    stale = plant(job.output, names)
    [evaluations] = plant(job.output, ["evaluations.jsonl"])

    job.train(expect=1, env=fake_worker(SHARDRUN_INJECT="throw:step=2"))
    assert [path for path in stale if path.exists()] == []
    assert evaluations.read_text() == ""
    assert "leaves it alone" in job.train(env=fake_worker()).console
    shardrun("run", "--log_dir", job.output, "false", expect=1)
    assert {path.read_text() for path in users} == {'{"step": 0}\n'}


def test_a_refused_job_does_not_hide_that_the_last_one_was_killed(tmp_path):
    with endless_fake_job(tmp_path) as run:
        pass
    run.job.train(expect=2, env=fake_worker(FAKE_REFUSE="no"))
    assert "coordinator was killed" in shardrun("status", run.job.output)
