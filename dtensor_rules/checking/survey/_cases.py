"""Finds as few rules as serve all the calls of a kernel, and what each of them depends on."""

import contextlib
import itertools
import re
import textwrap
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from dtensor_rules._errors import ShardingError
from dtensor_rules.checking.child._supervisor import hearing_of_experiments
from dtensor_rules.checking.infer._draft import Draft, factors_in
from dtensor_rules.checking.oracle._sample import MAX_ELEMENTS, Sample, shape_text
from dtensor_rules.checking.simulator._trials import LINEAR
from dtensor_rules.checking.survey._calls import RecordedCall
from dtensor_rules.checking.survey._conditions import Branch, choice_among
from dtensor_rules.checking.survey._experiments import FAILURES, Behaviour, Experiments
from dtensor_rules.checking.survey._guards import guards, whole_dims
from dtensor_rules.checking.survey._report import RuleChoice
from dtensor_rules.checking.survey._resizing import elements
from dtensor_rules.checking.verify._coverage import Coverage
from dtensor_rules.sharding.internals import Rule

_TRIED_HERE = re.compile("rule function|such as padding")
_MAX_QUOTED = 400
_MAX_SEARCHES = 8
_SEARCH_SECONDS = 45.0  # for all the searches of one kernel
_MAX_SEARCHED = 1 << 20  # elements of a sample that could have been shrunk
_MAX_CONFIRMED = 2 * MAX_ELEMENTS


@dataclass(eq=False)
class Call:
    """A recorded call, and what the kernel does on it."""

    recorded: RecordedCall
    behaviour: Behaviour

    @property
    def sample(self) -> Sample:
        return self.recorded.sample

    @property
    def small(self) -> Sample:
        return self.behaviour.resizes[-1].applied(self.sample)

    @property
    def largest(self) -> Sample:
        """The call itself, unless it is too large to compare with its shards."""
        sized = (resize.applied(self.sample) for resize in self.behaviour.resizes)
        return next((it for it in sized if elements(it) <= _MAX_CONFIRMED), self.small)

    def to_search(self) -> Iterator[Sample]:
        """The smallest sample, and then larger ones, in case shrinking has spoilt it."""
        resizes = self.behaviour.resizes
        smallest = self.small
        if elements(smallest) <= MAX_ELEMENTS:
            yield smallest
        larger = (resize.applied(self.sample) for resize in resizes[:-1])
        yield from itertools.islice((it for it in larger if elements(it) <= _MAX_SEARCHED), 1)


@dataclass(eq=False)
class Case:
    """A rule, the sample that it was found on, and how many factors it splits in each call."""

    rule: str
    found_on: Sample
    calls: dict[Call, int]
    basis: list[str] = field(default_factory=list)


def whole_rule(calls: Sequence[RecordedCall], random: bool) -> str:
    sample = calls[0].sample
    returns = sample.signature.returns
    count = calls[0].results
    if returns is not None:
        count = sum(result.kind in ("tensor", "tensors") for result in returns)
    results = ", ".join(["[...]"] * count)
    return str(Rule(f"{sample.names[0]}[...] -> {results}; whole{'; random' * random}"))


def first_line(error: BaseException) -> str:
    """Of a violation, its title and what was wrong."""
    lines = [line for line in str(error).splitlines() if not line.startswith(" ")]
    return textwrap.shorten(" ".join(f"{line.rstrip('.')}." for line in lines[:2]), _MAX_QUOTED)


def _shapes(sample: Sample) -> str:
    pairs = list(zip(sample.labels, sample.tensors, strict=True))[:6]
    return ", ".join(f"{label}={shape_text(tensor.shape)}" for label, tensor in pairs)


def verified(coverage: Coverage, sample: Sample) -> list[str]:
    ranks = sorted({trial.mesh[0] for trial in coverage.trials if len(trial.mesh) == 1})
    meshes = f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else "2"
    gradients = f", with the gradients of {', '.join(coverage.gradients)}" * bool(
        coverage.gradients
    )
    return [
        f"Verified on {meshes} ranks at {_shapes(sample)}{gradients}.",
        *(f"Not tested: {text}." for text in coverage.untested if not _TRIED_HERE.search(text)),
    ]


def _without(rule: str, choices: set[str]) -> str:
    """The rule without these linear groups, and with these factors whole."""
    draft = Draft.of(Rule(rule)).without(*choices)
    factors = (it.strip("()").split() for it in choices if not it.startswith(LINEAR))
    names = {name.partition("[")[0] for group in factors for name in group}
    halos = tuple(f"halo {name}(" for name in names)
    draft = draft.without(*(clause for clause in draft.clauses if clause.startswith(halos)))
    names -= {it.name for it in draft.mentions if it.clause == "whole"}
    return str(Rule(str(draft.with_clause(*(f"whole {name}" for name in sorted(names))))))


