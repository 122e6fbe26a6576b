"""Jobs under a real Slurm, whose two nodes are hosts of their own."""

import json
import shlex
import sys

import pytest
from support.hosts import network
from support.jobs import ROOT, Job, command, wait_for
from support.running import ENDLESS, fake_worker
from support.slurm import Slurm

PLACE = ["sh", "-c", 'echo "place $(hostname) $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK"']


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with network(tmp_path_factory.mktemp("slurm"), ["n09", "n10"]) as net:
        yield Slurm(net)


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.login.run("scancel", "--full", "--signal=KILL", "--user=root")


def places(console):
    return sorted(line.removeprefix("place ") for line in console.splitlines() if line.startswith("place "))


def submit(slurm, job, *options, **keywords):
    script = ROOT / "configs/slurm/train.sbatch"
    return slurm.sbatch(f"--output={job.folder}/console.txt", *options, script, job.file, **keywords)


def console(job):
    path = job.folder / "console.txt"
    return path.read_text() if path.exists() else ""


def wait_for_steps(job, count):
    def reached():
        assert "error: " not in console(job).replace("slurmstepd: error", ""), console(job)
        return len(job.metrics()) >= count

    wait_for(reached, f"step {count}")


def endless_job(slurm, folder, *options, **keys):
    """Its save takes long enough to be cut short, if anything kills the tasks at the first signal."""
    job = Job(folder, nproc_per_node=None, max_steps=ENDLESS, save_steps=ENDLESS, **keys)
    number = submit(
        slurm,
        job,
        *options,
        env=fake_worker(FAKE_STEP_SECONDS=0.1, SHARDRUN_INJECT="slow:phase=saving,seconds=3"),
    )
    wait_for_steps(job, 1)
    return job, number


def test_a_job_that_overwrites_and_is_requeued_twice_ends_with_the_bits_of_an_unbroken_run(slurm, tmp_path):
    keys = {"nproc_per_node": None, "zero_stage": 3, "max_steps": 16, "heartbeat_timeout": 60}
    unbroken = Job(tmp_path / "unbroken", **keys)
    slurm.srun("--nodes=2", *command("train", unbroken.file))
    assert [worker["host"] for worker in unbroken.status()["workers"]] == ["n09", "n10"]

    job = Job(tmp_path / "it's $a job", **keys, overwrite_output_dir=True)
    job.train("--seed=1", "--max_steps=1")
    number = submit(slurm, job, env={"SHARDRUN_INJECT": "slow:rank=0,phase=optimizer,seconds=0.5"})
    wait_for_steps(job, 2)
    slurm.login.run("scancel", "--signal=USR1", number)
    slurm.poll(lambda: slurm.hurry(number) and "continuing from" in console(job), "the second start")
    steps = len(job.metrics())
    wait_for(lambda: len(job.metrics()) > steps, "its next step")
    slurm.login.run("scancel", "--signal=USR1", number)
    ended = slurm.wait_for_end(number)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "2"), console(job)
    assert console(job).count(f"requeued Slurm job {number}") == console(job).count("continuing from") == 2
    assert console(job).count("removed the old checkpoints") == 1
    assert job.metrics("loss") == unbroken.metrics("loss")
    assert job.model_bytes() == unbroken.model_bytes()


@pytest.mark.parametrize("nnodes", [None, "1:2"])
def test_a_preempted_job_saves(slurm, tmp_path, nnodes):
    job, number = endless_job(slurm, tmp_path, nnodes=nnodes)
    slurm.srun("--partition=urgent", "--nodes=2", "--exclusive", "true")
    assert slurm.describe(number)["Restarts"] == "1"
    assert f"stopped at step {job.metrics('step')[-1]}" in console(job)


def test_a_job_at_its_time_limit_saves_and_is_requeued(slurm, tmp_path):
    job, number = endless_job(slurm, tmp_path, "--signal=CONT@1")
    slurm.login.run("scontrol", "update", f"JobId={number}", "EndTime=now")
    wait_for(lambda: "requeue" in console(job), "the time limit")
    assert slurm.describe(number)["Restarts"] == "1", console(job)
    assert job.status()["checkpoint_step"] == job.metrics("step")[-1]


