"""Decides, as Python starts, whether `import deepspeed` gives shardrun.

`shardrun run` puts this folder first on PYTHONPATH, so this file runs in every Python of the job, however it
was started. It imports nothing that Python has not imported already. Some of those Pythons may be too old
for shardrun, which is why the annotations are quoted.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))
HOOKS = "shardrun.integrations.hooks"


def run_the_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, and the user or the system may have one too."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


def find(name: str, path: "list[str] | None" = None) -> "Any":
    """Returns the module's spec, or None. A bare folder, such as one of configuration files, is no module."""
    for finder in sys.meta_path:
        spec = finder.find_spec(name, path) if hasattr(finder, "find_spec") else None
        if spec is not None and spec.has_location:
            return spec
    return None


def chosen_package() -> "str | None":
    """Returns the folder of the shardrun package whose facade is to be used, if one is."""
    engine = os.environ.get("SHARDRUN_ENGINE", "installed")
    if engine == "installed":
        return None
    # The facade must match the engine that the program will import, which need not be the launcher's.
    spec = find("shardrun")
    package: str = os.path.dirname(spec.origin if spec else HERE)
    if engine == "shardrun":
        return package
    installed = find("deepspeed")
    if installed is not None:
        # A parent process may have handed its sys.path on, with the facade in it.
        return package if installed.origin.startswith(os.path.join(package, "facade", "")) else None
    return package if spec else None


def offer_the_facade() -> None:
    package = chosen_package()
    spec = package and find(HOOKS, [os.path.join(package, "integrations")])
    if not package or not spec or HOOKS in sys.modules:
        return
    sys.path.insert(0, os.path.join(package, "facade"))
    # An import statement would first import the package `shardrun`, and with it PyTorch.
    hooks = sys.modules[HOOKS] = type(sys)(HOOKS)
    vars(hooks).update(__spec__=spec, __file__=spec.origin, __package__=spec.parent)
    spec.loader.exec_module(hooks)
    hooks.install()


try:
    run_the_hidden_sitecustomize()
finally:
    # It comes second, because the other file may be what makes an installed DeepSpeed importable.
    if sys.version_info[:2] >= (3, 10):  # noqa: UP036
        offer_the_facade()
