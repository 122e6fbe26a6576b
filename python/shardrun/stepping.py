"""Takes over the optimizers of an engine's model, and steps them."""

import functools
import gc
import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from . import _native, gradients
from ._native import InputError
from .model_changes import ModelChanges, Named, note_addition, watch_modules
from .module_methods import Method, wrap
from .optimizer_state import OptimizerState
from .optimizers import AdoptedOptimizer, parameters_of
from .own_update import OnMasters, OwnUpdate, one_tensor_at_a_time
from .shards import Shards, live

# Every optimizer in the process, in the order of their creation.
_optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
# Their state was in an engine, so it does not show that they have stepped.
_used: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def _add_param_group(original: Method, optimizer: Optimizer, param_group: dict[str, Any]) -> None:
    original(optimizer, param_group)
    _optimizers[optimizer] = None
    note_addition()


# A model's second optimizer is made before the engine, and nobody passes it in.
wrap(Optimizer, "add_param_group", _add_param_group)


def _load_state_dict(original: Method, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """One that is new would round its state to the parameters' 16 bits, so its engine must find it first."""
    for shards in list(live.values()):
        if (stepping := shards.stepping()) and stepping.finds(optimizer):
            return stepping.load_state_dict(functools.partial(original, optimizer), optimizer, state_dict)
    original(optimizer, state_dict)


@functools.cache
def _watch_loading() -> None:
    wrap(Optimizer, "load_state_dict", _load_state_dict)


class Stepping:
    """The main optimizer is the one that `initialize` got. Any other of the model's parameters works too."""

    def __init__(self, model: nn.Module, main: AdoptedOptimizer | None, config: _native.Config) -> None:
        self.model, self.main, self.config = model, main, config
        if main and main.optimizer in _used:
            raise InputError("the optimizer belongs to an earlier engine; give this one a new optimizer")
        self.states: weakref.WeakKeyDictionary[Optimizer, OptimizerState] = weakref.WeakKeyDictionary()
        # This keeps the further optimizers alive, so that all ranks lose a dropped one at the same time.
        self._others: list[Optimizer] = []
        # Since the last update, and since the engine's last step().
        self.had_engine_pass = self.had_plain_pass = self.just_stepped = False
        # By optimizer and name: the attribute that it had before, if any.
        self._replaced: weakref.WeakKeyDictionary[Optimizer, dict[str, Any]] = weakref.WeakKeyDictionary()
        self.changes = ModelChanges(model, main)
        self._busy = False
        self.shards: Shards

    def start(self, device: torch.device) -> Shards:
        """Makes the engine."""
        _watch_loading()
        watch_modules()
        named = dict(self.model.named_parameters())
        others = self._find_others(set(named.values()))
        self.shards = Shards(self.model, self.config, device, *self.changes.plan(named, others))
        self.shards.stepping = weakref.ref(self)
        self._note_engine(named, others)
        return self.shards

    def take_over(self, step: Callable[[Callable[[bool], _native.StepResult | None]], None]) -> None:
        """From now on the main optimizer's step() calls `step`, with a function that makes the update."""
        if self.main is None:
            return
        _used.add(self.main.optimizer)
        self._adopt(self.main.optimizer, functools.partial(self._step_main, step))
        self.absorb_state()

    def give_back(self) -> None:
        for optimizer, attributes in self._replaced.items():
            for name, before in attributes.items():
                vars(optimizer).pop(name, None)
                vars(optimizer).update({name: before} if before else {})
            for parameter in self.shards.names:
                optimizer.state.pop(parameter, None)
        self._replaced.clear()

    def _find_others(self, parameters: set[torch.Tensor]) -> list[Optimizer]:
        def find() -> list[Optimizer]:
            candidates = (
                o
                for o in list(_optimizers)
                if o not in _used and (not self.main or o is not self.main.optimizer)
            )
            return [o for o in candidates if not parameters.isdisjoint(parameters_of(o))] if self.main else []

        def has_new() -> bool:
            return any(optimizer not in self._replaced for optimizer in find())

        # Ranks must not differ in which discarded optimizers they have yet to free.
        if has_new():
            gc.collect()
            if self._others and has_new():
                self._free_dropped()
        return find()

    def _free_dropped(self) -> None:
        """A new optimizer often takes the place of another, as for each phase of a run."""
        states = list(self.states.values())
        others = [weakref.ref(optimizer) for optimizer in self._others]
        self._others = []
        gc.collect()
        self._others = [optimizer for reference in others if (optimizer := reference()) is not None]
        for state in states:
            if state not in self.states.values():
                state.discard()

    def finds(self, optimizer: Optimizer) -> bool:
        """Takes over an optimizer of the model that it has not seen before, and says whether it did."""
        if optimizer in self._replaced or not self.sharded(optimizer):
            return False
        self.follow_changes(thorough=True)
        return optimizer in self._replaced

    def _note_engine(self, named: Named, others: list[Optimizer]) -> None:
        self.changes.note_engine(self.shards, named, others)
        for optimizer in others:
            if optimizer not in self._replaced:
                self._others.append(optimizer)
                self._adopt(optimizer, self._step_other)
        self.changes.watch(self._others)

    def follow_changes(self, thorough: bool = False) -> None:
        """Together if parameters have been added, unfrozen or regrouped. A thorough look misses nothing."""
        reshaped = self.shards.state.release_reshaped()
        if self._busy or not (reshaped or self.changes.suspects(self._others, thorough)):
            return
        named = dict(self.model.named_parameters())
        others = self._find_others(set(named.values()))
        known = all(optimizer in self._replaced for optimizer in others)
        if known and self.changes.fits_engine(named, others):
            self.changes.watch(self._others)
            return
        groups, with_gradients = self.changes.plan(named, others)
        staying = {p for p in named.values() if self.shards.shapes.get(p) == p.shape}
        for state in self.states.values():
            state.let_go(self.shards.names.keys() - staying)
        self.shards.rebuild(self.model, groups, with_gradients)
        self._note_engine(named, others)

    def before_backward(self) -> None:
        """A new parameter that has to change its type must wait, since the graph has it as it is."""
        self.shards.assigned.follow_all(self.shards)
        if not self.changes.must_convert(self.shards, self.config.dtype):
            self.follow_changes()

    def note_pass(self, plain: bool) -> None:
        self.had_plain_pass |= plain
        self.had_engine_pass |= not plain
        self.just_stepped = False
        self.shards.assigned.note_pass()

    def make_room_for_gradient(self, parameter: torch.Tensor) -> None:
        """The program is about to set one, which PyTorch allows for any parameter."""
        if self.main and parameter not in self.shards.with_state:
            self.changes.asked_for.add(parameter)
            self.follow_changes(thorough=True)

    def absorb_state(self) -> None:
        for optimizer, state in self.states.items():
            if self.main and optimizer is self.main.optimizer and self.main.is_fused():
                state.before_fused_update()
                state.show(self.sharded(optimizer))
            else:
                state.absorb()

    def sharded(self, optimizer: Optimizer) -> list[torch.Tensor]:
        return [parameter for parameter in parameters_of(optimizer) if parameter in self.shards.names]

    def _adopt(self, optimizer: Optimizer, step: Method) -> None:
        is_main = self.main is not None and optimizer is self.main.optimizer
        shares_state = self.main is not None and not is_main and optimizer.state is self.main.optimizer.state
        if not shares_state:
            self.states[optimizer] = OptimizerState(optimizer, self.shards, is_main, self._number(optimizer))
        # A GradScaler would otherwise leave the unscaling to a fused optimizer's kernel.
        optimizer._step_supports_amp_scaling = False
        self._replace(optimizer, "step", torch.compiler.disable(step))
        self._replace(optimizer, "zero_grad", self._zero_grad)
        self._replace(optimizer, "load_state_dict", self.load_state_dict)

    def _number(self, optimizer: Optimizer) -> int:
        """The lowest that no further optimizer of any of the same parameters has."""
        parameters = set(parameters_of(optimizer))
        taken = {
            self.states[other].number
            for other in self._others
            if other in self.states and not parameters.isdisjoint(parameters_of(other))
        }
        is_further = optimizer in self._others
        return next(number for number in itertools.count(1) if number not in taken) if is_further else 1

    def _replace(self, optimizer: Optimizer, name: str, method: Method) -> None:
        """The method gets the original and the optimizer first. A scheduler needs a bound one to wrap."""
        original = getattr(optimizer, name)

        @functools.wraps(getattr(original, "__func__", original))
        def replacement(_optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if not self.shards.is_open:
                return original(*args, **kwargs)
            return method(original, optimizer, *args, **kwargs)

        self._replaced.setdefault(optimizer, {})[name] = vars(optimizer).get(name)
        setattr(optimizer, name, types.MethodType(replacement, optimizer))

    def _zero_grad(self, original: Method, optimizer: Optimizer, set_to_none: bool = True) -> None:
        gradients.zero_grad(original, parameters_of(optimizer), set_to_none)

    def load_state_dict(self, original: Method, _optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        self.follow_changes(thorough=True)
        # PyTorch gives the state the type of its parameter.
        with OnMasters(self.shards):
            original(state_dict)
        self.absorb_state()

    def _own_update(
        self, step: Method, optimizer: Optimizer, update: OwnUpdate, args: Any, kwargs: Any
    ) -> float:
        self._busy = True
        try:
            with _native.Turn(), one_tensor_at_a_time(optimizer):
                return update.run(step, args, kwargs, self.absorb_state)
        finally:
            self._busy = False

    def _step_other(self, original: Method, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self.shards.updating:
            # It is the inner one of an optimizer that wraps another.
            with one_tensor_at_a_time(optimizer):
                return original(*args, **kwargs)
        self.follow_changes(thorough=True)
        update = OwnUpdate(self.shards, self.sharded(optimizer))
        self._own_update(original, optimizer, update, args, kwargs)
        return update.result

    def _step_main(
        self, step: Method, original: Method, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        assert self.main is not None
        if not self.main.is_fused():
            own = OwnUpdate(self.shards, [])

            def run() -> float:
                own.parameters = self.sharded(optimizer)
                return self._own_update(original, optimizer, own, args, kwargs)

            step(functools.partial(self._update, run))
            return own.result

        def fused(_optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            with torch.enable_grad():
                loss = closure() if closure else None
            step(functools.partial(self._update, None))
            return loss

        # A scheduler looks at this, and the wrapper runs the optimizer's hooks.
        optimizer._opt_called = True
        return Optimizer.profile_hook_step(fused)(optimizer, *args, **kwargs)

    def _update(self, own: Callable[[], float] | None, clears: bool) -> _native.StepResult | None:
        """With `clears`, as in DeepSpeed, the gradients go, except those that another optimizer waits for."""
        assert self.main is not None
        self.follow_changes(thorough=True)
        shards, optimizer = self.shards, self.main.optimizer
        self.changes.check_gradients()
        shards.assigned.follow_all(shards)
        kept = list(shards.names)
        if clears:
            waiting = {p for other in self.states if other is not optimizer for p in self.sharded(other)}
            kept = list(waiting - shards.optimized)
            gradients.release(shards, shards.names.keys() - set(kept))
            shards.created_graph = False
        if own is None:
            self.states[optimizer].before_fused_update()
        shards.native.set_groups(self.main.settings())
        result = shards.native.update(_native.UpdateOptions(own, kept))
        if own is None:
            self.states[optimizer].show(self.sharded(optimizer))
        self.had_engine_pass = self.had_plain_pass = shards.accumulating = False
        return result
