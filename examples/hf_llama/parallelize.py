"""Tensor and sequence parallelism on the mesh's "tp" dim, and FSDP2 on its "dp" dim."""

from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from common.sharding import shard_data_parallel

_SEQUENCE = Shard(1)


def _plan(gather_logits: bool) -> dict[str, ParallelStyle]:
    rows = RowwiseParallel(output_layouts=_SEQUENCE, use_local_output=False)
    return {
        "model.embed_tokens": RowwiseParallel(
            input_layouts=Replicate(), output_layouts=_SEQUENCE, use_local_output=False
        ),
        "model.layers.*.*_layernorm": SequenceParallel(),
        # Attention gets its own heads as plain tensors: its CPU kernel has no DTensor rule.
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": rows,
        "model.layers.*.mlp.gate_proj": ColwiseParallel(use_local_output=False),
        "model.layers.*.mlp.up_proj": ColwiseParallel(use_local_output=False),
        "model.layers.*.mlp.down_proj": rows,
        "model.norm": SequenceParallel(),
        "lm_head": ColwiseParallel(
            output_layouts=Replicate() if gather_logits else Shard(-1),
            use_local_output=gather_logits,
        ),
    }


def parallelize(model: Any, mesh: DeviceMesh, *, gather_logits: bool = False) -> None:
    """Shards a LlamaForCausalLM. transformers' own loss needs `gather_logits`."""
    tp = mesh["tp"]
    if tp.size() > 1:
        tied = model.lm_head.weight is model.model.embed_tokens.weight
        parallelize_module(model, tp, _plan(gather_logits))
        # One gather after each norm serves all the projections that follow it.
        gather = PrepareModuleOutput(
            output_layouts=_SEQUENCE, desired_output_layouts=Replicate(), use_local_output=False
        )
        parallelize_module(model, tp, {"model.layers.*.*_layernorm": gather, "model.norm": gather})
        if tied:  # each style makes a parameter of its own, and both split the vocabulary
            model.lm_head.weight = model.model.embed_tokens.weight
    shard_data_parallel(model, model.model.layers, mesh["dp"])
