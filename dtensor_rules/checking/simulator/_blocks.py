"""Samples whose last block is short, and samples that fill such a block up."""

import math
from collections.abc import Iterator, Mapping

import torch

from dtensor_rules.checking.oracle._sample import Sample

# By argument: a dim, and the size of its blocks.
Blocks = Mapping[str, tuple[int, int]]


def _resized(sample: Sample, lengths: Mapping[int, tuple[int, int]]) -> Sample:
    """`lengths` has a dim and its new size for some tensors. They grow by repeating themselves."""
    tensors = list(sample.tensors)
    for i, (dim, length) in lengths.items():
        rows = torch.arange(length, device=tensors[i].device) % tensors[i].shape[dim]
        tensors[i] = tensors[i].detach().index_select(dim, rows)
    return sample.with_tensors(tensors)


def with_short_block(sample: Sample, blocks: Blocks) -> Sample | None:
    """Each block dim loses the same share of a block. None if they are short already."""
    shares = math.gcd(*(block for _, block in blocks.values()))
    lengths = {}
    for i, (name, tensor) in enumerate(zip(sample.names, sample.tensors, strict=True)):
        if name in blocks:
            dim, block = blocks[name]
            if shares < 2 or tensor.shape[dim] % block or tensor.shape[dim] <= block:
                return None
            lengths[i] = dim, tensor.shape[dim] - block // shares
    return _resized(sample, lengths) if lengths else None


def with_full_blocks(
    sample: Sample, free: Mapping[str, list[int]], counts: Mapping[str, set[int]]
) -> Iterator[Sample]:
    """Where a `free` dim of one argument is a few short of `counts` blocks, by another's count.

    The blocks tried are powers of two, and the call's int arguments.
    """
    given = [value for _, value in sample.integers() if value > 1]
    dims = [
        (i, dim, tensor.shape[dim])
        for i, (name, tensor) in enumerate(zip(sample.names, sample.tensors, strict=True))
        for dim in free.get(name, ())
    ]
    found: dict[tuple[int, int], None] = {}
    for i, _, length in dims:
        others = {
            n for name, own in counts.items() if name != sample.names[i] for n in own if n > 1
        }
        for block in (*given, *(1 << power for power in range(1, length.bit_length()))):
            if length % block and -(-length // block) in others:
                found[length, -(-length // block) * block] = None
    for short, full in found:
        yield _resized(sample, {i: (dim, full) for i, dim, length in dims if length == short})
