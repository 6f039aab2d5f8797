"""Qwen3 on Liger's kernels: tensor and sequence parallelism on "tp", and FSDP2 on "dp"."""

from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import dtensor_rules.contrib.liger  # noqa: F401


def parallelize(model: Any, mesh: DeviceMesh) -> None:
    """The model takes `input_ids` and `labels` that are the same along "tp"."""
    tp, sequence = mesh["tp"], dict[str, Any](output_layouts=Shard(1), use_local_output=False)
    cols, rows, norm = ColwiseParallel(), RowwiseParallel(**sequence), SequenceParallel()
    styles = {
        "*norm": norm,
        "*.[qkvgu]*_proj": cols,
        "*.[od]*_proj": rows,
        "*.[qk]_norm": SequenceParallel(sequence_dim=2, use_local_output=True),
    }
    # One gather after each norm serves all the projections that follow it.
    gather = PrepareModuleOutput(
        output_layouts=Shard(1), desired_output_layouts=Replicate(), use_local_output=False
    )
    parallelize_module(
        model,
        tp,
        {
            "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), **sequence),
            "model.norm": norm,
            "lm_head": ColwiseParallel(output_layouts=Replicate()),
        },
    )
    model.tie_weights()
    for layer in model.model.layers:
        parallelize_module(parallelize_module(layer, tp, styles), tp, {"*norm": gather})
        fully_shard(layer, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
