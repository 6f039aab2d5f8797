"""Kernels take their state as an optional argument, and return it only if a flag asks."""

from collections.abc import Iterator
from typing import Any

import torch

from dtensor_rules.checking.child._experiments import guessed
from dtensor_rules.checking.infer._draft import Draft
from dtensor_rules.checking.oracle._reference import Outcome, perform
from dtensor_rules.checking.oracle._sample import Sample, same_values
from dtensor_rules.checking.simulator._harness import Harness


def _results(harness: Harness, sample: Sample) -> Outcome:
    """Nothing if the op does not accept the sample."""
    given = harness.given

    def run() -> Outcome:
        try:
            outcome = perform(
                given.call, sample, [t.clone() for t in sample.tensors], state=given.state
            )
        except Exception:
            return {}
        labels = (label for label in outcome if label.removeprefix("result ").isdigit())
        return {it: outcome[it] if torch.is_tensor(outcome[it]) else None for it in labels}

    nothing: Outcome = {}
    return guessed(run, nothing)


def _tensors(results: Outcome) -> list[torch.Tensor]:
    return [value for value in results.values() if value is not None]


def _flags(sample: Sample, value: bool) -> Iterator[tuple[str, Sample]]:
    for parameter, given in sample.values():
        if given is value:
            yield parameter.name, sample.with_value(parameter, not value)


def showing_state(harness: Harness) -> Harness | None:
    """For a call that gets the state which the sample's would return. None if there is no other."""
    sample = harness.sample
    if not any(value is None or value is False for _, value in sample.values()):
        return None
    results = _tensors(_results(harness, sample))
    for _, asking in _flags(sample, False):
        if len(more := _tensors(_results(harness, asking))) > len(results):
            sample, results = asking, more
            break

    def takes(fuller: Sample) -> bool:
        """It must also make something of it."""
        found = _tensors(_results(harness, fuller))
        shapes = [t.shape for t in found] == [t.shape for t in results]
        return shapes and not all(map(same_values, found, results))

    for state in results[1:]:
        empty: list[Any] = [
            p for p, v in sample.values() if v is None and p.kind in ("tensor", "unknown")
        ]
        sample = next(filter(takes, (sample.with_value(p, state) for p in empty)), sample)
    shapes = {tensor.shape for tensor in sample.tensors}
    shows = sample is not harness.sample and any(state.shape in shapes for state in results[1:])
    return harness.with_sample(sample) if shows else None


def with_flag(harness: Harness, draft: Draft) -> Draft:
    """Names the flag without which the op does not return the rule's `last` results."""
    labels = [f"result {i}" for i, (word, _) in enumerate(draft.results) if word == "last"]
    for name, silent in _flags(harness.sample, True) if labels else ():
        results = _results(harness, silent)
        if results and len(_tensors(results)) == len(draft.results) - len(labels):
            clause = next(it for it in draft.clauses if it.startswith("carry "))
            ending = "" if len(results) == len(draft.results) else " else nothing"
            return draft.without(clause).with_clause(f"{clause} last if {name}{ending}")
    return draft
