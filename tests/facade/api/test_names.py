"""What the facade has, and how it refuses the rest."""

import importlib
import importlib.metadata
import importlib.util
import pkgutil

import pytest
import shardrun
import torch
from python.training import config, mlp


def test_every_module_imports_and_the_versions_agree():
    import deepspeed

    for module in pkgutil.walk_packages(deepspeed.__path__, "deepspeed."):
        importlib.import_module(module.name)
    assert importlib.metadata.version("deepspeed") == deepspeed.__version__
    from deepspeed.ops.op_builder import AsyncIOBuilder
    from deepspeed.runtime.pipe.module import PipelineModule

    assert deepspeed.ops.__compatible_ops__[AsyncIOBuilder.NAME]
    assert not isinstance(mlp(), PipelineModule)


@pytest.mark.parametrize(
    ("code", "error", "feature"),
    [
        ("deepspeed.PipelineModule(layers=[])", shardrun.Error, "pipeline parallelism"),
        ("class Mine(deepspeed.pipe.PipelineModule): ...\nMine()", shardrun.Error, "pipeline parallelism"),
        ("deepspeed.tp_model_init(None, 2)", shardrun.Error, "tensor parallelism"),
        ("deepspeed.init_inference(None)", shardrun.Error, "inference engine"),
        ("deepspeed.moe.layer.MoE(8)", shardrun.Error, "MoE layers"),
        ("deepspeed.initialize(mpu=1)", shardrun.Error, "tensor or sequence parallelism"),
        ("deepspeed.initialize(mesh_param=(1, 2))", shardrun.Error, "tensor or sequence parallelism"),
        ("import deepspeed.runtime.sequence_parallel.ulysses_sp", ImportError, "sequence parallelism"),
        ("from deepspeed.utils import groups", ImportError, "tensor or sequence parallelism"),
        ("deepspeed.module_inject", AttributeError, "tensor parallelism"),
        ("deepspeed.zero.TiledLinear", AttributeError, "TiledLinear is not available"),
    ],
)
def test_what_is_lacking_is_refused_by_name(code, error, feature):
    import deepspeed

    with pytest.raises(error, match=feature):
        exec(code, {"deepspeed": deepspeed})


def test_a_script_can_ask_what_there_is():
    import deepspeed

    assert importlib.util.find_spec("deepspeed.ops.deepspeed4science") is None
    engine = deepspeed.initialize(model=mlp(), config=config(0))[0]
    assert not hasattr(deepspeed, "sequence") and not hasattr(engine, "offload_states")
    with pytest.raises(AttributeError, match="pipeline parallelism"):
        engine.train_batch()
    with pytest.raises(shardrun.InputError, match="pipeline"):
        deepspeed.initialize(model=mlp(), config=config(0, pipeline={"stages": 2}))


def test_comm_and_the_accelerator_work_on_the_cpu():
    import deepspeed.comm as dist
    from deepspeed.accelerator import get_accelerator

    dist.init_distributed("nccl", auto_mpi_discovery=False)
    device = get_accelerator()
    device.set_device(dist.get_local_rank())
    total = torch.tensor(dist.get_rank() + 1, device=device.device_name(dist.get_local_rank()))
    dist.all_reduce(total, op=dist.ReduceOp.SUM, group=dist.get_world_group())
    assert (total, device.communication_backend_name(), device.max_memory_allocated()) == (3, "gloo", 0)


def test_the_estimators_give_the_bytes_of_the_manual():
    import contextlib
    import io

    from deepspeed.runtime.zero import stage3, stage_1_and_2

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        stage_1_and_2.estimate_zero2_model_states_mem_needs_all_cold(2**30, 4, 2)
        with torch.device("meta"):
            model = torch.nn.Sequential(*(torch.nn.Linear(2**14, 2**14, bias=False) for _ in range(4)))
        stage3.estimate_zero3_model_states_mem_needs_all_live(model, 8)
    assert "4.00GB | offload_optimizer=none" in printed.getvalue()
    assert "3.00GB | offload_param=none, offload_optimizer=none" in printed.getvalue()
