"""Qwen3-Next: each rank has a part of the sequence, of any length.

Only three functions of the model look across positions, and each gets a rule.
"""

import functools
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

import dtensor_rules as dr

CONV = "hidden_states[b c s], weight[c _] -> [b c s]; halo s({}, 0)"
DELTA = """
    query[b s h _], key[b s h _], value[b s (h g) d], g[b s (h g)], beta[b s (h g)],
    initial_state[b (h g) _ d] -> [b s (h g) d], last[b (h g) _ d]; whole g;
    carry initial_state along s last if output_final_state; linear value+initial_state
"""
ATTENTION = """
    query[b (h g) s _], key[b h s _], value[b h s _], position_ids[b s]
    -> [b s (h g) _], same[]; whole s, g
"""


def parallelize(model: Any, mesh: DeviceMesh) -> None:
    """The model takes a part of `input_ids`, with its global `position_ids`, and no mask.

    A row is one document. Every gradient is that of the sum of the ranks' losses. The three
    functions are replaced for all models of this process, so call this once.
    """
    split = functools.partial(dr.local, mesh=mesh, splits={0: "s"}, sum_gradients=[])
    qwen.causal_conv1d_fn = split(
        dr.wrap(qwen.causal_conv1d_fn, CONV.format(model.config.linear_conv_kernel_dim - 1))
    )
    qwen.torch_chunk_gated_delta_rule = split(dr.wrap(qwen.torch_chunk_gated_delta_rule, DELTA))
    ALL_ATTENTION_FUNCTIONS["sdpa"] = split(dr.wrap(ALL_ATTENTION_FUNCTIONS["sdpa"], ATTENTION))
    model.config.update({"use_cache": False, "_attn_implementation": "sdpa"})
    fully_shard(model, mesh=mesh).set_gradient_divide_factor(1)
    model.set_force_sum_reduction_for_comms(True)
