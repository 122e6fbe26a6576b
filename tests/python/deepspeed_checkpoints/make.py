"""Writes VERSION.tar.xz, with the runs of runs.py that name the installed version of DeepSpeed.

    DS_ACCELERATOR=cpu torchrun --nproc_per_node 3 make.py

Each run is saved half way. Its expected.pt has what DeepSpeed itself held then, and at the run's end.
"""

import shutil
import tarfile
import tempfile
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from runs import CLIENT_STATE, RUNS, SAVED_AT, STEPS


def state_of(engine, run):
    masters, moments = {}, {}
    for name, parameter in engine.module.named_parameters():
        if not parameter.requires_grad:
            continue
        if run.precision == "fp32":
            # The run's end shows any fault in the moments, whose getter fails in some of these layouts.
            masters[name] = safe_get_full_fp32_param(parameter) if run.stage == 3 else parameter
        elif run.stage > 0:
            masters[name] = safe_get_full_fp32_param(parameter)
            moments[name] = safe_get_full_optimizer_state(parameter, "exp_avg_sq")
        elif run.flat:
            wrapper = engine.optimizer
            for group, flat in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True):
                pieces = dict(zip(group, flat.split([member.numel() for member in group]), strict=True))
                if parameter in pieces:
                    masters[name] = pieces[parameter].view_as(parameter)
        else:
            wrapper = engine.optimizer
            pairs = zip(sum(wrapper.fp16_groups, []), sum(wrapper.fp32_groups, []), strict=True)
            masters[name] = dict(pairs)[parameter]
            moments[name] = wrapper.optimizer.state[masters[name]]["exp_avg_sq"]
    return {
        "masters": {name: tensor.tolist() for name, tensor in masters.items()},
        "exp_avg_sq": {name: tensor.tolist() for name, tensor in moments.items()},
        "lr": engine.get_lr(),
        "skipped_steps": engine.skipped_steps,
        "loss_scale": float(loss_scale(engine.optimizer)) if run.precision == "fp16" else 1.0,
    }


def loss_scale(optimizer):
    return getattr(optimizer, "loss_scale_config", optimizer).cur_scale


def make(run, folder):
    arguments = run.arguments(seed=0)
    arguments["config"] |= run.settings | {
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    arguments["config"]["zero_optimization"] |= run.zero | {
        "reduce_bucket_size": 1000,
        "stage3_param_persistence_threshold": 6,
        "stage3_allgather_sequential": True,
    }
    deepspeed.runtime.engine.FusedAdam = torch.optim.AdamW if run.flat else deepspeed.ops.adam.FusedAdam
    engine = deepspeed.initialize(**arguments)[0]

    def scale():
        """At stage 0, DeepSpeed divides the gradient by the loss scale, but does not multiply the loss."""
        return loss_scale(engine.optimizer) if run.stage == 0 and run.precision == "fp16" else 1

    run.train(engine, range(SAVED_AT), scale)
    engine.save_checkpoint(folder, client_state=CLIENT_STATE, exclude_frozen_parameters=run.exclude_frozen)
    saved = state_of(engine, run)
    run.train(engine, range(SAVED_AT, STEPS), scale)
    expected = {"saved": saved, "final": state_of(engine, run)}
    if dist.get_rank() == 0:
        torch.save(expected, folder / "expected.pt")


def anonymous(entry):
    # That script is DeepSpeed's code.
    if entry.name.endswith("zero_to_fp32.py"):
        return None
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    # These spare the build of an extension, and allow fp16 on any CPU.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed("gloo")
    shared = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(shared)
    version = deepspeed.__version__.strip()
    names = [name for name, run in RUNS.items() if run.version == version]
    for name in names:
        make(RUNS[name], Path(shared[0], name))
    if dist.get_rank() == 0:
        with tarfile.open(Path(__file__).with_name(f"{version}.tar.xz"), "w:xz") as archive:
            for name in names:
                archive.add(Path(shared[0], name), name, filter=anonymous)
        shutil.rmtree(shared[0])
    dist.destroy_process_group()
