"""What the ranks of ranks.py run. Each fails by an exception, or by the simulated GPU's verdict."""

import contextlib
import ctypes
import threading

import shardrun
import torch
import torch.distributed as dist
from python.training import Pass, Unsharded, mlp, mlp_loss, square
from torch import nn

from python import training


def current_stream():
    return torch.accelerator.current_stream()


@contextlib.contextmanager
def on_stream(stream):
    previous = current_stream()
    torch.accelerator.set_stream(stream)
    yield
    torch.accelerator.set_stream(previous)


# ---- Mistakes that the simulated GPU must find. With `mended`, the same program without the mistake.


def unordered_streams(mended):
    side = torch.Stream("cuda")
    values = torch.ones(8, device="cuda")
    if mended:
        side.wait_stream(current_stream())
    with on_stream(side):
        assert values.sum().item() == 8


def early_reuse(mended):
    side = torch.Stream("cuda")
    values = torch.ones(8, device="cuda")
    side.wait_stream(current_stream())
    with on_stream(side):
        values.sum()
    if mended:
        values.record_stream(side)
    del values
    assert torch.empty(3, device="cuda").isnan().all()


def host_argument(mended):
    torch.ones(8, device="cuda").dot(torch.ones(8, device="cuda" if mended else "cpu"))


def changed_source(mended):
    source = torch.ones(8).pin_memory()
    copy = source.to("cuda", non_blocking=True)
    if mended:
        current_stream().synchronize()
    source.zero_()
    assert copy.sum().item() == 8


def early_read(mended):
    copy = torch.ones(8, device="cuda").to("cpu", non_blocking=True)
    if mended:
        current_stream().synchronize()
    assert copy.sum().item() == 8, f"the host read {copy.sum().item()}"


def event_on_new_thread(mended):
    torch.cuda.set_device(1)
    stream = current_stream()

    def record():
        if mended:
            torch.cuda.set_device(1)
        stream.record_event()

    thread = threading.Thread(target=record)
    thread.start()
    thread.join()


# ---- The engine


def join():
    assert shardrun.init_distributed().device.type == "cuda"
    torch.manual_seed(0)


def offload(tier, stage, folder):
    block = {"device": tier, "nvme_path": folder}
    return {"offload_optimizer": block} | ({"offload_param": block} if stage == 3 else {})


def on_engine(model, values):
    return values.to(model.device) if isinstance(model, shardrun.Engine) else values


def loss(model, at):
    return square(model(on_engine(model, at.randn(4, 16))))


def loss_by_rank(model, at):
    return square(model(on_engine(model, at.randn(4, 16)), at.rank))


def train(stage, precision="fp32", tier="none", folder=""):
    join()
    training.check(mlp(), loss, stage, precision, accumulation=2, zero=offload(tier, stage, folder))


def train_one_unit(folder):
    """Its gradient sums are fetched from the disk right after they were put back."""
    join()
    zero = offload("nvme", 2, folder) | {"reduce_bucket_size": 9999}
    training.check(mlp(), loss, 2, accumulation=3, zero=zero)


class Detours(nn.Module):
    """Each rank takes its own way, and one layer twice."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(5))

    def forward(self, values, rank):
        for index in (0, 1 + rank, 4 - rank, 0):
            values = self.layers[index](values).tanh()
        return values


def take_different_paths(stage, tier="none"):
    join()
    training.check(Detours(), loss_by_rank, stage, accumulation=2, zero=offload(tier, stage, ""))


def in_parallel(left, right, values):
    """Runs `left` on a stream of its own, with all that PyTorch asks of a module that does so."""
    if not values.is_cuda:
        return left(values) + right(values)
    main, side = current_stream(), torch.Stream(values.device)
    side.wait_stream(main)
    values.record_stream(side)
    with on_stream(side):
        from_left = left(values)
    from_right = right(values)
    main.wait_stream(side)
    from_left.record_stream(main)
    return from_left + from_right


class Forks(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.short, self.long, self.shared, self.late = (
            mlp(layers) for layers in (1, 1, 5, 1, 1)
        )
        self.last = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))

    def forward(self, values, rank):
        # The weights that one stream reads are gathered, and evicted, by the other.
        values = in_parallel(self.short, self.long, self.first(values))
        # Both streams read one gather.
        values = in_parallel(self.shared, self.shared, values)

        def last(values):
            for layer in self.last:
                values = nn.functional.linear(values, layer.weight, layer.bias if rank > 0 else None)
            return values

        # Rank 0 never completes the last units, and is asked to reduce them while on its side stream.
        return in_parallel(self.late, last, values)


def use_side_stream(stage, tier="none"):
    join()
    zero = offload(tier, stage, "") | {"stage3_max_live_parameters": 1200}
    training.check(Forks(), loss_by_rank, stage, accumulation=2, zero=zero)


def train_on_side_stream(stage, tier="none"):
    """The engine is made on the default stream, and used on another. Rank 1 has no data."""
    join()
    model = mlp()
    reference = Unsharded(model).train(mlp_loss, passes=[1, 0])
    engine = training.start(model, stage, zero=offload(tier, stage, ""))
    side = torch.Stream(engine.device)
    side.wait_stream(current_stream())
    with on_stream(side):
        for step in range(3):
            if engine.global_rank == 0:
                engine.backward(loss(engine, Pass(step, 0)))
            engine.step()
        reference.assert_matches(engine)


def backward_twice(stage):
    """The second pass adds to units that have been reduced, some of them on one rank alone."""

    def losses(model, at):
        values = on_engine(model, at.randn(4, 16))
        return (square(model(values, path)) for path in (0, at.rank))

    join()
    model = Detours()
    reference = Unsharded(model).train(lambda model, at: sum(losses(model, at)), range(1))
    engine = training.start(model, stage)
    for value in losses(engine, Pass(0, engine.global_rank)):
        engine.backward(value)
    engine.step()
    reference.assert_matches(engine)


def start_a_pass(tier="none"):
    """Leaves a gather under way, for a layer that does not come."""
    join()
    model = mlp()
    ahead = {"stage3_max_live_parameters": 9999, "stage3_prefetch_bucket_size": 9999}
    engine = training.start(model, 3, zero=offload(tier, 3, "") | ahead)
    with torch.no_grad():
        model[0](Pass(0, 0).randn(4, 16).to(engine.device))
    return engine


def write_parameters(tier="none"):
    """Where the ranks disagree, the lowest rank's value stays."""
    engine = start_a_pass(tier)
    with torch.no_grad():
        engine.module[0].weight.fill_(1 + engine.global_rank)
    assert engine.full_state_dict()["0.weight"].eq(1).all()


def write_in_a_pass():
    engine = start_a_pass()
    shardrun.utils.safe_set_full_fp32_param(engine.module[6].weight, torch.ones(16, 16))
    assert engine.module[6].weight.eq(1).all()


def step_in_a_pass():
    engine = start_a_pass()
    engine.step()
    torch.ones(8, device=engine.device)


def read_gradient(tier):
    join()
    model = mlp()
    reference = Unsharded(model)
    reference.backward(mlp_loss, 0)
    engine = training.start(model, 2, zero=offload(tier, 2, ""))
    engine.backward(loss(engine, Pass(0, engine.global_rank)))
    gradient = shardrun.utils.safe_get_full_grad(model[0].weight)
    torch.testing.assert_close(gradient.cpu(), reference.masters[0].weight.grad)


def touch_shards(stage, tier="none"):
    """Under zero.Init, the ranks draw different weights. The loop runs on a stream of its own."""
    join()
    plain = mlp()
    torch.manual_seed(dist.get_rank())
    with shardrun.zero.Init():
        model = mlp()

    def optimizer(either):
        either[0].requires_grad_(False)
        return torch.optim.RMSprop(either.parameters(), 1e-3, eps=1e-2)

    def touch(either):
        read = either[2].weight.grad.clone().cpu()
        either[4].weight.grad[3:12] = 0.1
        either[0].requires_grad_(True)
        return read, nn.utils.clip_grad_norm_(either.parameters(), 0.1).cpu()

    reference = Unsharded(plain, optimizer=optimizer)
    engine = training.start(model, stage, optimizer=optimizer, zero=offload(tier, stage, ""))
    side = torch.Stream(engine.device)
    side.wait_stream(current_stream())
    with on_stream(side):
        for step in range(2):
            reference.backward(mlp_loss, step)
            engine.backward(loss(engine, Pass(step, engine.global_rank)))
            torch.testing.assert_close(touch(model), touch(reference.masters))
            engine.step()
            reference.optimizer.step()
            reference.optimizer.zero_grad()
        reference.assert_matches(engine)


def complex_weight_in_bf16():
    join()
    model = mlp(1)
    model.phase = nn.Parameter(torch.randn(200, dtype=torch.complex64))
    expected = model.phase.detach().clone()
    engine = training.start(model, 1, "bf16")
    torch.testing.assert_close(model.phase.detach().cpu(), expected)
    engine.backward(torch.view_as_real(model.phase).square().sum())
    engine.step()
    torch.testing.assert_close(model.phase.detach().cpu(), expected * (1 - 0.05 * 2.01))


def close_in_a_pass(tier="none"):
    engine = start_a_pass(tier)
    engine._native.close(False)
    # It may get the memory of that gather.
    torch.ones(8, device=engine.device)


def exit_in_a_pass():
    global kept
    kept = start_a_pass()


def read_while_others_exit():
    global kept
    join()
    model = mlp()
    expected = model[6].weight.detach().clone()
    kept = training.start(model, 3)
    if kept.global_rank == 0:
        training.assert_same(model[6].weight.detach().clone().cpu(), expected)


def pass_after_load(folder):
    """At stage 0 nothing else waits for the copy stream."""
    join()
    engine = training.start(mlp(), 0)
    before = loss(engine, Pass(0, 0)).item()
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    assert loss(engine, Pass(0, 0)).item() == before


def save_after_destroy():
    """Only rank 0 waits for the weights that all have gathered."""
    join()
    model = mlp()
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    engine = training.start(model, 3)
    engine.destroy()
    if dist.get_rank() == 0:
        training.assert_same({name: value.cpu() for name, value in model.state_dict().items()}, expected)


class OwnCommunicator:
    """Does what torch.distributed does with NCCL, which a PyTorch without CUDA lacks."""

    class Id(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_ubyte * 128),)

    def __init__(self):
        self.nccl, self.handle, identity = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p(), self.Id()
        self.nccl.ncclGetUniqueId(ctypes.byref(identity))
        dist.broadcast(torch.frombuffer(identity, dtype=torch.uint8), 0)
        self.nccl.ncclCommInitRank(
            ctypes.byref(self.handle), dist.get_world_size(), identity, dist.get_rank()
        )

    def all_gather(self, values):
        gathered = values.new_empty(dist.get_world_size(), *values.shape)
        # The engine sees this one, and so behaves as before any collective of the user's.
        dist.all_reduce(torch.zeros(1))
        pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (values, gathered))
        byte_type, default_stream = 1, None
        self.nccl.ncclAllGather(
            *pointers, ctypes.c_size_t(values.nbytes), byte_type, self.handle, default_stream
        )
        return gathered


def own_collective():
    join()
    own = OwnCommunicator()
    engine = start_a_pass()
    mine = torch.full((1,), engine.global_rank, device=engine.device)
    assert own.all_gather(mine).flatten().tolist() == list(range(dist.get_world_size()))
