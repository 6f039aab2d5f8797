"""Names the dims of a tensor that bitsandbytes cuts into blocks after flattening it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Blocks:
    """For a shape of [6, 128] and blocks of 64, `dims` is `d0 (b 64)` and `flat()` is `(d0 b)`."""

    dims: str
    factors: str  # that count the blocks, outermost first
    last: int  # the last dim that may be split; its factor is `b`
    per_step: int  # the blocks in one step of `b`

    def flat(self, per_block: int = 1) -> str:
        """The dim of a flat tensor that has so many elements for each block."""
        count = self.per_step * per_block
        parts = self.factors + (f" {count}" if count > 1 else "")
        return f"({parts})" if " " in parts else parts


def blocks_of(shape: Sequence[int], blocksize: int) -> Blocks | None:
    """None if there is nothing to split."""
    if not shape or not math.prod(shape) or blocksize < 1:
        return None
    ends = [dim for dim in range(len(shape)) if math.prod(shape[dim:]) % blocksize == 0]
    last = max(ends, default=0)
    inner = int(math.prod(shape[last + 1 :]))
    step = blocksize // math.gcd(blocksize, inner)
    outer = [f"d{dim}" for dim in range(last)]
    dims = [*outer, f"(b {step})" if step > 1 else "b", *["_"] * (len(shape) - last - 1)]
    return Blocks(" ".join(dims), " ".join([*outer, "b"]), last, step * inner // blocksize)


def packed_per_block(blocksize: int, storage: torch.dtype) -> int:
    return blocksize // (2 * storage.itemsize)


def packed_dims(shape: Sequence[int], flat: str) -> str | None:
    """A packed 4-bit tensor is a column, or the transpose of one."""
    if len(shape) == 1:
        return flat
    if len(shape) == 2 and 1 in shape:
        return f"{flat} _" if shape[1] == 1 else f"_ {flat}"
    return None
