"""Runs one trial on simulated ranks, through the call path of real runs, and judges the outcome."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from dtensor_rules import _C
from dtensor_rules._compat import simulation
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules._compat.simulation import CollectiveMode, Gather, SimulatedMesh
from dtensor_rules._schema import resolve_op
from dtensor_rules.checking.child._experiments import Crashed, Raised, experiment
from dtensor_rules.checking.oracle._reference import (
    GRADIENT,
    Outcome,
    Reference,
    Seed,
    perform,
    upstream,
)
from dtensor_rules.checking.simulator import _placing
from dtensor_rules.checking.simulator._ranks import RankFailed, Simulator, WouldHang
from dtensor_rules.checking.simulator._target import Target
from dtensor_rules.checking.simulator._trials import Trial
from dtensor_rules.sharding.internals import REPLICATED, Callee

# What each rank does, with the call and its mesh.
_Work = Callable[[Callable[..., Any], SimulatedMesh], Outcome]


@dataclass
class Failure:
    trial: Trial
    reference: Reference
    text: str
    label: str = ""  # of the value that is wrong, if one is
    error: BaseException | None = None
    # The last op that got DTensors, if an error was raised in the backward pass.
    backward_op: OpOverload | None = None
    hangs: bool = False
    crashes: bool = False


class _RankMode(CollectiveMode):
    """Answers a rank's collectives, and runs the op under test by the rule under test."""

    def __init__(self, target: Target, trial: Trial, mesh: SimulatedMesh, gather: Gather) -> None:
        super().__init__(mesh, gather)
        self._target, self._trial = target, trial
        self.backward_op: OpOverload | None = None

    def _kernel(self, *args: Any, **kwargs: Any) -> Any:
        with self.suspended():
            return self._target.call(*args, **kwargs)

    def callee(self) -> Callee:
        target = self._target
        if simulation.in_backward():
            return target.callee()
        callee = target.callee(self._kernel) if target.op is None else target.model
        callee.calls.clear()
        # The planner may find it cheaper to gather tensors as small as samples are.
        callee.forced_choices = self._trial.choices
        return callee

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if DTensor in types:
            self.backward_op = op if simulation.in_backward() else None
            if op is self._target.op:
                with self.active():
                    return self.callee()(*args, **(kwargs or {}))
        return super().__torch_dispatch__(op, types, args, kwargs)


def _plain_tensors(target: Target, trial: Trial, reference: Reference) -> set[int]:
    """Those that a trial passes as ordinary tensors, as the rule allows."""
    sample = reference.sample
    rule = target.model.source.for_call(sample.args, sample.kwargs)
    admitted = rule.named("plain")
    plain = {i for i, tensor in enumerate(sample.tensors) if tensor.device != sample.device}
    if not trial.even:
        plain |= {
            i
            for i, name in enumerate(sample.names)
            if name in admitted
            and i not in (*reference.wanted, *reference.mutated)
            and not _placing.pending_dims(trial.layouts[i], trial.mesh)
        }
    return plain if len(plain) < len(sample.tensors) else set()


def placed_upstream(label: str, result: torch.Tensor) -> torch.Tensor:
    return _placing.placed_like(upstream(label, result), result)


class TrialShards:
    """The tensors of a trial, ready for each rank to take its own."""

    def __init__(self, target: Target, trial: Trial, reference: Reference) -> None:
        self._reference = reference
        self._plain = _plain_tensors(target, trial, reference)
        self._layouts = [
            REPLICATED if i in self._plain else layout for i, layout in enumerate(trial.layouts)
        ]
        self._shards = [
            _placing.shards_of(reference.values, i, layout, trial.mesh)
            for i, layout in enumerate(self._layouts)
        ]

    def perform(
        self, call: Callable[..., Any], mesh: DeviceMesh, rank: int, seed: Seed = placed_upstream
    ) -> Outcome:
        reference, sample = self._reference, self._reference.sample
        rows = zip(self._shards, sample.tensors, self._layouts, strict=True)
        tensors = [
            shards[rank]
            if i in self._plain
            else _placing.as_dtensor(shards[rank], whole.shape, layout, mesh, whole)
            for i, (shards, whole, layout) in enumerate(rows)
        ]
        return perform(
            call,
            sample,
            tensors,
            reference.wanted,
            reference.mutated,
            _placing.hold,
            seed,
            reference.state,
        )


