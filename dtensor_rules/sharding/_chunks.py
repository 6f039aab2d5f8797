"""Takes a rank's part out of a tensor, and puts the parts of all ranks together again.

A cut chunks a dim into pieces, as torch.chunk does, and each piece over the ranks.
"""

import torch

from dtensor_rules import _C
from dtensor_rules._compat.symbols import holds


def _is_even(length: int, cut: _C.Cut, ranks: int) -> bool:
    return holds(length % (cut.pieces * ranks) == 0)


def _runs(length: int, pieces: int) -> list[tuple[int, int]]:
    """The number and length of the full pieces, then of a shorter last one."""
    if holds(length % pieces == 0):
        return [(pieces, length // pieces)]
    piece = (length + pieces - 1) // pieces
    return [(length // piece, piece), (1, length % piece)]


def part_length(length: int, cut: _C.Cut, ranks: int, rank: int) -> int:
    if _is_even(length, cut, ranks):
        return length // ranks
    if cut.pieces == 1:
        return _C.chunk_length(length, ranks, rank)
    runs = _runs(length, cut.pieces)
    return sum(count * _C.chunk_length(piece, ranks, rank) for count, piece in runs)


def _chunk(whole: torch.Tensor, dim: int, ranks: int, rank: int) -> torch.Tensor:
    length = whole.shape[dim]
    count = _C.chunk_length(length, ranks, rank)
    if holds(count == 0):
        return whole.narrow(dim, 0, 0)
    return whole.narrow(dim, _C.chunk_length(length, ranks, 0) * rank, count)


def take(whole: torch.Tensor, cut: _C.Cut, ranks: int, rank: int) -> torch.Tensor:
    dim, length = cut.dim, whole.shape[cut.dim]
    if _is_even(length, cut, ranks):
        grid: torch.Tensor = whole.unflatten(
            dim, (cut.pieces, ranks, length // (cut.pieces * ranks))
        )
        return grid.select(dim + 1, rank).flatten(dim, dim + 1)
    if cut.pieces == 1:
        return _chunk(whole, dim, ranks, rank)
    parts, start = [], 0
    for count, piece in _runs(length, cut.pieces):
        run = whole.narrow(dim, start, count * piece).unflatten(dim, (count, piece))
        parts.append(_chunk(run, dim + 1, ranks, rank).flatten(dim, dim + 1))
        start += count * piece
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def pad(part: torch.Tensor, length: int, cut: _C.Cut, ranks: int) -> torch.Tensor:
    """Lengthens a part of a dim of `length` to that of rank 0, which is the longest."""
    if _is_even(length, cut, ranks):
        return part
    shape = list(part.shape)
    shape[cut.dim] = part_length(length, cut, ranks, 0) - shape[cut.dim]
    if holds(shape[cut.dim] == 0):
        return part
    return torch.cat([part, part.new_zeros(shape)], cut.dim)


def unpad(padded: torch.Tensor, length: int, cut: _C.Cut, ranks: int, rank: int) -> torch.Tensor:
    if _is_even(length, cut, ranks):
        return padded
    return padded.narrow(cut.dim, 0, part_length(length, cut, ranks, rank))


def stack_parts(whole: torch.Tensor, cut: _C.Cut, ranks: int) -> torch.Tensor:
    """The padded parts of all ranks, along a new first dim."""
    dim, length = cut.dim, whole.shape[cut.dim]
    if _is_even(length, cut, ranks):
        grid: torch.Tensor = whole.unflatten(
            dim, (cut.pieces, ranks, length // (cut.pieces * ranks))
        )
        return grid.movedim(dim + 1, 0).flatten(dim + 1, dim + 2)
    return torch.stack([pad(take(whole, cut, ranks, r), length, cut, ranks) for r in range(ranks)])


def join(stacked: torch.Tensor, length: int, cut: _C.Cut) -> torch.Tensor:
    """The inverse of `stack_parts`."""
    dim, ranks = cut.dim, stacked.shape[0]
    if _is_even(length, cut, ranks):
        grid: torch.Tensor = stacked.unflatten(
            dim + 1, (cut.pieces, length // (cut.pieces * ranks))
        )
        return grid.movedim(0, dim + 1).flatten(dim, dim + 2)
    parts = stacked.unbind(0)
    if cut.pieces == 1:
        return torch.cat(parts, dim).narrow(dim, 0, length)
    runs, starts = [], [0] * ranks
    for count, piece in _runs(length, cut.pieces):
        chunks = []
        for rank, part in enumerate(parts):
            share = _C.chunk_length(piece, ranks, rank)
            chunks.append(
                part.narrow(dim, starts[rank], count * share).unflatten(dim, (count, share))
            )
            starts[rank] += count * share
        runs.append(torch.cat(chunks, dim + 1).flatten(dim, dim + 1))
    return runs[0] if len(runs) == 1 else torch.cat(runs, dim)
