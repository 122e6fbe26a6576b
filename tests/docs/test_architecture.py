"""Includes point the way that the table of folders in architecture.md says."""

import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest
from support.jobs import ROOT

ROW = re.compile(r"^\| `(\w+)/` \|[^|]*\|([^|]*)\|$", re.MULTILINE)
MAY_USE = {
    folder: re.findall(r"`([^`]+)`", uses)
    for folder, uses in ROW.findall((ROOT / "docs/internals/architecture.md").read_text())
}
LIBTORCH = ("ATen", "c10", "torch")
GRPC = ("grpc", "grpcpp", "shardrun/v1")
# The rules below the table: what a folder must not include, even through another header.
NEVER = {
    "launcher": LIBTORCH,
    "launcher/core": (*GRPC, "boost"),
    "runtime": GRPC,
    "runtime/zero": ("runtime/models", "runtime/onnx"),
    "kernels": LIBTORCH,
    "worker/control": LIBTORCH,
    "worker/rank": ("worker/train", "library", "runtime/models", "runtime/onnx", "runtime/data", *GRPC),
}
# What a job does once, for both front ends. The doctor tests devices and transports outside any job.
ONLY_THE_RANK = {
    "opens a device": r"lazyInitDevice|require_kernels\(",
    "connects the collectives": r"comm::connect\(",
    "reports steps and checkpoints": r"\.report_step\(|\.report_checkpoint\(|control_?\.begin_training\(",
    "reads requests": r"control_?\.requests\(",
    "writes checkpoints": r"checkpoint::Saver\b",
}
SEEN_BY_MODELS = {"runtime/zero/dispatch/managed_storage.h", "runtime/zero/dispatch/embedding.h"}


def includes(file: Path) -> list[str]:
    """The project's own headers are named from the root, the public ones too."""
    names = re.findall(r'^#include ["<](.+)[">]', file.read_text(), re.MULTILINE)
    public = "library/include/"
    return [public + name if (ROOT / public / name).is_file() else name for name in names]


INCLUDES = {
    file.relative_to(ROOT).as_posix(): includes(file)
    for folder in MAY_USE
    for file in (ROOT / folder).rglob("*")
    if file.suffix in {".h", ".cpp", ".cu", ".cuh"}
}


def within(path: str, *folders: str) -> bool:
    return any(path.startswith(f"{folder}/") for folder in folders)


def includes_of(*folders: str) -> list[tuple[str, str]]:
    return [(file, name) for file, names in INCLUDES.items() if within(file, *folders) for name in names]


def reached_from(folder: str) -> dict[str, str]:
    """Each header that the folder includes at any depth, with a file that includes it."""
    reached: dict[str, str] = {}
    pending = includes_of(folder)
    while pending:
        file, name = pending.pop()
        if name not in reached:
            reached[name] = file
            pending += [(name, deeper) for deeper in INCLUDES.get(name, [])]
    return reached


def test_the_table_has_every_folder_that_is_built() -> None:
    assert set(MAY_USE) == {file.parent.name for file in ROOT.glob("*/CMakeLists.txt")} - {"tests"}


@pytest.mark.parametrize("folder", MAY_USE)
def test_a_folder_uses_only_what_the_table_allows(folder: str) -> None:
    own = [(file, name) for file, name in includes_of(folder) if name in INCLUDES]
    assert [(file, name) for file, name in own if not within(name, folder, *MAY_USE[folder])] == []


@pytest.mark.parametrize("folder", NEVER)
def test_a_folder_never_reaches_what_is_kept_from_it(folder: str) -> None:
    reached = reached_from(folder)
    assert reached
    assert [(file, name) for name, file in reached.items() if within(name, *NEVER[folder])] == []


def test_only_the_cuda_module_includes_cudas_headers() -> None:
    of_cuda = re.compile(r"cuda\w*\.h|nccl\.h|cub/|(c10|ATen)/cuda/|torch/.*(cuda|NCCL)")
    users = {file for file, name in includes_of(*MAY_USE) if of_cuda.match(name)}
    assert users
    assert [file for file in users if not within(file, "kernels/cuda")] == []


def test_models_see_two_headers_of_the_engine() -> None:
    seen = {name for _, name in includes_of("runtime/models", "runtime/onnx") if within(name, "runtime/zero")}
    assert seen == SEEN_BY_MODELS


@pytest.mark.parametrize("job", ONLY_THE_RANK)
def test_only_the_rank_does_it(job: str) -> None:
    files = [file for file in INCLUDES if within(file, "worker", "library", "python")]
    doers = [file for file in files if re.search(ONLY_THE_RANK[job], (ROOT / file).read_text())]
    assert any(within(file, "worker/rank") for file in doers)
    assert [file for file in doers if not within(file, "worker/rank", "worker/doctor")] == []


def test_no_folders_include_each_other() -> None:
    def folder_of(path: str) -> Path:
        return Path(*Path(path).parent.parts[: 3 if within(path, "runtime/zero") else 2])

    uses = defaultdict(set)
    for file, name in includes_of(*MAY_USE):
        if name in INCLUDES and folder_of(name) != folder_of(file):
            uses[folder_of(file)].add(folder_of(name))
    graphlib.TopologicalSorter(uses).prepare()
