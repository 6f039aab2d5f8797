"""Checks a rule in one process."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dtensor_rules._compat.simulation import ThreadMode
from dtensor_rules._errors import RuleViolation, ShardingError
from dtensor_rules._schema import own_op_or
from dtensor_rules.checking.child._children import NoChild
from dtensor_rules.checking.child._experiments import has_autograd
from dtensor_rules.checking.child._supervisor import progress
from dtensor_rules.checking.infer._short_blocks import short_block_failures
from dtensor_rules.checking.oracle._reference import AFTERWARDS
from dtensor_rules.checking.oracle._sample import MAX_ELEMENTS, Sample, is_inexact, same_values
from dtensor_rules.checking.simulator import _gradients
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.checking.simulator._request import ProvenValues, Request
from dtensor_rules.checking.simulator._target import Target, ruled_target
from dtensor_rules.checking.simulator._trials import Options, Trial
from dtensor_rules.checking.simulator._violation import problem_of, violation
from dtensor_rules.checking.simulator._zipped import dependence
from dtensor_rules.checking.verify._coverage import Coverage, coverage_of
from dtensor_rules.checking.verify._cures import cure, found_by_search
from dtensor_rules.checking.verify._default_state import require_zero_default
from dtensor_rules.checking.verify._random import verify_random
from dtensor_rules.doctor._repair import is_repaired
from dtensor_rules.sharding.internals import (
    Collective,
    Kwargs,
    RuleLike,
    is_registered_on_shards,
    rules,
)

_CATCH_ALL = (
    "The op's kernel is a catch-all, which runs before DTensor sees the call. "
    "Use dtensor_rules.wrap, or call dtensor_rules.repair first."
)
_NO_BACKWARD = "gradients, as the backward pass cannot run on DTensors "
_NO_GRADIENTS = "gradients, as the op gives none in one process"
_NO_CHILD = (
    "most other values than the sample's, which could crash the caller. A fork cannot run this "
    "call, nor can a new interpreter: {}. Define the kernel in a module that can be imported"
)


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


def _require_independence(harness: Harness, options: Options) -> None:
    if options.rule.zipped and (problem := dependence(harness.references)):
        advice = (
            "Each element is split in its own way, so a statistic over all of them, such as a "
            "global norm, would be wrong. Compute that outside and pass it in, or remove `zip`."
        )
        op = harness.target.name
        raise RuleViolation(
            f"{op}: the rule says zip, but the elements of the lists depend on each other.\n"
            f"{problem}.\n{advice}",
            op=op,
            problem=problem,
            cure=advice,
        )


def _check_short_blocks(harness: Harness) -> Iterator[str]:
    """Raises RuleViolation for wrong values, and yields what real calls would be refused for."""
    for found in short_block_failures(harness):
        factor = found.factor
        if not found.is_refusal:
            cure = (
                f"It is right for whole blocks. If the last may be short, add `whole {factor}`, or "
                "make the kernel count its blocks from the start. Otherwise let it refuse that."
            )
            raise violation(found.harness, found.failure, cure, ", with a short last block")
        yield f"a short last block of {factor}, as the op's results then do not fit the rule"


def _check_results(harness: Harness) -> Coverage:
    options = _options(harness)
    _require_constants(harness, options)
    _require_independence(harness, options)
    trials = options.all()
    _require(harness, trials)
    require_zero_default(harness, options)
    coverage = coverage_of(harness, options, trials)
    coverage.untested += _check_short_blocks(harness)
    return coverage


def _check_backward_op(inner: Harness, role: str, with_pairs: bool) -> None:
    options = _options(inner, role)
    pairs = options.pairs() if with_pairs else ()
    _require(inner, [options.replicated(), *options.singles(), *pairs], role)


def _as_autograd_sees(harness: Harness) -> Harness:
    """With a halo, a carry, bounds or indices, an op's own autograd runs on the shards."""
    target = harness.target
    on_shards = target.op is not None and harness.options().rule.is_positional
    return replace(harness, target=target.as_function()) if on_shards else harness


@dataclass
class _Report:
    coverage: Coverage
    warnings: list[str] = field(default_factory=list)
    # From a child that has no autograd, for the caller to compare gradients on.
    values: ProvenValues | None = None

    def warn(self, text: str) -> None:
        self.coverage.untested.append(text)
        self.warnings.append(text)


