"""Replaces a kernel's random numbers by constants, and finds a draw that serves several shards."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from dtensor_rules._compat import simulation
from dtensor_rules._compat.simulation import SimulatedMesh, ThreadMode
from dtensor_rules.checking.oracle._reference import Outcome
from dtensor_rules.checking.oracle._sample import same_values, shape_text
from dtensor_rules.checking.oracle._values import Values
from dtensor_rules.checking.oracle._variants import follow
from dtensor_rules.checking.simulator._experiment import Failure, TrialShards, run_trial
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.checking.simulator._placing import Held
from dtensor_rules.checking.simulator._ranks import Simulator
from dtensor_rules.checking.simulator._trials import Trial

QUANTILES = (0.25, 0.75)  # a threshold on a uniform draw zeroes the result under one of them
_EXTREMES = (0.001, 0.999)
# Each takes a quantile and the op's arguments.
_CONSTANTS: dict[str, Callable[..., Any]] = {
    "aten::bernoulli_": lambda q, p=0.5: (p > 0) & (q > _EXTREMES[0]),
    "aten::uniform_": lambda q, low=0.0, high=1.0: low + q * (high - low),
    "aten::normal_": lambda q, mean=0.0, std=1.0: mean + (4 * q - 2) * std,
    "aten::exponential_": lambda q, rate=1.0: q / rate,
}


class ConstantDraws(ThreadMode):
    """Looks into random and custom ops, for the few that all of aten's draws come down to.

    `others` has, by the number of a draw, a quantile for that one alone.
    """

    def __init__(
        self, quantile: float, device: torch.device, others: dict[int, float] | None = None
    ) -> None:
        super().__init__()
        self._quantile, self._device, self._others = quantile, device, others or {}
        self.draws: list[torch.Size] = []

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(issubclass(kind, simulation.WRAPPERS) for kind in types):
            return NotImplemented
        if (constant := _CONSTANTS.get(op.name().partition(".")[0])) is not None:
            quantile = self._others.get(len(self.draws), self._quantile)
            self.draws.append(args[0].shape)
            return args[0].copy_(torch.as_tensor(constant(quantile, *args[1:])))
        if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
            with self.active():
                return simulation.call_backend(op, self._device, args, kwargs or {})
        return op(*args, **(kwargs or {}))


def _on_ranks(
    harness: Harness, trial: Trial, others: dict[int, float]
) -> tuple[list[ConstantDraws], list[Outcome]]:
    """Each rank's draws and outcome, or none if the trial fails with such numbers."""
    modes: list[ConstantDraws] = []
    given, device = harness.given, harness.sample.device

    def mode() -> ConstantDraws:
        modes.append(ConstantDraws(_EXTREMES[1], device, others))
        return modes[-1]

    def work(call: Callable[..., Any], mesh: SimulatedMesh) -> Outcome:
        return shards.perform(call, mesh, mesh.get_rank())

    shards = TrialShards(harness.target, trial, given)
    with contextlib.closing(Simulator(device, mode)) as simulator:
        outcomes = run_trial(simulator, harness.target, trial, given, work)
    return ([], []) if isinstance(outcomes, Failure) else (modes, outcomes)


def _differ(a: Outcome, b: Outcome) -> bool:
    pairs = ((value, b.get(label)) for label, value in a.items() if isinstance(value, Held))
    return any(not isinstance(y, Held) or not same_values(x.local, y.local) for x, y in pairs)


def shared_draw(harness: Harness, trial: Trial) -> str:
    """A sentence on a draw that the split does not divide, and that matters to several ranks."""
    if harness.options().rule.zipped and not all(layout.cuts for layout in trial.layouts):
        return ""  # the draws for an element that stays whole are not to be divided
    recipe = Values(harness.sample, harness.fixed).rescaled()  # zeros would hide every factor
    harness = harness.with_references([follow(harness.given, recipe, "") or harness.given])
    whole = ConstantDraws(_EXTREMES[1], harness.sample.device)
    with whole.active():
        harness.given.again(harness.sample.tensors)
    modes, usual = _on_ranks(harness, trial, {})
    if not modes or any(len(mode.draws) != len(whole.draws) for mode in modes):
        return ""
    for number, shape in enumerate(whole.draws):
        if all(mode.draws[number] == shape for mode in modes):
            _, changed = _on_ranks(harness, trial, {number: _EXTREMES[0]})
            if sum(map(_differ, usual, changed)) > 1:
                return (
                    f"One process makes one draw of shape {shape_text(shape)} for all of "
                    f"{trial.choices[0]}, and here each rank makes its own"
                )
    return ""
