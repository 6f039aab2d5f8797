"""A rule, the samples that it is tried on, and the ranks that try it."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from dtensor_rules._compat.simulation import ThreadMode
from dtensor_rules._errors import RuleError, RuleViolation, ShardingError
from dtensor_rules.checking.child._children import SampleFails, in_fork
from dtensor_rules.checking.child._experiments import is_child
from dtensor_rules.checking.oracle._randomness import leaving_no_trace
from dtensor_rules.checking.oracle._reference import Reference
from dtensor_rules.checking.oracle._sample import Sample, is_inexact
from dtensor_rules.checking.oracle._variants import first_reference, most_telling, references_for
from dtensor_rules.checking.simulator._experiment import Failure, attempt
from dtensor_rules.checking.simulator._idle_ranks import idle_references
from dtensor_rules.checking.simulator._positions import position_references
from dtensor_rules.checking.simulator._ranks import Simulator
from dtensor_rules.checking.simulator._target import Target
from dtensor_rules.checking.simulator._trials import LINEAR, Options, Trial

_T = TypeVar("_T")


@dataclass(frozen=True)
class Harness:
    """The first of the `references` is for the values that the user gave."""

    target: Target
    references: Sequence[Reference]
    simulator: Simulator
    fixed: Collection[str] = ()

    @property
    def given(self) -> Reference:
        return self.references[0]

    @property
    def sample(self) -> Sample:
        return self.given.sample

    def options(self) -> Options:
        return Options(self.target.model, self.sample, self.given.wanted)

    def with_rule(self, rule: object) -> "Harness":
        return replace(self, target=self.target.with_rule(str(rule)))

    def with_references(self, references: Sequence[Reference]) -> "Harness":
        return replace(self, references=references)

    def with_sample(self, sample: Sample) -> "Harness | None":
        """None if the op does not accept it."""
        try:
            given = first_reference(self.target.call, sample, self.given.rtol, self.given.state)
            references = references_for(given, self.fixed)
        except (SampleFails, ShardingError, RuleViolation):
            return None
        return self.with_references(references)

    def may_hold_padding(self, combines: Collection[str]) -> list[str]:
        """A loss may leave some targets out of its mean, and no argument says which."""
        sample = self.sample
        pairs = zip(sample.names, sample.tensors, strict=True)
        names = [n for n, t in pairs if t.dtype in (torch.int32, torch.int64) and t.numel() > 1]
        beside_floats = any(map(is_inexact, sample.tensors))
        return [*dict.fromkeys(names)] if "mean" in combines and beside_floats else []

    def first_failure(self, trials: Sequence[Trial]) -> Failure | None:
        """The first trial of each kind gets all the samples, and pairs get only the best."""
        kinds: set[tuple[tuple[str, ...], bool]] = set()
        for trial in trials:
            references = self.references
            if len(trial.mesh) > 1 or trial.idle:
                references = [most_telling(references)]
            elif (trial.choices, trial.even) in kinds or not any(trial.choices):
                references = [*dict.fromkeys((self.given, most_telling(references)))]
            elif all(choices != trial.choices for choices, _ in kinds):
                references = [*references, *self._with_idle_ranks(trial)]
            if (trial.choices, trial.even) not in kinds:
                references = [*references, *self._with_other_positions(trial)]
            kinds.add((trial.choices, trial.even))
            for reference in references:
                if failure := attempt(self.simulator, self.target, trial, reference):
                    return self._on_given_values(failure)
        return None

    def _with_idle_ranks(self, trial: Trial) -> Iterable[Reference]:
        if trial.choices[0].startswith(LINEAR) or all(map(is_inexact, self.sample.tensors)):
            return ()
        base = most_telling(self.references)
        return idle_references(self.options(), trial, base, self.given, self.fixed)

    def _with_other_positions(self, trial: Trial) -> Iterable[Reference]:
        """The kernel may trust its bounds and indices, so only a child varies them."""
        if len(trial.mesh) > 1 or trial.idle or not is_child():
            return ()
        rule = self.target.model.source.for_call(self.sample.args, self.sample.kwargs)
        base = most_telling(self.references)
        return (
            position_references(self.options(), trial, base, self.fixed) if rule.positions else ()
        )

    def in_fork(self, check: Callable[["Harness"], _T]) -> _T:
        """For a check that needs no autograd, on CPU tensors."""
        device = self.sample.device

        def run() -> _T:
            with simulating(device, self.simulator.mode) as simulator:
                return check(replace(self, simulator=simulator))

        return in_fork(run, device)

    def _on_given_values(self, failure: Failure) -> Failure:
        if failure.reference is self.given:
            return failure
        return attempt(self.simulator, self.target, failure.trial, self.given) or failure

    def passes(self, choice: str | None = None) -> bool:
        """Whether a choice is open and right on meshes of one dim.

        Without one, whether each is right on its largest small mesh, for the best sample.
        """
        try:
            options = self.options()
        except (RuleError, ShardingError):
            return False
        if choice:
            trials = options.along(choice)
            return bool(trials) and self.first_failure(trials) is None
        by_choice: dict[object, Trial] = {}
        for trial in options.singles():
            if trial.mesh <= (3,) or trial.choices not in by_choice:
                by_choice[trial.choices] = trial
        quick = self.with_references([most_telling(self.references)])
        return quick.first_failure([*by_choice.values()] or [options.replicated()]) is None


@contextlib.contextmanager
def simulating(
    device: torch.device, mode: Callable[[], ThreadMode] | None = None
) -> Iterator[Simulator]:
    """A `mode` is active in this thread and on every rank."""
    with (
        leaving_no_trace(device),
        contextlib.closing(Simulator(device, mode)) as simulator,
        mode().active() if mode else contextlib.nullcontext(),
    ):
        yield simulator
