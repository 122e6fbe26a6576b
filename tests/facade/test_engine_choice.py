"""`shardrun run --engine`: which `deepspeed` each Python of a job finds, and what else it notices."""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest
from support.jobs import command, shardrun

FACADE = Path(command()[0]).parents[1] / "python/shardrun/facade"
WHICH = """
import importlib.metadata, importlib.util
spec = importlib.util.find_spec("deepspeed")
print("found", spec and spec.origin, spec and importlib.metadata.distribution("deepspeed").locate_file(""))
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def run(*words, path=(), **options):
    folders = os.pathsep.join([*map(str, path), os.environ["PYTHONPATH"]])
    return shardrun("run", *words, env={"PYTHONPATH": folders}, **options)


def found_in(folder):
    return f"found {folder}/deepspeed/__init__.py {folder}\n"


@pytest.fixture
def installed(tmp_path):
    folder = tmp_path / "site"
    write(folder / "deepspeed/__init__.py", "")
    write(folder / "deepspeed-0.1.dist-info/METADATA", "Name: deepspeed\nVersion: 0.1\n")
    return folder


def test_an_installed_deepspeed_is_hidden_only_on_request(installed):
    program = [sys.executable, "-c", WHICH]
    assert found_in(FACADE) in run(*program)
    assert found_in(installed) in run(*program, path=[installed])
    assert found_in(installed) in run("--engine=installed", *program, path=[installed])
    assert found_in(FACADE) in run("--engine=shardrun", *program, path=[installed])
    assert "found None" in run("--engine=installed", *program)
    assert "must be auto, shardrun or installed" in run("--engine=deepspeed", *program, expect=2)


def test_a_folder_of_configuration_files_is_not_an_installed_deepspeed(tmp_path):
    write(tmp_path / "deepspeed/zero3.json", "{}")
    assert found_in(FACADE) in run(sys.executable, "-c", WHICH, path=[tmp_path], cwd=tmp_path)


def test_every_form_of_program_finds_the_facade(tmp_path):
    write(tmp_path / "which.py", WHICH)
    write(tmp_path / "job.sh", "#!/bin/sh\nPYTHONPATH=src:$PYTHONPATH python which.py\n").chmod(0o755)
    write(tmp_path / "parent.py", "import subprocess\nsubprocess.run(['python', 'which.py'], check=True)")
    write(
        tmp_path / "spawn.py",
        """
        import multiprocessing
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=__import__, args=["which"]).start()
        """,
    )
    for program in ("which.py", "-m which", "--no_python python which.py", "job.sh", "parent.py", "spawn.py"):
        assert found_in(FACADE) in run(*program.split(), cwd=tmp_path), program
    inner = [*command("run"), "--engine=installed", "which.py"]
    assert "found None" in run(*inner, cwd=tmp_path)


def test_the_users_sitecustomize_runs_and_may_bring_deepspeed(installed, tmp_path):
    own = write(tmp_path / "own/sitecustomize.py", f"import sys\nsys.path.append({str(installed)!r})")
    program = WHICH + "import sitecustomize; print(sitecustomize.__file__)"
    console = run(sys.executable, "-c", program, path=[own.parent])
    assert found_in(installed) in console and f"{own}\n" in console

    own.write_text("import a_missing_module")
    console = run(sys.executable, "-c", WHICH, path=[own.parent])
    assert found_in(FACADE) in console and "a_missing_module" in console


def test_the_start_imports_nothing_else():
    def modules(engine):
        console = run("--engine", engine, sys.executable, "-c", "import sys; print('have', *sys.modules)")
        return set(console.partition("have")[2].splitlines()[0].split())

    assert modules("auto") - modules("installed") == {"sitecustomize", "shardrun.integrations.hooks"}


@pytest.mark.parametrize("is_vendored", [False, True])
def test_a_hook_runs_once_after_its_modules_and_only_for_the_facade(is_vendored, tmp_path):
    write(tmp_path / "library.py", "ready = True")
    if is_vendored:
        write(tmp_path / "deepspeed/__init__.py", "")
    program = """if True:
        import sys, types
        hooks = sys.modules["shardrun.integrations.hooks"]
        probe = sys.modules["shardrun.integrations.probe"] = types.ModuleType("probe")
        probe.call = lambda: print("called", sys.modules["library"].ready)
        hooks._waiting[:] = [(("library", "deepspeed"), "probe.call")]
        hooks._watched.update(["library", "deepspeed"])
        import deepspeed
        print("between")
        import library, library
    """
    console = run(sys.executable, "-c", program, cwd=tmp_path)
    assert console.partition("between")[2].count("called True") == console.count("called") == 1 - is_vendored


def test_the_deepspeed_command_has_deepspeeds_defaults(installed, tmp_path):
    write(tmp_path / "train.py", WHICH + "import sys; print(sys.argv[1:])")
    console = run("sh", "-c", "deepspeed train.py --epochs 2", cwd=tmp_path)
    assert "['--local_rank=0', '--epochs', '2']" in console and found_in(FACADE) in console
    assert found_in(installed) in run("sh", "-c", "deepspeed train.py", cwd=tmp_path, path=[installed])

    theirs = write(tmp_path / "bin/deepspeed", "#!/bin/sh\n")
    theirs.chmod(0o755)
    env = {"PATH": f"{os.environ['PATH']}:{theirs.parent}"}
    for engine, meant in (("auto", theirs), ("installed", theirs), ("shardrun", FACADE / "bin/deepspeed")):
        assert f"{meant}\n" in shardrun(
            "run", "--engine", engine, "sh", "-c", "command -v deepspeed", env=env
        )


def test_a_short_flag_of_deepspeeds_is_not_ambiguous(tmp_path):
    run("--en", tmp_path / "logs", "--num_g=1", "true")
    assert (tmp_path / "logs/logs/rank-0.log").exists()


def test_a_job_without_deepspeed_imports_neither_the_facade_nor_the_engine(tmp_path):
    program = write(
        tmp_path / "train.py",
        """
        import json, sys, accelerate, torch
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.unwrap_model(accelerator.prepare(torch.nn.Linear(2, 2)))
        print("have", json.dumps(list(sys.modules)))
        accelerator.end_training()
        """,
    )
    modules = json.loads(run(program).partition("have")[2].splitlines()[0])
    assert "accelerate.utils.other" in modules
    assert not {"deepspeed", "shardrun", "shardrun._native"}.intersection(modules)


def test_ranks_that_accelerate_has_counted_wrongly_are_refused(tmp_path):
    program = write(
        tmp_path / "train.py",
        """
        import accelerate
        accelerate.PartialState()
        accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin())
        """,
    )
    env = {"CUDA_VISIBLE_DEVICES": ""}
    console = shardrun("run", "--nproc_per_node=2", program, env=env, expect=1)
    assert "the job has 2 ranks, but Accelerate counts 1" in console
