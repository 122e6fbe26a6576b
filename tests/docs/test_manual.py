"""The manual's commands run and print what it says, and its links and paths lead somewhere.

Each `sh` block runs in a scratch copy of the checkout, after the blocks above it on its page. Benchmarks are
never run. A comment on the line before a block changes what happens to it:

    <!-- not run: WHY -->    The block is skipped.
    <!-- exit code: N -->    It must fail with that code.
    <!-- needs: Slurm -->    It runs on a cluster of two nodes, as does a block that `needs: ssh`.
    <!-- file: NAME -->      It is saved under that name, for the commands below it.
    <!-- prints -->          The block before it must print these lines in order. `...` stands for any text.

Tiny models stand in for those of the hub. `<!-- the real model prints -->` is checked only if
SHARDRUN_TEST_REAL_MODELS is set, which takes a download and a minute or two.
"""

import json
import os
import re
import shutil
import socket
import subprocess
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import huggingface_hub
import pytest
from support import chats, models
from support.hosts import Host, network, start_sshd
from support.jobs import DEADLINE, ROOT
from support.slurm import Slurm

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
README = ROOT / "README.md"
TUTORIALS = ROOT / "docs/tutorials"
CHAT_TUTORIAL = TUTORIALS / "teach-a-chat-model.md"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FENCE = re.compile(r"(?:^<!-- ([^\n]*) -->\n)?^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
CLUSTERS = ("Slurm", "ssh")
REMARK = re.compile(
    rf"|(the real model )?prints|not run: .+|exit code: \d+|file: \S+|needs: ({'|'.join(CLUSTERS)})"
)
LANGUAGES = {"sh", "console", "text", "json", "yaml", "python", "cpp", "cmake"}

# The caller has built everything and entered the environment, and is itself scripts/test.
SCRIPTS = {"shardrun": 'exec shardrun "$@"', "env": 'exec "$@"', "build": "", "test": ""}
FOLDERS = "cmake|conda|configs|docs|kernels|launcher|library|proto|python|runtime|scripts|tests|worker"
PATH = re.compile(rf"(?<![\w/.-])(?:{FOLDERS})/[\w@/.{{*-]*")


@dataclass
class Block:
    remark: str
    language: str
    text: str
    prints: str = ""

    @property
    def excused(self) -> bool:
        return re.fullmatch(r"not run: \S.*", self.remark) is not None or "scripts/bench/" in self.text

    @property
    def runs(self) -> bool:
        return self.language == "sh" and not self.excused

    def value_of(self, key: str) -> str:
        """What follows the key in the remark, or nothing."""
        name, _, value = self.remark.partition(": ")
        return value if name == key else ""


def blocks(page: Path, real_model: bool = False) -> list[Block]:
    found = [Block(*parts) for parts in FENCE.findall(page.read_text())]
    for command, output in pairwise(found):
        if output.remark == "prints" or (real_model and output.remark == "the real model prints"):
            assert command.runs, f"no command prints:\n{output.text}"
            command.prints = output.text
    return found


def quick_start() -> Block:
    return next(block for block in blocks(README) if "quickstart.json" in block.text)


def prose(page: Path) -> str:
    return FENCE.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> list[tuple[Path, str]]:
    """The file and the anchor of each link within the project."""
    targets = [target.partition("#") for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))]
    return [((page.parent / file).resolve() if file else page, anchor) for file, _, anchor in targets]


def check_output(expected: str, output: str) -> None:
    lines = iter(output.splitlines())
    for line in expected.splitlines():
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert any(re.fullmatch(pattern, printed) for printed in lines), f"no {line!r} in:\n{output}"


def run(block: Block, folder: Path, host: Host | None = None) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["bash", "-euo", "pipefail", "-c", block.text]
    variables = {"HF_HUB_OFFLINE": "1", "PET_MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    expected = int(block.value_of("exit code") or 0)
    if host:
        check_output(block.prints, host.run(*command, cwd=folder, env=variables, expect=expected))
        return
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=DEADLINE,
    )
    assert done.returncode == expected, f"{block.text}\n{done.stdout}"
    check_output(block.prints, done.stdout)


