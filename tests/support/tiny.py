"""Makes a tiny model of any type that transformers has, by shrinking its default configuration."""

import re

import torch
import transformers
from support.jobs import VOCABULARY

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

CLASSES = {
    "causal_lm": transformers.AutoModelForCausalLM,
    "masked_lm": transformers.AutoModelForMaskedLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "classification": transformers.AutoModelForSequenceClassification,
    "regression": transformers.AutoModelForSequenceClassification,
    "multi_label": transformers.AutoModelForSequenceClassification,
    "token_classification": transformers.AutoModelForTokenClassification,
}
LAYERS = 2
# The first pattern that matches a field's whole name gives its value.
SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r"pad_(token_id|index)|decoder_start_token_id": 0,
    r"bos_(token_id|index)|cls_token_id": 1,
    r"eos_(token_id|index)|sep_token_id": 2,
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth": LAYERS,
    r"first_k_dense_replace|num_dense_layers|n_group|topk_group|(mamba_)?n_groups|n_shared_experts": 1,
    r"num_kv_shared_layers": 0,
    r"num_experts_per_tok|moe_topk|moe_k|top_k_experts": 2,
    r".*(num|n)_(local_|routed_)?experts": 4,
    r"mamba_n_heads": 4,
    r"mamba_d_head": 16,
    r"mamba_d_ssm": 64,
    r"(.*_)?(heads|head)|num_heads_kv": 2,
    r"qk_(rope|nope)_head_dim|rotary_dim|(mamba_)?chunk_size|.*state_size|mamba_d_state|sliding_window": 8,
    r".*head_(dim|size)|d_kv|d_head|kv_channels|.*_lora_rank": 16,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|n_inner|d_inner|hidden_dim": 48,
    r".*hidden_size.*|d_model|n_embd|dim|(word_)?embed(ding)?_(proj_)?(dim|size)|emb_dim|lru_width": 32,
    r"(original_)?max_position_embeddings|n_positions": 64,
    r"image_size": 28,
    r"patch_size": 14,
    r"mm_tokens_per_image": 4,
}
# What the patterns cannot know.
SPECIAL = {
    "mamba": {"intermediate_size": 64},
    "falcon_mamba": {"intermediate_size": 64},
    "mamba2": {"num_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": {"attn_layer_indices": [1]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
}


def _shrunk(fields):
    layers = fields.get("num_hidden_layers")
    result = {}
    for key, value in fields.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, dict) and key.endswith("_config"):
            value = _shrunk(value)
        elif "drop" in key and isinstance(value, float) or "jitter" in key:
            value = 0.0
        elif size is not None and (type(value) is int or key in ("pad_token_id", "decoder_start_token_id")):
            value = size
        elif isinstance(value, list) and len(value) == layers:
            # One layer of each of the first two kinds.
            value = [value[0], next((one for one in value if one != value[0]), value[0])]
        result[key] = value
    return result | SPECIAL.get(fields.get("model_type"), {})


def tiny_config(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    fields = kind().to_dict()
    if fields.get("is_encoder_decoder"):
        fields.setdefault("decoder_start_token_id", 0)
    return kind.from_dict(_shrunk(fields) | changes)


def save_tiny_model(folder, model_type, task, **changes):
    """Without dropout. Its biases, norms and saved buffers are random too."""
    config = tiny_config(model_type, **changes)
    if not task.endswith(("lm", "seq")):
        config.num_labels = 1 if task == "regression" else 3
    torch.manual_seed(0)
    model = CLASSES[task].from_config(config, dtype=torch.float32)
    constants = model._keys_to_ignore_on_save or ()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and name not in constants:
            tensor.add_(torch.randn_like(tensor), alpha=0.05)
    model.save_pretrained(folder)
    return folder
