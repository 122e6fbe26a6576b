"""`shardrun run` on one host, with programs that start in a moment."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support.jobs import DEADLINE, command, shardrun, wait_for
from support.running import is_alive

AWKWARD = ["a b", "it's", '"q"', "$HOME $(id) `id`", "two\nlines", "", "*", "--help", "-m", "é"]
REPORT = """
import json, os, sys
with open(f"report-{os.environ['RANK']}.json", "w") as file:
    json.dump({"arguments": sys.argv[1:], "environment": dict(os.environ)}, file)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "report.py").write_text(REPORT)
    return tmp_path


def take_reports(folder, key):
    files = sorted(folder.glob("report-*.json"))
    reports = [json.loads(file.read_text())[key] for file in files]
    for file in files:
        file.unlink()
    return reports


def streams(*arguments):
    done = subprocess.run(command("run", *arguments), capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0, done.stderr
    return sorted(done.stdout.splitlines()), sorted(
        line for line in done.stderr.splitlines() if "ERR" in line
    )


def status():
    answer = subprocess.run(command("status", "job", "--json"), capture_output=True)
    return json.loads(answer.stdout) if answer.returncode == 0 else None


@contextmanager
def running_script(folder, script, *flags):
    """Two ranks that have come to the script's `touch ready-$RANK`."""
    arguments = ["--nproc_per_node=2", "--log_dir=job", *flags, "sh", "-c", script]
    # The tests themselves may run under nohup, which shardrun respects.
    hears_hangup = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)}
    with subprocess.Popen(command("run", *arguments), **hears_hangup) as process:
        try:
            wait_for(lambda: len(list(folder.glob("ready-*"))) == 2, "the program to start")
            yield process
        finally:
            process.kill()


def test_the_environment_and_the_arguments_are_torchruns(folder):
    flags = ["--nproc-per-node", "2", "--max_restarts=4", "--role", "learner", "--rdzv-id", "job7"]
    line = [*flags, "--master_port", "29517", "report.py", "${local_rank}", *AWKWARD]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    subprocess.run([*torchrun, *line], check=True, timeout=DEADLINE)
    theirs = [json.loads(file.read_text()) for file in sorted(folder.glob("report-*.json"))]
    shardrun("run", *line)
    ours = [json.loads(file.read_text()) for file in sorted(folder.glob("report-*.json"))]

    own = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29517",
        "TORCHELASTIC_RUN_ID": "job7",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    assert len(ours) == len(theirs) == 2
    for our, their in zip(ours, theirs, strict=True):
        assert our["arguments"] == their["arguments"]
        assert our["environment"]["TORCHELASTIC_ERROR_FILE"].endswith("error.json")
        prefixes = ("RANK", "WORLD", "LOCAL", "GROUP", "ROLE", "MASTER", "TORCHELASTIC", "TORCH_NCCL", "OMP")
        wanted = {name: value for name, value in their["environment"].items() if name.startswith(prefixes)}
        del wanted["TORCHELASTIC_ERROR_FILE"]
        assert len(wanted) >= 17
        assert {name: our["environment"].get(name) for name in wanted | own} == wanted | own


def test_deepspeeds_flags_bring_its_argument_and_variables(folder):
    shardrun("run", "--num_gpus", 2, "--num_nodes", -1, "--max_restarts", 1, "report.py", "x")
    assert take_reports(folder, "arguments") == [["--local_rank=0", "x"], ["--local_rank=1", "x"]]
    assert "ignored: --save_pid" in shardrun("run", "--save_pid", "--no_local_rank", "report.py", "x")
    assert take_reports(folder, "arguments") == [["x"]]
    shardrun("run", "--include", "localhost:0", "--module", "report")
    (environment,) = take_reports(folder, "environment")
    assert [environment[name] for name in ("LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")] == ["1", "0", "1"]


