"""Jobs started over a real sshd on three hosts of their own, from a fourth."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from support.hosts import network, start_sshd
from support.jobs import DEADLINE, Job, command, wait_for

NODES = ["n1", "n2", "n3"]
AWKWARD = "a b 'c' \"d\" $HOME $(id) `id` \\ ;*\nsecond line"


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with network(tmp_path_factory.mktemp("ssh"), NODES) as net:
        settings = start_sshd(net)
        (net.folder / "hostfile").write_text("".join(f"{name} slots=2\n" for name in NODES))
        net.flags = [f"--hostfile={net.folder / 'hostfile'}", f"--launcher_args=-F {settings}"]
        yield net


def ours_on(host):
    return host.processes("shardrun") | host.processes("shardrun-worker")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The job on one node, which the others must match."""
    return Job(tmp_path_factory.mktemp("alone"), nproc_per_node=1, global_batch_size=12, max_steps=12).train()


def like(alone, folder, **keys):
    return Job(folder, **alone.keys | {"output_dir": folder / "out", "zero_stage": 3} | keys)


def test_a_job_on_three_hosts_matches_one_on_a_single_node(net, alone, tmp_path):
    job = like(alone, tmp_path, heartbeat_timeout=60)
    net.login.run(*command("train", job.file), *net.flags)
    assert [worker["host"] for worker in job.status()["workers"]] == NODES
    assert job.metrics("loss") == pytest.approx(alone.metrics("loss"), rel=1e-5)
    assert job.metrics("grad_norm") == pytest.approx(alone.metrics("grad_norm"), rel=1e-4)


def test_a_host_that_is_cut_off_is_named_and_left_behind(net, alone, tmp_path):
    job = like(alone, tmp_path, nnodes="2:3", save_steps=2, last_call_timeout=60)
    slowly = {"SHARDRUN_INJECT": "slow:rank=0,phase=optimizer,seconds=0.5"}
    console = tmp_path / "console.txt"
    process = net.login.start(*command("train", job.file), *net.flags, env=slowly, log=console)
    wait_for(lambda: process.poll() is not None or len(job.metrics()) >= 3, "step 3")
    assert len(ours_on(net.nodes["n2"])) == 2, console.read_text()

    with net.cut_off("n2") as node:
        # The node still sees the folder, so its processes must be gone before the others write there again.
        wait_for(lambda: process.poll() is not None or "going on" in console.read_text(), "the restart")
        assert not ours_on(node), console.read_text()
        assert process.wait(DEADLINE) == 0, console.read_text()

    status = job.status()
    assert [worker["host"] for worker in status["workers"]] == ["n1", "n3"]
    assert [fault["host"] for fault in status["faults"]] == ["n2"]
    assert status["faults"][0]["cause"] in console.read_text()
    assert job.metrics("step") == list(range(1, 13))
    assert job.metrics("loss") == pytest.approx(alone.metrics("loss"), rel=1e-5)


def test_paths_arguments_and_variables_stay_text(net, tmp_path):
    folder = tmp_path / AWKWARD
    folder.mkdir()
    program = shutil.copy(command()[0], folder)
    (folder / ".deepspeed_env").write_text("FROM_FILE=a $HOSTNAME c\nNCCL_DEBUG=INFO\n")
    (folder / "activate").write_text("export FROM_SCRIPT=yes\n")
    (folder / "report.py").write_text(
        "import json, os, socket, sys\n"
        "with open(os.environ['RANK'] + '.json', 'w') as file:\n"
        "    json.dump([socket.gethostname(), sys.argv[1:], dict(os.environ)], file)\n"
    )
    flags = [*net.flags, "--exclude=n1@n2:0", "--venv_script=activate"]
    given = {
        "NCCL_NOTE": AWKWARD,
        "NCCL_DEBUG": "WARN",
        "PRIVATE": "1",
        "PYTHON_EXEC": shutil.which("python"),
    }
    net.login.run(program, "run", *flags, "report.py", AWKWARD, "", cwd=folder, env=given)

    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]
    assert [host for host, _, _ in reports] == ["n2", "n3", "n3"]
    for local_rank, (host, arguments, environment) in zip((0, 0, 1), reports, strict=True):
        assert arguments == [f"--local_rank={local_rank}", AWKWARD, ""]
        names = ("NCCL_NOTE", "NCCL_DEBUG", "FROM_FILE", "FROM_SCRIPT", "PRIVATE", "GLOO_SOCKET_IFNAME")
        wanted = [AWKWARD, "INFO", f"a {host} c", "yes", None, "eth0"]
        assert [environment.get(name) for name in names] == wanted
        assert environment["MASTER_ADDR"] == net.nodes["n2"].address


