"""Jobs on several nodes, all on this host's loopback interface. Most workers are fakes."""

import os
import re
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.jobs import DEADLINE, ROOT, Job, command, shardrun, wait_for
from support.running import ENDLESS, RunningJob, failure, fake_worker, is_alive

SLOWLY = {"FAKE_STEP_SECONDS": 0.1}


@dataclass
class Started:
    process: subprocess.Popen
    log: Path

    def says(self, words):
        wait_for(lambda: words in self.log.read_text() or self.process.poll() is not None, repr(words))
        assert words in self.log.read_text()

    def ends_with(self, code):
        assert self.process.wait(DEADLINE) == code, self.log.read_text()
        return self.log.read_text()


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a command. The first one's console is console.txt."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    started = []

    def start(*words, env=None, program=None):
        log = tmp_path / f"console{len(started) or ''}.txt"
        with log.open("w") as output:
            process = subprocess.Popen(
                [program or command()[0], *map(str, words)],
                env=os.environ | (env or {}),
                stdout=output,
                stderr=output,
                cwd=tmp_path,
            )
        stack.callback(process.wait)
        stack.callback(process.kill)
        started.append(Started(process, log))
        return started[-1]

    with ExitStack() as stack:
        yield start


@pytest.fixture
def node(start):
    def node(job, rank, *flags, **options):
        return start("train", job.file, "--master_addr=127.0.0.1", f"--node_rank={rank}", *flags, **options)

    return node


def endless_job(folder, **keys):
    return Job(folder, nproc_per_node=1, max_steps=ENDLESS, save_steps=ENDLESS, **keys)


def steps_on(run, workers):
    """Waits until that many workers have finished a step together."""
    status = run.until(lambda now: now["state"] == "running" and len(now["workers"]) == workers, workers)
    return run.until(lambda now: now["step"] > status["step"], "another step")


def test_unequal_nodes_join_in_any_order_and_all_report_the_end(tmp_path, node):
    job = Job(tmp_path, nnodes=2)
    second = node(job, 1, "--nproc_per_node=3", "--local_addr=127.0.0.2", env=fake_worker())
    first = node(job, 0, env=fake_worker())
    assert "5 workers on 2 nodes" in first.ends_with(0)
    assert all(words in second.ends_with(0) for words in ("ranks 2-4 of 5", "finished 6 steps"))
    assert job.metrics("step") == list(range(1, 7))
    assert "[rank 4] finished" in shardrun("logs", job.output)


def test_with_an_endpoint_one_node_comes_forward(tmp_path, start):
    job = Job(tmp_path, nnodes=3, nproc_per_node=1, rdzv_endpoint="127.0.0.1")
    nodes = [start("train", job.file, env=fake_worker()) for _ in range(3)]
    assert sum("3 workers on 3 nodes" in node.ends_with(0) for node in nodes) == 1


def test_a_remote_fault_restarts_every_node_and_a_remote_signal_stops_them(tmp_path, node):
    job = endless_job(tmp_path, nnodes=2)
    env = fake_worker(SHARDRUN_INJECT="segfault:rank=1,step=2,generation=0", **SLOWLY)
    nodes = [node(job, rank, env=env) for rank in range(2)]
    status = RunningJob(job, nodes[0].process).until_step(3, restarts=1)
    assert [(fault["kind"], fault["rank"]) for fault in status["faults"]] == [("crash", 1)]
    nodes[1].process.terminate()
    assert all(f"checkpoint-{job.metrics('step')[-1]}" in text for text in [n.ends_with(75) for n in nodes])


def test_nodes_come_and_go_and_the_losses_are_those_of_one_node(tmp_path, node):
    keys = {"nproc_per_node": 1, "zero_stage": 3, "lr_scheduler_type": "constant", "learning_rate": 1e-3}
    job = Job(tmp_path, nnodes="1:3", last_call_timeout=0, max_steps=ENDLESS, save_steps=4, **keys)
    job.update(gradient_accumulation_steps=3, collectives="gloo", max_restarts=0)
    env = {"SHARDRUN_INJECT": "slow:rank=0,phase=optimizer,seconds=0.2", "OMP_NUM_THREADS": "1"}
    nodes = [node(job, 0, env=env)]
    run = RunningJob(job, nodes[0].process)
    for rank in (1, 2):
        steps_on(run, rank)
        nodes.append(node(job, rank, env=env))
    assert steps_on(run, 3)["faults"] == []

    nodes[1].process.kill()
    status = steps_on(run, 2)
    assert [(fault["kind"], fault["suspects"]) for fault in status["faults"]] == [("lost_node", [1])]

    nodes[2].process.terminate()
    assert "goes on without it" in nodes[2].ends_with(75)
    assert len(steps_on(run, 1)["faults"]) == 1
    shardrun("stop", job.output)
    nodes[0].ends_with(75)

    steps = job.metrics("step")[-1]
    alone = Job(tmp_path / "alone", max_steps=steps, global_batch_size=6, **keys).train()
    for key in ("step", "tokens", "loss", "grad_norm"):
        assert job.metrics(key) == pytest.approx(alone.metrics(key), rel=1e-4), key


