"""Several hosts on one machine, joined by a network that leads nowhere else.

Each has its own interfaces, name, process table, /run and /dev/shm; all other files are shared.
A host lasts as long as its first process, which reads a pipe from the test. So however the test ends, the
kernel ends all that ran on the host, and removes its interfaces and mounts.
"""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from support.jobs import DEADLINE, wait_for

SYSTEM_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
NAMESPACES = ["--net", "--uts", "--mount", "--pid"]
BOOT = """
set -e
mount --bind "$2" /etc/hosts
mount -t tmpfs none /run
mount -t tmpfs none /dev/shm
hostname "$1"
ip link set lo up
echo up
read -r _
"""


def require(*programs):
    """Returns their paths; skips the test without root or without one of them."""
    if os.geteuid() != 0:
        pytest.skip("needs root, to make network namespaces")
    paths = [shutil.which(program, path=SYSTEM_PATH) for program in programs]
    if missing := [program for program, path in zip(programs, paths, strict=True) if not path]:
        pytest.skip(f"needs {', '.join(missing)}; scripts/install-cluster-tools installs them")
    return paths


class Host:
    def __init__(self, name, address, folder):
        self.name = name
        self.address = address
        self.folder = folder
        self.environment = {"PATH": SYSTEM_PATH, "HOME": str(folder), "XDG_CONFIG_HOME": ""}
        self.started = []
        self.holder = subprocess.Popen(
            [
                "unshare",
                *NAMESPACES,
                "--fork",
                "--mount-proc",
                "bash",
                "-c",
                BOOT,
                "boot",
                name,
                folder / "hosts",
            ],
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if (answer := self.holder.stdout.readline().strip()) != "up":
            self.holder.communicate()
            pytest.skip(f"cannot make namespaces here: {answer}")
        children = subprocess.check_output(["pgrep", "--parent", str(self.holder.pid)])
        self.init = int(children)

    def shut_down(self):
        self.holder.stdin.close()
        for process in [*self.started, self.holder]:
            process.wait(DEADLINE)
        self.holder.stdout.close()

    def _spawn(self, how, command, env=None, cwd=None, **options):
        enter = ["nsenter", f"--target={self.init}", *NAMESPACES, "env", f"--chdir={cwd or self.folder}"]
        environment = os.environ | self.environment | (env or {})
        return how([*enter, *map(str, command)], env=environment, text=True, **options)

    def run(self, *command, expect=0, **options):
        """Runs to the end, and returns stdout and stderr together. `expect=None` takes any exit code."""
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = self._spawn(subprocess.run, command, input="", timeout=DEADLINE, **output, **options)
        assert expect in (None, done.returncode), f"exit code {done.returncode}:\n{done.stdout}"
        return done.stdout

    def start(self, *command, log, **options):
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.started.append(self._spawn(subprocess.Popen, command, **streams, **options))
        return self.started[-1]

    def processes(self, program):
        """The arguments of each living process of that name here, by its number outside the host."""
        found = {}
        ours = os.readlink(f"/proc/{self.init}/ns/pid")
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(entry / "ns/pid") == ours:
                    arguments = (entry / "cmdline").read_text().split("\0")[:-1]
                    if arguments and Path(arguments[0]).name == program:
                        found[int(entry.name)] = arguments
        return found

    def listens(self, port):
        return f":{port:04X} 00000000:0000 0A" in Path(f"/proc/{self.init}/net/tcp").read_text()


class Network:
    """A host named login, which is also the switch, and the nodes."""

    def __init__(self, folder, login, nodes):
        self.folder = folder
        self.login = login
        self.nodes = {node.name: node for node in nodes}
        steps = ["link add lan type bridge", f"address add {login.address}/24 dev lan", "link set lan up"]
        login.run("sh", "-ec", "\n".join(f"ip {step}" for step in steps))
        for node in nodes:
            ends = [
                f"to-{node.name}",
                "netns",
                login.init,
                "type",
                "veth",
                "peer",
                "eth0",
                "netns",
                node.init,
            ]
            subprocess.run(["ip", "link", "add", *map(str, ends)], env=login.environment, check=True)
            login.run("ip", "link", "set", f"to-{node.name}", "master", "lan", "up")
            node.run("sh", "-ec", f"ip address add {node.address}/24 dev eth0; ip link set eth0 up")

    @contextmanager
    def cut_off(self, name):
        """The switch drops the node's packets, and nobody is told."""
        self.login.run("ip", "link", "set", f"to-{name}", "nomaster")
        try:
            yield self.nodes[name]
        finally:
            self.login.run("ip", "link", "set", f"to-{name}", "master", "lan")


@contextmanager
def network(folder, names):
    require("unshare", "nsenter", "ip", "pgrep")
    addresses = {name: f"10.77.0.{number}" for number, name in enumerate(["login", *names], 1)}
    lines = [f"{address} {name}\n" for name, address in addresses.items()]
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))
    with ExitStack() as stack:
        hosts = []
        for name, address in addresses.items():
            hosts.append(Host(name, address, folder))
            stack.callback(hosts[-1].shut_down)
        yield Network(folder, hosts[0], hosts[1:])


def start_sshd(net):
    """Starts a server on each node, with keys and a home of its own. Returns the client's settings file."""
    sshd, keygen, _ = require("sshd", "ssh-keygen", "ssh")
    folder = net.folder / "ssh"
    folder.mkdir()
    for key in ("host", "user"):
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known_hosts").write_text(f"* {(folder / 'host.pub').read_text()}")
    (folder / "client").write_text(
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known_hosts\nUpdateHostKeys no\nKexAlgorithms curve25519-sha256\n"
    )
    (folder / "server").write_text(
        f"HostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPidFile none\n"
        f"PasswordAuthentication no\nKbdInteractiveAuthentication no\nPermitUserRC no\nSetEnv HOME={folder}\n"
    )
    for node in net.nodes.values():
        node.run("mkdir", "/run/sshd")
        node.start(sshd, "-D", "-e", "-f", folder / "server", log=folder / f"{node.name}.log")
    for node in net.nodes.values():
        wait_for(lambda node=node: node.listens(22), f"sshd on {node.name}")
    return folder / "client"