def test_an_accelerate_file_starts_its_hosts_and_each_finds_the_facade(net, tmp_path):
    (tmp_path / "accelerate.yaml").write_text(
        "distributed_type: DEEPSPEED\nnum_machines: 2\nnum_processes: 2\ndeepspeed_config:\n"
        f"  deepspeed_hostfile: {net.folder / 'hostfile'}\n  zero_stage: 3\n"
    )
    (tmp_path / "report.py").write_text(
        "import importlib.util, os, socket\n"
        "facade = 'facade' in importlib.util.find_spec('deepspeed').origin\n"
        "print('on', socket.gethostname(), facade, os.environ['ACCELERATE_DEEPSPEED_ZERO_STAGE'])\n"
    )
    line = command("run", "--config_file=accelerate.yaml", net.flags[1], "report.py")
    lines = net.login.run(*line, cwd=tmp_path).splitlines()
    assert sorted(line for line in lines if line.startswith("on ")) == ["on n1 True 3", "on n2 True 3"]


def test_master_addr_may_name_this_host_or_the_first(net):
    for name, expected in (("login", net.nodes["n1"].address), ("n1", "n1")):
        line = [*net.flags, "--include=n1:0@n2:0", f"--master_addr={name}", "printenv", "MASTER_ADDR"]
        assert net.login.run(*command("run", *line)).splitlines().count(expected) == 2


def test_no_secret_is_in_any_arguments_and_nothing_outlives_the_launcher(net, tmp_path):
    line = [*command("run", "--log_dir=job"), *net.flags, "sleep", "1000"]
    launcher = net.nodes["n1"]
    launcher.start(*line, env={"HF_TOKEN": "hf_secret"}, cwd=tmp_path, log=tmp_path / "console.txt")
    wait_for(lambda: sum(len(host.processes("sleep")) for host in net.nodes.values()) == 6, "the program")

    token = (tmp_path / "job/.shardrun/contact").read_text().split()[1]
    found = [host.processes(name) for host in net.nodes.values() for name in ("ssh", "shardrun", "sleep")]
    assert [len(processes) for processes in found] == [2, 1, 2, 0, 1, 2, 0, 1, 2]
    assert token not in str(found) and "hf_secret" not in str(found)
    assert "HF_TOKEN=hf_secret" in Path(f"/proc/{min(found[-1])}/environ").read_text()

    os.kill(min(launcher.processes("shardrun")), signal.SIGKILL)
    for host in net.nodes.values():
        wait_for(
            lambda host=host: not ours_on(host) | host.processes("sleep") | host.processes("ssh"), "the end"
        )


def test_without_ssh_each_host_runs_the_command(net, tmp_path):
    line = [
        *command("run", "--no_ssh", "--include=n1:0@n3"),
        net.flags[0],
        "sh",
        "-c",
        "touch $(hostname)-$RANK",
    ]
    started = [net.nodes[name].start(*line, cwd=tmp_path, log=tmp_path / name) for name in ("n1", "n3")]
    assert [process.wait(DEADLINE) for process in started] == [0, 0]
    assert sorted(path.name for path in tmp_path.glob("*-*")) == ["n1-0", "n3-1", "n3-2"]


@pytest.mark.parametrize(
    "flags", ["--master_addr=n1 --node_rank={}", "--rdzv_backend=c10d --rdzv_endpoint=n1"]
)
def test_torchruns_command_on_each_host(net, tmp_path, flags):
    program = ["--nnodes=2", "sh", "-c", "touch $RANK-of-$WORLD_SIZE"]
    started = [
        net.nodes[name].start(
            *command("run", *flags.format(rank).split(), *program), cwd=tmp_path, log=tmp_path / name
        )
        for rank, name in enumerate(NODES[:2])
    ]
    assert [process.wait(DEADLINE) for process in started] == [0, 0]
    assert sorted(path.name for path in tmp_path.glob("*-*")) == ["0-of-2", "1-of-2"]


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--ssh_port=23", "Connection refused"),
        ("--launcher_args=-F {0}/ssh/client -o PubkeyAuthentication=no", "Permission denied"),
        ("--launcher_args=-F {0}/ssh/client -o UserKnownHostsFile=/dev/null", "Host key verification failed"),
        ("--venv_script={0}/missing", "No such file"),
    ],
)
def test_what_ssh_says_is_reported_with_the_host(net, flag, words):
    text = net.login.run(
        *command("run", *net.flags, "--include=n2", flag.format(net.folder), "true"), expect=2
    )
    assert words in text and "n2" in text.splitlines()[-1]


def test_a_host_that_does_not_answer_is_named(net):
    with net.cut_off("n3"):
        text = net.login.run(*command("run", *net.flags, "true"), expect=2)
    assert "n3" in text.splitlines()[-1] and "n1" not in text.splitlines()[-1]
    wait_for(lambda: not any(map(ours_on, net.nodes.values())), "the other hosts' agents to end")


def test_a_bad_hostfile_is_named(tmp_path):
    (tmp_path / "hosts").write_text("localhost slots=1\nlocalhost\n")
    assert "line 2" in Job(tmp_path, hostfile="hosts").train(expect=2).console