def test_a_job_that_never_finishes_a_step_is_not_requeued_for_ever(slurm, tmp_path):
    job = Job(tmp_path, nproc_per_node=None)
    number = submit(slurm, job, env=fake_worker(SHARDRUN_INJECT="slow:phase=loading,seconds=200"))
    for run in (1, 2):
        slurm.poll(
            lambda run=run: slurm.hurry(number) and console(job).count("starting 2 workers") == run,
            "its start",
        )
        slurm.login.run("scancel", "--signal=USR1", number)
    ended = slurm.wait_for_end(number)
    assert (ended["Restarts"], ended["ExitCode"]) == ("1", "75:0")
    assert "not requeued again" in console(job)


@pytest.mark.parametrize("how", ["scancel", "stop"])
def test_a_job_that_its_owner_ends_saves_and_stays_ended(slurm, tmp_path, how):
    job, number = endless_job(slurm, tmp_path)
    slurm.login.run(*(["scancel", number] if how == "scancel" else command("stop", job.output)))
    ended = slurm.wait_for_end(number)
    assert ended["Restarts"] == "0"
    assert how == "scancel" or ended["ExitCode"] == "75:0"
    assert job.status()["checkpoint_step"] == job.metrics("step")[-1]


@pytest.mark.parametrize(
    ("options", "flags", "expected"),
    [
        ("-N2", "", ["n09 0/2 0/1 0", "n10 1/2 0/1 1"]),
        ("-N2", "--nproc=2", ["n09 0/4 0/2 0", "n09 1/4 1/2 0", "n10 2/4 0/2 1", "n10 3/4 1/2 1"]),
        ("-N2 -n3", "", ["n09 0/3 0/2 0", "n09 1/3 1/2 0", "n10 2/3 0/1 1"]),
        ("-N2 -n3 -mcyclic", "", ["n09 0/3 0/2 0", "n09 1/3 1/2 0", "n10 2/3 0/1 1"]),
        ("-wn10 -n2", "", ["n10 0/2 0/2 0", "n10 1/2 1/2 0"]),
        (
            "-N2",
            "--nnodes=2 --rdzv_backend=c10d --rdzv_endpoint=n09:29500",
            ["n09 0/2 0/1 0", "n10 1/2 0/1 1"],
        ),
        ("-N2", "--nnodes=2 --master_addr=n10", ["n09 1/2 0/1 1", "n10 0/2 0/1 0"]),
        ("-N2", "--standalone", ["n09 0/1 0/1 0", "n10 0/1 0/1 0"]),
    ],
)
def test_ranks_follow_the_step(slurm, tmp_path, options, flags, expected):
    assert (
        places(slurm.srun(*options.split(), *command("run", *flags.split()), *PLACE, cwd=tmp_path))
        == expected
    )


def test_unequal_tasks_train_and_verify(slurm, tmp_path):
    job = Job(tmp_path, nproc_per_node=None)
    for name in ("train", "verify"):
        slurm.srun("-N2", "-n3", *command(name, job.file), env=fake_worker())
    assert [worker["host"] for worker in job.status()["workers"]] == ["n09", "n09", "n10"]


def test_steps_that_share_nodes_keep_apart(slurm, tmp_path):
    meet = "touch here-$0-$RANK; until [ $(ls here-* | wc -l) = 4 ]; do sleep 0.1; done; echo $0 $MASTER_PORT"
    line = ["srun", "-N2", *command("run", "sh", "-c", meet)]
    steps = [slurm.login.start(*line, name, log=tmp_path / name, cwd=tmp_path) for name in "ab"]
    assert [step.wait(300) for step in steps] == [0, 0]
    said = [
        {line for line in (tmp_path / name).read_text().splitlines() if line[:2] in ("a ", "b ")}
        for name in "ab"
    ]
    assert [[line[0] for line in lines] for lines in said] == [["a"], ["b"]]


def test_a_batch_script_needs_no_srun(slurm, tmp_path):
    script = tmp_path / "script"
    script.write_text('#!/bin/sh\nexec shardrun run "$@"\n')
    # It is submitted from a step, whose variables it inherits.
    options = ["--parsable", "-N2", "--ntasks-per-node=2", "--output=console.txt"]
    number = slurm.srun("sbatch", *options, script, *PLACE, cwd=tmp_path).strip()
    ended = slurm.wait_for_end(number)
    text = (tmp_path / "console.txt").read_text()
    assert (ended["JobState"], places(text)) == ("COMPLETED", ["n09 0/2 0/1 0", "n10 1/2 0/1 1"]), text


