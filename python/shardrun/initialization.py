"""shardrun.initialize."""

import argparse
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from . import _native, raw_access
from ._native import InputError
from .buffers import place_buffers
from .compiling import support_compiling, without_wrappers
from .dispatch_key import hide_dispatch_key
from .engine import Engine
from .filling import Filling
from .gradients import expose_gradients
from .loader import Loader
from .module_methods import guard_modules
from .optimizers import AdoptedOptimizer, ConfiguredOptimizer, ConfiguredScheduler
from .plain_backward import follow_backward
from .pretrained import Pretrained
from .profiling import guard_profiler
from .stepping import Stepping
from .threads import intercept_new_threads
from .world import init_distributed, note

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds DeepSpeed's flags, for `initialize(args=...)`."""
    parser.add_argument("--deepspeed", action="store_true", help="has no effect")
    parser.add_argument("--deepspeed_config", help="a DeepSpeed configuration file")
    return parser


def _hidden_size(model: nn.Module) -> int | None:
    """What "auto" sizes follow from, as under the Trainer."""
    config = getattr(model, "config", None)
    for part in (config, getattr(config, "text_config", None)):
        size = getattr(part, "hidden_size", None) or max(getattr(part, "hidden_sizes", None) or [0])
        if isinstance(size, int) and size > 0:
            return size
    return None


def _one_config(sources: list[ConfigSource | None]) -> ConfigSource:
    given = [source for source in sources if source is not None]
    if not given or any(source != given[0] for source in given):
        raise InputError("initialize needs one configuration: config, config_params or args.deepspeed_config")
    return given[0]


def _read_config(source: ConfigSource, model: nn.Module) -> _native.Config:
    text = json.dumps(dict(source), default=os.fspath) if isinstance(source, Mapping) else os.fspath(source)
    return _native.Config(text, _hidden_size(model))


def _check_model(model: nn.Module) -> None:
    for name, module in model.named_modules():
        kind = type(module).__name__
        where = f"the module {name}" if name else "the model"
        if isinstance(module, Engine | nn.parallel.DistributedDataParallel):
            raise InputError(f"{where} is wrapped in {kind} already; pass its .module")
        if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
            raise InputError(f"{where} is a {kind} of unknown size; call the model once before initialize")


def _choose_optimizer(
    model: nn.Module, optimizer: Any, parameters: Iterable[Any] | None, config: _native.Config
) -> Optimizer | None:
    if optimizer is not None and config.optimizer:
        note("the optimizer that was passed takes the place of the configuration's optimizer block")
    if isinstance(optimizer, Optimizer):
        return optimizer
    trained = [p for p in model.parameters() if p.requires_grad] if parameters is None else list(parameters)
    if optimizer is not None:
        return optimizer(trained)
    return ConfiguredOptimizer(trained, config.optimizer) if config.optimizer and trained else None


def _choose_scheduler(optimizer: Optimizer | None, scheduler: Any, config: _native.Config) -> Any:
    if scheduler is None:
        return ConfiguredScheduler(optimizer) if optimizer and config.has_scheduler else None
    if config.has_scheduler:
        raise InputError("there is an lr_scheduler, and a scheduler block in the configuration; remove one")
    if optimizer is None:
        raise InputError("there is an lr_scheduler, but no optimizer")
    scheduler = scheduler if hasattr(scheduler, "step") else scheduler(optimizer)
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise InputError("the lr_scheduler belongs to an optimizer that is not passed as optimizer=")
    return scheduler


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Dataset | None = None,
    lr_scheduler: Any = None,
    *,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    config: ConfigSource | None = None,
    config_params: ConfigSource | None = None,
    pretrained: str | Path | None = None,
    ignore_mismatched_sizes: bool = False,
    allow_missing: str | Iterable[str] = (),
) -> tuple[Engine, Optimizer | None, Loader | None, Any]:
    """Shards `model` in place. Every rank calls it. Returns (engine, optimizer, loader, scheduler).

    `config` is a DeepSpeed configuration: a path or a dict. `optimizer` wins over its optimizer block;
    with neither, the model can only be evaluated. `pretrained` is a Hugging Face folder or a hub id to
    take the weights from, and `allow_missing` has patterns for those that it may lack.
    `dist_init_required` is not needed.
    """
    source = _one_config([config, config_params, getattr(args, "deepspeed_config", None)])
    stepping, scheduler, loader = shard(
        model,
        source,
        optimizer,
        model_parameters,
        training_data,
        lr_scheduler,
        collate_fn,
        None
        if pretrained is None
        else lambda model: Pretrained(model, pretrained, ignore_mismatched_sizes, allow_missing),
    )
    engine = Engine(stepping, scheduler, loader)
    return engine, engine.optimizer, loader, scheduler


def shard(
    model: nn.Module | None,
    config: ConfigSource,
    optimizer: Any,
    model_parameters: Iterable[Any] | None,
    training_data: Dataset | None,
    lr_scheduler: Any,
    collate_fn: Callable[[Any], Any] | None,
    weights_for: Callable[[nn.Module], Pretrained] | None = None,
) -> tuple[Stepping, Any, Loader | None]:
    """Returns the arguments of an Engine."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model is {type(model).__name__}, but must be a torch.nn.Module")
    if torch.get_default_device().type == "meta":
        raise InputError("initialize is on the meta device; call it after that block")
    world = init_distributed()
    settings = _read_config(config, model)
    _check_model(model)
    chosen = _choose_optimizer(model, optimizer, model_parameters, settings)
    scheduler = _choose_scheduler(chosen, lr_scheduler, settings)
    takes_all = model_parameters is None and chosen is not optimizer
    adopted = AdoptedOptimizer(chosen, settings, takes_all) if chosen else None
    stepping = Stepping(model, adopted, settings)
    loader = None if training_data is None else Loader(training_data, collate_fn, settings)
    saved = None
    if weights_for:
        with without_wrappers(model) as bare:
            saved = weights_for(bare)
    stepping.changes.check_groups()
    if double := next((name for name, p in model.named_parameters() if p.dtype == torch.float64), None):
        note(f"{double} and any other float64 parameter are rounded to fp32, the type of the masters")

    guard_modules()
    expose_gradients()
    follow_backward()
    support_compiling()
    raw_access.guard_pointers()
    hide_dispatch_key()
    intercept_new_threads()
    if settings.stage == 3:
        raw_access.guard_paged_tensors()
        guard_profiler()
    filling = Filling(model, world.device, saved)
    place_buffers(model, world.device, settings.dtype)
    filling.finish(stepping.start(world.device).native)
    return stepping, scheduler, loader
