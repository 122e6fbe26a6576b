"""router_aux_loss_coef adds the load-balancing loss that transformers computes, or is refused."""

import json

import pytest
import torch
import transformers
from hosted.plain_loop import Case, batch_of, rows_for
from shardrun import InputError
from shardrun.worker.passes import Passes
from shardrun.worker.source import Source
from support import tiny
from support.jobs import Job

WEIGHT = 0.3


def built(folder, weight):
    file = folder / "config.json"
    return Source("no reason", str(file), file.read_text(), "", "", False, weight).construct("causal_lm")


def loss_of(folder, weight, batch):
    """None if the model leaves the loss to the worker."""
    model = built(folder, weight)
    return Passes(model, "causal_lm", bool(weight)).run(False, positions=torch.arange(2), **batch).get("loss")


def test_a_job_adds_the_loss_and_exports_the_configuration_as_it_was(tmp_path):
    case = Case(tmp_path, "qwen3_moe", "causal_lm", stage=3, ranks=2, router_aux_loss_coef=WEIGHT)
    case.check()
    assert not json.loads((case.job.output / "config.json").read_text())["output_router_logits"]


def test_a_model_of_images_and_text_adds_it_too(tmp_path):
    config = tiny.tiny_config("qwen3_vl_moe")
    plain = transformers.AutoModelForImageTextToText.from_config(config)
    config.save_pretrained(tmp_path)
    model = built(tmp_path, WEIGHT)
    model.load_state_dict(plain.state_dict())
    batch, _ = batch_of("causal_lm", rows_for("causal_lm", 3))
    expected = plain(**batch).loss + WEIGHT * plain(**batch, output_router_logits=True).aux_loss
    outputs = Passes(model, "causal_lm", balances_routers=True).run(False, positions=torch.arange(2), **batch)
    torch.testing.assert_close(outputs["loss"], expected)


def test_zero_leaves_out_a_loss_that_the_configuration_asks_for(tmp_path):
    tiny.save_tiny_model(tmp_path, "mixtral", "causal_lm", output_router_logits=True)
    batch, _ = batch_of("causal_lm", rows_for("causal_lm", 3))
    assert loss_of(tmp_path, None, batch) is not None
    assert loss_of(tmp_path, 0.0, batch) is None


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [("phi3", "has no router_aux_loss_coef"), ("llama4_text", "has no load-balancing loss")],
)
def test_a_model_without_the_loss_refuses_the_key(tmp_path, model_type, cause):
    tiny.save_tiny_model(tmp_path, model_type, "causal_lm")
    batch, _ = batch_of("causal_lm", rows_for("causal_lm", 3))
    with pytest.raises(InputError, match=cause):
        loss_of(tmp_path, WEIGHT, batch)


def test_a_built_in_model_refuses_the_key(tmp_path):
    job = Job(tmp_path, router_aux_loss_coef=WEIGHT).train(expect=2)
    assert "router_aux_loss_coef is for causal_lm on a mixture of experts" in job.console
