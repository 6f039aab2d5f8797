"""Splits a tensor into the terms of a Partial one."""

import torch

from dtensor_rules.checking.oracle._sample import generator, is_inexact, uniform, wide


def _typical_size(values: torch.Tensor) -> float:
    sizes = values.abs()[(values != 0) & values.isfinite()]
    return float(sizes.median()) if len(sizes) else 1.0


def _two_terms(
    tensor: torch.Tensor, draws: torch.Tensor, coded: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """A number between x and 2x differs from x by one that the dtype holds exactly."""
    if tensor.is_complex():
        real, imaginary = (_two_terms(part, draws, None) for part in (tensor.real, tensor.imag))
        return torch.complex(real[0], imaginary[0]), torch.complex(real[1], imaginary[1])
    values = wide(tensor)
    if tensor.dtype == torch.bool:
        return tensor & (draws < 0.5), tensor & (draws >= 0.5)
    if not is_inexact(tensor):
        limits = torch.iinfo(tensor.dtype)
        first = values + 1 + (draws * 3).long() if limits.min else (values * draws).long()
        first = torch.where((values < limits.max - 3) | (limits.min == 0), first, values)
        return first.to(tensor.dtype), (values - first).to(tensor.dtype)
    # Some elements go to one rank alone, and zeros become terms that cancel.
    extra = torch.where(values == 0, _typical_size(values), values) * (0.25 + 0.7 * draws)
    extra = torch.where((draws * 1024 % 1 < 0.15) & (values != 0), 0, extra)
    if coded is not None:
        extra = torch.where(coded, extra.clamp(-0.45, 0.45), extra)
    fits = (values + extra).abs() <= torch.finfo(tensor.dtype).max
    first = torch.where(fits, values + extra, values).to(tensor.dtype)
    return first, torch.where(fits, values - wide(first), 0).to(tensor.dtype)


def split_into_terms(
    tensor: torch.Tensor, count: int, seed: object, coded: torch.Tensor | None = None
) -> list[torch.Tensor]:
    source = generator("terms", seed)
    terms = [tensor]
    while len(terms) < count:
        terms[-1:] = _two_terms(terms[-1], uniform(tensor, source), coded)
    # Which rank holds the large term differs between elements.
    turn = (uniform(tensor, source) * count).long()
    stacked = torch.stack([wide(term) for term in terms])
    return [
        torch.empty_like(tensor).copy_(stacked.gather(0, ((turn + rank) % count)[None])[0])
        for rank in range(count)
    ]