def test_flags_may_be_short_or_come_from_the_environment(folder):
    shardrun(
        "run", "--nnode=1", "--nproc=3", "--rdzv_backend=c10d", "--rdzv_endpoint=localhost:0", "report.py"
    )
    assert len(take_reports(folder, "arguments")) == 3
    shardrun("run", "report.py", env={"PET_NPROC_PER_NODE": "2", "PET_MODULE": "0"})
    assert len(take_reports(folder, "arguments")) == 2


def test_a_virtual_local_rank_sees_one_gpu(folder):
    shardrun(
        "run", "--nproc=2", "--virtual-local-rank", "report.py", env={"CUDA_VISIBLE_DEVICES": "5,GPU-ab"}
    )
    seen = [(env["LOCAL_RANK"], env["CUDA_VISIBLE_DEVICES"]) for env in take_reports(folder, "environment")]
    assert seen == [("0", "5"), ("0", "GPU-ab")]


def test_any_program_runs(folder):
    (folder / "my script").write_text('#!/bin/sh\necho "script $1"\n')
    (folder / "my script").chmod(0o755)
    (folder / "bare").write_text("print('python')")
    assert streams("my script", "a b")[0] == ["script a b"]
    assert streams("bare")[0] == ["python"]
    assert streams("--no-python", "printenv", "RANK")[0] == ["0"]
    assert streams("--", shutil.which("printenv"), "WORLD_SIZE")[0] == ["1"]


def test_the_console_shows_what_the_flags_say_and_the_logs_hold_all(folder):
    program = ["--nproc=2", "sh", "-c", "echo OUT$RANK; echo ERR$RANK >&2"]
    assert streams(*program) == (["OUT0", "OUT1"], ["ERR0", "ERR1"])
    assert streams("-t3", *program) == (
        ["[default0]:OUT0", "[default1]:OUT1"],
        ["[default0]:ERR0", "[default1]:ERR1"],
    )
    assert streams("--log-dir=a", "--local-ranks-filter=1", *program) == (["OUT1"], ["ERR1"])
    assert streams("--log-dir=job", "-r", "0:1,1:3", *program) == ([], ["ERR0"])
    assert {"OUT1", "ERR1"} <= set((folder / "job/logs/rank-1.log").read_text().splitlines())
    assert status()["state"] == "succeeded"


def test_much_output_arrives_whole(folder):
    lines = streams("--nproc=2", "-t1", "--log_dir=job", "sh", "-c", "seq 100000; printf last$RANK")[0]
    assert lines == sorted(
        f"[default{rank}]:{text}" for rank in range(2) for text in [*range(1, 100001), f"last{rank}"]
    )
    assert "\n99999\n100000\nlast1" in (folder / "job/logs/rank-1.log").read_text()


def test_lines_that_are_written_in_pieces_do_not_mix():
    script = """touch ready-$RANK; until [ -e ready-$((1 - RANK)) ]; do sleep 0.01; done
        for i in $(seq 200); do printf a; sleep 0.001; echo b; done"""
    # A rank that is kept off the processor in the middle of a line may lose a few.
    assert streams("--nproc=2", "sh", "-c", script)[0].count("ab") > 350


def test_the_start_of_a_line_is_not_held_for_ever(folder):
    with running_script(folder, "printf waiting; touch ready-$RANK; exec sleep 1000"):
        log = folder / "job/logs/rank-1.log"
        wait_for(lambda: log.exists() and log.read_text().endswith("waiting"), "the text")


def test_a_failure_restarts_all_ranks_until_the_limit(folder):
    script = """
        touch ran-$RANK-$TORCHELASTIC_RESTART_COUNT
        [ $RANK = 1 ] || exec sleep 1000
        until [ -e ran-0-$TORCHELASTIC_RESTART_COUNT ]; do sleep 0.05; done
        echo the reason >&2; exit 7"""
    console = shardrun("run", "--nproc=2", "--max-restarts=2", "--log_dir=job", "sh", "-c", script, expect=1)
    assert len(list(folder.glob("ran-*"))) == 6
    last = console.splitlines()[-1]
    assert "rank 1" in last and "code 7" in last and "the reason" in console
    assert json.loads((folder / "job/failure.json").read_text())["rank"] == 1
    assert (status()["state"], status()["restarts"]) == ("failed", 2)


