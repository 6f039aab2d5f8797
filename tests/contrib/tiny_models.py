"""Any of transformers' causal language models at a tiny size, and the means to compare two."""

import copy
import dataclasses
from collections import Counter

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from dtensor_rules.contrib.transformers import fuse

VOCABULARY = 101
# A config gets those of these settings that it has.
_SETTINGS = {
    "vocab_size vocab_size_per_layer_input": VOCABULARY,
    "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim lru_width": 32,
    "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner dff n_inner": 48,
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size": 48,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 16,
    "expert_ffn_hidden_size kv_lora_rank q_lora_rank index_head_dim": 16,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": 2,
    "num_attention_heads n_head n_heads num_heads attention_heads": 4,
    "decoder_attention_heads encoder_attention_heads": 4,
    "num_key_value_heads index_n_heads linear_num_key_heads linear_num_value_heads": 2,
    "linear_num_heads n_shared_experts": 2,
    "head_dim global_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim": 8,
    "linear_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input": 8,
    "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size mamba_n_heads": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k moe_topk": 2,
    "n_group topk_group n_groups first_k_dense_replace": 1,
    "pad_token_id num_kv_shared_layers": 0,
    "bos_token_id eos_token_id": 1,
    "is_decoder output_router_logits": True,
    # Each is strong enough to show in the loss.
    "final_logit_softcapping logits_soft_cap output_logit_soft_cap": 1.5,
    "logit_scale logits_scaling lm_head_multiplier": 0.7,
    "router_aux_loss_coef aux_loss_coef z_loss_coefficient": 0.3,
    "partial_rotary_factor": 0.5,
}
SETTINGS = {name: value for names, value in _SETTINGS.items() for name in names.split()}
_BOTH = {"layer_types": ["linear_attention", "full_attention"]}
# Gemma 4 does not scale its attention scores, and sharp ones amplify float32's rounding.
_SOFTER = {"head_dim": 4, "global_head_dim": 4, "rms_norm_eps": 0.01}
# What some types need besides, to be valid or to have a layer of each kind.
_SPECIAL = {
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], _BOTH),
    **dict.fromkeys(["qwen4_text", "qwen4_moe_text"], _BOTH),
    **dict.fromkeys(["gemma4_text", "gemma4_unified_text"], _SOFTER),
    "bamba": {"attn_layer_indices": [1]},
    "dory": {"initializer_range": 0.3},  # it divides its scales by this, and so their noise
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "zaya": {"num_experts_per_tok": 1},
}
_MOST_PARAMETERS = 20_000_000


def _config(cls, **given):
    fields = {field.name for field in dataclasses.fields(cls)}
    settings = {name: value for name, value in SETTINGS.items() if name in fields}
    if "kv_lora_rank" in fields:  # latent attention has keys for every head
        settings["num_key_value_heads"] = 4
    for name, sub in cls.sub_configs.items():
        sub = sub if issubclass(sub, PreTrainedConfig) else type(getattr(cls(), name))
        if issubclass(sub, PreTrainedConfig):
            settings[name] = _config(sub)
    return cls(**settings | _SPECIAL.get(cls.model_type, {}) | given)


def tiny(model_type, **settings):
    """In training mode. Its vectors are moved off 0 and 1, where an offset or bias would hide."""
    torch.manual_seed(0)
    config = _config(CONFIG_MAPPING[model_type], **settings)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"{model_type} still has {size} parameters")
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2 if parameter.ndim == 1 else 0.1)
    return model.train()


def tiny_pair(model_type, **settings):
    """An unmodified model and a fused copy."""
    model = tiny(model_type, **settings)
    return model, fuse(copy.deepcopy(model))


def batch(device="cpu"):
    """Rows of 7 tokens, some padded, with labels that are ignored in part."""
    tokens = torch.randint(VOCABULARY, (4, 7), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(tokens)
    mask[1, 5:] = mask[2, 3:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    inputs = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
    return {name: tensor.to(device) for name, tensor in inputs.items()}


class FusedCalls(TorchFunctionMode):
    def __init__(self):
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "namespace", None) == "dtensor_rules":
            self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def run(model, *args, **inputs):
    """The output after a backward pass, and how often each fused op ran in forward."""
    torch.manual_seed(0)  # for dropout
    with FusedCalls() as calls:
        output = model(*args, **inputs)
    output[0].backward()
    return output, calls.counts


def gradients(model):
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {name: g.full_tensor() if isinstance(g, DTensor) else g for name, g in grads.items()}


def assert_same_training(stock, fused, *args, **inputs):
    expected, stock_calls = run(stock, *args, **inputs)
    got, calls = run(fused, *args, **inputs)
    assert not stock_calls
    assert_close(got[0], expected[0])
    assert_close(gradients(fused), gradients(stock))
    return got, expected, calls
