"""Finds which gradients an op has, and which ops with rules of their own compute them."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace

from dtensor_rules.checking._bench import Bench
from dtensor_rules.checking._reference import GRADIENT, Reference
from dtensor_rules.checking._sample import Sample, is_inexact
from dtensor_rules.checking._target import target_of
from dtensor_rules.checking._trials import Trial
from dtensor_rules.checking._variants import most_telling
from dtensor_rules.sharding import rules


def _reached(reference: Reference, candidates: Sequence[int]) -> list[int] | None:
    """Those of the tensors that get a gradient. None if asking for theirs is an error."""
    try:
        outcome = reference.with_gradients(candidates).outcome
    except Exception:
        return None
    return [i for i in candidates if outcome[GRADIENT + reference.sample.labels[i]] is not None]


def differentiable(reference: Reference, asked: Collection[int]) -> list[int]:
    """Among the tensors that are `asked` for or, if none is, among all."""
    tensors = reference.sample.tensors
    candidates = sorted(asked) or [
        i for i, tensor in enumerate(tensors) if is_inexact(tensor) and tensor.element_size() > 1
    ]
    wanted = _reached(reference, candidates)
    if wanted is None:
        wanted = []
        for i in candidates:
            wanted = _reached(reference, [*wanted, i]) or wanted
    return wanted


def bench_for(bench: Bench, asked: Collection[int]) -> Bench | None:
    """A bench whose references hold gradients, or None if one process computes none."""
    wanted = differentiable(bench.given, asked) if bench.target.differentiable else []
    references = []
    for reference in dict.fromkeys((bench.given, most_telling(bench.references))) if wanted else ():
        with contextlib.suppress(Exception):
            references.append(reference.with_gradients(wanted))
    return bench.with_references(references) if references else None


def trials_of(bench: Bench) -> list[Trial]:
    """For each choice, the smallest even and the smallest uneven one, and then pairs.

    An op gets one pair. Its backward ops' rules are tried on all of theirs, and what else it calls
    is DTensor's own, which is slow to plan on two dims.
    """
    options = bench.options()
    pairs = sorted(options.pairs(), key=lambda trial: len(set(trial.choices)) == 1)
    smallest: dict[object, Trial] = {}
    for trial in options.singles():
        smallest.setdefault((trial.choices, trial.even), trial)
    return [options.replicated(), *smallest.values(), *(pairs[:1] if bench.target.op else pairs)]


def inner_benches(bench: Bench) -> list[Bench]:
    """One for each call that autograd makes to another op with a rule, on what it is passed.

    A wrapped function has none, as its backward pass sees only shards.
    """
    benches = []
    for reference in reversed(bench.references) if bench.target.op is not None else ():
        for op, args, kwargs in reference.calls_of(set(rules()) - {bench.target.name}):
            target = target_of(op)
            origin = f"what it is passed for {reference.sample.origin}"
            inner = Reference(op, Sample(target.signature, args, kwargs, origin), reference.rtol)
            benches.append(replace(bench, target=target, references=[inner], fixed=()))
    return benches
