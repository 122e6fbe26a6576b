"""Finds each tensor, by name, in a checkpoint that DeepSpeed wrote.

docs/internals/deepspeed-checkpoints.md describes the layouts.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .. import inert_pickle
from .._native import InputError
from ..shards import plain_name
from .ds_files import File, Part, Stored, verify

Shapes = Mapping[str, Sequence[int]]
# Cuts the parts that hold some parameters into those parameters. Each part is one rank's.
Cut = Callable[[Sequence[Part], Shapes], dict[str, Stored]]

# All other keys of the model's file are the program's client_state.
_OWN_KEYS = {
    *("module", "buffer_names", "optimizer", "param_shapes", "shared_params", "lr_scheduler", "ds_config"),
    *("frozen_param_shapes", "frozen_param_fragments", "data_sampler", "random_ltd", "ds_version"),
    *("sparse_tensor_module_names", "csr_tensor_module_names", "skipped_steps", "global_steps"),
    *("global_samples", "dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions"),
    "universal_checkpoint_info",
}
_SIGNS = ("*mp_rank_*_states.pt", "layer_*model_states.pt", "zero/*/fp32.pt", "latest_universal")
_UNREADABLE = {
    "*expert_*_model_states.pt": "a checkpoint of DeepSpeed's mixture of experts (MoE)",
    "expp_rank_*": "a checkpoint of DeepSpeed's mixture of experts (MoE)",
    "layer_*model_states.pt": "a checkpoint of pipeline parallelism",
    "*mp_rank_01_*_states.pt": "a checkpoint of tensor parallelism",
    "zero/*/fp32.pt": "a universal checkpoint; give the one that it was converted from",
    "latest_universal": "a universal checkpoint; give the one that it was converted from",
    "offloaded_tensors/*": "a checkpoint whose optimizer was offloaded to NVMe",
}


def model_file(folder: Path, rank: int | None) -> Path:
    """At stage 3 each rank has one."""
    return folder / f"{'' if rank is None else f'zero_pp_rank_{rank}_'}mp_rank_00_model_states.pt"


def _refusal(folder: Path, what: str) -> InputError:
    return InputError(f"shardrun cannot read {folder}, which is {what}")


def is_deepspeeds(folder: Path) -> bool:
    """A tag that both have saved to is shardrun's, unless DeepSpeed's files are later in time and in steps.

    Times alone would not do, since a copy of the folder may have any.
    """
    if not any(any(folder.glob(pattern)) for pattern in _SIGNS):
        return False
    if not (manifests := list(folder.glob("checkpoint-*/manifest.json"))):
        return True
    first = next(filter(Path.is_file, (model_file(folder, 0), model_file(folder, None))), None)
    if first is None or first.stat().st_mtime_ns <= max(path.stat().st_mtime_ns for path in manifests):
        return False
    steps = [int(step) for path in manifests if (step := path.parent.name.partition("-")[2]).isdigit()]
    return bool(File(first).contents.get("global_steps", 0) > max(steps, default=-1))


@dataclass
class Trained:
    """What the optimizer had for one parameter."""

    master: Stored
    group: int
    # Its state: the tensors that have the parameter's shape, and all else.
    slots: dict[str, Stored] = field(default_factory=dict)
    others: dict[str, Any] = field(default_factory=dict)


def _wrong_size(parts: Sequence[Part], shapes: Shapes) -> InputError:
    return InputError(
        f"the shards in {parts[0][0].path.parent} do not have the sizes that {next(iter(shapes))} and the "
        "rest of its group need; the files may be of different runs"
    )


def _cut_group(parts: Sequence[Part], shapes: Shapes, gaps: Sequence[int] = ()) -> dict[str, Stored]:
    """Below stage 3, a group's parameters are joined, padded at the end, and then divided among the ranks.

    With parameter_alignment, each is followed by a gap.
    """
    width, total = parts[0][1].numel(), sum(map(math.prod, shapes.values())) + sum(gaps)
    sizes = [tensor.numel() for _, tensor in parts]
    are_full = all(min(width, total - rank * width) <= size <= width for rank, size in enumerate(sizes))
    if not are_full or not total <= sum(sizes) < total + 2 * len(parts):
        raise _wrong_size(parts, shapes)
    found, start = {}, 0
    for (name, shape), gap in zip(shapes.items(), gaps or [0] * len(shapes), strict=True):
        found[name] = Stored(parts, tuple(shape), width, start=start)
        start += math.prod(shape) + gap
    return found


def _cut_each(parts: Sequence[Part], shapes: Shapes) -> dict[str, Stored]:
    """At stage 3, each parameter is padded and divided, and a rank's pieces are then joined."""
    found, offset = {}, 0
    for name, shape in shapes.items():
        width = -(-math.prod(shape) // len(parts))
        found[name] = Stored(parts, tuple(shape), width, offset=offset)
        offset += width
    if any(tensor.numel() != offset for _, tensor in parts):
        raise _wrong_size(parts, shapes)
    return found


class DeepSpeedCheckpoint:
    """Reads no tensor's values. Its names are without the wrappers of torch.compile."""

    def __init__(self, folder: Path, unpickler: type[Any] = inert_pickle.LenientUnpickler) -> None:
        """`unpickler` is for the file that has the program's own state."""
        self.folder = folder
        for pattern, what in _UNREADABLE.items():
            if any(folder.glob(pattern)):
                raise _refusal(folder, what)
        self._is_stage_3 = any(folder.glob("zero_pp_rank_*_model_states.pt"))
        self._model = File(model_file(folder, 0 if self._is_stage_3 else None), unpickler)
        self._paths = [self._model.path]
        self.state = self._model.contents

        self.trained: dict[str, Trained] = {}
        self.groups: list[dict[str, Any]] = []
        # Frozen parameters and buffers. Below stage 3, the others too, in the compute type.
        self.values: dict[str, Stored] = {}
        # At stage 3: the model's names that have no values of their own.
        self.placeholders: set[str] = set()
        self.ties: dict[str, str] = {}
        self.extra_state: dict[str, Any] = {}
        # The attributes of the loss scaler.
        self.scaler: dict[str, Any] = {}
        # Whether the optimizer's state is there, but has no names until name_parameters() gives them.
        self.is_nameless = False
        with self._expecting_layout():
            if self.state.get("mp_world_size", 1) > 1:
                raise _refusal(folder, "a checkpoint of tensor parallelism")
            self.steps, self.skipped_steps = int(self.state["global_steps"]), int(self.state["skipped_steps"])
            self.buffers = set(map(plain_name, self.state.get("buffer_names") or ()))
            self._read_module()
            self._read_optimizer()

    @contextmanager
    def _expecting_layout(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            version = self.state.get("ds_version", "an unknown version")
            raise _refusal(self.folder, f"in an unknown layout of DeepSpeed {version} ({error!r})") from error

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Reads this rank's share of the files."""
        for path in self._paths[rank::ranks]:
            verify(path)

    def client_state(self) -> dict[str, Any]:
        """A copy, which does not depend on the file."""
        return copy.deepcopy({key: value for key, value in self.state.items() if key not in _OWN_KEYS})

    def lacks_frozen(self) -> bool:
        """Whether it was saved with exclude_frozen_parameters, which shows only from stage 2 on."""
        saves_them = self._is_stage_3 or self.setting("zero_optimization", "stage") == 2
        return saves_them and self.state.get("frozen_param_shapes") is None

    def setting(self, *path: str) -> Any:
        """From the configuration that it was saved with. None if that has no such key."""
        value = self.state.get("ds_config")
        for key in path:
            value = value.get(key) if isinstance(value, Mapping) else None
        return value

    def _read_module(self) -> None:
        first_names: dict[Any, str] = {}
        for saved_name, value in self.state["module"].items():
            name = plain_name(saved_name)
            if name.rpartition(".")[2] == "_extra_state" or not isinstance(value, torch.Tensor):
                self.extra_state[name] = value
            elif self._is_stage_3 and value.shape == (0,) and name not in self.buffers:
                self.placeholders.add(name)
            else:
                self.values[name] = Stored.whole(self._model, value)
                place = value.data_ptr(), value.shape, value.stride(), value.dtype
                if value.numel() and first_names.setdefault(place, name) != name:
                    self.ties[name] = first_names[place]
        shared = self.state.get("shared_params") or {}
        self.ties |= {plain_name(name): plain_name(first) for name, first in dict(shared).items()}

    def _read_optimizer(self) -> None:
        shapes = self.state.get("param_shapes")
        if not shapes:
            saved = self.state.get("optimizer")
            self.is_nameless = isinstance(saved, Mapping) and not self._is_stage_3
            self.scaler = dict(saved) if self.is_nameless and saved else {}
            if self._is_stage_3:
                self._read_frozen(self.state["dp_world_size"])
            return
        prefix = "bf16_" if any(self.folder.glob("bf16_zero_pp_rank_*_optim_states.pt")) else ""
        if (self.folder / "zero_pp_rank_0_mp_rank_00_optim_states.pt").exists() and prefix:
            # Runs in two precisions have used this tag.
            prefix = "bf16_" if self.setting("bf16", "enabled") or self.setting("bfloat16", "enabled") else ""

        def open_file(rank: int) -> File:
            return File(self.folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")

        files = [open_file(0)]
        first = files[0].contents["optimizer_state_dict"]
        counts = first["partition_count"]
        counts = set(counts) if isinstance(counts, list) else {counts}
        if len(counts) != 1 or "ds_zero_partition_groups" in first:
            raise _refusal(self.folder, _UNREADABLE["expp_rank_*"])
        files += map(open_file, range(1, counts.pop()))
        self._paths += [file.path for file in files]
        scaler = getattr(first.get("loss_scaler"), "state", None) or {}
        self.scaler = scaler | {"dynamic_loss_scale": first.get("dynamic_loss_scale")}
        self._read_shards(files, [{plain_name(name): shape for name, shape in one.items()} for one in shapes])
        if self._is_stage_3:
            self._read_frozen(len(files))

    def _read_shards(self, files: list[File], shapes: Sequence[Shapes]) -> None:
        """`shapes` has an entry for each flat tensor: a group, or at stage 3 a sub-group."""
        masters_key = "fp32_flat_groups" if self._is_stage_3 else "single_partition_of_fp32_groups"
        optimizer_key = "optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state"
        cut: Cut = _cut_each if self._is_stage_3 else _cut_group
        saved = [file.contents["optimizer_state_dict"] for file in files]
        optimizers = [one[optimizer_key] for one in saved]
        if isinstance(optimizers[0], list):
            # With elastic_checkpoint there is each group's state, but not its settings.
            groups = [{"params": [index]} for index in range(len(shapes))]
            optimizers = [{"state": dict(enumerate(one)), "param_groups": groups} for one in optimizers]
        self.groups = optimizers[0]["param_groups"]
        flats = [(index, key) for index, group in enumerate(self.groups) for key in group["params"]]
        if len(flats) != len(shapes) or any(len(one[masters_key]) != len(shapes) for one in saved):
            raise InputError(
                f"the files in {self.folder} differ in their groups, so they are of different runs"
            )
        for flat, (group, key) in enumerate(flats):
            masters = [(file, one[masters_key][flat]) for file, one in zip(files, saved, strict=True)]
            states = [optimizer["state"].get(key, {}) for optimizer in optimizers]
            if gaps := saved[0].get("param_alignment_paddings"):
                cut = functools.partial(_cut_group, gaps=gaps[flat])
            self._add_flat(masters, states, shapes[flat], group, cut)

    def _add_flat(
        self, masters: list[Part], states: list[dict[str, Any]], shapes: Shapes, group: int, cut: Cut
    ) -> None:
        if not shapes:
            return
        added = {name: Trained(master, group) for name, master in cut(masters, shapes).items()}
        for (file, _), state in zip(masters, states, strict=True):
            if state.keys() != states[0].keys() or state.get("step") != states[0].get("step"):
                raise InputError(f"{file.path} is of another step or run than {masters[0][0].path.name}")
        for key, value in states[0].items():
            has_elements = isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim() == 1
            if key != "step" and has_elements and 0 <= len(value) - masters[0][1].numel() < 2 * len(masters):
                parts = [(file, state[key]) for (file, _), state in zip(masters, states, strict=True)]
                for name, slot in cut(parts, shapes).items():
                    added[name].slots[key] = slot
            else:
                for trained in added.values():
                    trained.others[key] = value
        self.trained |= added

    def _read_frozen(self, ranks: int) -> None:
        paths = [model_file(self.folder, rank) for rank in range(1, ranks)]
        self._paths += paths
        if shapes := self.state.get("frozen_param_shapes"):
            files = [self._model, *map(File, paths)]
            for name, shape in shapes.items():
                parts = [(file, file.contents["frozen_param_fragments"][name]) for file in files]
                self.values |= _cut_each(parts, {plain_name(name): shape})

    def name_parameters(self, groups: list[list[Shapes]]) -> None:
        """At stage 0 the optimizer's state is only numbered, so its names must come from the program.

        Each of the program's groups has several lists of parameters that DeepSpeed may have been given.
        """
        with self._expecting_layout():
            saved = self.state["optimizer"]
            optimizer = saved.get("optimizer_state_dict", saved)
            self.groups = optimizer["param_groups"]
            if len(groups) != len(self.groups):
                raise self._other_groups(f"{len(self.groups)} groups, and this one {len(groups)}")
            for index, (group, choices) in enumerate(zip(self.groups, groups, strict=True)):
                states = [optimizer["state"].get(key, {}) for key in group["params"]]
                if "fp32_groups_flat" in saved:
                    flat = saved["fp32_groups_flat"][index]
                    sizes = [sum(map(math.prod, shapes.values())) for shapes in choices]
                    shapes = self._choose(choices, sizes, flat.numel(), f"elements in group {index}")
                    self._add_flat([(self._model, flat)], states, shapes, index, _cut_group)
                    continue
                shapes = self._choose(choices, [*map(len, choices)], len(states), f"tensors in group {index}")
                masters = saved["fp32_groups"][index] if "fp32_groups" in saved else [None] * len(states)
                for name, master, state in zip(shapes, masters, states, strict=True):
                    self._add_numbered(name, master, state, index)
        if "optimizer_state_dict" in saved:
            self._check_masters()

    def _other_groups(self, difference: str) -> InputError:
        return InputError(
            f"the optimizer in {self.folder} has {difference}. At stage 0 DeepSpeed saves no names with it, "
            "so give this optimizer the same groups in the same order, or pass load_optimizer_states=False"
        )

    def _choose(self, choices: list[Shapes], sizes: list[int], size: int, unit: str) -> Shapes:
        if size not in sizes:
            raise self._other_groups(f"{size} {unit}, and this one {sizes[0]}")
        return choices[sizes.index(size)]

    def _add_numbered(
        self, name: str, master: torch.Tensor | None, state: dict[str, Any], group: int
    ) -> None:
        stored = self.values.get(name) if master is None else Stored.whole(self._model, master)
        if stored is None:
            return
        trained = self.trained[name] = Trained(stored, group)
        for key, value in state.items():
            is_slot = isinstance(value, torch.Tensor) and key != "step" and value.dtype == stored.dtype
            if is_slot and value.shape == stored.shape:
                trained.slots[key] = Stored.whole(self._model, value)
            elif key in ("exp_avg", "momentum_buffer", "sum") and is_slot:
                raise self._other_groups(f"the shape {list(value.shape)} where this one has {name}")
            else:
                trained.others[key] = value

    def _check_masters(self) -> None:
        """A master that has been given the right name rounds to that weight."""
        for name, trained in self.trained.items():
            if weight := self.values.get(name):
                rounded, saved = torch.empty(
                    2, min(64, math.prod(weight.shape)), dtype=weight.dtype, device="cpu"
                )
                if weight.shape == trained.master.shape:
                    trained.master.read(0, rounded)
                    weight.read(0, saved)
                if weight.shape != trained.master.shape or not rounded.equal(saved):
                    raise self._other_groups(f"another parameter where this one has {name}")

    def find(self, names: Sequence[str]) -> tuple[Stored | None, Trained | None]:
        """The most exact values that it has of a tensor with these names, and its optimizer's state."""
        names = [*names, *(self.ties[name] for name in names if name in self.ties)]
        if trained := next((self.trained[name] for name in names if name in self.trained), None):
            return trained.master, trained
        return next((self.values[name] for name in names if name in self.values), None), None

    def names(self) -> list[str]:
        """Of all the model's tensors, in its order."""
        module = [name for name in map(plain_name, self.state["module"]) if name not in self.extra_state]
        return list(dict.fromkeys([*module, *self.trained, *self.values]))
