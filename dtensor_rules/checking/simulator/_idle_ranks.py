"""Values that leave one rank of a split without work, and so give all of it to the other."""

import contextlib
import functools
from collections.abc import Collection, Iterator

import torch

from dtensor_rules import _C
from dtensor_rules._errors import RuleViolation
from dtensor_rules.checking.child._experiments import is_child
from dtensor_rules.checking.oracle._randomness import require_repeatable
from dtensor_rules.checking.oracle._reference import Reference
from dtensor_rules.checking.oracle._sample import Sample
from dtensor_rules.checking.oracle._variants import follow
from dtensor_rules.checking.simulator._positions import INDEX_DTYPES, are_bounds
from dtensor_rules.checking.simulator._trials import Options, Trial
from dtensor_rules.sharding.internals import Signature


def _global_range(options: Options, sample: Sample, factor: str) -> range | None:
    """The indices along a factor, if the rule tells the kernel which of them are its own."""
    rule, size = options.rule, options.sizes.get(factor, 0)
    for argument in rule.integers:
        if argument.factor == factor and not argument.keyed:
            start = Signature.value(argument.parameter, sample.args, sample.kwargs)
            if start is not None and argument.element is not None:
                start = start[argument.element]
            return range(start or 0, (start or 0) + size)
    return range(size) if factor in rule.named("collective") else None


def _all_to_one_rank(sample: Sample, ids: torch.Tensor, indices: range, rank: int) -> torch.Tensor:
    """Negative ids mark padding, and stay."""
    valid = ids[ids >= 0]
    if not len(valid) or (are_bounds(sample, ids) and ids[0] == 0):
        return ids
    low, high = int(valid.min()), int(valid.max())
    if low not in indices or high not in indices:
        return ids
    # The ids may index something else, and then only their own range is sure to be valid.
    ends = (indices[0], indices[-1]) if is_child() else (low, high)
    return ids.masked_fill(ids >= 0, ends[rank])


def _first_shard_filled(tensor: torch.Tensor, cut: _C.Cut, ranks: int, value: int) -> torch.Tensor:
    numbers = torch.arange(tensor.shape[cut.dim], device=tensor.device)
    first = _C.take_part(numbers, _C.Cut(0, 0, cut.pieces), ranks, 0)
    return tensor.index_fill(cut.dim, first, value)


def idle_references(
    options: Options, trial: Trial, base: Reference, given: Reference, fixed: Collection[str]
) -> Iterator[Reference]:
    """Ids that all belong to one rank, and a shard that is all masked or all ignored."""
    sample, (ranks,), (factor,) = base.sample, trial.mesh, trial.choices
    indices = _global_range(options, sample, factor)

    def values(side: int, i: int) -> torch.Tensor:
        tensor, cuts = sample.tensors[i], trial.layouts[i].cuts
        if sample.names[i] in fixed or tensor.numel() < 2:
            return tensor
        if cuts and tensor.dtype == torch.bool:
            return _first_shard_filled(tensor, cuts[0], ranks, side)
        if cuts and i in given.ignored and not side:
            return _first_shard_filled(tensor, cuts[0], ranks, given.ignored[i])
        if not cuts and tensor.dtype in INDEX_DTYPES and indices:
            return _all_to_one_rank(sample, tensor, indices, side)
        return tensor

    for side in range(2):
        made = follow(base, functools.partial(values, side), "values that leave a rank idle")
        with contextlib.suppress(RuleViolation):  # such values leave a result unwritten
            if made is not None:
                require_repeatable(made)
                yield made
