"""Fabric's own DeepSpeedStrategy calls the facade. This lifts the limits that are DeepSpeed's alone."""

import functools
import sys
from typing import Any

from torch.optim import Optimizer

from ..module_methods import Method, wrap
from ..world import init_distributed


def _init_distributed(original: Method, strategy: Any) -> None:
    """The engine computes on the device that Fabric has chosen, whichever that is."""
    strategy._set_node_environment_variables()
    backend = strategy._get_process_group_backend()
    init_distributed(backend, timeout=strategy._timeout, device=strategy.root_device)
    original(strategy)


def _set_up(
    original: Method, strategy: Any, module: Any, optimizers: list[Any], *args: Any, **kwargs: Any
) -> Any:
    """The engine finds a model's other optimizers by itself."""
    engine, first, scheduler = original(strategy, module, optimizers[:1], *args, **kwargs)
    # The loop's position is only in the checkpoints that the loop saves.
    engine._native.declare_state(False)
    return engine, [*first, *optimizers[1:]], scheduler


def _clip(clip: Method, strategy: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """The script's limit takes the place of DeepSpeed's default one."""
    if "gradient_clipping" not in strategy.config:
        module.set_gradient_clipping(0)
    return clip(strategy, module, *args, **kwargs)


def _save(
    original: Method, strategy: Any, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any
) -> None:
    """The engine saves all the optimizers of its model, in shards."""
    engines = [value for value in state.values() if hasattr(value, "_stepping")]
    sharded = [optimizer for engine in engines for optimizer in engine._stepping.states]
    rest = {key: value for key, value in state.items() if not any(value is other for other in sharded)}
    original(strategy, path, rest, *args, **kwargs)


def _load(original: Method, strategy: Any, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Fabric counts on the rates to come with the optimizer's state, and here they come with the schedule."""
    values = list(state.values()) if isinstance(state, dict) else []
    has_optimizer = any(isinstance(value, Optimizer) for value in values)
    engines = [value for value in values if hasattr(value, "_stepping")] if has_optimizer else []

    def load_with_rates(load: Method, *args: Any, **kwargs: Any) -> Any:
        return load(*args, **kwargs | {"load_lr_scheduler_states": True})

    for engine in engines:
        vars(engine)["load_checkpoint"] = functools.partial(load_with_rates, engine.load_checkpoint)
    try:
        return original(strategy, path, state, *args, **kwargs)
    finally:
        for engine in engines:
            vars(engine).pop("load_checkpoint", None)


@functools.cache
def _lift_limits(module: Any) -> None:
    strategy, base = module.DeepSpeedStrategy, module.DDPStrategy
    # It asks for CUDA, and for GPU N on rank N.
    strategy.setup_environment = base.setup_environment
    module._validate_device_index_selection = lambda _devices: None
    for name in ("clip_gradients_norm", "clip_gradients_value"):
        setattr(strategy, name, getattr(base, name))
        wrap(strategy, name, _clip)
    wrap(strategy, "_init_deepspeed_distributed", _init_distributed)
    wrap(strategy, "setup_module_and_optimizers", _set_up)
    wrap(strategy, "save_checkpoint", _save)
    wrap(strategy, "load_checkpoint", _load)


def install() -> None:
    for package in ("lightning.fabric", "lightning_fabric"):
        module = sys.modules.get(f"{package}.strategies.deepspeed")
        if hasattr(module, "DeepSpeedStrategy"):
            _lift_limits(module)
