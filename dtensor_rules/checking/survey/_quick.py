"""A check of a rule that takes a few trials, for calls like one that `verify` has passed."""

from dataclasses import replace

from dtensor_rules._errors import RuleError, ShardingError
from dtensor_rules.checking.child._children import SampleFails
from dtensor_rules.checking.child._experiments import has_autograd
from dtensor_rules.checking.oracle._reference import Reference
from dtensor_rules.checking.oracle._sample import Sample
from dtensor_rules.checking.oracle._values import Values
from dtensor_rules.checking.oracle._variants import first_reference, follow
from dtensor_rules.checking.simulator import _gradients
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.checking.simulator._trials import LINEAR, Options, Trial


def telling_trials(options: Options) -> list[Trial]:
    """For each choice, its smallest mesh and one that cuts any blocks that there may be."""
    trials: list[Trial] = []
    for along in filter(None, map(options.along, options.choices)):
        trials += dict.fromkeys([along[0], next((it for it in along if not it.even), along[-1])])
    return trials or [options.replicated()]


def is_right_along(harness: Harness, choice: str) -> bool:
    trials = [it for it in telling_trials(harness.options()) if it.choices == (choice,)]
    return harness.first_failure(trials) is None


def splits_if_right(harness: Harness) -> int | None:
    """How many factors the rule splits, or None if it is wrong or does not fit."""
    try:
        options = harness.options()
        if harness.first_failure(telling_trials(options)):
            return None
        on_shards = harness.target.op is None or options.rule.is_positional
        target = harness.target
        as_run = replace(harness, target=target.as_function() if target.op else target)
        own = _gradients.harness_for(as_run, ()) if on_shards and has_autograd() else None
        if own is not None and own.first_failure(telling_trials(own.options())):
            return None
    except (RuleError, ShardingError):
        return None
    return sum(not it.startswith(LINEAR) and bool(options.along(it)) for it in options.choices)


def with_fresh_values(given: Reference) -> list[Reference]:
    fresh = follow(given, Values(given.sample).fresh(1), "fresh values")
    return [given] if fresh is None else [given, fresh]


def reference_for(given: Reference, sample: Sample) -> Reference | None:
    """None if the kernel refuses the sample."""
    try:
        return first_reference(given.call, sample, given.rtol, given.state)
    except SampleFails:
        return None