def test_a_frozen_agent_is_killed_with_its_workers_and_named(tmp_path, node):
    job = endless_job(tmp_path, nnodes=2, heartbeat_timeout=5)
    nodes = [node(job, rank, env=fake_worker(**SLOWLY)) for rank in range(2)]
    worker = steps_on(RunningJob(job, nodes[0].process), 2)["workers"][1]["pid"]
    nodes[1].process.send_signal(signal.SIGSTOP)
    assert "was lost" in nodes[0].ends_with(1).splitlines()[-1]
    nodes[1].ends_with(-signal.SIGKILL)
    wait_for(lambda: not is_alive(worker), "its worker to go")
    assert (failure(job)["kind"], failure(job)["suspects"]) == ("lost_node", [1])


def test_a_paused_coordinator_takes_the_blame(tmp_path, node):
    job = endless_job(tmp_path, nnodes=2, heartbeat_timeout=4)
    nodes = [node(job, rank, env=fake_worker(**SLOWLY)) for rank in range(2)]
    steps_on(RunningJob(job, nodes[0].process), 2)
    nodes[0].process.send_signal(signal.SIGSTOP)
    nodes[1].ends_with(1)
    nodes[0].process.send_signal(signal.SIGCONT)
    assert "the coordinator was paused" in nodes[0].ends_with(1).splitlines()[-1]
    assert (failure(job)["kind"], failure(job)["host"]) == ("coordinator", None)


@pytest.mark.parametrize("name", ["SIGQUIT", "SIGUSR2"])
def test_any_ordinary_signal_to_another_node_saves(tmp_path, node, name):
    job = endless_job(tmp_path, nnodes=2)
    nodes = [node(job, rank, env=fake_worker(**SLOWLY)) for rank in range(2)]
    steps_on(RunningJob(job, nodes[0].process), 2)
    nodes[1].process.send_signal(signal.Signals[name])
    assert all("continue from checkpoint" in node.ends_with(75) for node in nodes)


def test_is_host_says_which_node_coordinates(start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line = ["run", "--nnodes=2", "--rdzv_backend=c10d", f"--rdzv_endpoint=127.0.0.1:{port}"]
    program = ["sh", "-c", "echo rank $RANK"]
    guest = start(*line, "--rdzv_conf=is_host=0", *program)
    guest.says("waiting for the coordinator")
    host = start(*line, "--rdzv_conf=is_host=1,read_timeout=9", *program)
    assert all(words in host.ends_with(0) for words in ("rank 0", "ignored: read_timeout in --rdzv_conf"))
    assert "rank 1" in guest.ends_with(0)


def test_nodes_end_with_their_coordinator(tmp_path, node):
    job = endless_job(tmp_path, nnodes=2)
    nodes = [node(job, rank, env=fake_worker(**SLOWLY)) for rank in range(2)]
    workers = steps_on(RunningJob(job, nodes[0].process), 2)["workers"]
    nodes[0].process.kill()
    assert "lost the coordinator" in nodes[1].ends_with(1)
    wait_for(lambda: not any(is_alive(worker["pid"]) for worker in workers), "the workers to go")

    # The contact that it left behind leads nowhere.
    again = [node(job, rank, "--max_steps=2", env=fake_worker()) for rank in (1, 0)]
    assert all("finished" in node.ends_with(0) for node in again)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--train_file=missing.csv", "missing.csv, which does not exist"),
        ("--model_name_or_path=./missing", "missing does not exist"),
        ("--device=cuda", "has no usable GPU"),
    ],
)
def test_a_node_that_cannot_start_tells_the_coordinator(tmp_path, node, flag, words):
    job = Job(tmp_path, nnodes=2)
    first = node(job, 0, env=fake_worker())
    wait_for((job.output / ".shardrun/contact").exists, "the coordinator")
    assert words in node(job, 1, flag, env=fake_worker(CUDA_VISIBLE_DEVICES="")).ends_with(2)
    assert re.search(f"cannot take part: .*{words}", first.ends_with(2).splitlines()[-1])
    assert not job.output.exists()


def test_another_version_is_named(tmp_path, node):
    version = shardrun("--version").split()[1]
    other = re.sub(r"\d", "9", version)
    program = Path(shutil.copy(command()[0], tmp_path))
    program.write_bytes(program.read_bytes().replace(version.encode() + b"\0", other.encode() + b"\0"))
    job = Job(tmp_path, nnodes=2)
    nodes = [node(job, 0, env=fake_worker()), node(job, 1, env=fake_worker(), program=program)]
    assert all(f"version {other}, but the coordinator has {version}" in n.ends_with(2) for n in nodes)


