"""transformers and PEFT on a model that no rank holds whole, against the same calls on an ordinary one."""

import contextlib
import copy
import io
import json
import warnings

import pytest
import shardrun
import torch
import torch.distributed as dist
import transformers
from python.architectures import build
from python.training import Unsharded, assert_same, config, mlp, start, train
from safetensors.torch import load_file, save_file
from shardrun import weight_files, zero
from shardrun._native import is_init_sharded
from torch import nn

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.parametrize("world", [2])


def on_rank_zero(action, *args, **kwargs):
    shardrun.barrier()
    if dist.get_rank() == 0:
        action(*args, **kwargs)
    shardrun.barrier()


def save(name, folder, **changes):
    warnings.simplefilter("ignore")
    source, loss = build(name, **changes)
    on_rank_zero(lambda: copy.deepcopy(source).save_pretrained(folder))
    return source, loss


def weights_of(model):
    return {name: t.float() if t.is_floating_point() else t for name, t in model.state_dict().items()}


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)


def inject(model):
    model.add_adapter(lora())
    return model


def resize(model, **options):
    model.resize_token_embeddings(model.config.vocab_size + 5, **options)
    return model


def merge(model, **options):
    return peft.get_peft_model(model, lora(init_lora_weights=False, **options)).merge_and_unload()


def load_adapter(model, folder):
    model.load_adapter(str(folder / "adapter"))
    return model


EDITS = {
    "lora": lambda model, _: peft.get_peft_model(model, lora()),
    "injected": lambda model, _: inject(model),
    "dora": lambda model, _: peft.get_peft_model(model, lora(use_dora=True)),
    "pissa": lambda model, _: peft.get_peft_model(model, lora(init_lora_weights="pissa")),
    "copied head": lambda model, _: peft.get_peft_model(resize(model), lora(modules_to_save=["lm_head"])),
    "merged": lambda model, _: merge(model),
    "merged dora": lambda model, _: merge(model, use_dora=True),
    "trained": lambda model, folder: peft.PeftModel.from_pretrained(model, folder / "adapter", "a", True),
    "loaded": load_adapter,
    "resized": lambda model, _: resize(model, mean_resizing=False),
}


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_a_loaded_model_is_edited_as_an_ordinary_one(world, edit, inside, tmp_path):
    source, loss = save("llama", tmp_path / "base", tie_word_embeddings=inside)
    trained = peft.get_peft_model(source, lora(init_lora_weights=False))
    on_rank_zero(trained.save_pretrained, tmp_path / "adapter")

    def make(context, seed):
        torch.manual_seed(seed)
        with context():
            model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base").train()
            model = EDITS[edit](model, tmp_path) if inside else model
        return model if inside else EDITS[edit](model, tmp_path)

    plain, model = make(contextlib.nullcontext, 0), make(zero.Init, dist.get_rank())
    assert all(is_init_sharded(p) for name, p in model.named_parameters() if "proj.weight" in name)
    assert is_init_sharded(model.get_input_embeddings().weight)
    engine = start(model, 3)
    assert_same(engine.full_state_dict(), weights_of(plain))
    if edit in ("lora", "dora", "copied head", "trained"):
        Unsharded(plain).train(loss, [0]).assert_matches(train(engine, loss, [0]))


@pytest.mark.parametrize("kind", ["safetensors", "bin"])
@pytest.mark.parametrize("name", ["gpt2", "mixtral", "resnet", "t5"])
def test_from_pretrained_converts_in_chunks(world, name, kind, tmp_path):
    source = save(name, tmp_path)[0]
    if kind == "bin":
        on_rank_zero(torch.save, source.state_dict(), tmp_path / "pytorch_model.bin")
        on_rank_zero((tmp_path / "model.safetensors").unlink)
    with pytest.MonkeyPatch.context() as patch, zero.Init():
        patch.setattr(weight_files, "_CHUNK_NUMEL", 200)
        model = type(source).from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert all(map(is_init_sharded, model.parameters()))
    plain = type(source).from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_same(dict(model.named_buffers()), dict(plain.named_buffers()))
    assert_same(start(model, 3).full_state_dict(), weights_of(plain))


def test_a_merged_model_is_saved_without_an_engine(world, tmp_path):
    source = save("llama", tmp_path, tie_word_embeddings=True)[0]
    with zero.Init():
        torch.manual_seed(0)
        merged = merge(type(source).from_pretrained(tmp_path))
    on_rank_zero(merged.save_pretrained, tmp_path / "merged")
    torch.manual_seed(0)
    expected = weights_of(merge(type(source).from_pretrained(tmp_path)))
    assert_same(weights_of(type(source).from_pretrained(tmp_path / "merged")), expected)


