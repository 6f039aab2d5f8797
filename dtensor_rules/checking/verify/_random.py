"""Checks a rule that says `random`, whose results no single process can foretell.

With every draw replaced by a constant, shards and one process must agree as for any other rule.
With real draws, replicas must agree, shards must differ, and backward must draw nothing new. No
draw may serve several shards.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from dtensor_rules import _C
from dtensor_rules._compat.simulation import SimulatedMesh, ThreadMode
from dtensor_rules._errors import RuleViolation
from dtensor_rules.checking.oracle._comparison import Found, Judge
from dtensor_rules.checking.oracle._randomness import require_repeatable
from dtensor_rules.checking.oracle._reference import GRADIENT, Outcome, Reference
from dtensor_rules.checking.oracle._sample import Sample, same_values
from dtensor_rules.checking.simulator import _gradients, _placing
from dtensor_rules.checking.simulator._experiment import (
    Failure,
    TrialShards,
    placed_upstream,
    run_trial,
)
from dtensor_rules.checking.simulator._harness import Harness, simulating
from dtensor_rules.checking.simulator._request import Request
from dtensor_rules.checking.simulator._target import Target
from dtensor_rules.checking.simulator._trials import LINEAR, Trial
from dtensor_rules.checking.simulator._violation import violation
from dtensor_rules.checking.verify._coverage import Coverage, coverage_of
from dtensor_rules.checking.verify._draws import QUANTILES, ConstantDraws, shared_draw

_REPEATS = 8  # a few elements may get the same draws by chance
_MIRRORED_REPEATS = 64
_JITTER = 1e-2  # of a kernel's atomic adds
_OWN_STREAM = (
    "`random` seeds torch's default generators, and any torch.Generator among the arguments. Draw "
    "from those, or draw the seed of your own generator from them, and do not seed them yourself."
)
_REDRAWS = (
    "The backward pass draws anew. Save the mask in forward, or draw a seed there, save that, and "
    "use it in both passes. For an op, wrap then gives each shard its own."
)
_DRAWS_NONE = "random numbers: the sample's call draws none"
_SHARED = (
    "Shards draw on their own, so each would get another number. Keep that dim whole with _, or "
    "draw outside and pass the numbers in as a tensor."
)


def _varies(reference: Reference) -> bool:
    try:
        require_repeatable(reference)
    except RuleViolation:
        return True
    return False


def _keeps_own_stream(reference: Reference) -> bool:
    """Whether the state of the default generators has no say in the draws."""
    sample, before, after = reference.sample, [], []
    for seed in (1, 2):
        torch.manual_seed(seed)
        before.append(_C.generator_mark(sample.device))
        reference.again(sample.tensors)
        after.append(_C.generator_mark(sample.device))
    return after == before or after[0] == after[1]


def _wholes(outcomes: Sequence[Outcome], trial: Trial, label: str) -> list[Found]:
    held = [outcome[label] for outcome in outcomes]
    return [found for _, found in _placing.assemble(held, trial.mesh)]


class _Streams:
    """Trials with real draws. Ranks start from different seeds, as they may in a job."""

    def __init__(self, harness: Harness, trial: Trial) -> None:
        self._harness, self._trial = harness, trial
        self._judge = Judge(harness.sample.tensors, harness.given.rtol)

    def _fail(self, text: str, advice: str) -> RuleViolation:
        return violation(self._harness, Failure(self._trial, self._harness.given, text), advice)

    def _run(self, forward_seed: int, backward_seed: int = 0, alike: bool = False) -> list[Outcome]:
        harness, reference = self._harness, self._harness.given
        generators = [v for _, v in harness.sample.values() if isinstance(v, torch.Generator)]

        def seed_all(seed: int) -> None:
            torch.manual_seed(seed)
            for generator in generators:
                generator.manual_seed(seed)

        def upstream(label: str, result: torch.Tensor) -> torch.Tensor:
            seed_all(1 << 20 | backward_seed)
            return placed_upstream(label, result)

        def work(call: Callable[..., Any], mesh: SimulatedMesh) -> Outcome:
            rank = mesh.get_rank()
            shards = TrialShards(harness.target, self._trial, reference)
            seed_all(forward_seed * 64 + (0 if alike else rank))
            return shards.perform(call, mesh, 0 if alike else rank, upstream)

        outcomes = run_trial(harness.simulator, harness.target, self._trial, reference, work)
        if isinstance(outcomes, Failure):
            raise violation(harness, outcomes)
        return outcomes

    def check_replicas(self) -> None:
        for seed in range(2):
            outcomes = self._run(seed)
            for label in outcomes[0]:
                try:
                    first, *others = _wholes(outcomes, self._trial, label)
                except _placing.Misshapen as error:
                    raise self._fail(f"{label} {error}", "") from None
                for other in others:
                    if text := self._judge.difference(other, first.value):
                        raise self._fail(f"Replicas differ: {label} {text}", _OWN_STREAM)

    def check_shards(self) -> None:
        """Ranks with equal shards and equal seeds must still draw different numbers."""
        runs = [self._run(seed, alike=True) for seed in range(_REPEATS)]

        def same(a: Outcome, b: Outcome) -> bool:
            held = [label for label, value in a.items() if isinstance(value, _placing.Held)]
            return all(same_values(a[label].local, b[label].local) for label in held)

        distinct = sum(
            not any(same(run[0], it[0]) for it in runs[:i]) for i, run in enumerate(runs)
        )
        if distinct > _REPEATS // 2 and all(same(run[0], run[1]) for run in runs):
            raise self._fail("Equal shards get the same random numbers", _OWN_STREAM)

    def check_draws_are_split(self) -> None:
        """For a kernel whose draws cannot be seen. Given two equal halves, one process must give
        unequal ones now and then, as two ranks do.
        """
        given, trial = self._harness.given, self._trial

        def halves(whole: torch.Tensor, cut: _C.Cut) -> list[torch.Tensor]:
            return [_C.take_part(whole, cut, 2, rank) for rank in range(2)]

        def mirrored(whole: torch.Tensor, layout: _C.Layout) -> torch.Tensor:
            for cut in layout.cuts:
                return torch.empty_like(whole).copy_(_placing.join(halves(whole, cut)[:1] * 2, cut))
            return whole

        tensors = list(map(mirrored, given.sample.tensors, trial.layouts))
        for label, held in self._run(0)[0].items():
            if not (isinstance(held, _placing.Held) and held.cuts and label in given.products()):
                continue
            firsts = []
            for _ in range(_MIRRORED_REPEATS):
                try:
                    whole = given.again(tensors, purpose=("mirrored", trial.choices))[label]
                except Exception:  # the op may need values that differ
                    return
                first, second = halves(whole, _C.Cut(*held.cuts[0]))
                if not same_values(first, second):
                    break
                firsts.append(first)
            else:
                changes = sum(not same_values(*pair) for pair in itertools.pairwise(firsts))
                if changes > _MIRRORED_REPEATS // 8:
                    text = f"In one process, one draw serves all of {trial.choices[0]} in {label}"
                    raise self._fail(text, _SHARED)

    def check_backward(self) -> None:
        judge = Judge(self._harness.sample.tensors, _JITTER)
        first, *others = (self._run(0, seed) for seed in range(3))
        for label in (label for label in first[0] if label.startswith(GRADIENT)):
            expected = _wholes(first, self._trial, label)[0].value
            for other in others:
                if text := judge.difference(_wholes(other, self._trial, label)[0], expected):
                    raise self._fail(f"After one forward pass, {label} {text}", _REDRAWS)


def _check_streams(harness: Harness, gradients: bool | None, replaceable: bool) -> Iterator[Trial]:
    options = harness.options()
    smallest = {(it.choices, it.even): it for it in reversed(options.singles())}
    beside_replicas = (options.busy_trial((2, 2), (choice, "")) for choice in options.choices)
    own = None if gradients is False else _gradients.harness_for(harness, ())
    collective = options.rule.named("collective")
    for trial in (options.replicated(), *smallest.values(), *filter(None, beside_replicas)):
        streams, choice = _Streams(harness, trial), trial.choices[0]
        streams.check_replicas()
        splits = (
            choice and not choice.startswith(LINEAR) and choice.partition("[")[0] not in collective
        )
        if splits and len(trial.mesh) == 1:
            if replaceable and (text := shared_draw(harness, trial)):
                raise violation(harness, Failure(trial, harness.given, text), _SHARED)
            if trial.even:
                streams.check_shards()
            if trial.even and trial.mesh == (2,):
                streams.check_draws_are_split()
        if own is not None and len(trial.mesh) == 1 and choice in ("", *options.choices[:1]):
            _Streams(own, trial).check_backward()
        yield trial


def verify_random(
    request: Request,
    target: Target,
    sample: Sample,
    gradients: bool | None,
    check_values: Callable[[Callable[[], ThreadMode]], Coverage],
) -> Coverage:
    device = sample.device
    generators = [value for _, value in sample.values() if isinstance(value, torch.Generator)]
    with simulating(device) as simulator, request.first_reference(target, sample) as reference:
        mode = ConstantDraws(QUANTILES[0], device)
        with mode.active():
            replaceable = not _varies(reference.of(reference.sample))
        coverage = None
        for quantile in QUANTILES if replaceable else ():
            reference.state.restore()
            coverage = check_values(functools.partial(ConstantDraws, quantile, device))
        harness = Harness(target, [reference], simulator, request.fixed)
        options = harness.options()
        if mode.draws and not generators and _keeps_own_stream(reference):
            text = "Its draws do not follow from the seed that each shard is given"
            raise violation(harness, Failure(options.replicated(), reference, text), _OWN_STREAM)
        if coverage is not None and not coverage.gradients:
            gradients = False
        trials = list(_check_streams(harness, gradients, replaceable))
    if coverage is None:
        coverage = coverage_of(harness, options, trials)
        coverage.untested = ["values against one process, as the kernel's draws cannot be replaced"]
    elif not mode.draws:
        coverage.untested = [*dict.fromkeys((*coverage.untested, _DRAWS_NONE))]
    return coverage