def run_blocks(found: list[Block], folder: Path) -> None:
    for block in found:
        if name := block.value_of("file"):
            (folder / name).write_text(block.text)
        elif block.runs and not block.value_of("needs") and block != quick_start():
            run(block, folder)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """After the quick start, whose model also stands in for those of the hub."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "configs", folder / "configs")
    (folder / "scripts").mkdir()
    for name, body in SCRIPTS.items():
        (folder / "scripts" / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / "scripts" / name).chmod(0o755)
    run(quick_start(), folder)

    # A folder wins over a hub id of its name.
    for hub_id in ("distilbert/distilgpt2", "distilbert/distilbert-base-uncased"):
        shutil.copytree(folder / "out/quickstart", folder / hub_id, ignore=shutil.ignore_patterns("check*"))
    return folder


def name_of(page: Path) -> str:
    return page.name


def pages_with_commands():
    no_asan = pytest.mark.no_asan("plain Python cannot load the module")
    for page in PAGES:
        if commands := "".join(block.text for block in blocks(page) if block.runs):
            yield pytest.param(page, marks=[no_asan] if "train.py" in commands else [])


@pytest.mark.xdist_group("manual")
@pytest.mark.parametrize("page", list(pages_with_commands()), ids=name_of)
def test_commands_run(page: Path, checkout: Path, tmp_path: Path) -> None:
    # A tutorial may not count on the quick start's results.
    ignored = shutil.ignore_patterns("out") if page.parent == TUTORIALS else None
    folder = shutil.copytree(checkout, tmp_path / "checkout", ignore=ignored)
    if page == CHAT_TUTORIAL:
        models.pretrained(
            folder / CHAT_MODEL, "llama", "causal_lm", vocab_size=420, max_position_embeddings=256
        )
        chats.save_tokenizer(folder / CHAT_MODEL, chats.template_file("smollm2").read_text())
    run_blocks(blocks(page), folder)


@pytest.mark.skipif("SHARDRUN_TEST_REAL_MODELS" not in os.environ, reason="needs SHARDRUN_TEST_REAL_MODELS")
def test_the_chat_tutorial_teaches_the_real_model(tmp_path: Path) -> None:
    huggingface_hub.snapshot_download(
        CHAT_MODEL, allow_patterns=["*config.json", "*token*.json", "model.safetensors"]
    )
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    run_blocks(blocks(CHAT_TUTORIAL, real_model=True), tmp_path)


@pytest.mark.parametrize("launcher", CLUSTERS)
def test_commands_run_on_a_cluster(launcher: str, tmp_path: Path) -> None:
    commands = [block for page in PAGES for block in blocks(page) if block.value_of("needs") == launcher]
    assert commands
    folder = tmp_path / "checkout"
    shutil.copytree(ROOT / "configs", folder / "configs")
    with network(tmp_path, ["node1", "node2"]) as net:
        if launcher == "Slurm":
            Slurm(net)
        else:
            net.login.environment["PDSH_SSH_ARGS_APPEND"] = f"-F {start_sshd(net)}"
        for block in commands:
            run(block, folder, net.login)


def test_output_that_differs_is_noticed() -> None:
    check_output("a ...\nc", "a b\nb\nc\n")
    for output in ("a b\n", "c\na b\n", "a b\ncd\n"):
        with pytest.raises(AssertionError):
            check_output("a ...\nc", output)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_each_block_runs_or_says_why_not(page: Path) -> None:
    assert "```" not in prose(page), "a block is indented or not closed"
    for block in blocks(page):
        assert block.language in LANGUAGES, f"name the language of:\n{block.text}"
        assert REMARK.fullmatch(block.remark), f"unknown remark: {block.remark}"
        assert block.language != "console" or block.excused, f"say why this is not run:\n{block.text}"
        if block.language == "json":
            for document in re.split(r"(?<=\})\n(?=\{)", block.text):
                json.loads(document)
        if block.language == "python":
            compile(block.text, page.name, "exec")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_paths_exist(page: Path) -> None:
    for file, anchor in links(page):
        assert file.exists(), f"there is no {file}"
        assert not anchor or anchor in anchors(file), f"{file.name} has no #{anchor}"
    for path in PATH.findall(page.read_text()):
        is_pattern = re.search(r"[A-Z]{3}|[{*]", path) is not None
        assert is_pattern or (ROOT / path.rstrip(".")).exists(), f"there is no {path}"


def test_the_readme_lists_every_page() -> None:
    assert set(PAGES) - {file for file, _ in links(README)} <= {README}


def test_sources_name_pages_that_exist() -> None:
    sources = [file for folder in FOLDERS.split("|") for file in (ROOT / folder).rglob("*") if file.is_file()]
    named = {page for file in sources for page in re.findall(rb"\bdocs/[\w/-]+\.md", file.read_bytes())}
    assert named
    assert [page for page in named if not (ROOT / page.decode()).exists()] == []


def test_the_walk_through_a_step_names_functions_of_the_files_that_it_cites() -> None:
    walk = prose(ROOT / "docs/internals/one-step.md")
    cited = re.findall(r"`([\w:]+)`\s+\(`([\w/]+\.cpp)`\)", walk)
    assert len(cited) > 10
    for name, file in cited:
        source = (ROOT / file).read_text()
        assert all(re.search(rf"\b{word}\b", source) for word in name.split("::")), f"{file} has no {name}"
