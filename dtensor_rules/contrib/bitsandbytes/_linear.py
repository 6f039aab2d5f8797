"""Shards a Linear4bit that is quantised already, without changing a bit of it."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from dtensor_rules._errors import ShardingError
from dtensor_rules.contrib.bitsandbytes._quantization import strided_count
from dtensor_rules.sharding import wrap

_flatten = wrap(
    lambda packed, absmax: (packed.reshape(-1, 1), absmax.reshape(-1)),
    "packed[n k c], absmax[n k] -> [(n k c) _], [(n k)]; whole c",
    mutates=(),
)
_as_rows = wrap(
    lambda flat, rows: flat.view(rows, -1),
    lambda flat: f"flat[(n k){' _' * (flat.ndim - 1)}] -> [n k]; rows = size(n)",
    mutates=(),
)
_as_column = wrap(lambda packed: packed.reshape(-1, 1), "packed[n k] -> [(n k) _]", mutates=())


def _save_as_rows(linear: Any, saved: dict[str, Any], prefix: str, metadata: Any) -> None:
    """torch.distributed.checkpoint takes a _StridedShard for one range, and would misload it."""
    for key in (f"{prefix}weight", f"{prefix}weight.absmax"):
        if strided_count(saved[key]):
            saved[key] = _as_rows(saved[key], linear.out_features)


def _load_from_rows(linear: Any, saved: dict[str, Any], prefix: str, *rest: Any) -> None:
    if isinstance(packed := saved.get(f"{prefix}weight"), DTensor) and packed.shape[1] > 1:
        saved[f"{prefix}weight"] = _as_column(packed)


def shard_linear4bit(linear: Any, mesh: DeviceMesh, placements: Sequence[Placement]) -> None:
    """Makes DTensors of a quantised ``Linear4bit``'s tensors, from the first rank's values.

    ``placements`` are those of the [out, in] weight: ``Shard(0)`` is column-parallel, and
    ``Shard(1)`` row-parallel. The module then takes and returns DTensors.
    """
    state = copy.copy(getattr(linear.weight, "quant_state", None))
    if isinstance(linear.weight, DTensor) or state is None:
        raise ShardingError(
            "shard_linear4bit: linear must be quantised and not yet sharded. "
            "Call linear.to(device) first, and shard_linear4bit once."
        )
    if getattr(state, "packing_format_for_cpu", False):
        raise ShardingError(
            "shard_linear4bit: linear has repacked its weight for inference on this CPU. "
            "Shard it before its first call."
        )
    rows, columns = state.shape
    if columns % state.blocksize:
        raise ShardingError(
            f"shard_linear4bit: linear has {columns} input features, which blocks of "
            f"{state.blocksize} do not divide. Quantise it with a blocksize that does."
        )
    if not set(placements) <= {Replicate(), Shard(0), Shard(1)}:
        raise ShardingError(
            f"shard_linear4bit: placements is {placements}. Use Shard(0), Shard(1) or Replicate()."
        )

    def by_blocks(tensor: torch.Tensor, *inner: int) -> DTensor:
        blocks = tensor.reshape(rows, columns // state.blocksize, *inner)
        return distribute_tensor(blocks, mesh, placements)

    packed = linear.weight.data.as_subclass(torch.Tensor)
    packed, absmax = _flatten(by_blocks(packed, -1), by_blocks(state.absmax))
    if state.nested:
        state.state2 = copy.copy(state.state2)
        state.state2.absmax = distribute_tensor(state.state2.absmax, mesh)
        state.offset = distribute_tensor(state.offset, mesh)
    state.absmax = distribute_tensor(state.absmax, mesh) if state.nested else absmax
    linear.weight = nn.Parameter(packed, requires_grad=False)
    linear.weight.quant_state = linear.quant_state = state
    linear.support_avx512bf16_for_cpu = False  # it would repack the weight as one process's
    linear.register_state_dict_post_hook(_save_as_rows)
    linear.register_load_state_dict_pre_hook(_load_from_rows)
    if linear.bias is not None:
        by_rows = [it if it == Shard(0) else Replicate() for it in placements]
        # Linear4bit casts it through `.data`, which does not reach a DTensor's shard.
        bias = distribute_tensor(linear.bias.detach().to(linear.compute_dtype), mesh, by_rows)
        linear.bias = nn.Parameter(bias, linear.bias.requires_grad)