def test_a_rank_may_finish_long_before_the_others():
    shardrun("run", "--nproc=2", "--heartbeat_timeout=1", "sh", "-c", "sleep $((RANK * 3))")


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "QUIT", "USR1", "USR2"])
def test_a_signal_reaches_every_rank(folder, name):
    script = f"trap 'touch got-$RANK; exit 0' {name}; touch ready-$RANK; while :; do sleep 0.1; done"
    with running_script(folder, script) as process:
        process.send_signal(signal.Signals[f"SIG{name}"])
        assert process.wait(DEADLINE) == 75
    assert len(list(folder.glob("got-*"))) == 2


def test_signals_to_handle_adds_signals(folder, capfd):
    script = "trap 'touch got-$RANK; exit 0' WINCH; touch ready-$RANK; while :; do sleep 0.1; done"
    with running_script(folder, script, "--signals-to-handle=SIGTERM, SIGWINCH,SIGKILL,SIGNO") as process:
        process.send_signal(signal.SIGWINCH)
        assert process.wait(DEADLINE) == 75
    assert len(list(folder.glob("got-*"))) == 2
    assert "ignored: SIGKILL in --signals_to_handle, SIGNO in" in capfd.readouterr().err


def test_sigterm_is_passed_on_after_a_warning(folder):
    script = """trap 'touch warned-$RANK' USR1; trap 'touch got-$RANK; exit' TERM
        touch ready-$RANK; while :; do sleep 0.1; done"""
    with running_script(folder, script, "--shutdown_timeout=1000") as process:
        process.send_signal(signal.SIGUSR1)
        wait_for(lambda: len(list(folder.glob("warned-*"))) == 2, "the warning")
        process.terminate()
        assert process.wait(DEADLINE) == 75
    assert len(list(folder.glob("got-*"))) == 2


def test_a_program_saves_though_the_script_around_it_has_died(folder):
    program = "trap 'sleep 0.5; touch saved-$RANK; exit' TERM; touch ready-$RANK; while :; do sleep 0.1; done"
    (folder / "program.sh").write_text(program)
    with running_script(folder, "sh program.sh; echo never", "--shutdown_timeout=1000") as process:
        process.terminate()
        assert process.wait(DEADLINE) == 75
    assert len(list(folder.glob("saved-*"))) == 2


def test_torchruns_variable_sets_the_shutdown_timeout():
    env = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "soon"}
    assert "TORCH_ELASTIC_SHUTDOWN_TIMEOUT is 'soon'" in shardrun("run", "true", env=env, expect=2)
    shardrun("run", "--shutdown_timeout=1", "true", env=env)


@pytest.mark.parametrize(
    ("flags", "logs"), [(["--nnodes=1"], "shardrun-7.0"), (["--standalone", "--log_dir=job"], "job")]
)
def test_slurms_tasks_that_are_jobs_of_their_own_have_folders_of_their_own(folder, flags, logs):
    step = {"JOB_ID": 7, "STEP_ID": 0, "STEP_NODELIST": "n[1-2]", "STEP_TASKS_PER_NODE": "1(x2)"}
    script = "touch ready-$SLURM_PROCID; until [ -e ready-0 -a -e ready-1 ]; do sleep 0.02; done"
    tasks = []
    for task in range(2):
        own = {
            f"SLURM_{name}": str(value) for name, value in (step | {"PROCID": task, "NODEID": task}).items()
        }
        line = command("run", *flags, "timeout", DEADLINE, "sh", "-c", script)
        tasks.append(subprocess.Popen(line, env=os.environ | own))
    assert [task.wait() for task in tasks] == [0, 0]
    assert all("succeeded" in shardrun("status", f"{logs}/task-{task}") for task in range(2))


