"""Widens a rule from one sample's form to others. Each step is tried on a new sample."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from dtensor_rules.checking._bench import Bench
from dtensor_rules.checking._draft import Dims, Draft, factors_in
from dtensor_rules.checking._sample import Sample
from dtensor_rules.checking._search import DIM_NAME
from dtensor_rules.sharding._signature import Parameter

_MAX_GROWN = 1 << 24  # elements


def _named(sample: Sample) -> Iterable[tuple[str, torch.Tensor]]:
    return zip(sample.names, sample.tensors, strict=True)


def _holds(bench: Bench, draft: Draft, needed: Sample, others: Iterable[Sample] = ()) -> bool:
    """The op must accept the `needed` sample. The `others` count where it accepts them."""
    if sum(tensor.numel() for tensor in needed.tensors) > _MAX_GROWN:
        return False
    bench = bench.with_draft(draft)
    first = bench.with_sample(needed)
    if first is None or not first.passes() or not bench.passes():
        return False
    return all(other.passes() for other in map(bench.with_sample, others) if other is not None)


def _any_block(bench: Bench, draft: Draft, factor: str) -> Draft:
    """(h 4) becomes (h _) if something else tells h, and blocks of 8 work too."""
    block = re.compile(rf"(\((?:\d+ )?{factor}) \d+\)")
    told = any(factor in dims for dims in draft.operands.values())
    grown = {
        name: dim
        for name, dims in draft.operands.items()
        for dim, text in enumerate(dims)
        if block.fullmatch(text)
    }
    if not grown or not (told or any(c.endswith(f"size({factor})") for c in draft.clauses)):
        return draft
    tensors = [
        torch.cat([tensor] * 2, grown[name]) if name in grown else tensor
        for name, tensor in _named(bench.sample)
    ]
    wider = draft.with_dims(lambda dims: tuple(block.sub(r"\1 _)", dim) for dim in dims))
    return wider if _holds(bench, wider, bench.sample.with_tensors(tensors)) else draft


def _free_factors(draft: Draft) -> set[str]:
    """Those that ... can stand for: no group and no clause names them."""
    dims = [dim for pattern in draft.patterns for dim in pattern]
    bound = factors_in(tuple(dim for dim in dims if dim.startswith("(")))
    bound.update(re.findall(r"\((\w+)\)", " ".join(draft.clauses)))
    return factors_in(tuple(dims)) - bound


def _at_argument(bench: Bench, draft: Draft, parameter: Parameter, value: int) -> Draft | None:
    """x[m _ n] with dim=1 becomes x[... _@dim ...]."""
    name, lead = max(draft.operands.items(), key=lambda pair: len(pair[1]))
    if not (len(lead) > 1 and -len(lead) <= value < len(lead)):
        return None
    at = value % len(lead)
    before, after = lead[:at], lead[at + 1 :]
    around = {*before, *after}
    if not around <= _free_factors(draft) or lead[at].startswith("("):
        return None

    def widen(dims: Dims) -> Dims:
        middle = dims[len(before) : len(dims) - len(after)]
        return ("...", *middle, "...") if dims == (*before, *middle, *after) else dims

    wider = draft.with_dims(widen)
    if any(around & factors_in(dims) for dims in wider.patterns):
        return None
    wider = replace(
        wider, operands={**wider.operands, name: ("...", f"{lead[at]}@{parameter.name}", "...")}
    )

    def moved(to: int) -> Sample:
        tensors = [
            t.movedim(at, to).contiguous()
            if len(wider.operands.get(own, ())) == 3 and t.ndim == len(lead)
            else t
            for own, t in _named(bench.sample)
        ]
        return bench.sample.with_tensors(tensors).with_value(parameter, to)

    first, *others = (moved(to) for to in range(-len(lead), len(lead)) if to % len(lead) != at)
    deeper = _with_leading_dim(moved(at), wider.operands).with_value(parameter, at + 1)
    return wider if _holds(bench, wider, first, [*others[-1:], deeper]) else None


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
        tensor.ndim - len(dims) + dims.count("...") if "..." in dims else None
        for dims, tensor in zip(patterns, sample.tensors, strict=True)
    ]


def _leading_dims(bench: Bench, draft: Draft, run: Dims) -> Draft | None:
    """The factors of `run` become ..., if each pattern starts with a tail of it or lacks it."""

    def widen(dims: Dims) -> Dims:
        tails = (run[i:] for i in range(len(run)))
        tail = next((tail for tail in tails if dims[: len(tail)] == tail), ())
        return ("...", *dims[len(tail) :]) if tail else dims

    wider = draft.with_dims(widen)
    if any(factors_in(dims).intersection(run) for dims in wider.patterns):
        return None
    sample = bench.sample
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
    return wider if _holds(bench, wider, _with_leading_dim(full, wider.operands), fewer) else None


def generalize(bench: Bench, draft: Draft) -> Draft:
    for factor in sorted(factors_in(sum(draft.patterns, ()))):
        draft = _any_block(bench, draft, factor)
    for parameter, value in bench.sample.integers():
        if DIM_NAME.fullmatch(parameter.name) and (
            wider := _at_argument(bench, draft, parameter, value)
        ):
            return wider
    free = _free_factors(draft)
    runs = {
        dims[:length]
        for dims in draft.operands.values()
        for length in range(1, len(dims) + 1)
        if free.issuperset(dims[:length])
    }
    for run in sorted(runs, key=lambda run: (-len(run), run)):
        if wider := _leading_dims(bench, draft, run):
            return wider
    return draft
