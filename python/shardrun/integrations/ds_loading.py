"""Fits a checkpoint that DeepSpeed wrote to an engine's model, optimizer and scheduler."""

import copy
from pathlib import Path
from typing import Any

import torch

from .. import _native, inert_pickle
from .._native import InputError
from ..optimizers import ConfiguredScheduler, Group
from ..shards import plain_name
from ..sources import MASTER
from ..stepping import Stepping
from ..world import init_distributed
from .ds_checkpoint import DeepSpeedCheckpoint, Shapes, Trained
from .ds_files import Stored

# These say which parameters a group has, or which code updates them.
_NOT_SETTINGS = {
    *("params", "param_names", "foreach", "fused", "capturable", "differentiable"),
    *("decoupled_weight_decay", "step"),
}
# A scheduler adds these to a group.
_SCHEDULERS_SETTINGS = {"initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"}
_AFRESH = "pass load_optimizer_states=False to start the optimizer afresh"


class Loading:
    """Making it changes nothing, and raises if the checkpoint does not fit.

    The engine then loads `native`, and `state` stands for the Python state of a checkpoint of its own.
    """

    def __init__(
        self,
        folder: Path,
        stepping: Stepping,
        scheduler: Any,
        options: _native.LoadOptions,
        strict: bool,
        weights_only: bool,
    ) -> None:
        self._stepping, self._folder = stepping, folder
        unpickler = inert_pickle.TrustingUnpickler if weights_only is False else inert_pickle.StrictUnpickler
        saved = self._saved = DeepSpeedCheckpoint(folder, unpickler)
        world = init_distributed()
        saved.verify(world.rank, world.size)

        self._values: dict[torch.Tensor, Stored] = {}
        self._trained: dict[torch.Tensor, Trained] = {}
        self._slots: dict[tuple[str, str], Stored] = {}
        if saved.is_nameless and stepping.main:
            self._name_parameters(options.optimizer_state)
        self._match(strict)
        self.state: dict[str, Any] = {
            "client_state": saved.client_state(),
            "extra_state": copy.deepcopy(saved.extra_state),
        }
        if options.optimizer_state:
            self._check_optimizer()
            self.state["own_optimizer"] = self._own_optimizer()
        applied = position = saved.steps - saved.skipped_steps
        # These are the cases in which saved_optimizers.restore() takes the groups' settings.
        if self.state.get("own_optimizer") or (options.schedule and (options.optimizer_state or scheduler)):
            places = self._group_places()
            self.state["groups"] = self._group_settings(places)
            if options.schedule and scheduler is not None:
                position = self._take_schedule(scheduler, places)
        parameters = [
            self._describe(p, options.optimizer_state) for p in stepping.shards.names if p in self._values
        ]
        self.native = _native.ForeignCheckpoint(
            parameters, self._read, applied, saved.skipped_steps, position, *self._loss_scale()
        )

    def _misfit(self, cause: str) -> InputError:
        return InputError(f"{self._folder}, which DeepSpeed saved, does not fit: {cause}")

    def _groups(self) -> list[Group]:
        return self._stepping.main.optimizer.param_groups if self._stepping.main else []

    def _name_parameters(self, needed: bool) -> None:
        names = {p: plain_name(name) for name, p in self._stepping.model.named_parameters()}

        def shapes(parameters: Any) -> Shapes:
            return {names[p]: p.shape for p in parameters if p in names}

        # DeepSpeed drops empty groups, and by default gives its optimizer the frozen parameters too.
        groups = [
            [shapes(group["params"]), shapes(p for p in group["params"] if p.requires_grad), shapes(names)]
            for group in self._groups()
            if group["params"]
        ]
        try:
            self._saved.name_parameters(groups)
        except InputError:
            if needed:
                raise
            self._saved.trained.clear()

    def _match(self, strict: bool) -> None:
        model, saved = self._stepping.model, self._saved
        # A model's hooks may rename or drop the entries of its state_dict(), which DeepSpeed saved.
        entries = model.state_dict(keep_vars=True)
        own = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        listed = {id(value) for value in entries.values()}
        tensors = {id(tensor): tensor for _, tensor in own if id(tensor) in listed}
        tensors |= {id(parameter): parameter for parameter in model.parameters()}
        names: dict[int, list[str]] = {}
        for name, tensor in (*own, *entries.items()):
            names.setdefault(id(tensor), []).append(plain_name(name))

        for key, tensor in tensors.items():
            name = names[key][0]
            stored, trained = saved.find(names[key])
            if stored is None:
                # At stage 3, DeepSpeed saves nothing of a parameter that is neither frozen nor optimized.
                is_left_out = saved.lacks_frozen() or not saved.placeholders.isdisjoint(names[key])
                is_idle = isinstance(tensor, torch.nn.Parameter) and not (
                    tensor.requires_grad and tensor in self._stepping.shards.optimized
                )
                if strict and key in listed and not (is_left_out and is_idle):
                    raise self._misfit(f"it lacks {name}; load_module_strict=False passes over that")
            elif stored.shape != tuple(tensor.shape):
                shapes = f"{list(stored.shape)}, and the model's {list(tensor.shape)}"
                raise self._misfit(f"its {name} has the shape {shapes}")
            else:
                self._values[tensor] = stored
                self._trained |= {tensor: trained} if trained else {}
        known = {name for some in names.values() for name in some}
        if strict and (extra := next((name for name in saved.names() if name not in known), None)):
            raise self._misfit(f"it has {extra}, which the model lacks")

    def _check_optimizer(self) -> None:
        """The engine compares the moments of the optimizers that it knows."""
        saved, main = self._saved, self._stepping.main
        assert main is not None
        if not saved.groups:
            raise self._misfit(f"it has no optimizer; {_AFRESH}")
        # The class is not saved, so the names of its settings must tell.
        wanted = {key for key, value in main.optimizer.defaults.items() if value} - _NOT_SETTINGS
        for group in (group for group in saved.groups if "lr" in group):
            if not main.is_known and (lacking := wanted - group.keys()):
                kind = type(main.optimizer).__name__
                raise self._misfit(f"its optimizer has no {min(lacking)}, so it is no {kind}; {_AFRESH}")
            if group.get("bias_correction") is False and "bias_correction" not in main.optimizer.defaults:
                raise self._misfit(f"its optimizer has no bias correction, unlike this one; {_AFRESH}")
        if saved.is_nameless:
            return
        for trained in saved.trained.values():
            for key, value in trained.others.items():
                if key != "step" and isinstance(value, torch.Tensor) and value.dim():
                    raise self._misfit(
                        f"its optimizer's {key} is quantized or factored, and cannot be divided; {_AFRESH}"
                    )
        ratio = saved.setting("zero_optimization", "offload_optimizer", "ratio") or 1
        if ratio < 1 and saved.steps and not all(trained.slots for trained in saved.trained.values()):
            raise self._misfit(f"with an offload ratio below 1, only some moments were saved; {_AFRESH}")

    def _updates(self, trained: Trained) -> int:
        step = trained.others.get("step", self._saved.groups[trained.group].get("step"))
        if step is not None:
            return int(step)
        is_unused = not trained.slots and any(other.slots for other in self._saved.trained.values())
        return 0 if is_unused else self._saved.steps - self._saved.skipped_steps

    def _slots_of(self, parameter: torch.Tensor) -> dict[str, Stored]:
        slots = self._trained[parameter].slots
        # DeepSpeed's Adagrad has its own name for the sum.
        if slots.keys() == {"exp_avg_sq"} and "sum" in self._stepping.shards.state.slots(parameter):
            return {"sum": slots["exp_avg_sq"]}
        return slots

    def _describe(self, parameter: torch.Tensor, with_state: bool) -> _native.ForeignParameter:
        name, trained = self._stepping.shards.names[parameter], self._trained.get(parameter)
        slots = {MASTER: self._values[parameter]} | (
            self._slots_of(parameter) if trained and with_state else {}
        )
        self._slots |= {(name, slot): stored for slot, stored in slots.items()}
        shape = [*parameter.shape, 2] if parameter.is_complex() else list(parameter.shape)
        return _native.ForeignParameter(name, shape, list(slots), self._updates(trained) if trained else 0)

    def _read(self, name: str, slot: str, begin: int, out: torch.Tensor) -> None:
        stored = self._slots[name, slot]
        if stored.dtype.is_complex:
            out.copy_(torch.view_as_real(stored.to(torch.complex64)).flatten()[begin : begin + len(out)])
        else:
            stored.read(begin, out)

    def _own_optimizer(self) -> dict[str, Any] | None:
        """The outline of OptimizerState, in which a slot is an empty tensor."""
        main, names = self._stepping.main, self._stepping.shards.names
        assert main is not None
        if main.is_fused():
            return None
        outline = {}
        for parameter, trained in self._trained.items():
            entry = copy.deepcopy(trained.others)
            if main.is_known and "step" in entry:
                entry["step"] = torch.tensor(float(entry["step"]), device="cpu")
            dtype = torch.complex64 if parameter.is_complex() else torch.float32
            entry |= {slot: torch.empty(0, dtype=dtype) for slot in self._slots_of(parameter)}
            if entry and parameter in names:
                outline[names[parameter]] = entry
        return {"class": type(main.optimizer).__name__, "state": outline}

    def _group_places(self) -> list[list[int]]:
        """For each of the optimizer's groups, the saved groups that had any of its parameters."""
        return [
            sorted({self._trained[p].group for p in group["params"] if p in self._trained})
            for group in self._groups()
        ]

    def _group_settings(self, places: list[list[int]]) -> list[Group]:
        settings = []
        for index, (group, indices) in enumerate(zip(self._groups(), places, strict=True)):
            keys = (group.keys() | _SCHEDULERS_SETTINGS) - _NOT_SETTINGS
            saved = [self._saved.groups[place] for place in indices]
            choices = [{key: one[key] for key in keys & one.keys()} for one in saved]
            if any(choice != choices[0] for choice in choices):
                raise self._misfit(
                    f"the parameters of group {index} were in groups with different settings; give the "
                    "optimizer the same groups, or pass load_lr_scheduler_states=False to keep its settings"
                )
            settings.append(copy.deepcopy(choices[0]) if choices else {})
        return settings

    def _take_schedule(self, scheduler: Any, places: list[list[int]]) -> int:
        """Returns how many times the schedule has moved."""
        saved = copy.deepcopy(self._saved.state.get("lr_scheduler")) or {}
        if saved and not isinstance(scheduler, ConfiguredScheduler):
            own = scheduler.state_dict()
            if own and own.keys().isdisjoint(saved):
                raise self._misfit(
                    f"its scheduler has only {', '.join(saved)}, so it is no {type(scheduler).__name__}; "
                    "pass load_lr_scheduler_states=False to start the schedule afresh"
                )
            # A scheduler has lists by group, and DeepSpeed drops empty groups.
            for key in ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs"):
                if key in own and len(saved.get(key, ())) == len(self._saved.groups) != len(own[key]):
                    pairs = zip(own[key], places, strict=True)
                    saved[key] = [saved[key][place[0]] if place else mine for mine, place in pairs]
            self.state["lr_scheduler"] = saved
        if "last_batch_iteration" in saved:
            return int(saved["last_batch_iteration"]) + 1
        return int(saved.get("last_epoch", self._saved.steps - self._saved.skipped_steps))

    def _loss_scale(self) -> tuple[float, int, int]:
        scaler = self._saved.scaler
        if not scaler.get("dynamic_loss_scale") or scaler.get("last_overflow_iter") is None:
            return 1.0, 0, 0
        clean_steps = scaler["cur_iter"] - scaler["last_overflow_iter"] - 1
        return float(scaler["cur_scale"]), max(1, scaler.get("cur_hysteresis", 1)), clean_steps

    def load_buffers(self) -> None:
        """And the parameters of integers, which the engine does not shard either."""
        with torch.no_grad():
            for tensor, stored in self._values.items():
                if tensor not in self._stepping.shards.names:
                    tensor.copy_(stored.to(tensor.dtype))