def test_an_interactive_shell_needs_no_srun(slurm, tmp_path):
    (tmp_path / "typed").write_text(
        f"[ $SLURM_PROCID = 0 ] || exit 0\n{shlex.join(command('run', *PLACE))}\nexit $?\n"
    )
    text = slurm.login.run("script", "-qec", "srun -N2 --pty sh typed", "/dev/null", cwd=tmp_path)
    assert places(text) == ["n09 0/2 0/1 0", "n10 1/2 0/1 1"]


def test_arguments_stay_text(slurm, tmp_path):
    words = ["a b", "it's $HOME `id` \\ ;*", "two\nlines", "", "%j", "--help"]
    program = ["sh", "-c", 'printf "%s|" "$@" >said-$RANK', "sh", *words]
    slurm.wait_for_end(slurm.sbatch(ROOT / "configs/slurm/run.sbatch", *program, cwd=tmp_path))
    assert [(tmp_path / f"said-{rank}").read_text().split("|")[:-1] for rank in range(2)] == [words, words]


def test_a_program_is_warned_and_requeued(slurm, tmp_path):
    script = """[ -z "$SLURM_RESTART_COUNT" ] || exit 0
        trap 'sleep 1; touch saved-$RANK; exit 0' USR1; touch ready-$RANK; while :; do sleep 0.1; done"""
    number = slurm.sbatch(ROOT / "configs/slurm/run.sbatch", "sh", "-c", script, cwd=tmp_path)
    wait_for(lambda: len(list(tmp_path.glob("ready-*"))) == 2, "the program to start")
    slurm.login.run("scancel", "--signal=USR1", number)
    ended = slurm.wait_for_end(number)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1")
    assert len(list(tmp_path.glob("saved-*"))) == 2
    status = slurm.login.run(*command("status", max(tmp_path.glob(f"shardrun-{number}.*")), "--json"))
    assert json.loads(status)["state"] == "succeeded"


def test_a_failure_on_one_node_ends_every_task(slurm, tmp_path):
    script = "[ $RANK = 1 ] && exit 3; sleep 1000"
    text = slurm.srun("-N2", *command("run", "sh", "-c", script), cwd=tmp_path, expect=1)
    assert "rank 1 on n10" in text


def test_bad_input_ends_every_task(slurm, tmp_path):
    job = Job(tmp_path, nproc_per_node=None, learning_rate=-1)
    assert "learning_rate" in slurm.srun("-N2", *command("train", job.file), expect=2)
    job.update(learning_rate=1, nproc_per_node=8)
    assert "each task is one worker" in slurm.srun("-N2", "-n4", *command("train", job.file), expect=2)


@pytest.mark.parametrize("task", [0, 1])
def test_a_task_that_cannot_start_ends_the_others(slurm, tmp_path, task):
    job = Job(tmp_path, nproc_per_node=None)
    # The other task says that it is waiting before this one fails.
    script = f"""[ $SLURM_PROCID = {task} ] || exec "$@" >waiting.txt 2>&1
        until grep -qs waiting waiting.txt; do sleep 0.1; done; exec "$@" --train_file missing.jsonl"""
    line = ["-N2", "sh", "-c", script, "sh", *command("train", job.file)]
    text = slurm.srun(*line, cwd=tmp_path, env=fake_worker(), expect=2)
    assert "missing.jsonl" in text and f"task {task} on {list(slurm.nodes)[task]} could not start" in text


def test_an_output_folder_that_a_node_does_not_see_is_named(slurm, tmp_path):
    (tmp_path / "local").mkdir()
    slurm.nodes["n10"].run("mount", "-t", "tmpfs", "none", tmp_path / "local")
    job = Job(tmp_path, nproc_per_node=None, output_dir=tmp_path / "local/out")
    text = slurm.srun("-N2", *command("train", job.file), env=fake_worker(), expect=2)
    assert f"n10 does not see the coordinator's output_dir, {job.output}" in text


def test_slurm_places_the_machines_of_an_accelerate_file(slurm, tmp_path):
    file = tmp_path / "accelerate.yaml"
    file.write_text("distributed_type: DEEPSPEED\nmachine_rank: 0\nnum_machines: 2\nnum_processes: 2\n")
    report = (
        "import os, importlib.util as u; print('place', os.getenv('RANK'), bool(u.find_spec('deepspeed')))"
    )
    line = command("run", f"--config_file={file}", f"--log_dir={tmp_path}/job", sys.executable, "-c", report)
    assert places(slurm.srun("--nodes=2", *line)) == ["0 True", "1 True"]
