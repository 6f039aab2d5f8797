"""The 4-bit product `A @ B.T + bias`, where `B` is a packed [N, K] weight."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from dtensor_rules._compat import operators
from dtensor_rules.contrib.bitsandbytes._blocks import packed_dims, packed_per_block
from dtensor_rules.contrib.bitsandbytes._library import BNB, dequantize_op
from dtensor_rules.contrib.bitsandbytes._quantization import NESTED_BLOCK, strided_count
from dtensor_rules.sharding import ShardContext, internals, register, wrap

_PARAMETERS = "A B shapeB absmax blocksize quant_type bias absmax_8bit absmax_code absmax_offset"
_gemm = BNB.find("bitsandbytes::gemm_4bit", _PARAMETERS)


def _scales(
    absmax: torch.Tensor,
    absmax_8bit: torch.Tensor | None = None,
    absmax_code: torch.Tensor | None = None,
    absmax_offset: torch.Tensor | None = None,
) -> Any:
    if absmax_8bit is None:
        return absmax
    centred = dequantize_op(absmax_8bit, absmax, absmax_code, NESTED_BLOCK, torch.float32)
    return centred + absmax_offset


def _rows_per_step(columns: int, blocksize: int) -> int:
    """The fewest rows that hold whole blocks."""
    return blocksize // math.gcd(blocksize, columns)


def _column_rule(
    B: torch.Tensor, shapeB: Sequence[int], blocksize: int, absmax_8bit: torch.Tensor | None
) -> str:
    rows, columns = shapeB
    step = _rows_per_step(columns, blocksize)
    blocks = step * columns // blocksize
    packed = packed_dims(B.shape, f"(n {blocks * packed_per_block(blocksize, B.dtype)})")
    if not packed or rows % step or not rows * columns:
        return "A[... _] -> [... _]; plain absmax_code"
    outputs = f"(n {step})" if step > 1 else "n"
    scales = f"absmax[(n {blocks})], " if absmax_8bit is None else ""
    clause = "shapeB[0] = size(n)" if scales and step == 1 else "collective n"
    operands = f"A[... _], B[{packed}], {scales}bias[{outputs}]"
    return f"{operands} -> [... {outputs}]; plain absmax_code; {clause}"


def _column_part(
    shard: ShardContext,
    A: torch.Tensor,
    B: torch.Tensor,
    shapeB: Sequence[int],
    absmax: torch.Tensor,
    blocksize: int,
    quant_type: str,
    bias: torch.Tensor | None,
    *nested: Any,
) -> Any:
    """Sends nothing. It counts the shard's rows, and picks its part of nested scales."""
    columns, elements = shapeB[1], B.numel() * 2 * B.dtype.itemsize
    if nested[0] is not None:
        first = shard.offset("n") * _rows_per_step(columns, blocksize) * columns // blocksize
        absmax = _scales(absmax, *nested)[first : first + elements // blocksize].clone()
    return _gemm(A, B, [elements // columns, columns], absmax, blocksize, quant_type, bias)


register(_gemm, _column_rule, collective=_column_part)


def _row_rule(B: torch.Tensor, blocksize: int) -> str:
    packed = packed_dims(B.shape, f"(n k {packed_per_block(blocksize, B.dtype)})")
    operands = f"A[... (k {blocksize})], B[{packed}], absmax[(n k)], bias[n]"
    return f"{operands} -> sum[... n]; once bias; rows = size(n); keep B"


def gemm_4bit(
    A: torch.Tensor,
    B: torch.Tensor,
    rows: int,
    absmax: torch.Tensor,
    blocksize: int,
    quant_type: str,
    bias: torch.Tensor | None,
) -> Any:
    return _gemm(A, B, [rows, A.shape[-1]], absmax, blocksize, quant_type, bias)


_row_parallel = wrap(gemm_4bit, _row_rule, mutates=())


def _dispatch(cls: type, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """The op's rule cannot split K, since `shapeB[1] = size(k)` would count blocks."""
    given: Any = dict(zip(_PARAMETERS.split(), args, strict=False), **kwargs)
    A, B, shape, absmax, blocksize, quant_type, bias, *nested = map(given.get, _PARAMETERS.split())
    whole_blocks = A.shape[-1] == shape[1] and shape[1] % blocksize == 0
    if not (strided_count(B) and whole_blocks and packed_dims(B.shape, "_")):
        return internals.callee_of(_gemm)(*args, **kwargs)
    with torch.no_grad():
        return _row_parallel(A, B, shape[0], _scales(absmax, *nested), blocksize, quant_type, bias)


operators.set_dtensor_entry(_gemm, _dispatch)