def test_workers_divide_the_cores_of_the_affinity(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        pytest.skip("needs two cores")
    for cores, workers, threads in [(2, 1, 2), (2, 2, 1), (1, 1, 1)]:
        job = Job(tmp_path, nproc_per_node=workers, max_steps=1)
        job.train(env=fake_worker(), preexec_fn=lambda cores=cores: os.sched_setaffinity(0, cpus[:cores]))
        assert f"fake worker with {threads} threads" in job.console


def test_a_program_reads_the_launchers_input():
    assert "HELLO" in shardrun("run", "tr", "a-z", "A-Z", input="hello\n")


# ---- Standing agents


@pytest.fixture
def agent(start):
    def agent(address="127.0.0.1:0"):
        daemon = start("agent", "--listen", address, env=fake_worker(**SLOWLY))
        daemon.says("listening at")
        daemon.address = daemon.log.read_text().split()[2]
        return daemon

    return agent


def test_standing_agents_serve_job_after_job(tmp_path, agent):
    agents = ",".join(agent().address for _ in range(2))
    job = Job(tmp_path / "job", agents=agents.split(","), max_steps=2).train()
    assert "4 workers on 2 nodes" in job.console and "coordinator at 127.0.0.1:" in job.console

    script = 'echo "rank $RANK in $PWD has ${NCCL_NOTE-nothing}"'
    run = ["run", "--agents", agents, "--nproc_per_node=1", "sh", "-c"]
    assert f"rank 1 in {job.folder} has a b" in shardrun(
        *run, script, cwd=job.folder, env={"NCCL_NOTE": "a b"}
    )
    assert "exited with code 3" in shardrun(*run, "exit 3", expect=1)
    assert "has nothing" in shardrun(*run, script)


def test_deepspeed_env_is_expanded_on_the_node_as_its_shell_would(tmp_path, start):
    own = {"PLACE": "/on the node", "LIST": "a"}
    daemon = start("agent", "--listen", "127.0.0.1:0", env=own)
    daemon.says("listening at")
    lines = [
        "LIST=b:$LIST",
        "A=${PLACE}/*  $LIST",
        "B=${UNSET:-usual}",
        "C=$UNSET",
        r"D=\$5 ~",
        "E=${LIST:+$LIST:}c",
    ]
    script = 'echo "got $LIST|$A|$B|$C|$D|$E|$F|$G"'
    (tmp_path / ".deepspeed_env").write_text("\n".join([*lines, "F='$LIST'", 'G={"a": "$LIST"}']))
    # DeepSpeed puts each value in double quotes, in a command for the node's shell.
    exports = "".join('export {}="{}"; '.format(*line.split("=", 1)) for line in lines)
    wanted = subprocess.check_output(["bash", "-c", exports + script], env=os.environ | own, text=True)
    address = daemon.log.read_text().split()[2]
    console = shardrun("run", "--agents", address, "sh", "-c", script, cwd=tmp_path, env={"LIST": "here"})
    assert wanted.removesuffix("|\n") + '$LIST|{"a": "b:a"}\n' in console


def test_an_agent_starts_nothing_for_a_caller_without_its_secret(tmp_path, agent):
    daemon = agent()
    run = ["run", "--agents", daemon.address, "touch", tmp_path / "started"]
    assert "has another secret" in shardrun(*run, expect=2, env={"SHARDRUN_SECRET": "0123456789abcdef"})

    # These take the agent's certificate on trust, and so get as far as the call.
    call = ["grpcurl", "-insecure", "-import-path", ROOT / "proto", "-proto", "shardrun/v1/agents.proto"]
    secret = (tmp_path / "config/shardrun/secret").read_text().strip()
    for header in ([], ["-H", "authorization: Bearer wrong"]):
        words = [*call, *header, "-d", "{}", daemon.address, "shardrun.v1.Daemon/Serve"]
        assert (
            "Unauthenticated"
            in subprocess.run(words, capture_output=True, text=True, timeout=DEADLINE).stderr
        )
    assert "serving" not in daemon.log.read_text() and not (tmp_path / "started").exists()

    shardrun(*run, env={"SHARDRUN_SECRET": secret})
    assert (tmp_path / "started").exists()


def test_an_agent_that_is_restarted_leaves_an_elastic_job_and_comes_back(tmp_path, start, agent):
    daemons = [agent(), agent()]
    job = endless_job(tmp_path / "job", agents=[daemon.address for daemon in daemons], nnodes="1:2")
    launcher = start("train", job.file)
    run = RunningJob(job, launcher.process)
    (job.folder / "console.txt").symlink_to(launcher.log)
    steps_on(run, 2)
    other = start("run", "--agents", daemons[0].address, "true")

    daemons[1].process.terminate()
    daemons[1].ends_with(0)
    steps_on(run, 1)
    agent(daemons[1].address)
    status = steps_on(run, 2)
    assert status["faults"] == []
    assert "busy with another job" in other.ends_with(2)

    launcher.process.kill()
    wait_for(lambda: not any(is_alive(worker["pid"]) for worker in status["workers"]), "the workers to go")
    assert job.metrics("step") == list(range(1, len(job.metrics()) + 1))
    shardrun("run", "--agents", daemons[0].address, "true")


def test_systemd_accepts_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    unit = tmp_path / "shardrun-agent@root.service"
    text = (ROOT / "configs/systemd/shardrun-agent@.service").read_text()
    unit.write_text(text.replace("/usr/local/bin/shardrun", command()[0]))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr
