"""Widens a rule from one sample's form to others. Each step is tried on a new sample."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from dtensor_rules.checking.child._experiments import guessed
from dtensor_rules.checking.infer._draft import ELLIPSIS, Dim, Dims, Draft, factors_in
from dtensor_rules.checking.oracle._sample import Sample
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.sharding.internals import Parameter

_MAX_GROWN = 1 << 24  # elements


def _named(sample: Sample) -> Iterable[tuple[str, torch.Tensor]]:
    return zip(sample.names, sample.tensors, strict=True)


def _holds(harness: Harness, draft: Draft, needed: Sample, others: Iterable[Sample] = ()) -> bool:
    """The op must accept the `needed` sample. The `others` count where it accepts them."""
    if sum(tensor.numel() for tensor in needed.tensors) > _MAX_GROWN:
        return False
    ruled = harness.with_rule(draft)

    def run() -> bool:
        first = ruled.with_sample(needed)
        if first is None or not first.passes() or not ruled.passes():
            return False
        return all(other.passes() for other in map(ruled.with_sample, others) if other is not None)

    return guessed(run, False)


def _any_block(harness: Harness, draft: Draft, factor: str) -> Draft:
    """(h 4) becomes (h _) if something else tells h, and blocks of 8 work too."""
    told = any(Dim((factor,)) in dims for dims in draft.operands.values()) or any(
        mention.clause == "size" and mention.factor == factor for mention in draft.mentions
    )
    grown = {
        name: position
        for name, dims in draft.operands.items()
        for position, dim in enumerate(dims)
        if dim.block_factor == factor
    }
    if not grown or not told:
        return draft
    tensors = [
        torch.cat([tensor] * 2, grown[name]) if name in grown else tensor
        for name, tensor in _named(harness.sample)
    ]
    wider = draft.with_dims(
        lambda dims: tuple(
            Dim((*d.parts[:-1], "_")) if d.block_factor == factor else d for d in dims
        )
    )
    return wider if _holds(harness, wider, harness.sample.with_tensors(tensors)) else draft


def _free_dims(draft: Draft) -> set[Dim]:
    """Those that ... can stand for: a factor alone, which no group and no clause names."""
    bound = factors_in(dim for dim in draft.dims if dim.is_group)
    bound.update(mention.factor for mention in draft.mentions)
    return {Dim((factor,)) for factor in factors_in(draft.dims) - bound}


def _at_argument(harness: Harness, draft: Draft, parameter: Parameter, value: int) -> Draft | None:
    """x[m _ n] with dim=1 becomes x[... _@dim ...]."""
    name, lead = max(draft.operands.items(), key=lambda pair: len(pair[1]))
    if not (len(lead) > 1 and -len(lead) <= value < len(lead)):
        return None
    at = value % len(lead)
    before, after = lead[:at], lead[at + 1 :]
    around = {*before, *after}
    if not around <= _free_dims(draft) or lead[at].is_group:
        return None

    def widen(dims: Dims) -> Dims:
        middle = dims[len(before) : len(dims) - len(after)]
        return (ELLIPSIS, *middle, ELLIPSIS) if dims == (*before, *middle, *after) else dims

    wider = draft.with_dims(widen)
    if any(factors_in(around) & factors_in(dims) for dims in wider.patterns):
        return None
    wider = replace(
        wider,
        operands={
            **wider.operands,
            name: (ELLIPSIS, Dim(lead[at].parts, parameter.name), ELLIPSIS),
        },
    )

    def moved(to: int) -> Sample:
        tensors = [
            t.movedim(at, to).contiguous()
            if len(wider.operands.get(own, ())) == 3 and t.ndim == len(lead)
            else t
            for own, t in _named(harness.sample)
        ]
        return harness.sample.with_tensors(tensors).with_value(parameter, to)

    first, *others = (moved(to) for to in range(-len(lead), len(lead)) if to % len(lead) != at)
    deeper = _with_leading_dim(moved(at), wider.operands).with_value(parameter, at + 1)

    def names_a_dim() -> bool:
        """Then the rule for the sample's dim is wrong for another."""
        elsewhere = harness.with_rule(draft).with_sample(first)
        return elsewhere is not None and not elsewhere.passes()

    holds = guessed(names_a_dim, False) and _holds(harness, wider, first, [*others[-1:], deeper])
    return wider if holds else None


def _with_leading_dim(sample: Sample, operands: Mapping[str, Dims]) -> Sample:
    """Only the tensors that have all the dims of the ellipsis get one more."""
    spans = _spans(sample, operands)
    longest = max(filter(lambda span: span is not None, spans), key=lambda span: span or 0)
    pairs = zip(sample.tensors, spans, strict=True)
    return sample.with_tensors([torch.stack([t] * 3) if s == longest else t for t, s in pairs])


def _spans(sample: Sample, operands: Mapping[str, Dims]) -> list[int | None]:
    """For each tensor, how many dims its ellipses stand for."""
    patterns = (operands.get(name, ()) for name in sample.names)
    return [
        tensor.ndim - len(dims) + dims.count(ELLIPSIS) if ELLIPSIS in dims else None
        for dims, tensor in zip(patterns, sample.tensors, strict=True)
    ]


def _leading_dims(harness: Harness, draft: Draft, run: Dims) -> Draft | None:
    """The factors of `run` become ..., if each pattern starts with a tail of it or lacks it."""

    def widen(dims: Dims) -> Dims:
        tails = (run[i:] for i in range(len(run)))
        tail = next((tail for tail in tails if dims[: len(tail)] == tail), ())
        return (ELLIPSIS, *dims[len(tail) :]) if tail else dims

    wider = draft.with_dims(widen)
    if any(factors_in(dims) & factors_in(run) for dims in wider.patterns):
        return None
    sample = harness.sample
    spans = _spans(sample, wider.operands)
    pairs = list(zip(sample.tensors, spans, strict=True))
    front = next(tensor.shape for tensor, span in pairs if span == len(run))
    # An operand that has only some of the dims must be able to have them all.
    full = sample.with_tensors(
        [
            t.expand(*front[: len(run) - span], *t.shape).contiguous() if span else t
            for t, span in pairs
        ]
    )
    fewer = [
        sample.with_tensors([t[(0,) * max((span or 0) - left, 0)] for t, span in pairs])
        for left in {len(run) - 1, 0}
        if all(tensor.numel() for tensor in sample.tensors)
    ]
    return wider if _holds(harness, wider, _with_leading_dim(full, wider.operands), fewer) else None


def generalize(harness: Harness, draft: Draft) -> Draft:
    for factor in sorted(factors_in(draft.dims)):
        draft = _any_block(harness, draft, factor)
    named = {mention.name for mention in draft.mentions}
    for parameter, value in harness.sample.integers():
        if parameter.name not in named and (
            wider := _at_argument(harness, draft, parameter, value)
        ):
            return wider
    free = _free_dims(draft)
    runs = {
        dims[:length]
        for dims in draft.operands.values()
        for length in range(1, len(dims) + 1)
        if free.issuperset(dims[:length])
    }
    for run in sorted(runs, key=lambda run: (-len(run), [*map(str, run)])):
        if wider := _leading_dims(harness, draft, run):
            return wider
    return draft
