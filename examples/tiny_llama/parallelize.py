"""Tensor and sequence parallelism on the mesh's "tp" dim, and FSDP2 on its "dp" dim.

Between blocks, activations are DTensors sharded on the sequence; inside attention on the heads;
inside the feed-forward layer on the hidden dim; in the loss on the vocabulary. The fused ops take
each as it comes.
"""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

from common.sharding import shard_data_parallel
from tiny_llama.model import Llama, Norm

_SEQUENCE = Shard(1)


def _plan() -> dict[str, ParallelStyle]:
    gather = PrepareModuleInput(input_layouts=_SEQUENCE, desired_input_layouts=Replicate())
    columns = ColwiseParallel(use_local_output=False)
    rows = RowwiseParallel(output_layouts=_SEQUENCE, use_local_output=False)
    return {
        "embedding": RowwiseParallel(
            input_layouts=Replicate(), output_layouts=_SEQUENCE, use_local_output=False
        ),
        "blocks.*.attention": gather,
        "blocks.*.attention.w[qkv]": columns,
        "blocks.*.attention.wo": rows,
        "blocks.*.feed_forward": gather,
        "blocks.*.feed_forward.gate": columns,
        "blocks.*.feed_forward.up": columns,
        "blocks.*.feed_forward.down": rows,
        "output": PrepareModuleInput(
            input_layouts=(_SEQUENCE, Replicate()), desired_input_layouts=(Replicate(), Replicate())
        ),
    }


def parallelize(model: Llama, mesh: DeviceMesh, *, compiled: bool = False) -> None:
    tp, dp = mesh["tp"], mesh["dp"]
    parallelize_module(model, tp, _plan())
    model.output.weight = nn.Parameter(distribute_tensor(model.output.weight, tp, [Shard(0)]))
    for module in model.modules():
        if isinstance(module, Norm):
            module.weight = nn.Parameter(distribute_tensor(module.weight, tp, [Replicate()]))
        for name, table in module.named_buffers(recurse=False):
            setattr(module, name, DTensor.from_local(table, tp, [Replicate()]))

    if compiled:
        # The blocks share one graph, and FSDP's hooks stay outside it.
        for block in model.blocks:
            block.forward = torch.compile(block.forward, fullgraph=True)

    shard_data_parallel(model, model.blocks, dp)