def judge(
    trial: Trial, reference: Reference, outcomes: Sequence[Outcome], is_op: bool
) -> Failure | None:
    dims = range(len(trial.mesh))
    partial = any(it.pending(dim) != _C.Pending.none for it in trial.layouts for dim in dims)
    for label in dict.fromkeys(label for it in (reference.outcome, *outcomes) for label in it):
        held = [outcome.get(label) for outcome in outcomes]
        # A rank that skips the kernel cannot know that it hands an argument back.
        if trial.idle and label.startswith("result") and any(it is None for it in held):
            continue
        try:
            # DTensor's own ops answer for the gradients of an op.
            if label.startswith("result") or (label.startswith(GRADIENT) and not is_op):
                _placing.require_true_strides(held)
            for rank, found in _placing.assemble(held, trial.mesh):
                if text := reference.difference(label, found, partial):
                    where = f"On rank {rank}, " if rank else ""
                    return Failure(trial, reference, where + text, label)
        except _placing.Misshapen as error:
            return Failure(trial, reference, f"{label} {error}", label)
    return None


def _key(target: Target, trial: Trial, reference: Reference) -> Hashable:
    rule = "" if callable(target.rule) else str(target.rule)
    layouts = tuple(layout.describe(trial.mesh) for layout in trial.layouts)
    return reference.key, target.name, rule, trial.mesh, trial.choices, layouts


def _run_ranks(
    simulator: Simulator, target: Target, trial: Trial, reference: Reference, work: _Work
) -> list[Outcome] | Failure:
    modes: dict[int, _RankMode] = {}

    def on_rank(mesh: SimulatedMesh, gather: Gather) -> Outcome:
        def gather_keeping_state(*request: Any) -> Sequence[torch.Tensor]:
            """Other ranks run meanwhile, on the same function."""
            with reference.state.now().kept():
                return gather(*request)

        mode = modes[mesh.get_rank()] = _RankMode(target, trial, mesh, gather_keeping_state)
        with mode.active():
            return work(target.op or mode.callee(), mesh)

    try:
        return simulator.run(trial.mesh, on_rank)
    except WouldHang as hang:
        return Failure(trial, reference, str(hang), hangs=True)
    except RankFailed as failed:
        op = modes[failed.rank].backward_op
        return Failure(trial, reference, str(failed), error=failed.error, backward_op=op)


def _crashed(trial: Trial, reference: Reference, crash: Crashed) -> Failure:
    return Failure(trial, reference, f"On these shards, the call {crash}", crashes=True)


def run_trial(
    simulator: Simulator, target: Target, trial: Trial, reference: Reference, work: _Work
) -> list[Outcome] | Failure:
    try:
        return experiment(
            ("outcomes", _key(target, trial, reference)),
            lambda: _run_ranks(simulator, target, trial, reference, work),
        )
    except Crashed as crash:
        return _crashed(trial, reference, crash)


@dataclass(frozen=True)
class _Verdict:
    """What a Failure says, in a form that pickles."""

    text: str
    label: str
    error: Raised | None
    backward_op: str | None
    hangs: bool

    @staticmethod
    def of(failure: Failure) -> "_Verdict":
        error = None if failure.error is None else Raised.of(failure.error)
        op = None if failure.backward_op is None else failure.backward_op.name()
        return _Verdict(failure.text, failure.label, error, op, failure.hangs)

    def failure(self, trial: Trial, reference: Reference) -> Failure:
        error = None if self.error is None else self.error.rebuilt()
        op = None if self.backward_op is None else resolve_op(self.backward_op)
        return Failure(trial, reference, self.text, self.label, error, op, self.hangs)


def attempt(
    simulator: Simulator, target: Target, trial: Trial, reference: Reference
) -> Failure | None:
    def run() -> _Verdict | None:
        shards = TrialShards(target, trial, reference)
        found = _run_ranks(
            simulator,
            target,
            trial,
            reference,
            lambda call, mesh: shards.perform(call, mesh, mesh.get_rank()),
        )
        is_op = target.op is not None
        failure = found if isinstance(found, Failure) else judge(trial, reference, found, is_op)
        reference.require_intact()
        return None if failure is None else _Verdict.of(failure)

    try:
        verdict = experiment(_key(target, trial, reference), run, keep=True)
    except Crashed as crash:
        return _crashed(trial, reference, crash)
    return None if verdict is None else verdict.failure(trial, reference)
