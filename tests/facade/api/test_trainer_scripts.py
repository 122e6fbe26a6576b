"""The Trainer with deepspeed=, against the same Trainer over DistributedDataParallel."""

import copy

import pytest
import torch
import torch.distributed as dist
from facade.api.start import assert_moved_alike, start_afresh
from safetensors.torch import load_file

TOKENS = (torch.arange(20)[:, None] * 7 + torch.arange(8)) % 32
# Three micro-batches a rank make an epoch, so every second update has only one.
ROWS = [
    {"input_ids": row, "labels": row.masked_fill(torch.arange(8) < i % 5, -100)}
    for i, row in enumerate(TOKENS)
]
OPTIMIZER = {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")}
SCHEDULER = {
    "type": "WarmupDecayLR",
    "params": dict.fromkeys(
        ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"
    ),
}


def settings(stage, zero=None, **blocks):
    batch = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
    sizes = ["reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"]
    return copy.deepcopy(
        dict.fromkeys([*batch, "gradient_clipping"], "auto")
        | {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
        | {
            "zero_optimization": {"stage": stage}
            | dict.fromkeys(sizes[: 3 if stage == 3 else 1], "auto")
            | (zero or {})
        }
        | blocks
    )


def save_base(folder, seq2seq=False):
    """Returns its weights."""
    from transformers import LlamaConfig, LlamaForCausalLM, T5Config, T5ForConditionalGeneration

    if dist.get_rank() == 0:
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
        t5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        model = (
            T5ForConditionalGeneration(T5Config(vocab_size=32, decoder_start_token_id=0, **t5))
            if seq2seq
            else LlamaForCausalLM(LlamaConfig(vocab_size=32, tie_word_embeddings=True, **sizes))
        )
        model.save_pretrained(folder / "base")
    dist.barrier()
    return load_file(folder / "base/model.safetensors")


def make(folder, deepspeed, seq2seq=False, lazily=False, **arguments):
    import transformers

    start_afresh()
    arguments = {
        **{"max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        **{"learning_rate": 0.01, "adam_epsilon": 1e-4, "max_grad_norm": 0.5, "warmup_steps": 2},
        **{"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
        **arguments,
    }
    prefix, kind = ("Seq2Seq", "AutoModelForSeq2SeqLM") if seq2seq else ("", "AutoModelForCausalLM")
    args = getattr(transformers, f"{prefix}TrainingArguments")(
        str(folder / ("out" if deepspeed else "plain")), deepspeed=deepspeed, use_cpu=True, **arguments
    )

    def load():
        return getattr(transformers, kind).from_pretrained(folder / "base")

    model = {"model_init": load} if lazily else {"model": load()}
    trainer = getattr(transformers, f"{prefix}Trainer")(
        args=args, train_dataset=ROWS[:12], eval_dataset=ROWS[12:19], **model
    )
    assert trainer.is_deepspeed_enabled == bool(deepspeed)
    return trainer


def saved(trainer, folder):
    trainer.save_model(str(folder / "final"))
    dist.barrier()
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "final/model.safetensors").items()}
    dist.barrier()
    return weights


def logged(trainer, key):
    return [line[key] for line in trainer.state.log_history if key in line]


def trained(trainer, **arguments):
    trainer.train(**arguments)
    return trainer


def follow_deepspeeds_schedule(trainer):
    """WarmupDecayLR over four steps, of which two warm up."""
    shares = [0, 0, 1, 1, 0.5]
    trainer.create_optimizer()
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda step: shares[step])


@pytest.mark.parametrize(
    ("stage", "blocks", "arguments"),
    [
        (0, {"optimizer": OPTIMIZER}, {}),
        (1, {"scheduler": SCHEDULER}, {"weight_decay": 0.1}),
        (2, {}, {"optim": "sgd", "learning_rate": 0.5, "gradient_checkpointing": True}),
        (3, {"optimizer": OPTIMIZER, "scheduler": SCHEDULER}, {"gradient_checkpointing": True}),
        (3, {"zero": {"offload_optimizer": {"device": "cpu"}}}, {"weight_decay": 0.1, "adam_beta1": 0.5}),
    ],
)
def test_training_saving_and_resuming_match_the_plain_trainer(stage, blocks, arguments, tmp_path):
    initial, plain = save_base(tmp_path), make(tmp_path, None, **arguments)
    if "scheduler" in blocks:
        follow_deepspeeds_schedule(plain)
    expected = saved(trained(plain), tmp_path)
    arguments = arguments | {"save_strategy": "steps", "save_steps": 3}
    trainer = trained(make(tmp_path, settings(stage, **blocks), **arguments))
    assert trainer.deepspeed._stepping.main.is_fused()
    weights = saved(trainer, tmp_path)
    assert_moved_alike(weights, expected, initial)
    for key in ("loss", "grad_norm"):
        assert logged(trainer, key) == pytest.approx(logged(plain, key), rel=1e-4)
    resumed = make(tmp_path, settings(stage, **blocks), **arguments)
    resumed.train(resume_from_checkpoint=str(tmp_path / "out/checkpoint-3"))
    torch.testing.assert_close(saved(resumed, tmp_path), weights, rtol=0, atol=0)


def test_one_trainer_evaluates_and_trains_in_any_order(tmp_path):
    initial, results = save_base(tmp_path), []
    zero = {"stage3_gather_16bit_weights_on_model_save": False}
    for deepspeed in (None, settings(3, zero, optimizer=OPTIMIZER)):
        trainer = make(tmp_path, deepspeed)
        losses = [trainer.evaluate()["eval_loss"]]
        for _ in range(2):
            # With DeepSpeed, each call starts a new optimizer.
            trainer.optimizer = None
            losses.append(trained(trainer).predict(ROWS[12:19]).metrics["test_loss"])
        results.append((losses, saved(trainer, tmp_path)))
    assert results[1][0] == pytest.approx(results[0][0], rel=1e-4)
    assert_moved_alike(results[1][1], results[0][1], initial)
    assert "optimizer" in trainer.deepspeed.config


@pytest.mark.parametrize(
    ("stage", "keys"),
    [(3, {}), (2, {"zero": {"offload_optimizer": {"device": "cpu"}}}), (1, {"scheduler": SCHEDULER})],
)
def test_the_scripts_own_optimizer_trains_resumes_and_trains_again(stage, keys, tmp_path):
    def with_optimizer(deepspeed):
        trainer = make(tmp_path, deepspeed, save_strategy="steps", save_steps=3)
        first, *others = trainer.model.parameters()
        trainer.optimizer = torch.optim.RMSprop([{"params": others}, {"params": first}], 0.01, eps=1e-3)
        trainer.optimizer.param_groups[1]["weight_decay"] = 0.5
        if "scheduler" not in keys:
            trainer.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizer, 0.8)
        return trainer

    initial, results = save_base(tmp_path), []
    for deepspeed in (None, settings(stage, **keys)):
        trainer = with_optimizer(deepspeed)
        results.append([])
        for _ in range(2):
            if not deepspeed:
                # With DeepSpeed, each call starts without state.
                trainer.optimizer.state.clear()
                if "scheduler" in keys:
                    follow_deepspeeds_schedule(trainer)
            results[-1].append(saved(trained(trainer), tmp_path))
            if deepspeed and len(results[-1]) == 1 and dist.get_rank() == 0:
                (tmp_path / "out/checkpoint-3").rename(tmp_path / "first")
    for expected, weights in zip(*results, strict=True):
        assert_moved_alike(weights, expected, initial)
    resumed = trained(with_optimizer(settings(stage, **keys)), resume_from_checkpoint=str(tmp_path / "first"))
    torch.testing.assert_close(saved(resumed, tmp_path), results[1][0], rtol=0, atol=0)


