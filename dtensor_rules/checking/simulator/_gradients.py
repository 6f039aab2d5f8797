"""Finds which gradients an op has, and which ops with rules of their own compute them."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace

from dtensor_rules.checking.oracle._reference import GRADIENT, Reference
from dtensor_rules.checking.oracle._sample import Sample, is_inexact
from dtensor_rules.checking.oracle._variants import most_telling
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.checking.simulator._target import target_of
from dtensor_rules.checking.simulator._trials import Trial
from dtensor_rules.sharding.internals import rules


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


def harness_for(harness: Harness, asked: Collection[int]) -> Harness | None:
    """A harness whose references hold gradients, or None if one process computes none."""
    wanted = differentiable(harness.given, asked) if harness.target.differentiable else []
    references = []
    for reference in (
        dict.fromkeys((harness.given, most_telling(harness.references))) if wanted else ()
    ):
        with contextlib.suppress(Exception):
            references.append(reference.with_gradients(wanted))
    return harness.with_references(references) if references else None


def trials_of(harness: Harness) -> list[Trial]:
    """For each choice, the smallest even and the smallest uneven one, and then pairs.

    An op gets one pair. Its backward ops' rules are tried on all of theirs, and what else it calls
    is DTensor's own, which is slow to plan on two dims.
    """
    options = harness.options()
    pairs = sorted(options.pairs(), key=lambda trial: len(set(trial.choices)) == 1)
    smallest: dict[object, Trial] = {}
    for trial in options.singles():
        smallest.setdefault((trial.choices, trial.even), trial)
    more = pairs[:1] if harness.target.op else [*pairs, *options.arrivals()]
    return [options.replicated(), *smallest.values(), *more]


def inner_harnesses(harness: Harness) -> list[Harness]:
    """One for each call that autograd makes to another op with a rule, on what it is passed.

    A wrapped function has none, as its backward pass sees only shards.
    """
    harnesses = []
    for reference in reversed(harness.references) if harness.target.op is not None else ():
        for op, args, kwargs in reference.calls_of(set(rules()) - {harness.target.name}):
            target = target_of(op)
            origin = f"what it is passed for {reference.sample.origin}"
            rule = target.model.source.for_call(args, kwargs)
            sample = Sample(target.signature, args, kwargs, origin, rule.named("scratch"))
            inner = Reference(op, sample, reference.rtol)
            harnesses.append(replace(harness, target=target, references=[inner], fixed=()))
    return harnesses
