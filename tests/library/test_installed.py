"""Installs the build, moves it, and uses it from there as a stranger would."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.jobs import DEADLINE, ROOT, Job, command

# One process builds the example for all of them.
pytestmark = pytest.mark.xdist_group("installed")


def run(*arguments, **options):
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=2 * DEADLINE, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", Path(command()[0]).parents[1], "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def example(prefix):
    source = shutil.copytree(ROOT / "library" / "example", prefix.parent / "example")
    build = prefix.parent / "build"
    cached = "-DCMAKE_CXX_COMPILER_LAUNCHER=ccache"
    run("cmake", "-S", source, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", cached)
    run("cmake", "--build", build, env=os.environ | {"CCACHE_BASEDIR": str(prefix.parent)})
    return build / "train"


def unsharded_norms(steps):
    torch.manual_seed(0)
    gru, head = torch.nn.GRU(4, 32, batch_first=True), torch.nn.Linear(32, 4)
    parameters = [*gru.parameters(), *head.parameters()]
    optimizer = torch.optim.AdamW(parameters, lr=0.01, weight_decay=0)
    for step in range(steps):
        torch.manual_seed(step)
        batch = torch.randn(48, 6, 4)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(head(gru(batch)[1][0]), batch.sum(1)).backward()
        yield torch.nn.utils.clip_grad_norm_(parameters, 1).item()
        optimizer.step()


@pytest.mark.no_asan("a program built without it cannot load the library")
def test_the_example_follows_pytorch_and_continues_on_other_numbers_of_ranks(prefix, example, tmp_path):
    launch = [prefix / "bin" / "shardrun", "run", "--nproc_per_node"]
    output = run(*launch, "2", example, "out", "4", cwd=tmp_path)
    output += run(*launch, "3", example, "out", "8", cwd=tmp_path)
    output += run(example, "out", "10", cwd=tmp_path)
    steps, norms = zip(*re.findall(r"step (\d+): gradient norm (\S+)", output), strict=True)
    assert list(map(int, steps)) == list(range(1, 11))
    assert list(map(float, norms)) == pytest.approx(list(unsharded_norms(10)), rel=1e-4)


def test_the_command_trains(prefix, tmp_path):
    job = Job(tmp_path, zero_stage=3)
    run(prefix / "bin" / "shardrun", "train", job.file, env={"PATH": os.defpath, "HOME": str(tmp_path)})
    assert job.metrics("step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.no_asan("a program built without it cannot load the library")
def test_the_python_module_loads_the_installed_library(prefix):
    (packages,) = prefix.glob("lib/python*/site-packages")
    script = "import shardrun; print(open('/proc/self/maps').read())"
    maps = run(sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": str(packages)})
    assert str(prefix / "lib" / "libshardrun.so") in maps


def test_run_offers_the_installed_facade(prefix):
    (packages,) = prefix.glob("lib/python*/site-packages")
    script = "import importlib.util as u, shutil\n"
    script += "print(u.find_spec('deepspeed').origin, shutil.which('deepspeed'))"
    env = os.environ | {"PYTHONPATH": str(packages)}
    found = run(prefix / "bin" / "shardrun", "run", sys.executable, "-c", script, env=env).split()
    assert found == [
        f"{packages}/shardrun/facade/{name}" for name in ("deepspeed/__init__.py", "bin/deepspeed")
    ]


def test_no_program_loads_libraries_from_the_current_folder(tmp_path):
    for name in ("libstdc++.so.6", "libc10.so"):
        (tmp_path / name).write_text("not a library")
    run(*command("plan", Job(tmp_path).file), cwd=tmp_path)
