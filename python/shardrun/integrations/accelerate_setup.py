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


def gather_unless_forbidden() -> None:
    """Lets get_state_dict() work at stage 3, where Accelerate's default would fail a run at its very end.

    That default becomes 0. To Accelerate it is still false, but the engine can tell it from a user's false.
    """
    plugin: Any = sys.modules["accelerate.utils.dataclasses"].DeepSpeedPlugin
    start, fill = plugin.__post_init__, plugin.fill_match
    key = "stage3_gather_16bit_weights_on_model_save"

    @functools.wraps(start)
    def start_with_default(self: Any) -> None:
        is_asked = "ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL" in os.environ
        if self.zero3_save_16bit_model is None and not is_asked:
            self.zero3_save_16bit_model = 0
        start(self)

    @functools.wraps(fill)
    def fill_match(
        self: Any, ds_key_long: str, mismatches: Any = None, must_match: bool = True, **values: Any
    ) -> None:
        fill(self, ds_key_long, mismatches, must_match, **values)
        # Only a script insists on its values, through deepspeed_config_process().
        if ds_key_long == f"zero_optimization.{key}" and must_match and values.get(ds_key_long) is False:
            block = self.hf_ds_config.config["zero_optimization"]
            block[key] = bool(block.get(key))

    plugin.__post_init__, plugin.fill_match = start_with_default, fill_match


def offload_any_optimizer() -> None:
    """Under offload, Accelerate silently puts Adam in the place of any optimizer, since DeepSpeed needs that.

    Here only those are replaced whose packages have kernels for GPUs.
    """
    module: Any = sys.modules["accelerate.accelerator"]
    # Accelerate imports it only if it finds DeepSpeed.
    replace = getattr(module, "map_pytorch_optim_to_deepspeed", None)

    def choose(optimizer: Any) -> Any:
        packages = {kind.__module__.partition(".")[0] for kind in type(optimizer).__mro__}
        return replace(optimizer) if replace and packages & {"apex", "bitsandbytes", "torchao"} else optimizer

    module.map_pytorch_optim_to_deepspeed = choose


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
