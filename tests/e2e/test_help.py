"""`--help` is grouped, fits the terminal, and offers what completion and the keys page do."""

import os
import pty
import re
import subprocess
import termios
from contextlib import suppress

import pytest
from support.jobs import ROOT, command, shardrun

GROUPS = {
    "Train": ["train", "run", "export"],
    "Check first": ["plan", "verify", "doctor"],
    "Watch and control": ["status", "logs", "save", "stop"],
    "Set up": ["agent", "completion"],
}
COMMANDS = [name for names in GROUPS.values() for name in names]


def sections(text: str) -> dict[str, list[str]]:
    """The first word of each row, by heading."""
    found = re.findall(r"^(\S.*):\n((?:  .*\n)+)", text, re.MULTILINE)
    return {heading: re.findall(r"^  (\S+)", rows, re.MULTILINE) for heading, rows in found}


def flags(text: str) -> list[str]:
    return [re.search(r"--[\w-]+", row)[0] for rows in sections(text).values() for row in rows if "--" in row]


def on_terminal(columns: int, *words: str) -> str:
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, columns))
    screen = b""
    with subprocess.Popen(command(*words), stdout=theirs) as process, suppress(OSError):
        os.close(theirs)
        while block := os.read(ours, 4096):
            screen += block
    os.close(ours)
    assert process.returncode == 0
    return screen.decode().replace("\r\n", "\n")


def test_commands_are_grouped_by_purpose() -> None:
    assert sections(shardrun("--help")) == GROUPS | {"Arguments": ["--version", "-h,--help"]}


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_begins_with_the_usage_and_an_example_and_fits_80_columns_in_a_pipe(name: str) -> None:
    lines = shardrun(*name.split(), "--help").splitlines()
    assert re.match(f"Usage: +shardrun {name}", lines[0])
    assert re.match(f"Example: .*shardrun {name}", lines[1])
    assert lines[2] == ""
    assert max(map(len, lines)) <= 80
    assert [line for line in lines if line != line.rstrip()] == []


@pytest.mark.parametrize("name", ["", "train", "run", "plan"])
@pytest.mark.parametrize("columns", [10, 50, 130])
def test_help_is_wrapped_to_the_terminal_and_loses_no_word(name: str, columns: int) -> None:
    text = on_terminal(columns, *name.split(), "--help")
    assert text.split() == shardrun(*name.split(), "--help").split()
    if columns >= 50:
        assert columns - 20 < max(map(len, text.splitlines())) <= columns


@pytest.mark.parametrize(("name", "first"), [("train", "--model_name_or_path"), ("run", "--nproc_per_node")])
def test_what_most_jobs_need_comes_first_and_nothing_comes_twice(name: str, first: str) -> None:
    text = shardrun(name, "--help")
    (heading, common), *others = sections(text).items()
    assert "most jobs need" in heading and common[0] == first and len(common) <= 12
    assert len(others) >= 5
    assert len(flags(text)) == len(set(flags(text)))


@pytest.mark.parametrize("name", COMMANDS)
def test_completion_offers_the_flags_of_the_help(name: str) -> None:
    offered = re.search(rf"\b{name}\) offered='(.*)'", shardrun("completion", "bash"))[1].split()
    keys = flags(shardrun("train", "--help")) if name in {"plan", "verify"} else []
    assert set(offered) == {"--help", *keys, *flags(shardrun(name, "--help"))}


def test_the_keys_page_has_every_flag_of_train() -> None:
    page = set(re.findall(r"`(\w+)`", (ROOT / "docs/keys.md").read_text()))
    listed = {flag.removeprefix("--") for flag in flags(shardrun("train", "--help"))}
    assert len(listed) > 100
    assert listed <= page
