"""DeepSpeed's learning-rate schedulers, as objects that a script can make and move."""

import argparse
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from .._native import InputError

VALID_LR_SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]

# One number for all groups, or one for each.
PerGroup = float | Sequence[float]


def _between(lows: list[float], highs: list[float], position: float) -> list[float]:
    return [low + (high - low) * position for low, high in zip(lows, highs, strict=True)]


class Schedule:
    """`last_batch_iteration` is -1 during the first step, and 0 during the second."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise InputError(f"{type(self).__name__} needs an optimizer, not {type(optimizer).__name__}")
        self.optimizer = optimizer
        self.last_batch_iteration = last_batch_iteration

    def _each(self, name: str, value: PerGroup) -> list[float]:
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        if len(values) != count:
            raise InputError(f"{name} has {len(values)} values, but the optimizer has {count} groups")
        return [float(one) for one in values]  # type: ignore[arg-type]

    def _apply(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def step(self, last_batch_iteration: int | None = None) -> None:
        moved = self.last_batch_iteration + 1
        self.last_batch_iteration = moved if last_batch_iteration is None else last_batch_iteration
        self._apply()

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: dict[str, Any]) -> None:
        self.step(sd["last_batch_iteration"])


class WarmupLR(Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        if warmup_type not in ("log", "linear"):
            raise InputError(f"warmup_type is {warmup_type}, but must be log or linear")
        if warmup_num_steps < 0:
            raise InputError(f"warmup_num_steps is {warmup_num_steps}, but must not be negative")
        self.min_lrs = self._each("warmup_min_lr", warmup_min_lr)
        self.max_lrs = self._each(
            "warmup_max_lr", self.get_last_lr() if warmup_max_lr is None else warmup_max_lr
        )
        self.warmup_num_steps, self.warmup_type = max(2, warmup_num_steps), warmup_type
        self._apply()

    def _warmth(self) -> float:
        index = max(0, self.last_batch_iteration)
        if self.warmup_type == "log":
            return math.log(index + 1, self.warmup_num_steps)
        return index / self.warmup_num_steps

    def _after_warmup(self) -> float:
        return 1.0

    def get_lr(self) -> list[float]:
        warming = self.last_batch_iteration < self.warmup_num_steps
        return _between(self.min_lrs, self.max_lrs, self._warmth() if warming else self._after_warmup())


class WarmupDecayLR(WarmupLR):
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        super().__init__(
            optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration
        )

    def _after_warmup(self) -> float:
        left = self.total_num_steps - self.last_batch_iteration
        return max(0, left) / max(1, self.total_num_steps - self.warmup_num_steps)


class WarmupCosineLR(WarmupLR):
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        self.warmup_min_ratio, self.cos_min_ratio = warmup_min_ratio, cos_min_ratio
        super().__init__(optimizer, 0.0, None, warmup_num_steps, warmup_type, last_batch_iteration)

    def _warmth(self) -> float:
        if self.last_batch_iteration < 0:
            return 0.0
        return self.warmup_min_ratio + (1 - self.warmup_min_ratio) * super()._warmth()

    def _after_warmup(self) -> float:
        done = self.last_batch_iteration + 1 - self.warmup_num_steps
        progress = min(1, done / max(1, self.total_num_steps - self.warmup_num_steps))
        return self.cos_min_ratio + (1 - self.cos_min_ratio) * (1 + math.cos(math.pi * progress)) / 2


class LRRangeTest(Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = 0.001,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        if lr_range_test_step_size <= 0:
            raise InputError(f"lr_range_test_step_size is {lr_range_test_step_size}, but must be positive")
        self.min_lr = self._each("lr_range_test_min_lr", lr_range_test_min_lr)
        self.step_size, self.step_rate = lr_range_test_step_size, lr_range_test_step_rate
        self.staircase = lr_range_test_staircase
        self._apply()

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self.step_size
        growth = self.step_rate * (math.floor(intervals) if self.staircase else intervals)
        return [rate * (1 + growth) for rate in self.min_lr]


class OneCycle(Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        rise = cycle_first_step_size
        fall = rise if cycle_second_step_size is None else cycle_second_step_size
        if rise <= 0 or fall < 0:
            raise InputError(f"the cycle's halves have {rise} and {fall} steps, but the first needs some")
        stairs = cycle_first_stair_count if cycle_second_stair_count is None else cycle_second_stair_count
        self._rise, self._fall = (rise, cycle_first_stair_count), (fall, stairs)
        self.total_size = rise + fall
        self.min_lrs = self._each("cycle_min_lr", cycle_min_lr)
        self.max_lrs = self._each("cycle_max_lr", cycle_max_lr)
        self._min_moms = self._each("cycle_min_mom", cycle_min_mom)
        self._max_moms = self._each("cycle_max_mom", cycle_max_mom)
        self.decay_step_size = decay_step_size
        self.decay_lr_rate, self.decay_mom_rate = decay_lr_rate, decay_mom_rate
        self.cycle_momentum = cycle_momentum and "betas" in optimizer.defaults
        self._apply()

    def _height(self) -> float:
        step = self.last_batch_iteration + 1
        if step >= self.total_size:
            return 0.0
        part, (whole, stairs) = (
            (step, self._rise) if step <= self._rise[0] else (self.total_size - step, self._fall)
        )
        return part * stairs // whole / stairs if stairs > 0 else part / whole

    def _decay(self, rate: float) -> float:
        past_cycle = max(0, self.last_batch_iteration + 1 - self.total_size)
        return 1 + rate * past_cycle / self.decay_step_size if self.decay_step_size else 1

    def get_lr(self) -> list[float]:
        rates = _between(self.min_lrs, self.max_lrs, self._height())
        return [rate / self._decay(self.decay_lr_rate) for rate in rates]

    def get_mom(self) -> list[tuple[float, float]] | None:
        # DeepSpeed's first step has the lowest momentum, and its second nearly the highest.
        depth = 1 if self.last_batch_iteration < 0 else self._height()
        betas = _between(self._max_moms, self._min_moms, depth)
        return [(b * self._decay(self.decay_mom_rate), 0.99) for b in betas] if self.cycle_momentum else None

    def _apply(self) -> None:
        super()._apply()
        for group, betas in zip(self.optimizer.param_groups, self.get_mom() or (), strict=False):
            group["betas"] = betas


def add_tuning_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Flags for the schedulers' settings, with DeepSpeed's defaults. Only the script reads them."""
    defaults = {
        **{"lr_range_test_min_lr": 0.001, "lr_range_test_step_rate": 1.0, "lr_range_test_staircase": False},
        **dict.fromkeys(("lr_range_test_step_size", "cycle_first_step_size", "decay_step_size"), 1000),
        **dict.fromkeys(
            ("cycle_first_stair_count", "cycle_second_stair_count", "cycle_second_step_size"), -1
        ),
        **{"cycle_min_lr": 0.01, "cycle_max_lr": 0.1, "cycle_min_mom": 0.8, "cycle_max_mom": 0.9},
        **{"decay_lr_rate": 0.0, "decay_mom_rate": 0.0, "warmup_min_ratio": 0.01, "cos_min_ratio": 0.01},
        **{"warmup_min_lr": 0.0, "warmup_max_lr": 0.001, "warmup_num_steps": 1000, "warmup_type": "log"},
    }
    group = parser.add_argument_group("learning-rate schedule")
    group.add_argument("--lr_schedule")
    group.add_argument("--cycle_momentum", action="store_true")
    for name, default in defaults.items():
        group.add_argument(f"--{name}", type=type(default), default=default)
    return parser