@dataclass(frozen=True)
class _Verification:
    """With `passed`, a child has checked the results, and only the gradients are left."""

    request: Request
    rule: RuleLike | None
    collective: Collective | None
    gradients: bool | None
    passed: _Report | None = None

    def target(self) -> Target:
        target = ruled_target(self.request.subject, self.rule, self.collective)
        # The autograd of a repaired op runs on the shards, as a wrapped function's does.
        on_shards = target.op and (is_repaired(target.op) or is_registered_on_shards(target.op))
        return target.as_function() if on_shards else target

    def __call__(self) -> _Report:
        target = self.target()
        sample = self.request.sample(target)
        checked = target.model.source.for_call(sample.args, sample.kwargs)
        sample.scratch = checked.named("scratch")
        if not checked.has("random"):
            return self._check(target, sample, None)
        reports: list[_Report] = []

        def check_values(mode: Callable[[], ThreadMode]) -> Coverage:
            reports.append(self._check(target, sample, mode))
            return reports[-1].coverage

        gradients = self.gradients if has_autograd() else False
        coverage = verify_random(self.request, target, sample, gradients, check_values)
        return reports[-1] if reports else _Report(coverage)

    def _check(
        self, target: Target, sample: Sample, mode: Callable[[], ThreadMode] | None
    ) -> _Report:
        asked = [i for i, tensor in enumerate(sample.tensors) if tensor.requires_grad]
        required = bool(self.gradients or asked)
        # A module's parameters ask by default, which says nothing against its inputs.
        held = target.signature.held_names
        if held and all(sample.names[i] in held for i in asked):
            asked = [
                i
                for i, tensor in enumerate(sample.tensors)
                if i in asked or (sample.names[i] not in held and is_inexact(tensor))
            ]
        proven = self.passed.values if self.passed else None
        with self.request.harness(target, sample, mode, proven) as harness:
            if self.passed:
                report = _Report(copy.deepcopy(self.passed.coverage))
            elif harness.target.op is not target.op and self.rule is None:
                raise RuleViolation(f"{target.name}: its rule is never used. {_CATCH_ALL}")
            else:
                report = _Report(_check_results(harness))
                if harness.target.op is not target.op:
                    report.coverage.untested.append(f"the rule under register. {_CATCH_ALL}")
            if self.gradients is False:
                return report
            if not has_autograd():
                report.values = ProvenValues.of(harness)
            elif own := _gradients.harness_for(_as_autograd_sees(harness), asked):
                self._check_gradients(own, report, required)
            elif self.gradients:
                report.warn(_NO_GRADIENTS)
            elif required:
                report.coverage.untested.append(_NO_GRADIENTS)
        return report

    def _check_gradients(self, harness: Harness, report: _Report, required: bool) -> None:
        coverage, role = report.coverage, f", which autograd calls for {harness.target.name}"
        for inner in _gradients.inner_harnesses(harness):
            new = inner.target.name not in coverage.backward_ops
            check = functools.partial(_check_backward_op, role=role, with_pairs=new)
            inner.in_fork(check) if self.passed else check(inner)
            coverage.backward_ops += [inner.target.name] * new
        failure = harness.first_failure(_gradients.trials_of(harness))
        if failure is None:
            coverage.gradients = [harness.sample.labels[i] for i in harness.given.wanted]
        elif required or failure.backward_op is None or failure.backward_op in rules():
            raise violation(harness, failure, cure(harness, failure))
        else:
            problem = problem_of(failure).partition("\n")[0]
            report.warn(f"{_NO_BACKWARD}({problem}). {cure(harness, failure)}")


def _in_child(verification: _Verification) -> tuple[_Report, bool]:
    return verification(), has_autograd()


def _run(verification: _Verification, target: Target) -> _Report:
    try:
        report, complete = verification.request.in_child(
            target, functools.partial(_in_child, verification)
        )
    except NoChild as why:
        reason = str(why)
    else:
        done = complete or verification.gradients is False
        return report if done else replace(verification, passed=report)()
    report = verification()
    report.warn(_NO_CHILD.format(reason))
    return report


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
    max_elements: int = MAX_ELEMENTS,
) -> Coverage:
    """Tries all the splits that a rule allows on simulated ranks, and compares with one process.

    The kernel runs in a child process, so a crash is a violation and side effects are lost.

    Args:
        op: An op, a function, a Function class or a module.
        args: The positional arguments of a sample call, with small plain tensors.
        kwargs: Its keyword arguments.
        rule: The rule to check, in place of that of ``op``.
        collective: The collective function to check, in place of that of ``op``.
        gradients: By default, gradients are compared for the tensors that require them or, if none
            does, for all that have one. A backward pass that cannot run on DTensors is a violation
            in the first case, and else a warning. ``True`` always makes it a violation, and warns
            if the op has no gradient at all. ``False`` leaves gradients out.
        fixed: The names of tensors whose values are not varied, as those of the others are.
        rtol: Replaces the tolerance that follows from the dtypes.
        max_elements: A sample whose arguments, or whose results, have more elements is refused.

    Returns:
        What was tried, and what the sample could not test.

    Raises:
        RuleViolation: Some split differs from one process. The message names any cure found.
    """
    subject = own_op_or(op) if rule is None else op
    request = Request(subject, args, kwargs, fixed, rtol, max_elements)
    verification = _Verification(request, rule, collective, gradients)
    target = verification.target()
    with progress(f"verify {target.name}"):
        report = _run(verification, target)
    for text in report.warnings:
        warnings.warn(f"{target.name}: verify did not test {text}", stacklevel=2)
    return report.coverage
