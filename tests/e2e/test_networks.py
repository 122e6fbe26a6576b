"""The same command on hosts of their own, with networks and folders that are not what they seem."""

import re
from contextlib import contextmanager

import pytest
from support.hosts import network
from support.jobs import DEADLINE, Job, command, wait_for
from support.running import fake_worker

NODES = ["n1", "n2", "n3"]


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    """Each node also has an interface that leads nowhere, with the same address on all, as Docker's has."""
    with network(tmp_path_factory.mktemp("networks"), NODES) as net:
        for node in net.nodes.values():
            node.environment |= fake_worker(XDG_CONFIG_HOME=net.folder)
            steps = [
                "link add docker0 type bridge",
                "address add 172.17.0.1/16 dev docker0",
                "link set docker0 up",
            ]
            node.run("sh", "-ec", "\n".join(f"ip {step}" for step in steps))
        yield net


class Launch:
    """One command on each of the first `count` nodes."""

    def __init__(self, net, folder, name, *words, count=3, **options):
        self.logs = [folder / f"{node}.txt" for node in NODES[:count]]
        self.processes = [
            net.nodes[log.stem].start(
                *command(name, "--master_addr=n1", f"--node_rank={rank}", *words),
                log=log,
                cwd=folder,
                **options,
            )
            for rank, log in enumerate(self.logs)
        ]

    def ends_with(self, *codes):
        """Returns each node's last line."""
        found = tuple(process.wait(DEADLINE) for process in self.processes)
        assert found == codes, [log.read_text() for log in self.logs]
        return [log.read_text().splitlines()[-1] for log in self.logs]


def names_pair(line, one, other):
    """Both directions fail, and the nodes' order of arrival decides which is told."""
    return re.search(f"{one} cannot reach {other}|{other} cannot reach {one}", line)


@contextmanager
def hidden(node, folder):
    """The node has an empty folder of its own there."""
    folder.mkdir(exist_ok=True)
    node.run("mount", "-t", "tmpfs", "none", folder)
    try:
        yield
    finally:
        node.run("umount", folder)


def test_each_node_advertises_the_interface_that_reaches_the_coordinator(net, tmp_path):
    script = 'echo $MASTER_ADDR $GLOO_SOCKET_IFNAME $NCCL_SOCKET_IFNAME > "rank-$RANK"'
    Launch(net, tmp_path, "run", "--nnodes=3", "sh", "-c", script).ends_with(0, 0, 0)
    for rank in range(3):
        assert (tmp_path / f"rank-{rank}").read_text().split() == [net.nodes["n1"].address, "eth0", "=eth0"]


def test_an_address_that_leads_to_another_host_is_named(net, tmp_path):
    job = Job(tmp_path, nnodes=2)
    launch = Launch(net, tmp_path, "train", job.file, count=2, env={"GLOO_SOCKET_IFNAME": "docker0"})
    assert all(names_pair(line, "n1", "n2") and " at 172.17.0.1:" in line for line in launch.ends_with(2, 2))


def test_a_pair_that_cannot_talk_is_named(net, tmp_path):
    route = ["blackhole", net.nodes["n3"].address]
    net.nodes["n2"].run("ip", "route", "add", *route)
    try:
        lines = Launch(net, tmp_path, "train", Job(tmp_path, nnodes=3).file).ends_with(2, 2, 2)
    finally:
        net.nodes["n2"].run("ip", "route", "delete", *route)
    assert all(names_pair(line, "n2", "n3") and "n1" not in line for line in lines)


def test_an_output_folder_that_a_node_does_not_see_is_named(net, tmp_path):
    job = Job(tmp_path, nnodes=2, output_dir=tmp_path / "scratch/out")
    with hidden(net.nodes["n2"], tmp_path / "scratch"):
        lines = Launch(net, tmp_path, "train", job.file, count=2).ends_with(2, 2)
    assert all(f"n2 does not see the coordinator's output_dir, {job.output}" in line for line in lines)
    assert not job.output.exists()


def test_a_file_that_a_node_does_not_see_is_named(net, tmp_path):
    job = Job(tmp_path, nnodes=2)
    with hidden(net.nodes["n2"], tmp_path / "model"):
        (tmp_path / "model/inner").mkdir()
        # The node's own command line names a folder that it does have.
        first = net.nodes["n1"].start(
            *command("train", job.file, "--node_rank=0", "--model_name_or_path", tmp_path / "model/inner"),
            log=tmp_path / "n1.txt",
        )
        text = net.nodes["n2"].run(*command("train", job.file, "--node_rank=1"), expect=2)
    assert first.wait(DEADLINE) == 2
    assert f"n2 cannot read {tmp_path}/model/inner: No such file" in text


def test_a_node_with_another_secret_stays_out(net, tmp_path):
    def line(rank):
        return command(
            "run", "--nnodes=2", "--master_addr=n1", f"--node_rank={rank}", "touch", tmp_path / "ran"
        )

    first = net.nodes["n1"].start(*line(0), log=tmp_path / "n1.txt")
    text = net.nodes["n2"].run(*line(1), env={"SHARDRUN_SECRET": "0123456789abcdef"}, expect=2)
    assert "secret" in text.splitlines()[-1] and not (tmp_path / "ran").exists()
    net.nodes["n3"].run(*line(1))
    assert first.wait(DEADLINE) == 0


def test_a_cut_off_node_has_stopped_writing_before_the_others_go_on(net, tmp_path):
    # It ignores being asked to end, and needs no network for its work.
    script = """
        [ "$(hostname)" = n2 ] && trap '' TERM
        until [ -e enough ]; do echo "$(hostname)/$WORLD_SIZE" >> trace; sleep 0.1; done
    """
    trace = tmp_path / "trace"
    trace.touch()
    launch = Launch(
        net, tmp_path, "run", "--nnodes=2:3", "--rdzv_conf=last_call_timeout=300", "sh", "-c", script
    )
    wait_for(lambda: "n2/3" in trace.read_text(), "the program to start")
    with net.cut_off("n2"):
        wait_for(lambda: trace.read_text().count("n3/2") > 5, "the others to go on")
        (tmp_path / "enough").touch()
        lines = launch.ends_with(0, 1, 0)
    sizes = [line[-1] for line in trace.read_text().split()]
    assert sizes == sorted(sizes, reverse=True)
    assert "n2 lost the coordinator" in lines[1]
    assert "the node n2 (rank 1) was lost" in launch.logs[0].read_text()
