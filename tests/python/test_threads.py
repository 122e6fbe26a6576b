"""Any thread may use the parameters and call the engine, whenever it was started."""

import _thread
import contextlib
import copy
import ctypes
import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import shardrun
import torch
import torch.distributed as dist
from python.architectures import build, tokens
from python.training import Pass, Unsharded, assert_same, every_stage, mlp, mlp_loss, square, start, train
from support.jobs import DEADLINE
from torch import nn

two_ranks = pytest.mark.parametrize("world", [2])


def as_task(function):
    future = Future()

    def task(*_arguments):
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    return task, future


def on_a_bare_thread(function):
    task, future = as_task(function)
    _thread.start_new_thread(task, ())
    return future.result()


def on_a_native_thread(function):
    task, future = as_task(function)
    libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
    entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(task)
    assert libc.pthread_create(ctypes.byref(thread), None, entry, None) == 0
    assert libc.pthread_join(thread, None) == 0
    return future.result()


@contextlib.contextmanager
def early_thread():
    """Starts a thread as if no engine had been made yet. Gives a function that runs another there."""
    profiler = threading.getprofile()
    threading.setprofile(None)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        threading.setprofile(profiler)
        yield lambda function: pool.submit(function).result()


@contextlib.contextmanager
def in_the_background(function):
    """Calls it over and over while the block runs, and at least once."""
    done = threading.Event()

    def repeat():
        function()
        while not done.is_set():
            function()

    task, future = as_task(repeat)
    _thread.start_new_thread(task, ())
    try:
        yield
    finally:
        done.set()
    future.result()


THREADS = {
    "early": early_thread,
    "bare": lambda: contextlib.nullcontext(on_a_bare_thread),
    "native": lambda: contextlib.nullcontext(on_a_native_thread),
}


@two_ranks
@every_stage
@pytest.mark.parametrize("kind", THREADS)
def test_a_thread_reads_and_writes_parameters_and_their_views(world, stage, kind):
    with THREADS[kind]() as run:
        model = mlp()
        expected = dict(copy.deepcopy(model.state_dict()))
        engine = start(model, stage)
        view, alias = model[2].weight.data.T[3], torch.empty(0).set_(model[4].bias.data)
        if engine.global_rank == 1:
            run(view.zero_)
            run(alias.neg_)
            assert_same(run(model[6].weight.sum), expected["6.weight"].sum())
    expected["2.weight"][:, 3] = 0
    expected["4.bias"].neg_()
    assert_same(engine.full_state_dict(), expected)


@every_stage
@pytest.mark.parametrize("kind", ["early", "native"])
def test_the_whole_loop_runs_on_another_thread(world, stage, kind, tmp_path):
    def uneven(model, at):
        hidden = model(at.randn(4, 16))
        return square(model(hidden) if at.rank == 0 else hidden)

    def loop():
        for step in range(3):
            train(engine, uneven, [step])
            # Rank 0 still needs the others when they come to their collective.
            if engine.global_rank == 0:
                model(torch.ones(16))
            dist.all_reduce(count := torch.ones(()))
            assert count == world
        engine.save_checkpoint(tmp_path)

    with THREADS[kind]() as run:
        model = mlp()
        reference = Unsharded(model, "bf16").train(uneven)
        engine = start(model, stage, "bf16")
        run(loop)
    reference.assert_matches(engine)


@every_stage
def test_a_logger_reads_whole_steps_while_the_training_goes_on(world, stage):
    model, twin, seen = mlp(), mlp(), []
    twin.load_state_dict(model.state_dict())
    alone = start(twin, stage)
    history = [torch.stack([layer.weight for layer in twin[::2]])]
    for step in range(12):
        train(alone, steps=[step])
        history.append(torch.stack([layer.weight for layer in twin[::2]]))

    def log():
        # Slicing keeps the interpreter lock.
        seen.append(torch.stack([layer.weight[:] for layer in model[::2]]))

    engine = start(model, stage)
    with in_the_background(log) if engine.global_rank != 1 else contextlib.nullcontext():
        train(engine, steps=range(12))
    assert_same(engine.full_state_dict(), alone.full_state_dict())
    assert all(any(weights.equal(past) for past in history) for weights in seen)


