"""The coordinator's gRPC API, as grpcurl and the shardrun command see it."""

import base64
import json
import os
import pty
import re
import shutil
import stat
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest
from support.jobs import DEADLINE, ROOT, Job, command, shardrun
from support.running import ENDLESS, endless_fake_job, fake_worker, running

# It is on this host, but is not the address for which TLS is left out.
TLS_HOST = "127.0.0.2"
STORE = "shardrun.v1.Store/Access"


def control_file(job, name):
    return (job.output / ".shardrun" / name).read_text().strip()


def encoded(data):
    return base64.b64encode(data).decode()


def messages_in(text):
    """grpcurl prints one JSON object after another, and only their outermost braces begin a line."""
    return json.loads("[" + text.replace("\n}\n{", "\n},{") + "]")


class Client:
    """grpcurl for one job. It reads the .proto files, so a refusal is that of the call, not of reflection."""

    def __init__(self, run):
        if not shutil.which("grpcurl"):
            pytest.skip("needs grpcurl")
        self.run, self.job = run, run.job
        self.address, self.token, self.read_token = (
            control_file(run.job, name) for name in ("address", "token", "read-token")
        )
        certificate = run.job.output / ".shardrun/certificate.pem"
        self.transport = ["-cacert", certificate] if certificate.exists() else ["-plaintext"]

    def start(self, token, *words, flags=()):
        header = ["-expand-headers", "-H", "authorization: Bearer ${TOKEN}"] if token else []
        return subprocess.Popen(
            ["grpcurl", *self.transport, "-emit-defaults", *header, *flags, self.address, *words],
            env={"PATH": os.environ["PATH"], "TOKEN": token or ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def reflect(self, token, *words):
        return self.start(token, *words).communicate(timeout=DEADLINE)[0]

    def attempt(self, token, method, **request):
        """The name of the status code, and what grpcurl printed."""
        flags = ["-d", "@", "-import-path", ROOT / "proto"]
        for file in ("shardrun/v1/job", "shardrun/v1/control", "shardrun/v1/agents", "grpc/health/v1/health"):
            flags += ["-proto", f"{file}.proto"]
        process = self.start(token, method, flags=flags)
        text = process.communicate(json.dumps(request), timeout=DEADLINE)[0]
        code = re.search(r"Code: (\w+)", text)
        return "OK" if process.returncode == 0 else code[1] if code else "no connection", text

    def call(self, token, method, **request):
        code, text = self.attempt(token, method, **request)
        assert code == "OK", text
        return messages_in(text)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with endless_fake_job(tmp_path_factory.mktemp("plain")) as run:
        yield Client(run)


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    with endless_fake_job(tmp_path_factory.mktemp("tls"), api_address=TLS_HOST) as run:
        yield Client(run)


@pytest.fixture(params=["plain", "tls"])
def client(request):
    return request.getfixturevalue(request.param)


def test_grpcurl_reads_the_status_with_either_token(client):
    for token in (client.token, client.read_token):
        status = json.loads(client.reflect(token, "shardrun.v1.Job/GetStatus"))
        assert status["state"] == "RUNNING"
        assert int(status["step"]) >= 1
        assert [worker["pid"] for worker in status["workers"]] == client.run.worker_pids()
    assert {"shardrun.v1.Job", "grpc.health.v1.Health"} <= set(client.reflect(token, "list").split())
    assert "rpc Check" in client.reflect(token, "describe", "grpc.health.v1.Health")


def test_only_health_needs_no_token(client):
    assert client.call(None, "grpc.health.v1.Health/Check") == [{"status": "SERVING"}]
    assert "Unauthenticated" in client.reflect(None, "list")
    for method in ("GetStatus", "Watch"):
        assert client.attempt(None, f"shardrun.v1.Job/{method}")[0] == "Unauthenticated"


def test_no_other_token_stops_the_job_or_touches_the_store(client, plain, tls):
    kept, new = encoded(b"kept"), encoded(b"new")
    client.call(client.token, STORE, operation="SET", key=kept, value=kept)
    calls = [(f"shardrun.v1.Job/{method}", {}) for method in ("Stop", "Save", "GetLogs")]
    calls += [(f"shardrun.v1.{method}", {}) for method in ("Workers/Attend", "Agents/Attend", "Agents/Renew")]
    calls += [(STORE, {"operation": "SET", "key": new})]
    calls += [(STORE, {"operation": operation, "key": kept}) for operation in ("TRY_GET", "ERASE")]
    for token, refusal in (
        (None, "Unauthenticated"),
        (("1" if client.token[0] == "0" else "0") + client.token[1:], "Unauthenticated"),
        ((tls if client is plain else plain).token, "Unauthenticated"),
        (client.read_token, "PermissionDenied"),
    ):
        for method, request in calls:
            assert client.attempt(token, method, **request)[0] == refusal, method

    assert client.call(client.token, STORE, key=kept) == [{"value": kept}]
    assert client.call(client.token, STORE, key=new) == [{}]
    status = client.run.until_step(client.job.status()["step"] + 2)
    assert not status["stopping"]
    assert status["checkpoint_step"] is None


def test_the_command_says_why_a_token_is_refused(plain, tls):
    def by_address(client, token, name, expect):
        return shardrun(name, client.address, expect=expect, env={"SHARDRUN_TOKEN": token})

    assert by_address(tls, tls.read_token, "status", 0).startswith("running")
    for name in ("stop", "save", "logs"):
        assert "read-only" in by_address(tls, tls.read_token, name, 1)
    assert "another job's" in by_address(plain, tls.token, "stop", 1)
    assert "another job's" in by_address(tls, f"{plain.token}.{plain.token}", "stop", 1)
    assert "is not sent to" in by_address(tls, plain.token, "stop", 2)


def test_the_certificate_has_a_name_for_any_address(tls):
    check = tls.start(tls.token, "shardrun.v1.Job/GetStatus", flags=["-authority", "shardrun"])
    assert json.loads(check.communicate(timeout=DEADLINE)[0])["state"] == "RUNNING"


def test_a_failed_handshake_leaves_the_console_alone(tls):
    mistaken = Client(tls.run)
    mistaken.transport = ["-plaintext", "-connect-timeout", "1"]
    assert mistaken.attempt(None, "grpc.health.v1.Health/Check")[0] == "no connection"
    assert "handshake" not in tls.run.console.lower()


def test_secrets_are_in_private_files_and_nowhere_else(client):
    secrets = [token.partition(".")[0] for token in (client.token, client.read_token)]
    files = [path for path in client.job.folder.rglob("*") if path.is_file() and path.suffix != ".partial"]
    files += [Path(f"/proc/{pid}/cmdline") for pid in (client.run.process.pid, *client.run.worker_pids())]
    holders = [
        file
        for file in files
        if any(secret.encode() in file.read_bytes() for secret in (*secrets, "PRIVATE KEY"))
    ]
    assert {file.name for file in holders} == {"contact", "token", "read-token"}
    assert {stat.S_IMODE(file.stat().st_mode) for file in holders} == {0o600}


def test_messages_and_the_store_have_limits(plain):
    for request, limit in (
        ({"key": encoded(bytes(4097))}, 4096),
        ({"value": encoded(bytes((16 << 20) + 1))}, 16 << 20),
        ({"value": encoded(bytes((32 << 20) + 1))}, 32 << 20),
    ):
        code, text = plain.attempt(plain.token, STORE, operation="SET", **request)
        assert code == "ResourceExhausted"
        assert str(limit) in text


def test_a_watcher_can_go_on_where_it_left_off(plain):
    watch = "shardrun.v1.Job/Watch"
    events = plain.call(plain.read_token, watch, replay_only=True)
    assert [int(event["sequence"]) for event in events] == list(range(1, len(events) + 1))
    assert plain.call(plain.read_token, watch, replay_only=True, after=2)[0] == events[2]
    assert len(plain.call(plain.read_token, watch, replay_only=True, tail=2)) == 2


def test_the_stream_tells_a_jobs_life_and_a_reader_gets_no_logs(tmp_path):
    environment = fake_worker(FAKE_STEP_SECONDS=0.05, SHARDRUN_INJECT="abort:rank=1,generation=0,step=2")
    with running(Job(tmp_path, max_steps=ENDLESS, save_steps=ENDLESS), env=environment) as run:
        run.until_step(3, restarts=1)
        client = Client(run)
        chunks = client.call(client.token, "shardrun.v1.Job/GetLogs", rank=1)
        log = b"".join(base64.b64decode(chunk["text"]) for chunk in chunks)
        assert b"fake worker" in log
        assert (run.job.output / "logs/rank-1.log").read_bytes().startswith(log)
        assert client.attempt(client.token, "shardrun.v1.Job/GetLogs", rank=2)[0] == "NotFound"

        watchers = [
            client.start(token, "shardrun.v1.Job/Watch") for token in (client.token, client.read_token)
        ]
        # Each is connected once it has printed something.
        assert [os.read(watcher.stdout.fileno(), 1) for watcher in watchers] == [b"{", b"{"]
        client.call(client.token, "shardrun.v1.Job/Save")
        saved = run.until(lambda status: status["checkpoint_step"], "a checkpoint")["checkpoint_step"]
        assert client.call(client.token, "shardrun.v1.Job/Stop")[0]["stopping"]
        events, read = (messages_in("{" + watcher.communicate(timeout=DEADLINE)[0]) for watcher in watchers)
        run.ends_with(75)

    def all_of(kind, events=events):
        return [event[kind] for event in events if kind in event]

    assert all_of("state") == ["RUNNING", "RECOVERING", "RUNNING"]
    assert str(saved) in all_of("checkpoint_step")
    assert events[-1]["ended"]["state"] == "STOPPED"
    steps = all_of("step", [event for event in events if event["generation"] == 1])
    assert [step["loss"] for step in steps] == run.job.metrics("loss")
    [fault] = all_of("fault")
    assert (fault["kind"], fault["rank"]) == ("CRASH", 1)
    assert fault["log_tail"]
    assert all_of("fault", read) == read[-1]["ended"]["faults"] == [fault | {"log_tail": ""}]


def test_the_users_certificate_is_served(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    with endless_fake_job(tmp_path, tls_certificate=certificate, tls_key=key) as run:
        client = Client(run)
        client.transport = ["-cacert", certificate]
        assert client.call(client.token, "shardrun.v1.Job/GetStatus")[0]["state"] == "RUNNING"
    refused = Job(tmp_path / "other", tls_certificate=certificate).train(expect=2, env=fake_worker())
    assert "tls_key" in refused.console
    assert not refused.output.exists()


def test_a_terminal_gets_a_live_table_to_the_end(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (20, 70))
    with endless_fake_job(tmp_path) as run:
        run.until_step(10)
        environment = {
            "TERM": "xterm",
            "LC_ALL": "C.UTF-8",
            "SHARDRUN_TOKEN": control_file(run.job, "read-token"),
        }
        arguments = command("status", control_file(run.job, "address"), "--watch")
        with subprocess.Popen(arguments, stdout=theirs, env=os.environ | environment) as watcher:
            os.close(theirs)
            screen = os.read(ours, 1)
            shardrun("stop", run.job.output, "--no-wait")
            with suppress(OSError):
                while block := os.read(ours, 4096):
                    screen += block
    os.close(ours)
    assert watcher.returncode == 0
    *frames, rest = screen.decode().split("\033[J")
    assert frames[-1].startswith(f"\r\033[{frames[-2].count('\n')}A")
    lines = re.sub(r"\033\[\d*[AK]|\r", "", frames[-1]).splitlines()
    assert lines[0].startswith(f"stopped: step {len(run.job.metrics())}/")
    assert re.match(r"loss 1 █[▁-▇]+▁ ", lines[1])
    assert [line.split()[0] for line in lines[-3:]] == ["rank", "0", "1"]
    assert max(map(len, lines)) < 70
    assert not rest


def listening_hosts(pid):
    """The local address of each TCP socket on which the process listens, as /proc spells it."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            sockets.add(os.readlink(descriptor))
    tables = [table.read_text().splitlines()[1:] for table in Path(f"/proc/{pid}/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def test_a_job_on_one_node_listens_on_loopback_only(tmp_path):
    loopback = {"0100007F", "0000000000000000FFFF00000100007F"}
    with running(Job(tmp_path, collectives="gloo", max_steps=ENDLESS)) as run:
        run.until_step(1)
        for pid in (run.process.pid, *run.worker_pids()):
            assert set() < listening_hosts(pid) <= loopback


def test_the_manuals_examples_run(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    [script] = [block for block in blocks if "grpcurl -plaintext" in block]
    with endless_fake_job(tmp_path) as run:
        done = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", script], cwd=tmp_path, capture_output=True, timeout=DEADLINE
        )
        assert done.returncode == 0, done.stderr
        run.ends_with(75)


def test_the_benchmark_hears_every_rank_on_a_connection_of_its_own():
    flags = ["--workers", "24", "--seconds", "0.1", "--queries", "1", "--heartbeat_timeout", "200"]
    printed = subprocess.check_output(
        [sys.executable, ROOT / "scripts/bench/coordinator.py", *flags], timeout=DEADLINE
    )
    figures = json.loads(printed)
    assert figures["ranks_heard"] == 24 < figures["connections"]