@pytest.mark.parametrize("on_meta", [False, True])
@pytest.mark.parametrize("edit", ["lora", "injected", "copied head"])
def test_pretrained_fills_an_adapted_model(world, on_meta, edit, tmp_path):
    source, loss = save("llama", tmp_path, tie_word_embeddings=True)
    with torch.device("meta") if on_meta else zero.Init():
        model = build("llama", tie_word_embeddings=True)[0]
    copied = ["lm_head"] if edit == "copied head" else None
    model = inject(model) if edit == "injected" else peft.get_peft_model(model, lora(modules_to_save=copied))
    engine = shardrun.initialize(model=model, config=config(3), pretrained=tmp_path)[0]
    tokens = torch.arange(8).view(1, 8)
    assert_same(engine(input_ids=tokens).logits, source(tokens).logits)
    assert all(p.abs().max() > 0 for name, p in model.named_parameters() if "lora_A" in name)


def test_pretrained_refuses_an_adapter_that_came_from_the_old_weights(world, tmp_path):
    save("llama", tmp_path)
    with zero.Init():
        model = peft.get_peft_model(build("llama")[0], lora(use_dora=True))
    with pytest.raises(shardrun.InputError, match="use_dora.*from_pretrained inside"):
        shardrun.initialize(model=model, config=config(3), pretrained=tmp_path)


def by_from_pretrained(factory, folder, **options):
    with zero.Init(**options):
        return start(factory.from_pretrained(folder), 3)


def by_initialize(factory, folder, **options):
    with torch.device("meta"):
        model = factory.from_config(transformers.AutoConfig.from_pretrained(folder))
    return shardrun.initialize(model=model, config=config(3), pretrained=folder, **options)[0]


both_ways = pytest.mark.parametrize("way", ["by_from_pretrained", "by_initialize"])


@both_ways
@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.0.mlp.up_proj.weight", "lm_head.weight"])
def test_a_misnamed_weight_is_an_error(world, way, name, tmp_path):
    source = save("llama", tmp_path, tie_word_embeddings=False)[0]
    tensors = {key.replace(name, "other"): tensor for key, tensor in source.state_dict().items()}
    on_rank_zero(save_file, tensors, tmp_path / "model.safetensors")
    with pytest.raises(shardrun.InputError, match=f"lacks {name}, .*allow_missing"):
        globals()[way](transformers.AutoModelForCausalLM, tmp_path)
    with contextlib.redirect_stderr(io.StringIO()):
        engine = globals()[way](transformers.AutoModelForCausalLM, tmp_path, allow_missing=f"*{name[-11:]}")
    assert_same(engine.full_state_dict()["model.embed_tokens.weight"], source.model.embed_tokens.weight)


@both_ways
def test_a_missing_or_damaged_file_is_an_error(world, way, tmp_path):
    save("llama", tmp_path)
    on_rank_zero((tmp_path / "model.safetensors").rename, tmp_path / "a.safetensors")
    files = dict.fromkeys(load_file(tmp_path / "a.safetensors"), "a.safetensors") | {"x": "b.safetensors"}
    index = json.dumps({"metadata": {}, "weight_map": files})
    on_rank_zero((tmp_path / "model.safetensors.index.json").write_text, index)
    with pytest.raises(shardrun.InputError, match="b.safetensors is missing"):
        globals()[way](transformers.AutoModelForCausalLM, tmp_path)
    on_rank_zero((tmp_path / "b.safetensors").write_bytes, (tmp_path / "a.safetensors").read_bytes()[:-9])
    with pytest.raises(shardrun.InputError, match="b.safetensors is damaged"):
        globals()[way](transformers.AutoModelForCausalLM, tmp_path)


@both_ways
def test_a_new_head_and_its_pooler_are_no_error(world, way, tmp_path):
    source = transformers.BertForMaskedLM(build("bert")[0].config)
    on_rank_zero(source.save_pretrained, tmp_path)
    with contextlib.redirect_stderr(io.StringIO()):
        weights = globals()[way](transformers.AutoModelForSequenceClassification, tmp_path).full_state_dict()
    assert_same(weights["bert.embeddings.word_embeddings.weight"], source.get_input_embeddings().weight)
    assert 0 < weights["bert.pooler.dense.weight"].std() < 1


def test_any_other_model_may_lack_only_its_last_children(world, tmp_path):
    def load(tensors):
        on_rank_zero(save_file, tensors, tmp_path / "model.safetensors")
        with zero.Init():
            model = nn.Sequential(*mlp(), nn.Linear(16, 3))
        return shardrun.initialize(model=model, config=config(3), pretrained=tmp_path)[0]

    saved = dict(mlp().state_dict())
    with pytest.raises(shardrun.InputError, match="lacks 2.bias, 2.weight"):
        load({name: tensor for name, tensor in saved.items() if name[0] != "2"})
    with pytest.raises(shardrun.InputError, match="lacks 6.bias, 6.weight"):
        load({name.replace("6", "last"): tensor for name, tensor in saved.items()})
    with contextlib.redirect_stderr(io.StringIO()):
        assert_same(load(saved).full_state_dict()["6.weight"], saved["6.weight"])