@two_ranks
@pytest.mark.parametrize("stage", [1, 3])
def test_a_logger_reads_all_state_while_a_plain_loop_clips_and_unfreezes(world, stage):
    def loop(model, optimizer, ranks):
        for step in range(8):
            model[step // 2 * 2].requires_grad_()
            (sum(mlp_loss(model, Pass(step, rank)) for rank in ranks) / len(ranks)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()

    def log():
        assert engine.global_steps <= 8 and model[6].weight.isfinite().all()
        if engine.global_steps > 0:
            assert engine.optimizer.state[model[0].weight]["square_avg"].sum() > 0

    rmsprop = lambda model: torch.optim.RMSprop(model.parameters(), eps=1e-2)  # noqa: E731
    model = mlp()
    model[1:].requires_grad_(False)
    plain = copy.deepcopy(model)
    loop(plain, rmsprop(plain), range(world))
    engine = start(model, stage, optimizer=rmsprop)
    with in_the_background(log) if engine.global_rank == 0 else contextlib.nullcontext():
        loop(model, engine.optimizer, [engine.global_rank])
    torch.testing.assert_close(engine.full_state_dict(), dict(plain.state_dict()))


@two_ranks
@pytest.mark.parametrize("stage", [1, 3])
def test_no_write_of_a_background_thread_is_lost(world, stage):
    model = mlp()
    model.counts = nn.Parameter(torch.zeros(world), requires_grad=False)
    engine, calls = start(model, stage), []

    def count():
        calls.append(model.counts[engine.global_rank].add_(1))

    with in_the_background(count), in_the_background(count):
        train(engine, steps=range(5))
    assert engine.full_state_dict()["counts"][engine.global_rank] == len(calls)


@two_ranks
def test_a_thread_edits_a_model_that_init_has_sharded(world):
    with early_thread() as run:
        with shardrun.zero.Init():
            model = nn.Linear(300, 300)
        run(model.weight.data.zero_)
        assert_same(model.weight.new_tensor(1), torch.ones(()))
    assert not start(model, 3).full_state_dict()["weight"].any()


@two_ranks
def test_generation_streams_from_a_thread_while_the_main_one_waits(world):
    class Streamer(queue.Queue):
        def end(self):
            self.put(None)

    model, _ = build("llama")
    Pass(0, dist.get_rank())
    prompt, length = tokens(3), 2 + 5 * dist.get_rank()
    options = {"min_new_tokens": length, "max_new_tokens": length, "attention_mask": torch.ones_like(prompt)}
    expected = model.eval().generate(prompt, **options)
    engine, streamer = start(model, 3), Streamer()
    thread = threading.Thread(target=engine.generate, args=[prompt], kwargs=options | {"streamer": streamer})
    thread.start()
    parts = []
    while (part := streamer.get()) is not None:
        parts.append(part.view(2, -1))
    thread.join()
    dist.barrier()
    assert_same(torch.cat(parts, 1), expected)


@two_ranks
def test_several_threads_evaluate_at_once(world):
    model, inputs = mlp(), torch.randn(12, 4, 16)
    expected = model(inputs)
    engine = start(model, 3)
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(torch.no_grad()(engine), inputs))
    shardrun.barrier()
    torch.testing.assert_close(torch.stack(outputs), expected)


@two_ranks
def test_a_hook_of_the_backward_pass_may_wait_for_a_thread_that_reads_weights(world):
    model, sums = mlp(), []
    reference = Unsharded(model).train(steps=[0])
    expected = model[6].weight.sum()
    engine = start(model, 3)
    model[0].weight.register_hook(lambda _: sums.append(on_a_bare_thread(model[6].weight.sum)))
    reference.assert_matches(train(engine, mlp_loss, [0]))
    assert_same(sums, [expected])


@two_ranks
def test_a_background_thread_makes_collectives_in_a_group_of_its_own(world):
    model = mlp()
    # PyTorch greets each new group on the standard output.
    with open(os.devnull, "w") as nowhere, os.fdopen(os.dup(1)) as output:
        os.dup2(nowhere.fileno(), 1)
        group = dist.new_group()
        os.dup2(output.fileno(), 1)
    reference = Unsharded(model).train(steps=range(6))
    engine = start(model, 3)

    def report():
        for _ in range(10):
            dist.all_reduce(count := torch.ones(()), group=group)
            assert count == world and model[0].bias.isfinite().all()

    with ThreadPoolExecutor(1) as pool:
        reporting = pool.submit(report)
        train(engine, steps=range(6))
        # A rank that only waited for its thread would not serve the other's.
        done = torch.zeros(())
        while not done:
            dist.all_reduce(done.fill_(reporting.done()), dist.ReduceOp.MIN)
        reporting.result()
    reference.assert_matches(engine)


@two_ranks
def test_a_kernels_own_threads_use_a_parameter(world):
    model = nn.Conv3d(2, 3, 2)
    inputs = torch.randn(64, 2, 4, 4, 4)
    model.matrices = nn.Parameter(torch.randn(64, 30, 30))
    outputs = lambda: (model(inputs), torch.bmm(model.matrices, model.matrices), model.matrices.sort()[0])  # noqa: E731
    expected = outputs()
    start(model, 3)
    torch.set_num_threads(2)
    try:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            torch.testing.assert_close(outputs(), expected, rtol=1e-4, atol=1e-4)
    finally:
        torch.set_num_threads(1)


DAEMON = """
import threading, torch, shardrun
model, watching = torch.nn.Linear(4, 4), threading.Event()
def watch():
    while True:
        model.weight[0]
        watching.set()
shardrun.initialize(model=model, config={"train_batch_size": 1, "zero_optimization": {"stage": 3}})
threading.Thread(target=watch, daemon=True).start()
watching.wait()
"""


def test_a_process_exits_while_a_daemon_thread_uses_its_weights():
    subprocess.run([sys.executable, "-c", DAEMON], check=True, timeout=DEADLINE)
