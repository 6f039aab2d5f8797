"""Other values for the tensors that a rule says hold bounds or indices along a factor."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import torch

from dtensor_rules import _C
from dtensor_rules.checking.oracle._reference import Reference
from dtensor_rules.checking.oracle._sample import Sample
from dtensor_rules.checking.oracle._variants import follow
from dtensor_rules.checking.simulator._trials import Options, Trial

INDEX_DTYPES = (torch.int32, torch.int64)
Change = Callable[[torch.Tensor], torch.Tensor]


def are_bounds(sample: Sample, tensor: torch.Tensor) -> bool:
    """Rising to the size of a dim, as the offsets of segments do."""
    sizes = {size for other in sample.tensors for size in other.shape}
    if tensor.dtype not in INDEX_DTYPES or tensor.ndim != 1 or len(tensor) < 2:
        return False
    return bool((tensor.diff() >= 0).all()) and int(tensor[0]) >= 0 and int(tensor[-1]) in sizes


def with_inner_bounds(wanted: Sequence[int], bounds: torch.Tensor) -> torch.Tensor:
    """`wanted`, repeated as needed, between a first bound of 0 and the last."""
    first = int(bounds.ndim > 0 and not bounds[..., :1].any())
    if bounds.ndim == 0 or bounds.shape[-1] <= first + 1:
        return bounds
    inner = sorted(wanted[i % len(wanted)] for i in range(bounds.shape[-1] - first - 1))
    changed = bounds.clone()
    changed[..., first:-1] = bounds.new_tensor(inner).minimum(bounds[..., -1:])
    return changed


def _segmentations(size: int, starts: Sequence[int]) -> dict[str, Change]:
    """`starts` are those of all shards but the first."""
    beside = [place for start in starts for place in (start - 1, start + 1)]
    places = {
        "one segment across all ranks, beside empty ones": [0, size],
        "segments that end where shards do": starts,
        "segments that end next to where shards do": beside,
        "a long segment between short ones": [1, size - 1, 1],
    }
    return {origin: functools.partial(with_inner_bounds, at) for origin, at in places.items()}


def _routes(size: int) -> dict[str, Change]:
    """Ids that name nobody, such as those of padding, stay."""

    def change(choose: Change, ids: torch.Tensor) -> torch.Tensor:
        places = torch.arange(ids.numel(), device=ids.device).view(ids.shape)
        return ids.where((ids < 0) | (ids.long() >= size), choose(places).to(ids.dtype))

    choices: dict[str, Change] = {
        "ids that reach every rank": lambda places: size - 1 - places % size,
        "ids that leave all ranks but the first idle": torch.zeros_like,
        "ids that leave all ranks but the last idle": lambda places: places * 0 + size - 1,
    }
    return {origin: functools.partial(change, choose) for origin, choose in choices.items()}


def varied_positions(options: Options, factor: str, fixed: Collection[str]) -> dict[str, set[str]]:
    """By clause, the arguments that are varied for a factor."""
    found: dict[str, set[str]] = {}
    for mention in options.rule.positions:
        name = options.rule.parameters[mention.name].name
        if mention.factor == factor and name not in fixed:
            found.setdefault(mention.clause, set()).add(name)
    return found


def position_references(
    options: Options, trial: Trial, base: Reference, fixed: Collection[str]
) -> Iterator[Reference]:
    """For a trial on a mesh of one dim."""
    (ranks,), (factor,) = trial.mesh, trial.choices
    sample, size = base.sample, options.sizes.get(factor, 0)
    layout = _C.Layout([_C.Cut(0, 0, 1)], [])
    step = _C.local_shape([size], layout, trial.mesh, [0])[0]
    starts = [min(step * rank, size) for rank in range(1, ranks)]

    def values(names: set[str], change: Change, i: int) -> torch.Tensor:
        return change(sample.tensors[i]) if sample.names[i] in names else sample.tensors[i]

    for clause, names in varied_positions(options, factor, fixed).items():
        changes = _segmentations(size, starts) if clause == "bounds" else _routes(size)
        for origin, change in changes.items():
            if made := follow(base, functools.partial(values, names, change), origin):
                yield made
