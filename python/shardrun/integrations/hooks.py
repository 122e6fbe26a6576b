"""Calls functions of this folder as soon as other libraries' modules have been imported.

Under the facade, `startup/sitecustomize.py` installs this in every Python of a job. So it imports nothing
that Python has not imported already, and a job pays only for the libraries that it uses.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# Once all the modules on the left have been imported, the FILE.FUNCTION on the right is called, once and
# without arguments. A row that includes "deepspeed" leaves alone the jobs that never use it.
HOOKS: list[tuple[tuple[str, ...], str]] = [
    (("accelerate.utils.other",), "accelerate_setup.unwrap_without_importing"),
    (("transformers.trainer",), "trainer_setup.start_afresh_each_time"),
    (("accelerate.state",), "accelerate_setup.count_every_process"),
    (("accelerate.utils.dataclasses",), "accelerate_setup.gather_unless_forbidden"),
    (("accelerate.accelerator", "deepspeed"), "accelerate_setup.offload_any_optimizer"),
    (("accelerate.utils.deepspeed", "deepspeed"), "accelerate_recovery.install"),
    (("transformers.trainer",), "trainer_import.import_facade_early"),
    (("transformers.trainer", "deepspeed"), "trainer_recovery.install"),
    (("lightning.pytorch.strategies.deepspeed",), "lightning_strategy.replace_deepspeed_strategy"),
    (("pytorch_lightning.strategies.deepspeed",), "lightning_strategy.replace_deepspeed_strategy"),
    (("lightning.pytorch.utilities.deepspeed",), "lightning_checkpoints.redirect_conversion"),
    (("pytorch_lightning.utilities.deepspeed",), "lightning_checkpoints.redirect_conversion"),
    (("lightning.pytorch.core.saving",), "lightning_checkpoints.load_modules_from_folders"),
    (("pytorch_lightning.core.saving",), "lightning_checkpoints.load_modules_from_folders"),
    (("lightning.fabric.strategies.deepspeed", "deepspeed"), "fabric_strategy.install"),
    (("lightning_fabric.strategies.deepspeed", "deepspeed"), "fabric_strategy.install"),
]

_waiting = list(HOOKS)
_watched = {name for modules, _ in HOOKS for name in modules}
_imported: set[str] = set()


def _load(file: str) -> "ModuleType":
    """Imports a file of this folder. The engine and PyTorch are imported only if that file imports them."""
    from importlib.util import module_from_spec, spec_from_file_location

    name = f"{__package__}.{file}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, os.path.join(os.path.dirname(__file__), f"{file}.py"))
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _counts(name: str) -> bool:
    """A copy of DeepSpeed beside the script comes before the facade, and needs none of the facade's hooks."""
    facade = os.path.join(os.path.dirname(os.path.dirname(__file__)), "facade", "")
    return name != "deepspeed" or (getattr(sys.modules[name], "__file__", None) or "").startswith(facade)


def _call_those_due() -> None:
    # A function may import watched modules itself, so the list is searched afresh each time.
    while due := next((row for row in _waiting if _imported.issuperset(row[0])), None):
        _waiting.remove(due)
        file, function = due[1].split(".")
        getattr(_load(file), function)()


class _Watcher:
    """A finder that has the others find a watched module, and learns when its code has run."""

    @staticmethod
    def find_spec(
        name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _watched or name in _imported:
            return None
        # A finder before this one has either declined, or is asking this one in its turn.
        later = sys.meta_path[sys.meta_path.index(_Watcher) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_tell(module: "ModuleType") -> None:
            execute(module)
            # An archive's loader serves all its modules.
            if module.__name__ == name and _counts(name):
                _imported.add(name)
                _call_those_due()

        spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


def install() -> None:
    """Starts watching, and catches up with what has been imported. A second call does nothing."""
    if _Watcher in sys.meta_path:
        return
    sys.meta_path.insert(0, _Watcher)
    _imported.update(filter(_counts, _watched.intersection(sys.modules)))
    _call_those_due()
