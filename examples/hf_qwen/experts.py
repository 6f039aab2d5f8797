"""Qwen3-MoE: each rank has a batch of its own, and some of the experts."""

from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import dtensor_rules as dr

EXPERTS = """
    hidden_states[t _], top_k_index[t _], top_k_weights[t _], gate_up_proj[e _ _], down_proj[e _ _]
    -> sum[t _]; top_k_index = index(e) else size; num_experts = size(e); keep gate_up_proj
"""


def parallelize(model: Any, mesh: DeviceMesh) -> None:
    """Every gradient is that of the sum of the ranks' losses."""
    blocks = [layer.mlp.experts for layer in model.model.layers]
    for experts in blocks:
        experts._is_expert_parallel = True  # its grouped products then skip other ranks' ids
        for name, weight in list(experts.named_parameters()):
            setattr(experts, name, nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)])))
        dr.local(dr.wrap(experts, EXPERTS), mesh, {0: "t"})
    fully_shard(model, mesh=mesh, ignored_params={p for it in blocks for p in it.parameters()})
    model.set_gradient_divide_factor(1)
    model.set_force_sum_reduction_for_comms(True)