class Search:
    def __init__(self, experiments: Experiments, calls: Sequence[Call], random: bool) -> None:
        """With `random`, every rule must say so."""
        self._experiments, self._random = experiments, random
        self.cases: list[Case] = []
        self.whole: list[Call] = []  # for which no split was found
        self.notes: list[str] = []
        self.draws = random or any(call.behaviour.draws for call in calls)
        self._searches, self._seconds_left = 0, _SEARCH_SECONDS
        for call in calls:
            with call.recorded.settings.applied():
                self._place(call)
        for call in calls[:1]:
            with call.recorded.settings.applied():
                self._merge()

    def _place(self, call: Call) -> None:
        def has_like(calls: Sequence[Call] | dict[Call, int]) -> bool:
            return any(other.recorded.flags == call.recorded.flags for other in calls)

        exhausted = self._searches >= _MAX_SEARCHES or self._seconds_left <= 0
        for case in (it for it in self.cases if exhausted or has_like(it.calls)):
            if (count := self._experiments.splits(call.largest, case.rule)) is not None:
                case.calls[call] = count
                return
        found = None if exhausted else self._search(call)
        same = next((it for it in self.cases if found and it.rule == found.rule), None)
        if found is None:
            self.whole.append(call)
        elif same is None:
            self.cases.append(found)
        else:
            same.calls |= found.calls

    def _search(self, call: Call) -> Case | None:
        self._searches += 1
        notes = []
        for sample in call.to_search():
            try:
                if case := self._search_on(call, sample):
                    return case
            except FAILURES as error:
                notes = [f"The search ended early: {first_line(error)}"]
        self.notes += notes
        return None

    @contextlib.contextmanager
    def _time_limit(self) -> Iterator[None]:
        """A kernel that crashes on most guesses would hold the survey up for many minutes."""
        deadline = time.monotonic() + self._seconds_left

        def look_at_clock() -> None:
            if time.monotonic() > deadline:
                raise ShardingError(
                    f"it has a limit of {_SEARCH_SECONDS:.0f} s, which infer has not"
                )

        try:
            with hearing_of_experiments(look_at_clock):
                yield
        finally:
            self._seconds_left = deadline - time.monotonic()

    def _infer(self, sample: Sample, draws: bool) -> tuple[str, list[str]]:
        with self._time_limit():
            found = self._experiments.infer(sample, draws)
        # Other arguments and padding are tried here, so those caveats do not hold.
        caveats = [it for it in found.caveats if not it.startswith(("Tried only", "mean is"))]
        return str(Rule(f"{found.rule}{'; random' * draws}")), caveats

    def _search_on(self, call: Call, sample: Sample) -> Case | None:
        experiments, draws = self._experiments, self._random or call.behaviour.draws
        rule, caveats = self._infer(sample, draws)
        if failure := experiments.on_other_integers(sample, rule):
            self.notes.append(f"{rule} holds for the call, but not for other integers or padding.")
            rule, caveats = self._infer(harder := failure[0], draws)
            for tried in (harder, sample):
                if failure := experiments.on_other_integers(tried, rule):
                    rule = _without(rule, failure[1])
        if not factors_in(Draft.of(Rule(rule)).dims) and "..." not in rule:
            return None
        coverage = experiments.verify(sample, rule)
        if not any(c and " " not in c for trial in coverage.trials for c in trial.choices):
            return None
        largest = call.largest
        if (count := experiments.splits(largest, rule)) is None:
            self.notes.append(f"{rule} holds at {_shapes(sample)}, but not for the call as it was.")
            return None
        basis = verified(coverage, sample)
        if largest is not call.sample:
            basis.append(f"The call is too large to repeat, and was checked at {_shapes(largest)}.")
        return Case(rule, sample, {call: count}, [*basis, *caveats])

    def _takes_over(self, case: Case, other: Case) -> bool:
        """Whether the rule is right for the other's calls too, and splits as much."""
        counts = {}
        for call, own in other.calls.items():
            count = self._experiments.splits(call.largest, case.rule)
            if count is None or count < own:
                return False
            counts[call] = count
        with contextlib.suppress(*FAILURES):
            self._experiments.verify(other.found_on, case.rule)
            case.calls |= counts
            return True
        return False

    def _merge(self) -> None:
        for other in reversed(list(self.cases)):
            if any(it is not other and self._takes_over(it, other) for it in self.cases):
                self.cases.remove(other)
        for call in list(self.whole):
            for case in self.cases:
                if self._experiments.splits(call.largest, case.rule) == 0:
                    case.calls[call] = 0
                    self.whole.remove(call)
                    break

    def choice(self, calls: Sequence[RecordedCall]) -> RuleChoice:
        branches = []
        for case in self.cases:
            samples, whole = [it.sample for it in case.calls], whole_dims(case.rule, case.found_on)
            with next(iter(case.calls)).recorded.settings.applied():
                depends = self._experiments.dependence(case.found_on, case.rule, whole)
            self.draws = self.draws or depends.draws
            branches.append(
                Branch(case.rule, samples, guards(case.rule, case.found_on, samples, depends))
            )
        served = {call.recorded for case in self.cases for call in case.calls}
        rest = [call for call in calls if call not in served]
        default = whole_rule(rest or calls, self.draws)
        return choice_among(branches, [call.sample for call in rest], default)
