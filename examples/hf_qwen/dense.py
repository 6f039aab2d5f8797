"""Qwen3 on Liger's kernels: tensor and sequence parallelism on "tp", and FSDP2 on "dp"."""

from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import dtensor_rules.contrib.liger  # noqa: F401


def parallelize(model: Any, mesh: DeviceMesh) -> None:
    """The model takes `input_ids` and `labels` that are the same along "tp"."""
    tp, sequence = mesh["tp"], {"output_layouts": Shard(1), "use_local_output": False}
    cols, rows, norm = ColwiseParallel(), RowwiseParallel(**sequence), SequenceParallel()
    heads = SequenceParallel(sequence_dim=2, use_local_output=True)
    styles = {"*norm": norm, "*.[qkvgu]*_proj": cols, "*.[od]*_proj": rows, "*.[qk]_norm": heads}
    embed = RowwiseParallel(input_layouts=Replicate(), **sequence)
    parallelize_module(model.model, tp, {"embed_tokens": embed, "norm": norm})
    for layer in model.model.layers:
        fully_shard(parallelize_module(layer, tp, styles), mesh=mesh["dp"])
    fully_shard(parallelize_module(model, tp, {"lm_head": cols}), mesh=mesh["dp"])
