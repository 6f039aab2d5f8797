"""Tensor and sequence parallelism on the mesh's "tp" dim, and FSDP2 on its "dp" dim.

Between blocks, activations are DTensors sharded on the sequence; inside attention on the heads;
inside the feed-forward layer on the hidden dim; in the loss on the vocabulary. Attention and the
feed-forward layer have one rule each, so all that is inside them runs on plain shards.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

import dtensor_rules as dr
from common.sharding import shard_data_parallel
from tiny_llama.model import Attention, FeedForward, Llama, Norm

_SEQUENCE = Shard(1)
_ATTENTION = (
    "x[b s _], wq[(h {0}) _], wk[(h {0}) _], wv[(h {0}) _], wo[_ (h {0})] -> sum[b s _]; "
    "whole s; keep wq, wk, wv, wo; like x"
)
_FEED_FORWARD = "x[... _], gate[f _], up[f _], down[_ f] -> sum[... _]; keep gate, up, down; like x"


def _plan() -> dict[str, ParallelStyle]:
    return {
        "embedding": RowwiseParallel(
            input_layouts=Replicate(), output_layouts=_SEQUENCE, use_local_output=False
        ),
        "blocks.*.attention.w[qkv]": ColwiseParallel(),
        "blocks.*.attention.wo": RowwiseParallel(),
        "blocks.*.feed_forward.gate": ColwiseParallel(),
        "blocks.*.feed_forward.up": ColwiseParallel(),
        "blocks.*.feed_forward.down": RowwiseParallel(),
        "output": PrepareModuleInput(
            input_layouts=(_SEQUENCE, Replicate()), desired_input_layouts=(Replicate(), Replicate())
        ),
    }


def _op_by_op(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Without a rule: DTensor dispatches each op, between a gather and a reduce-scatter."""

    def call(x: DTensor, *weights: Tensor) -> Tensor:
        out = function(x.redistribute(placements=[Replicate()], async_op=True), *weights)
        assert isinstance(out, DTensor)
        return out.redistribute(placements=[_SEQUENCE], async_op=True)

    return call


def _shard(layers: Sequence[Attention | FeedForward], rule: str, stock: bool) -> None:
    """The layers share one function, and so one compiled graph."""
    function = layers[0].function
    sharded = _op_by_op(function) if stock else dr.wrap(function, rule, mutates=())
    for layer in layers:
        layer.function = sharded


def parallelize(
    model: Llama, mesh: DeviceMesh, *, compiled: bool = False, stock: bool = False
) -> None:
    tp, dp = mesh["tp"], mesh["dp"]
    parallelize_module(model, tp, _plan())
    attention_rule = _ATTENTION.format(model.config.dim // model.config.heads)
    _shard([m for m in model.modules() if isinstance(m, Attention)], attention_rule, stock)
    _shard([m for m in model.modules() if isinstance(m, FeedForward)], _FEED_FORWARD, stock)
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
