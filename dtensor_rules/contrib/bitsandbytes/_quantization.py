"""Blockwise and 4-bit quantisation. Every block is the one that a single process would make."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from dtensor_rules._compat.dtensor import StridedShard
from dtensor_rules.contrib.bitsandbytes._blocks import blocks_of, packed_dims, packed_per_block
from dtensor_rules.contrib.bitsandbytes._library import (
    BNB,
    dequantize_op,
    functional,
    quantize_op,
)
from dtensor_rules.sharding import ShardContext, register, wrap

NESTED_BLOCK = 256  # of a 4-bit tensor's scales

_quantize_4bit = BNB.find("bitsandbytes::quantize_4bit", "A blocksize quant_type quant_storage")
_dequantize_4bit = BNB.find(
    "bitsandbytes::dequantize_4bit.default", "A absmax blocksize quant_type shape dtype"
)


def _quantize_rule(A: torch.Tensor, blocksize: int) -> str:
    blocks = blocks_of(A.shape, blocksize)
    whole = " _" * A.ndim
    dims, flat = (blocks.dims, blocks.flat()) if blocks else (whole, "_")
    return f"A[{dims}] -> [{dims}], [{flat}]; plain code"


def _dequantize_rule(A: torch.Tensor, absmax: torch.Tensor, blocksize: int) -> str:
    blocks = blocks_of(A.shape, blocksize)
    if blocks is None or absmax.ndim != 1:
        return f"A[{' _' * A.ndim}] -> [{' _' * A.ndim}]; plain code"
    return f"A[{blocks.dims}], absmax[{blocks.flat()}] -> [{blocks.dims}]; plain code"


def _quantize_4bit_rule(A: torch.Tensor, blocksize: int, quant_storage: torch.dtype) -> str:
    blocks = blocks_of(A.shape, blocksize)
    if blocks is None or math.prod(A.shape) % blocksize:
        return f"A[{' _' * A.ndim}] -> [_ _], [_]"
    packed = blocks.flat(packed_per_block(blocksize, quant_storage))
    return f"A[{blocks.dims}] -> [{packed} _], [{blocks.flat()}]"


def _dequantize_4bit_rule(A: torch.Tensor, blocksize: int, shape: Sequence[int]) -> str:
    blocks = blocks_of(shape, blocksize)
    packed = blocks and packed_dims(A.shape, blocks.flat(packed_per_block(blocksize, A.dtype)))
    if not blocks or not packed or math.prod(shape) % blocksize:
        return f"A[{' _' * A.ndim}] -> [{' _' * len(shape)}]"
    sizes = "".join(f"; shape[{dim}] = size(d{dim})" for dim in range(blocks.last))
    return f"A[{packed}], absmax[{blocks.flat()}] -> [{blocks.dims}]{sizes}; collective b"


def _dequantize_4bit_part(
    shard: ShardContext,
    A: torch.Tensor,
    absmax: torch.Tensor,
    blocksize: int,
    quant_type: str,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Any:
    """Sends nothing. `size(b)` would count blocks, where `shape` needs elements."""
    blocks = blocks_of(shape, blocksize)
    assert blocks is not None
    local = [*shape[: blocks.last], 1, *shape[blocks.last + 1 :]]
    local[blocks.last] = absmax.numel() * blocksize // math.prod(local)
    return _dequantize_4bit(A, absmax, blocksize, quant_type, local, dtype)


register(quantize_op, _quantize_rule)
register(dequantize_op, _dequantize_rule)
register(_quantize_4bit, _quantize_4bit_rule)
register(_dequantize_4bit, _dequantize_4bit_rule, collective=_dequantize_4bit_part)


def strided_count(tensor: torch.Tensor) -> int:
    return sum(isinstance(it, StridedShard) for it in getattr(tensor, "placements", ()))


_gathered = wrap(lambda scales: scales.clone(), "scales[_] -> [_]", mutates=())


def _finish(state: Any, nested_block: int | None, absmax: torch.Tensor | None) -> Any:
    """Nests the scales. bitsandbytes would leave their offset Partial, to reduce at each use."""
    if nested_block is not None:
        scales = state.absmax
        total = scales.sum().redistribute(placements=[Replicate()] * scales.device_mesh.ndim)
        state.offset, state.nested = total / scales.numel(), True
        state.absmax, state.state2 = functional.quantize_blockwise(
            scales - state.offset, blocksize=nested_block
        )
    if absmax is not None:
        state.absmax = absmax.copy_(state.absmax)
    return state


@BNB.patch(functional, "quantize_blockwise", "A code absmax out blocksize nested")
def _quantize_blockwise_of_dtensor(
    original: Callable[..., Any],
    A: torch.Tensor,
    code: torch.Tensor | None = None,
    absmax: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> Any:
    if not isinstance(A, DTensor):
        return original(A, code, absmax, out, blocksize, nested)
    codes, state = original(A, code, None, out, blocksize, False)
    if nested and strided_count(state.absmax):
        state.absmax = _gathered(state.absmax)
    return codes, _finish(state, blocksize if nested else None, absmax)


@BNB.patch(
    functional,
    "quantize_4bit",
    "A absmax out blocksize compress_statistics quant_type quant_storage",
)
def _quantize_4bit_of_dtensor(
    original: Callable[..., Any],
    A: torch.Tensor,
    absmax: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not isinstance(A, DTensor):
        return original(A, absmax, out, blocksize, compress_statistics, *args, **kwargs)
    packed, state = original(A, None, out, blocksize, False, *args, **kwargs)
    if compress_statistics:
        # Nested blocks span rows and shards. With replicas of them, products send nothing.
        state.absmax = _gathered(state.absmax)
    return packed, _finish(state, NESTED_BLOCK if compress_statistics else None, absmax)
