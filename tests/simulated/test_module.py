"""The Python module on simulated GPUs, against plain PyTorch on the CPU."""

import pytest
from simulated import ranks

pytestmark = pytest.mark.xdist_group("simulated")


@pytest.mark.parametrize(
    ("world", "stage", "precision", "tier"),
    [
        (2, 0, "fp16", "none"),
        (3, 1, "bf16", "cpu"),
        (2, 2, "bf16", "nvme"),
        (3, 3, "fp32", "none"),
        (2, 3, "fp16", "cpu"),
        (2, 3, "fp32", "nvme"),
    ],
)
def test_training(tmp_path, world, stage, precision, tier):
    ranks.check("train", world, stage=stage, precision=precision, tier=tier, folder=str(tmp_path))


@pytest.mark.parametrize(("stage", "tier"), [(1, "none"), (2, "cpu"), (3, "none"), (3, "cpu")])
def test_ranks_that_take_different_paths(stage, tier):
    ranks.check("take_different_paths", 3, stage=stage, tier=tier)


@pytest.mark.parametrize(
    ("world", "stage", "tier"),
    [(2, 1, "none"), (1, 2, "none"), (1, 3, "none"), (2, 3, "none"), (2, 3, "cpu")],
)
def test_a_module_with_a_stream_of_its_own(world, stage, tier):
    ranks.check("use_side_stream", world, stage=stage, tier=tier)


@pytest.mark.parametrize(("stage", "tier"), [(1, "none"), (2, "cpu"), (3, "none")])
def test_a_loop_on_another_stream(stage, tier):
    ranks.check("train_on_side_stream", 2, stage=stage, tier=tier)


@pytest.mark.parametrize("stage", [0, 2])
def test_two_backward_passes_before_a_step(stage):
    ranks.check("backward_twice", 2, stage=stage)


@pytest.mark.parametrize("tier", ["none", "cpu"])
def test_a_write_to_a_parameter(tier):
    ranks.check("write_parameters", 2, tier=tier)


@pytest.mark.parametrize("program", ["write_in_a_pass", "step_in_a_pass"])
def test_a_change_of_weights_with_a_gather_under_way(program):
    ranks.check(program, 1)


def test_accumulating_one_unit_on_disk(tmp_path):
    ranks.check("train_one_unit", 1, folder=str(tmp_path))


@pytest.mark.parametrize(("stage", "tier"), [(0, "none"), (1, "cpu"), (3, "none"), (3, "cpu")])
def test_gradients_and_an_optimizer_of_the_programs_own(stage, tier):
    ranks.check("touch_shards", 3, stage=stage, tier=tier)


def test_reading_an_offloaded_gradient():
    ranks.check("read_gradient", 1, tier="cpu")


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("tier", ["none", "cpu"])
def test_closing_with_a_gather_under_way(world, tier):
    ranks.check("close_in_a_pass", world, tier=tier)


def test_a_rank_may_exit_right_after_destroy():
    ranks.check("save_after_destroy", 2)


def test_a_rank_that_has_exited_still_serves_a_gather():
    ranks.check("read_while_others_exit", 2)


def test_a_pass_right_after_a_load(tmp_path):
    ranks.check("pass_after_load", 1, folder=str(tmp_path))


def test_an_exit_with_a_gather_under_way_finishes_it_and_destroys_the_communicator(tmp_path):
    ranks.check("exit_in_a_pass", 2, {"log": tmp_path / "log"})
    assert (tmp_path / "log").read_text().count("communicator destroyed") == 2


def test_a_collective_of_the_users_own_comes_after_the_engines():
    ranks.check("own_collective", 2)


def test_a_fault_of_the_network_ends_the_rank_and_is_named():
    status, output = ranks.run("train", 2, {"nccl_fault": 9}, stage=3)
    assert status == 1
    assert "during a collective on the GPU: a simulated fault of the network" in output
