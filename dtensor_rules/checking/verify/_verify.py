"""Checks a rule in one process."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dtensor_rules._compat.simulation import ThreadMode
from dtensor_rules._errors import RuleViolation, ShardingError
from dtensor_rules.checking.oracle._reference import AFTERWARDS
from dtensor_rules.checking.oracle._sample import Sample, same_values, take_sample
from dtensor_rules.checking.simulator import _gradients
from dtensor_rules.checking.simulator._harness import Harness, open_harness
from dtensor_rules.checking.simulator._target import Target, ruled_target
from dtensor_rules.checking.simulator._trials import Options, Trial
from dtensor_rules.checking.simulator._violation import problem_of, violation
from dtensor_rules.checking.verify._coverage import Coverage, coverage_of
from dtensor_rules.checking.verify._cures import cure, found_by_search
from dtensor_rules.checking.verify._random import verify_random
from dtensor_rules.doctor._repair import is_repaired
from dtensor_rules.sharding.internals import Collective, Kwargs, RuleLike, rules

_CATCH_ALL = (
    "The op's kernel is a catch-all, which runs before DTensor sees the call. "
    "Use dtensor_rules.wrap, or call dtensor_rules.repair first."
)
_NO_BACKWARD = "gradients, as the backward pass cannot run on DTensors "
_NO_GRADIENTS = "gradients, as the op gives none in one process"


def _options(harness: Harness, role: str = "") -> Options:
    """The op has accepted the sample, so a rule that does not is wrong."""
    try:
        return harness.options()
    except ShardingError as error:
        name = harness.target.name
        problem, advice = str(error).removeprefix(f"{name}: "), found_by_search(harness)
        raise RuleViolation(
            f"{name}{role}: the rule does not fit a call that the op accepts.\n{problem}{advice}",
            op=name,
            problem=problem,
            cure=advice.strip(),
        ) from None


def _require(harness: Harness, trials: Sequence[Trial], role: str = "") -> None:
    if failure := harness.first_failure(trials):
        raise violation(harness, failure, cure(harness, failure), role)


def _require_constants(harness: Harness, options: Options) -> None:
    constants = options.rule.named("const")
    for reference in harness.references:
        sample = reference.sample
        for name, label, tensor in zip(sample.names, sample.labels, sample.tensors, strict=True):
            if name in constants and not same_values(tensor, reference.outcome[label + AFTERWARDS]):
                problem = (
                    f"the rule says const {name}, but a call on {sample.origin} changes {label}"
                )
                advice = f"Remove {name} from `const`, or say `scratch {name}` if nobody reads it."
                op = harness.target.name
                raise RuleViolation(
                    f"{op}: {problem}.\n{advice}", op=op, problem=problem, cure=advice
                )


def _check_results(harness: Harness) -> Coverage:
    options = _options(harness)
    _require_constants(harness, options)
    trials = options.all()
    _require(harness, trials)
    return coverage_of(harness, options, trials)


def _check_gradients(harness: Harness, coverage: Coverage, required: bool) -> None:
    role = f", which autograd calls for {harness.target.name}"
    for inner in _gradients.inner_harnesses(harness):
        options = _options(inner, role)
        pairs = options.pairs() if inner.target.name not in coverage.backward_ops else ()
        _require(inner, [options.replicated(), *options.singles(), *pairs], role)
        if inner.target.name not in coverage.backward_ops:
            coverage.backward_ops.append(inner.target.name)
    failure = harness.first_failure(_gradients.trials_of(harness))
    if failure is None:
        coverage.gradients = [harness.sample.labels[i] for i in harness.given.wanted]
    elif required or failure.backward_op is None or failure.backward_op in rules():
        raise violation(harness, failure, cure(harness, failure))
    else:
        problem = problem_of(failure).partition("\n")[0]
        coverage.untested.append(f"{_NO_BACKWARD}({problem}). {cure(harness, failure)}")


def _check(
    target: Target,
    sample: Sample,
    own_rule: bool,
    gradients: bool | None,
    fixed: str | Iterable[str],
    rtol: float | None,
    mode: Callable[[], ThreadMode] | None,
) -> Coverage:
    asked = [i for i, tensor in enumerate(sample.tensors) if tensor.requires_grad]
    required = bool(gradients or asked)
    with open_harness(target, sample, fixed, rtol, mode) as harness:
        if harness.target.op is not target.op and own_rule:
            raise RuleViolation(f"{target.name}: its rule is never used. {_CATCH_ALL}")
        coverage = _check_results(harness)
        if harness.target.op is not target.op:
            coverage.untested.append(f"the rule under register. {_CATCH_ALL}")
        if gradients is not False and (own := _gradients.harness_for(harness, asked)):
            _check_gradients(own, coverage, required)
        elif gradients is not False and required:
            coverage.untested.append(_NO_GRADIENTS)
    return coverage


def verify(
    op: Any,
    args: Sequence[Any],
    kwargs: Kwargs | None = None,
    *,
    rule: RuleLike | None = None,
    collective: Collective | None = None,
    gradients: bool | None = None,
    fixed: str | Iterable[str] = (),
    rtol: float | None = None,
) -> Coverage:
    """Tries all that a rule allows on simulated ranks, and compares with one process.

    ``op`` is an op or a function, ``args`` and ``kwargs`` are a call of it on plain tensors, and
    ``rule`` and ``collective`` default to its own. Raises ``RuleViolation``.

    Gradients are compared for the tensors that require them or, if none does, for all that have
    one. A backward pass that cannot run on DTensors is a violation in the first case or with
    ``gradients=True``, and else a warning. ``gradients=True`` also warns if the op has no gradient
    at all. ``gradients=False`` leaves them out.

    Other values than the sample's are tried too, except in the tensors that ``fixed`` names.
    ``rtol`` replaces the tolerance that follows from the dtypes.
    """
    target = ruled_target(op, rule, collective)
    if target.op is not None and is_repaired(target.op):
        target = target.as_function()  # its autograd runs on the shards, as a wrapped function's
    sample = take_sample(target.signature, args, kwargs)
    checked = target.model.source.for_call(sample.args, sample.kwargs)
    sample.scratch = checked.named("scratch")
    check = functools.partial(_check, target, sample, rule is None, gradients, fixed, rtol)
    coverage = (
        verify_random(target, sample, gradients, check) if checked.has("random") else check(None)
    )
    for text in coverage.untested:
        if text.startswith(_NO_BACKWARD) or (gradients and text == _NO_GRADIENTS):
            warnings.warn(f"{target.name}: verify did not test {text}", stacklevel=2)
    return coverage
