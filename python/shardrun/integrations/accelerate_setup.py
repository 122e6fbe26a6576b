"""Adapts Accelerate's start to the facade. Every job with Accelerate runs this, so it imports no engine."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def _uses_deepspeed() -> bool:
    """Accelerate and the Trainer set this variable too, when a script asks them for DeepSpeed."""
    return os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"


@contextmanager
def _without_asking_for_cpus(options: dict[str, Any]) -> Iterator[None]:
    """Asked for CPUs, Accelerate silently drops DeepSpeed. Where there is no GPU, it need not be asked."""
    asked = None
    if _uses_deepspeed() and not sys.modules["torch"].cuda.is_available():
        options.pop("cpu", None)
        asked = os.environ.pop("ACCELERATE_USE_CPU", None)
    try:
        yield
    finally:
        if asked is not None:
            os.environ["ACCELERATE_USE_CPU"] = asked


def unwrap_without_importing() -> None:
    """Keeps Accelerate from importing `deepspeed` only to ask whether a model is its engine."""
    other: Any = sys.modules["accelerate.utils.other"]
    other.is_deepspeed_available = lambda: "deepspeed" in sys.modules


def count_every_process() -> None:
    """Makes a DeepSpeed job without GPUs data parallel, or else refuses it.

    Left alone, Accelerate finds no backend there and counts one process on each rank. All ranks would then
    train on the same batches, and all would write the same files.
    """
    state: Any = sys.modules["accelerate.state"]
    kinds = state.DistributedType
    choose = getattr(state.PartialState, "_prepare_backend", None)
    start = state.AcceleratorState.__init__

    def choose_gloo_for_cpus(*args: Any, **kwargs: Any) -> Any:
        assert choose is not None
        chosen = choose(*args, **kwargs)
        if _uses_deepspeed() and chosen == (None, kinds.NO) and int(os.environ.get("LOCAL_RANK", -1)) != -1:
            return "gloo", kinds.MULTI_CPU
        return chosen

    @functools.wraps(start)
    def start_and_check(self: Any, *args: Any, **kwargs: Any) -> None:
        with _without_asking_for_cpus(kwargs):
            start(self, *args, **kwargs)
        if self.distributed_type != kinds.DEEPSPEED:
            return
        ranks = int(os.environ.get("WORLD_SIZE", self.num_processes))
        if self.num_processes != ranks:
            raise RuntimeError(
                f"the job has {ranks} ranks, but Accelerate counts {self.num_processes}, so they would not "
                "divide the data. That happens without a GPU, if PartialState() is called before DeepSpeed "
                "is asked for. Launch with `shardrun run --use_deepspeed`, or call PartialState(cpu=True)"
            )

    if choose is not None:
        state.PartialState._prepare_backend = choose_gloo_for_cpus
    state.AcceleratorState.__init__ = start_and_check
