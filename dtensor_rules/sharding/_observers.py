"""Who hears of a plan: the log, strict mode, torch's own form of that, and `observe`."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

from dtensor_rules import _C
from dtensor_rules._compat import dtensor, spmd
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding._explanation import Explanation
from dtensor_rules.sharding._planned import PlannedCall

_log = logging.getLogger("dtensor_rules")
_callbacks: list[Callable[[Explanation], object]] = []


class strict:
    """Makes a redistribution that would communicate a ``ShardingError``.

    Call it to set the mode for the process, or use it in ``with`` to set it for a block.
    ``DTENSOR_RULES_STRICT=1`` turns it on from the start.
    """

    def __init__(self, enabled: bool = True) -> None:
        self._before = _C.is_strict()
        _C.set_strict(bool(enabled))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: Any) -> None:
        _C.set_strict(self._before)


strict(os.environ.get("DTENSOR_RULES_STRICT", "").lower() not in ("", "0", "false", "off"))


@contextlib.contextmanager
def observe(callback: Callable[[Explanation], object]) -> Iterator[None]:
    """Passes the plan of each call with DTensors to `callback`, before the call runs."""
    _callbacks.append(callback)
    _C.set_observed(True)
    try:
        yield
    finally:
        _callbacks.remove(callback)
        _C.set_observed(bool(_callbacks))


def needs_local(plan: _C.Plan, program: _C.Program, mesh: _C.LocalMesh) -> str:
    """Why the kernel alone would be wrong on each rank's plain shards, and the cure. Or nothing."""
    problems = [
        f"{move.tensor} needs the step {move.kind} on {mesh.names[move.mesh_dim]} ({move.why})"
        for move in program.report_moves()
        if move.tensor != "the seed"
    ]
    if program.runs_collective:
        problems.append("the ranks must communicate, by the rule's collective function")
    problems += [f"each rank needs its own {step.argument.label}" for step in program.set_ints]
    if program.rebases:
        problems.append("each rank needs its own bounds or indices")
    for index in range(plan.result_count):
        for element in program.result_elements():
            place = plan.result(index, element, None, mesh.coordinate)
            owed = set(map(place.layout.pending, range(len(mesh.shape))))
            if place.scaled or owed - {_C.Pending.none, _C.Pending.sum}:
                problems.append(f"result {index} must be combined over the ranks, and is no sum")
    if not problems:
        return ""
    return (
        f"on these plain shards the kernel alone would be wrong: {problems[0]}. Call it through "
        "dtensor_rules.local(fn, mesh, {mesh dim: factor}), or redistribute the arguments first."
    )


def _honour_explicit(planned: PlannedCall) -> None:
    context = dtensor.explicit_context()
    if context is None or planned.splits is not None:
        return
    # The checker of spmd_types asks on a mesh without process groups, on behalf of plain shards.
    if spmd.is_checking() and not dtensor.group_names(planned.mesh.device_mesh):
        if why := needs_local(planned.plan, planned.program, planned.mesh):
            raise ShardingError(f"{planned.name}: {why}")
        return
    enabled, even_free_moves, raises = dtensor.explicit_settings(context)
    explanation = planned.explain()
    free = [step for step in explanation.steps if step.kind in ("slice", "to_partial")]
    if enabled and (planned.program.communicates or (even_free_moves and free)):
        what = explanation.summary()
        if not planned.program.communicates:
            what = f"{planned.name}: {free[0].kind} of {free[0].tensor} ({free[0].why})"
        text = f"{what}. ExplicitRedistributionContext forbids this. Redistribute it yourself."
        if raises:
            raise ShardingError(text)
        _log.warning("%s", text)


def announce(planned: PlannedCall) -> None:
    _honour_explicit(planned)
    if _C.is_strict() and planned.program.communicates:
        _C.forbid(planned.explain().summary())
    for callback in _callbacks:
        callback(planned.explain())


def announce_new(planned: PlannedCall) -> None:
    if _log.isEnabledFor(logging.INFO) and planned.program.communicates:
        _log.info("%s", planned.explain().summary())
    announce(planned)
