"""Checks a rule that says `random`, whose results no single process can foretell.

With every draw replaced by a constant, shards and one process must agree as for any other rule.
With real draws, replicas must agree, shards must differ, and backward must draw nothing new.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from dtensor_rules import _C
from dtensor_rules._compat import simulation
from dtensor_rules._compat.simulation import SimulatedMesh, ThreadMode
from dtensor_rules._errors import RuleViolation
from dtensor_rules.checking.oracle._comparison import Found, Judge
from dtensor_rules.checking.oracle._randomness import leaving_no_trace, require_repeatable
from dtensor_rules.checking.oracle._reference import GRADIENT, Outcome, Reference
from dtensor_rules.checking.oracle._sample import Sample, same_values
from dtensor_rules.checking.oracle._variants import first_reference
from dtensor_rules.checking.simulator import _gradients, _placing
from dtensor_rules.checking.simulator._experiment import (
    Failure,
    TrialShards,
    placed_upstream,
    run_trial,
)
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.checking.simulator._ranks import Simulator
from dtensor_rules.checking.simulator._target import Target
from dtensor_rules.checking.simulator._trials import LINEAR, Trial
from dtensor_rules.checking.simulator._violation import violation
from dtensor_rules.checking.verify._coverage import Coverage, coverage_of

_QUANTILES = (0.25, 0.75)  # a threshold on a uniform draw zeroes the result under one of them
_REPEATS = 8  # a few elements may get the same draws by chance
_JITTER = 1e-2  # of a kernel's atomic adds
_OWN_STREAM = (
    "`random` seeds torch's default generators, and any torch.Generator among the arguments. Draw "
    "from those, or draw the seed of your own generator from them, and do not seed them yourself."
)
_REDRAWS = (
    "The backward pass draws anew. Save the mask in forward, or draw a seed there, save that, and "
    "use it in both passes. For an op, wrap then gives each shard its own."
)
# Each takes a quantile and the op's arguments.
_CONSTANTS: dict[str, Callable[..., Any]] = {
    "aten::bernoulli_": lambda q, p=0.5: p > 0,
    "aten::uniform_": lambda q, low=0.0, high=1.0: low + q * (high - low),
    "aten::normal_": lambda q, mean=0.0, std=1.0: mean + (4 * q - 2) * std,
    "aten::exponential_": lambda q, rate=1.0: q / rate,
}


class _ConstantDraws(ThreadMode):
    """Looks into random and custom ops, for the few that all of aten's draws come down to."""

    def __init__(self, quantile: float, device: torch.device) -> None:
        super().__init__()
        self._quantile, self._device = quantile, device
        self.draws = 0

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(issubclass(kind, simulation.WRAPPERS) for kind in types):
            return NotImplemented
        if (constant := _CONSTANTS.get(op.name().partition(".")[0])) is not None:
            self.draws += 1
            return args[0].copy_(torch.as_tensor(constant(self._quantile, *args[1:])))
        if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
            with self.active():
                return simulation.call_backend(op, self._device, args, kwargs or {})
        return op(*args, **(kwargs or {}))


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

    def check_backward(self) -> None:
        judge = Judge(self._harness.sample.tensors, _JITTER)
        first, *others = (self._run(0, seed) for seed in range(3))
        for label in (label for label in first[0] if label.startswith(GRADIENT)):
            expected = _wholes(first, self._trial, label)[0].value
            for other in others:
                if text := judge.difference(_wholes(other, self._trial, label)[0], expected):
                    raise self._fail(f"After one forward pass, {label} {text}", _REDRAWS)


def _check_streams(harness: Harness, gradients: bool | None) -> Iterator[Trial]:
    options = harness.options()
    smallest = {(it.choices, it.even): it for it in reversed(options.singles())}
    beside_replicas = (options.trial((2, 2), (choice, "")) for choice in options.choices)
    own = None if gradients is False else _gradients.harness_for(harness, ())
    collective = options.rule.named("collective")
    for trial in (options.replicated(), *smallest.values(), *filter(None, beside_replicas)):
        streams, choice = _Streams(harness, trial), trial.choices[0]
        streams.check_replicas()
        splits = (
            choice and not choice.startswith(LINEAR) and choice.partition("[")[0] not in collective
        )
        if splits and trial.even and len(trial.mesh) == 1:
            streams.check_shards()
        if own is not None and len(trial.mesh) == 1 and choice in ("", *options.choices[:1]):
            _Streams(own, trial).check_backward()
        yield trial


def verify_random(
    target: Target,
    sample: Sample,
    gradients: bool | None,
    check_values: Callable[[Callable[[], ThreadMode] | None], Coverage],
) -> Coverage:
    device = sample.device
    generators = [value for _, value in sample.values() if isinstance(value, torch.Generator)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(leaving_no_trace(device))
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
        reference = first_reference(target.call, sample, None)
        mode = _ConstantDraws(_QUANTILES[0], device)
        with mode.active():
            replaceable = not _varies(reference.of(reference.sample))
        coverage = None
        for quantile in _QUANTILES if replaceable else ():
            coverage = check_values(functools.partial(_ConstantDraws, quantile, device))
        simulator = stack.enter_context(contextlib.closing(Simulator(device)))
        harness = Harness(target, [reference], simulator)
        options = harness.options()
        if mode.draws and not generators and _keeps_own_stream(reference):
            text = "Its draws do not follow from the seed that each shard is given"
            raise violation(harness, Failure(options.replicated(), reference, text), _OWN_STREAM)
        if coverage is not None and not coverage.gradients:
            gradients = False
        trials = list(_check_streams(harness, gradients))
    if coverage is None:
        coverage = coverage_of(harness, options, trials)
        coverage.untested = ["values against one process, as the kernel's draws cannot be replaced"]
    elif not mode.draws:
        coverage.untested.append("random numbers: the sample's call draws none")
    return coverage