def test_a_run_on_the_default_optimizer_continues_with_that(tmp_path):
    save_base(tmp_path)
    arguments = {"save_strategy": "steps", "save_steps": 1}
    expected = saved(trained(make(tmp_path, settings(2), **arguments)), tmp_path)
    # The second checkpoint is from the first of these runs.
    for step in (2, 3):
        trainer = make(tmp_path, settings(2), **arguments)
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.5)
        trainer.train(resume_from_checkpoint=str(tmp_path / f"out/checkpoint-{step}"))
        torch.testing.assert_close(saved(trainer, tmp_path), expected, rtol=0, atol=0)


def test_an_evaluation_leaves_the_length_of_the_schedule_open(tmp_path):
    save_base(tmp_path)
    trainer = make(tmp_path, settings(3, optimizer=OPTIMIZER, scheduler=SCHEDULER))
    trainer.evaluate()
    assert trained(trainer).deepspeed.lr_scheduler.total_num_steps == 4


@pytest.mark.parametrize("stage", [2, 3])
def test_the_best_model_is_loaded_and_generates(stage, tmp_path):
    initial, results = save_base(tmp_path, seq2seq=True), []
    arguments = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    # The worst model counts as the best, so that it is not the last.
    arguments |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    for deepspeed in (None, settings(stage)):
        trainer = trained(make(tmp_path, deepspeed, True, predict_with_generate=True, **arguments))
        assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
        results.append(
            (trainer.predict(ROWS[12:19], max_length=5).predictions.tolist(), saved(trainer, tmp_path))
        )
    assert results[1][0] == results[0][0]
    assert_moved_alike(results[1][1], results[0][1], initial)


