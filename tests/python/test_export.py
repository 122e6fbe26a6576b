"""`shardrun export` of adapters and of wrapped models gives folders with the logits of the trained model."""

import copy
import warnings

import pytest
import shardrun
import torch
import transformers
from python.architectures import build
from python.training import square, start, train
from safetensors.torch import load_file
from shardrun import checkpoints
from support import jobs
from torch import nn

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.parametrize("world", [2])

TOKENS = torch.arange(3, 21).view(2, 9)
IMAGES = torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16)
ATTENTION = ["q_proj", "v_proj"]


def logits(model):
    if getattr(model, "main_input_name", None) == "pixel_values":
        return model(pixel_values=IMAGES).logits
    decoder = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(input_ids=TOKENS, **decoder).logits


def assert_logits(model, expected):
    with torch.no_grad():
        torch.testing.assert_close(logits(model.eval()), expected, rtol=1e-4, atol=1e-5)


def base_model(folder, name="llama", **changes):
    """Loaded from `folder`, so that an adapter names it."""
    warnings.simplefilter("ignore")
    model, _ = build(name, **changes)
    if torch.distributed.get_rank() == 0:
        model.save_pretrained(folder / "base")
    shardrun.barrier()
    return type(model).from_pretrained(folder / "base")


def trained(model, folder, forward=logits, stage=3, **options):
    """Saves after a step, and returns the outputs. The model is an ordinary one again."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    engine = train(start(model.train(), stage), lambda *_: square(forward(model)), [0])
    engine.save_checkpoint(folder / "run", **options)
    engine.destroy()
    with torch.no_grad():
        return forward(model.eval())


def export(folder, name, *options, expect=0):
    """Each rank makes its own."""
    out = folder / f"{name}-{torch.distributed.get_rank()}"
    console = jobs.shardrun("export", folder / "run", out, *options, expect=expect)
    assert expect == 0 or not out.exists()
    return console if expect else out


def load_whole(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def check_both(base, adapt, folder, **options):
    """One rank checks the adapter, and the other the merged model."""
    fresh = copy.deepcopy(base)
    expected = trained(adapt(base), folder, **options)
    if torch.distributed.get_rank() == 0:
        assert_logits(peft.PeftModel.from_pretrained(fresh, export(folder, "adapter")), expected)
    else:
        assert_logits(load_whole(type(fresh), export(folder, "merged", "--merge")), expected)


def lora(targets=ATTENTION, **settings):
    return lambda base: peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=targets, **settings))


def added(base):
    base.add_adapter(peft.LoraConfig(r=2, target_modules=ATTENTION, modules_to_save=["norm"]), "named")
    return base


def with_a_trained_norm(base):
    model = lora(bias="all")(base)
    base.model.norm.requires_grad_(True)
    return model


def ia3(base):
    return peft.get_peft_model(base, peft.IA3Config())


TIED = {"tie_word_embeddings": True}
PATTERNS = {"rank_pattern": {r"layers\.0\..*q_proj": 3}, "alpha_pattern": {"v_proj": 5}, "use_rslora": True}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CASES = {
    "patterns": ("llama", {}, lora(**PATTERNS, task_type="CAUSAL_LM")),
    "add_adapter": ("llama", {}, added),
    "trained base weights": ("llama", {"attention_bias": True}, with_a_trained_norm),
    "lora_bias": ("llama", {"attention_bias": True}, lora(lora_bias=True)),
    "dora": ("llama", {}, lora([*ATTENTION, "embed_tokens"], use_dora=True)),
    "a weight of several blocks": (
        "llama",
        {"vocab_size": 70_001},
        lora(["embed_tokens", "lm_head"], use_dora=True),
    ),
    "dora on gpt2": ("gpt2", {}, lora(["c_attn", "c_fc"], use_dora=True)),
    "gpt2 with its tied head": ("gpt2", {}, lora(["c_attn", "lm_head"])),
    "tied embedding": ("llama", TIED, lora(["embed_tokens"])),
    "tied head to save": ("llama", TIED, lora(modules_to_save=["lm_head"])),
    "tied tokens": ("llama", TIED, lora(trainable_token_indices=[4, 7])),
    "t5's tied head": ("t5", {}, lora(["q", "lm_head"])),
    "convolutions": ("resnet", {}, lora(["convolution"], modules_to_save=["classifier"])),
    "dora on convolutions": ("resnet", {}, lora(["convolution"], use_dora=True)),
    "fused experts": ("mixtral", {}, lora(target_parameters=EXPERTS)),
    "pissa": ("llama", {}, lora(init_lora_weights="pissa")),
    "random pissa": ("llama", {}, lora(init_lora_weights="pissa_niter_1")),
    "ia3": ("gpt2", {}, ia3),
}


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_and_its_merge_give_the_trained_logits(world, case, tmp_path):
    name, changes, adapt = CASES[case]
    check_both(base_model(tmp_path, name, **changes), adapt, tmp_path)


def test_resized_embeddings(world, tmp_path):
    base = base_model(tmp_path, **TIED)
    fresh, size = copy.deepcopy(base), base.config.vocab_size + 3
    for model in (base, fresh):
        model.resize_token_embeddings(size, mean_resizing=False)
    expected = trained(lora()(base), tmp_path)
    assert_logits(peft.PeftModel.from_pretrained(fresh, export(tmp_path, "adapter")), expected)
    assert_logits(load_whole(type(base), export(tmp_path, "merged", "--merge")), expected)


def test_an_adapter_has_the_files_and_tensors_that_peft_saves(world, tmp_path):
    model = lora(use_dora=True, modules_to_save=["lm_head"])(base_model(tmp_path))
    trained(model, tmp_path, stage=1)
    out = export(tmp_path, "adapter", "--dtype", "bf16")
    model.bfloat16().save_pretrained(peft_out := out.with_suffix(".peft"))
    assert sorted(path.name for path in out.iterdir()) == ["adapter_config.json", "adapter_model.safetensors"]
    tensors = [load_file(folder / "adapter_model.safetensors") for folder in (out, peft_out)]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)
    assert peft.PeftConfig.from_pretrained(out) == peft.PeftConfig.from_pretrained(peft_out)

    # Neither leaves a file of the other, which a loader would prefer.
    export(tmp_path, "adapter", "--merge", "--dtype=fp16")
    assert (
        not list(out.glob("adapter*")) and load_whole(transformers.LlamaForCausalLM, out).dtype == torch.half
    )
    export(tmp_path, "adapter")
    assert len(list(out.iterdir())) == 2


def test_several_adapters(world, tmp_path):
    base = base_model(tmp_path)
    fresh = copy.deepcopy(base)
    model = lora(init_lora_weights=False)(base)
    for name, targets in (("second", ["q_proj", "up_proj"]), ("unused", ["k_proj"])):
        settings = {"r": 3, "use_dora": True, "init_lora_weights": False}
        model.add_adapter(name, peft.LoraConfig(target_modules=targets, **settings))
    model.base_model.set_adapter(["default", "second"])
    expected = trained(model, tmp_path)
    assert_logits(load_whole(type(fresh), export(tmp_path, "merged", "--merge")), expected)
    out = export(tmp_path, "adapters")
    for name, folder in (("default", out), ("second", out / "second"), ("unused", out / "unused")):
        model.set_adapter(name)
        assert_logits(peft.PeftModel.from_pretrained(copy.deepcopy(fresh), folder), logits(model))


PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
OTHER_METHODS = {
    "PROMPT_TUNING": lambda: peft.PromptTuningConfig(**PROMPT),
    "P_TUNING": lambda: peft.PromptEncoderConfig(**PROMPT, encoder_hidden_size=8),
    "LOHA": lambda: peft.LoHaConfig(r=2, target_modules=ATTENTION),
    "VERA": lambda: peft.VeraConfig(r=2, target_modules=ATTENTION),
}


@pytest.mark.parametrize("method", OTHER_METHODS)
def test_another_method_is_exported_but_not_merged(world, method, tmp_path):
    base = base_model(tmp_path)
    fresh = copy.deepcopy(base)
    expected = trained(peft.get_peft_model(base, OTHER_METHODS[method]()), tmp_path)
    assert_logits(peft.PeftModel.from_pretrained(fresh, export(tmp_path, "adapter")), expected)
    assert f"cannot merge an adapter of the type {method}" in export(tmp_path, "merged", "--merge", expect=2)


def test_an_adapter_on_a_model_of_ones_own(world, tmp_path):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv1d(3, 4, 3), nn.Flatten(), nn.Linear(8, 2))

    def forward(model):
        return model(IMAGES[:, :, 0, :4])

    expected = trained(lora(["0", "2"])(make()), tmp_path, forward)
    merged = make()
    merged.load_state_dict(load_file(export(tmp_path, "merged", "--merge") / "model.safetensors"))
    for model in (merged, peft.PeftModel.from_pretrained(make(), export(tmp_path, "adapter"))):
        torch.testing.assert_close(forward(model), expected)


def test_a_convolution_that_lora_does_not_fit_is_not_merged(world, tmp_path):
    warnings.simplefilter("ignore")
    model = lora(["1"])(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3, groups=2)))
    trained(model, tmp_path, lambda model: model(IMAGES))
    assert "Conv2d with groups=2" in export(tmp_path, "merged", "--merge", expect=2)


class Wrapper(nn.Module):
    def __init__(self, model, head=False):
        super().__init__()
        self.inner, self.config = model, model.config
        self.head = nn.Linear(model.config.vocab_size, 1) if head else nn.Identity()


def compiled(model):
    return torch.compile(model, backend="eager")


@pytest.mark.parametrize("name", ["llama", "mixtral", "t5", "bert"])
def test_a_model_in_wrappers(world, name, tmp_path):
    base = base_model(tmp_path, name)
    expected = trained(compiled(Wrapper(compiled(base))), tmp_path, lambda _: logits(base), 2)
    out = export(tmp_path, "model")
    assert_logits(load_whole(type(base), out), expected)
    assert {path.name for path in out.iterdir()} <= {
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }
    assert "remove --merge" in export(tmp_path, "merged", "--merge", expect=2)


def test_an_adapter_in_wrappers_keeps_the_wrappers_head(world, tmp_path):
    base = base_model(tmp_path)
    fresh, adapted = copy.deepcopy(base), lora(modules_to_save=["lm_head"])(base)
    model = Wrapper(compiled(adapted), head=True)
    # The wrapper's names stay, but nothing is compiled.
    base.model.layers[0] = compiled(base.model.layers[0])
    with torch.compiler.set_stance("force_eager"):
        trained(model, tmp_path, lambda _: model.head(logits(adapted)), stage=2)
        expected = logits(adapted)
    adapter, merged = export(tmp_path, "adapter"), export(tmp_path, "merged", "--merge")
    assert_logits(load_whole(type(fresh), merged), expected)
    assert_logits(peft.PeftModel.from_pretrained(fresh, adapter), expected)
    for out in (adapter, merged):
        head = load_file(out / "other_weights/model.safetensors")
        torch.testing.assert_close(head, dict(model.head.state_dict(prefix="head.")))


def test_two_trained_models_are_refused(world, tmp_path):
    base = base_model(tmp_path)
    model = Wrapper(base)
    model.second = copy.deepcopy(base)
    trained(model, tmp_path, lambda _: logits(base) + logits(model.second))
    assert "Wrapper holds several models" in export(tmp_path, "model", expect=2)


def test_integers_are_not_rounded(world, tmp_path):
    base = base_model(tmp_path)
    base.register_buffer("counts", torch.tensor([257, 70_001]))
    trained(base, tmp_path)
    tensors = load_file(export(tmp_path, "model", "--dtype", "bf16") / "model.safetensors")
    assert (
        tensors["counts"].tolist() == [257, 70_001] and tensors["model.norm.weight"].dtype == torch.bfloat16
    )


def test_a_checkpoint_of_an_earlier_release(world, tmp_path):
    base = base_model(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        earlier = {"config.json": base.config.to_json_string().encode()}
        patch.setattr(checkpoints.export_plan, "attachments", lambda _: earlier)
        expected = trained(compiled(base), tmp_path / "whole", lambda _: logits(base), stage=2)
        trained(lora()(base), tmp_path)
    assert_logits(load_whole(type(base), export(tmp_path / "whole", "model")), expected)
    for options in ([], ["--merge"]):
        assert "call load_checkpoint and save_checkpoint" in export(tmp_path, "adapter", *options, expect=2)


WITHOUT_FROZEN = {"exclude_frozen_parameters": True}


@pytest.mark.parametrize(
    "case", ["trained base weights", "dora on gpt2", "tied head to save", "fused experts"]
)
def test_without_frozen_weights_a_merge_reads_the_base_model(world, case, tmp_path):
    name, changes, adapt = CASES[case]
    check_both(base_model(tmp_path, name, **changes), adapt, tmp_path, **WITHOUT_FROZEN)


def test_a_base_model_that_has_moved(world, tmp_path):
    base = base_model(tmp_path, "gpt2")
    moved, other = tmp_path / "moved", tmp_path / "other"
    if torch.distributed.get_rank() == 0:
        # As in GPT-2's own files, the names lack the prefix "transformer".
        base.transformer.save_pretrained(moved)
        build("gpt2", vocab_size=99)[0].save_pretrained(other)
    base.name_or_path = str(tmp_path / "gone")
    expected = trained(lora(["c_attn"])(base), tmp_path, **WITHOUT_FROZEN)
    option = "--base_model_name_or_path"
    assert f"Name it with {option}" in export(tmp_path, "merged", "--merge", expect=2)
    assert "has the shape [99, " in export(tmp_path, "merged", "--merge", option, other, expect=2)
    assert_logits(load_whole(type(base), export(tmp_path, "merged", "--merge", option, moved)), expected)


def resized(base):
    base.resize_token_embeddings(base.config.vocab_size + 1, mean_resizing=False)
    return lora()(base)


def partly_frozen(base):
    base.lm_head.requires_grad_(False)
    return base


LOSSES = {
    "no adapter": (partly_frozen, []),
    "new rows in an adapter": (resized, []),
    "new rows in a merge": (resized, ["--merge"]),
    "changed by the adapter's start": (lora(init_lora_weights="pissa"), ["--merge"]),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_frozen_weights_that_nothing_can_supply(world, loss, tmp_path):
    change, options = LOSSES[loss]
    trained(change(base_model(tmp_path)), tmp_path, **WITHOUT_FROZEN)
    assert "save again without exclude_frozen_parameters" in export(tmp_path, "model", *options, expect=2)