def test_stop_kills_a_program_that_ignores_it(folder):
    script = "trap '' TERM; touch ready-$RANK; exec sleep 1000"
    with running_script(folder, script, "--shutdown_timeout=0.5") as process:
        wait_for(lambda: status()["state"] == "running", "the job to run")
        pids = [worker["pid"] for worker in status()["workers"]]
        assert len(pids) == 2 and all(map(is_alive, pids))
        shardrun("stop", "job")
        assert process.wait(DEADLINE) == 75
    assert not any(map(is_alive, pids))


def test_nothing_outlives_a_killed_launcher(folder):
    with running_script(folder, "sleep 1000 & echo $! >child-$RANK; touch ready-$RANK; wait"):
        pids = [int(file.read_text()) for file in folder.glob("child-*")]
    wait_for(lambda: not any(map(is_alive, pids)), "the program's children to go")


def test_nothing_outlives_a_launcher_that_is_killed_as_it_starts_the_program(folder):
    # On one core, the program mostly runs before the launcher goes on.
    core = {"preexec_fn": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])}
    for _ in range(5):
        script = "echo $$ >program; kill -KILL $PPID; exec sleep 1000"
        shardrun("run", "--log_dir=job", "sh", "-c", script, expect=-signal.SIGKILL, **core)
        wait_for(lambda: not is_alive(int((folder / "program").read_text())), "the program to go")


def test_a_program_that_the_kernel_refuses_is_named(folder):
    (folder / "foreign").write_bytes(b"\x7fELF for another processor")
    (folder / "foreign").chmod(0o755)
    assert "cannot start ./foreign: Exec format error" in shardrun("run", "./foreign", expect=1)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "no program"),
        ("missing.py", "missing.py does not exist"),
        ("no-such-program", "cannot find the program"),
        ("--no_python report.py", "not executable"),
        ("job.json", "shardrun train job.json"),
        ("--nproc_per_nod3 2 true", "did you mean --nproc_per_node"),
        ("--nproc_per_node 0 true", "from 1 to 4096"),
        ("--nproc_per_node 2 --num_gpus 3 true", "only one of them"),
        ("--master 1 true", "could be any of"),
        ("--max_restarts", "needs a value"),
        ("--nnodes 3:2 true", "MIN:MAX"),
        ("--nnodes 2 --node_rank 2 true", "--node_rank is '2'"),
        ("--nnodes 2 --rdzv_backend etcd true", "static or c10d"),
        ("--rdzv_conf is_host=maybe true", "must be true or false"),
        ("--rdzv_conf timeout true", "key=value"),
        ("--rdzv_conf timeout=soon --ssh_port 70000 true", "2 problems"),
        ("--nnodes 2 --num_nodes 3 true", "only one of them"),
        ("--enable_each_rank_log other true", "only one of them"),
        ("--hostfile hosts --agents a true", "keep one"),
        ("--num_nodes 2 true", "give a --hostfile"),
        ("--standalone --agents a true", "for this node alone"),
        ("--tee 4 true", "--tee is '4'"),
        ("-m --no-python report", "not both"),
        ("--hostfile missing true", "cannot open"),
        ("--include elsewhere true", "not among the job's hosts"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(folder, line, words):
    assert words in shardrun("run", "--log_dir=job", *line.split(), expect=2)
    assert os.listdir(folder) == ["report.py"]


@pytest.mark.parametrize(
    ("shell", "script"),
    [
        ("bash", 'COMP_WORDS=(shardrun "$@"); COMP_CWORD=$#; _shardrun; echo "${COMPREPLY[@]}"'),
        ("zsh", 'words=(shardrun "$@"); CURRENT=$#words; compadd() { echo "$@"; }; _shardrun'),
    ],
)
def test_completion_offers_commands_and_flags(shell, script):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    setup = "compdef() { :; }\n" + shardrun("completion", shell)

    def offers(*words):
        return subprocess.check_output([shell, "-c", setup + script, shell, *words], text=True).split()

    assert {"status", "stop"} <= set(offers("st"))
    assert "--learning_rate" in offers("train", "--lea")
    assert {"--world_size", "--weight_decay"} <= set(offers("plan", "--w"))
    assert "--nproc_per_node" in offers("run", "--np")
    assert "--watch" in offers("status", "out", "--")