def test_each_trial_starts_from_model_init_and_may_save_only_the_model(tmp_path):
    initial = save_base(tmp_path)
    expected = saved(trained(make(tmp_path, None)), tmp_path)
    trainer = make(tmp_path, settings(3), lazily=True, save_strategy="steps", save_only_model=True)
    for _ in range(2):
        trainer.train()
        assert_moved_alike(load_file(tmp_path / "out/checkpoint-4/model.safetensors"), expected, initial)
        dist.barrier()
    assert not list(tmp_path.glob("out/*/global_step*"))


def test_a_plateau_lowers_the_rate_of_the_configurations_optimizer(tmp_path):
    initial = save_base(tmp_path)
    arguments = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    arguments |= {"lr_scheduler_type": "reduce_lr_on_plateau"}
    # No evaluation can improve by this much.
    arguments |= {"lr_scheduler_kwargs": {"patience": 0, "factor": 0.5, "threshold": 0.9}}
    plain = trained(make(tmp_path, None, **arguments))
    expected = saved(plain, tmp_path)
    trainer = trained(make(tmp_path, settings(2, optimizer=OPTIMIZER), **arguments))
    assert logged(trainer, "learning_rate") == logged(plain, "learning_rate") == [0.01, 0.01, 0.005, 0.0025]
    assert_moved_alike(saved(trainer, tmp_path), expected, initial)


def test_bf16_stays_within_its_rounding(tmp_path):
    save_base(tmp_path)
    plain, trainer = (trained(make(tmp_path, d, bf16=bool(d))) for d in (None, settings(3)))
    assert logged(trainer, "loss") == pytest.approx(logged(plain, "loss"), rel=2**-7)
    assert logged(trainer, "grad_norm") == pytest.approx(logged(plain, "grad_norm"), rel=2**-4)
    assert {tensor.dtype for tensor in saved(trainer, tmp_path).values()} == {torch.bfloat16}


@pytest.mark.parametrize("blocks", [{}, {"optimizer": OPTIMIZER}])
def test_a_step_that_overflows_in_fp16_moves_no_scheduler(blocks, tmp_path):
    save_base(tmp_path)
    fp16 = {"enabled": "auto", "initial_scale_power": 18, "hysteresis": 1}
    trainer = trained(make(tmp_path, settings(3, fp16=fp16, **blocks), fp16=True, max_steps=8))
    engine = trainer.deepspeed
    assert 0 < engine.skipped_steps < 8
    assert (engine.lr_scheduler or trainer.lr_scheduler).last_epoch == 8 - engine.skipped_steps
