"""The questions that a survey asks about one kernel. A child process answers each."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from dtensor_rules import _C
from dtensor_rules._compat.simulation import ThreadMode
from dtensor_rules._errors import RuleError, RuleViolation, ShardingError
from dtensor_rules.checking.child._children import NoChild
from dtensor_rules.checking.child._experiments import guessed
from dtensor_rules.checking.infer._infer import Inference, search
from dtensor_rules.checking.infer._search import SPLITS_TRIED
from dtensor_rules.checking.oracle._randomness import draws_numbers
from dtensor_rules.checking.oracle._sample import Sample
from dtensor_rules.checking.simulator._experiment import Failure, TrialShards, judge, run_trial
from dtensor_rules.checking.simulator._harness import Harness, simulating
from dtensor_rules.checking.simulator._request import Request
from dtensor_rules.checking.simulator._target import Target, target_of
from dtensor_rules.checking.simulator._trials import Trial
from dtensor_rules.checking.simulator._violation import violation
from dtensor_rules.checking.survey import _resizing
from dtensor_rules.checking.survey._calls import Subject
from dtensor_rules.checking.survey._dependence import (
    Dependence,
    dependence_of,
    failing_on_other_integers,
    other_integers,
)
from dtensor_rules.checking.survey._quick import (
    reference_for,
    splits_if_right,
    telling_trials,
    with_fresh_values,
)
from dtensor_rules.checking.survey._resizing import Resize
from dtensor_rules.checking.verify._coverage import Coverage
from dtensor_rules.checking.verify._draws import QUANTILES, ConstantDraws
from dtensor_rules.checking.verify._verify import verify
from dtensor_rules.sharding.internals import REPLICATED, wrap

_T = TypeVar("_T")
# What an experiment raises if the kernel, or the rule, does not stand up to it.
FAILURES = (RuleError, RuleViolation, ShardingError, NoChild)
_SPLITS_IN_ALL = 2000
_UNLIMITED = 1 << 62  # a survey limits its samples itself


@dataclass(frozen=True)
class Behaviour:
    """What a kernel does on one call, and the other sizes at which it takes that call."""

    writes: frozenset[str]
    draws: bool
    resizes: list[Resize]


@dataclass(frozen=True)
class Experiments:
    """`on_shards` says that the rule acts above autograd, as for a class or a repaired op."""

    subject: Subject
    on_shards: bool
    mutates: frozenset[str] = frozenset()  # beyond those of a schema

    def _target(self, as_function: bool = False) -> Target:
        target = replace(target_of(self.subject), rule=None, collective=None)
        if self.on_shards or self.mutates or as_function:
            mutates = self.mutates | target.signature.mutated
            return replace(target, op=None, mutates=mutates or None)
        return target

    def _request(self, sample: Sample) -> Request:
        return Request(self.subject, sample.args, sample.kwargs, (), None, _UNLIMITED)

    def _ask(
        self,
        sample: Sample,
        question: Callable[[Harness], _T],
        rule: str | None = None,
        as_function: bool = False,
    ) -> _T:
        """The harness has only the sample itself. A rule's random draws are constants there."""
        request = self._request(sample)
        mode = _constant_draws(sample) if rule and rule.endswith("; random") else None

        def check() -> _T:
            target = self._target(as_function)
            target = target if rule is None else target.with_rule(rule)
            with (
                simulating(sample.device, mode) as simulator,
                request.first_reference(target, request.sample(target)) as given,
            ):
                return question(Harness(target, [given], simulator))

        return request.in_child(self._target(), check)

    def behaviour(self, sample: Sample) -> Behaviour:
        def question(harness: Harness) -> Behaviour:
            given = harness.given

            def accepts(other: Sample) -> bool:
                return guessed(lambda: reference_for(given, other) is not None, False)

            resizes = _resizing.resizes(given.sample, accepts)
            small = reference_for(given, resizes[-1].applied(given.sample)) or given
            written = {
                i for reference in (given, *with_fresh_values(small)) for i in reference.mutated
            }
            writes = frozenset(given.sample.names[i] for i in written)
            return Behaviour(writes, draws_numbers(small), resizes)

        return self._ask(sample, question)

    def infer(self, sample: Sample, draws: bool) -> Inference:
        target = functools.partial(self._target, draws)
        dims = sum(size > 1 for tensor in sample.tensors for size in tensor.shape)
        budget = min(SPLITS_TRIED, _SPLITS_IN_ALL // max(dims, 1) + 1)
        mode = _constant_draws(sample) if draws else None
        return search(self._request(sample), target, mode, budget)

    def verify(self, sample: Sample, rule: str | None = None) -> Coverage:
        """Without a rule, the kernel's own. An op's backward ops are surveyed on their own."""
        subject: Any = self.subject
        target = target_of(subject) if rule is None else self._target().with_rule(rule)
        is_positional = target.model.source.for_call(sample.args, sample.kwargs).is_positional
        if rule is not None and target.op is None:
            subject, rule = wrap(subject, rule, mutates=target.mutates), None
        gradients = None if self.on_shards or is_positional else False
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the coverage repeats them
            return verify(
                subject,
                sample.args,
                sample.kwargs,
                rule=rule,
                gradients=gradients,
                max_elements=_UNLIMITED,
            )

    def splits(self, sample: Sample, rule: str) -> int | None:
        """A quick check. How many factors the rule splits in this call, or None if it is wrong."""

        def question(harness: Harness) -> int | None:
            small = _resizing.elements(sample) <= 16 * _resizing.SMALL
            references = with_fresh_values(harness.given)
            return splits_if_right(harness.with_references(references[0 if small else -1 :]))

        try:
            return self._ask(sample, question, rule)
        except FAILURES:
            return None

    def confirm(self, sample: Sample) -> None:
        """The quick check of the kernel's own rule. Raises RuleViolation."""

        def question(harness: Harness) -> None:
            own = target_of(self.subject)
            target = own.as_function() if own.op and self.on_shards else own
            ruled = replace(harness, target=target, references=with_fresh_values(harness.given))
            try:
                options = ruled.options()
            except ShardingError as error:
                raise RuleViolation(str(error), problem=str(error)) from None
            failure = not options.rule.has("random") and ruled.first_failure(
                telling_trials(options)
            )
            if failure:
                raise violation(ruled, failure)

        self._ask(sample, question)

    def dependence(
        self, sample: Sample, rule: str, whole: Collection[tuple[str, int]]
    ) -> Dependence:
        """`whole` has the dims for which the rule says `_`."""
        return self._ask(sample, functools.partial(dependence_of, whole=whole), rule)

    def on_other_integers(self, sample: Sample, rule: str) -> tuple[Sample, set[str]] | None:
        """A sample with other integers that the rule is wrong for, and the choices to blame."""
        others = list(other_integers(sample, rule))
        found = self._ask(sample, failing_on_other_integers, rule) if others else None
        return None if found is None else (others[found[0]], found[1])

    def dtensor_runs(self, sample: Sample, whole_rule: str) -> bool:
        """Whether DTensor, which derives some strategies from decompositions, gets the op right."""

        def question(harness: Harness) -> bool:
            given, target = harness.given, harness.target

            def is_right(trial: Trial) -> bool:
                shards = TrialShards(target, trial, given)
                outcomes = run_trial(
                    harness.simulator,
                    target,
                    trial,
                    given,
                    lambda _, mesh: shards.perform(target.call, mesh, mesh.get_rank()),
                )
                return not (isinstance(outcomes, Failure) or judge(trial, given, outcomes, True))

            # Deriving a strategy takes time exponential in the number of tensors.
            return guessed(lambda: all(map(is_right, _usual_placements(given.sample))), False)

        with contextlib.suppress(*FAILURES):
            return self._ask(sample, question, whole_rule, as_function=True)
        return False


def _constant_draws(sample: Sample) -> Callable[[], ThreadMode]:
    return functools.partial(ConstantDraws, QUANTILES[0], sample.device)


def _usual_placements(sample: Sample) -> Iterator[Trial]:
    """All replicated, and split along each dim of the first tensor, with those that are like it."""
    tensors = sample.tensors
    yield Trial((2,), ("",), (REPLICATED,) * len(tensors))
    for dim, size in enumerate(tensors[0].shape):
        split = _C.Layout([_C.Cut(dim, 0, 1)], [])
        layouts = (split if t.shape[dim : dim + 1] == (size,) else REPLICATED for t in tensors)
        yield from [Trial((2,), ("",), tuple(layouts))] if size > 1 else []
