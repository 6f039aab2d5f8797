"""DTENSOR_RULES_CHECK=1: the first use of each plan is also computed unsharded, and compared."""

import functools
import logging
import math
import os
from collections.abc import Iterable
from typing import Any

import torch

from dtensor_rules import _C
from dtensor_rules._compat import simulation
from dtensor_rules._compat.dtensor import shard_of
from dtensor_rules._errors import RuleViolation, ShardingError
from dtensor_rules.checking.job._agreement import SomeRaised, agree, peers_of, spread, together
from dtensor_rules.checking.job._unequal import differing, unequal_arguments
from dtensor_rules.checking.job._wholes import (
    copy_of,
    joined_operands,
    joined_results,
    whole_argument,
    whole_result,
)
from dtensor_rules.checking.oracle._idleness import NOT_ZERO, with_nonzero_scalar
from dtensor_rules.checking.oracle._randomness import leaving_no_trace, require_repeatable
from dtensor_rules.checking.oracle._reference import AFTERWARDS, Outcome, Reference, label_results
from dtensor_rules.checking.oracle._sample import Sample, is_inexact, wide
from dtensor_rules.checking.oracle._state import STATE, State
from dtensor_rules.checking.simulator._violation import placed, worded
from dtensor_rules.sharding.internals import Args, Callee, Kwargs, Parameter, PlannedCall

_SWITCH = "DTENSOR_RULES_CHECK"
_LIMIT = "DTENSOR_RULES_CHECK_MAX_BYTES"
_DEFAULT_LIMIT = 64 << 20
_MAX_NOTICES = 1024
_ADVICE = "dtensor_rules.verify, on a small sample of this call, names the likely cure."

_log = logging.getLogger("dtensor_rules")
_noticed: set[str] = set()


def _skip(planned: PlannedCall, why: str) -> None:
    text = f"{planned.name}: {_SWITCH} skips this plan, as {why}"
    if text not in _noticed and len(_noticed) < _MAX_NOTICES:
        _noticed.add(text)
        _log.warning("%s", text)


def _fits(planned: PlannedCall, results: Iterable[Any] = ()) -> bool:
    text = os.environ.get(_LIMIT) or str(_DEFAULT_LIMIT)
    if not (text.isascii() and text.isdigit()):
        raise ShardingError(f"{_LIMIT} is {text!r}. Set it to a number of bytes, such as 1000000.")
    size = sum(math.prod(it.shape) * it.dtype.itemsize for it in planned.operands)
    size += sum(t.numel() * t.element_size() for t in results if isinstance(t, torch.Tensor))
    if size > int(text):
        _skip(planned, f"its whole tensors take {size} bytes. {_LIMIT} is {text}.")
    return size <= int(text)


def _pending(planned: PlannedCall) -> set[_C.Pending]:
    dims = range(max(len(mesh.shape) for mesh in planned.meshes))
    return {operand.layout.pending(dim) for operand in planned.operands for dim in dims}


def _gathered(planned: PlannedCall, given: Sample) -> Sample:
    with simulation.without_modes(), leaving_no_trace(given.device):
        return given.with_tensors(
            list(map(whole_argument, joined_operands(planned, given.tensors)))
        )


def _unsharded(
    callee: Callee, planned: PlannedCall, sample: Sample, state: State
) -> Reference | str:
    """What one process gives or, if any rank fails to compute that, why."""
    with simulation.without_modes(), leaving_no_trace(sample.device):
        try:
            made: Reference | str = Reference(callee.kernel, sample, state=state)
        except Exception as error:  # such as running out of memory
            made = f"the unsharded call raised {type(error).__name__}: {error}"
        return spread(made if isinstance(made, str) else "", peers_of(planned)) or made


def _violation(
    planned: PlannedCall, sample: Sample, verb: str, text: str, advice: str = _ADVICE
) -> RuleViolation:
    choices, mesh = (
        planned.explain().choices.items(),
        max((it.shape for it in planned.meshes), key=len),
    )
    plan = " and ".join(f"mesh dim {name} {choice}" for name, choice in choices)
    return worded(
        planned.name,
        f"{verb} when {plan}",
        planned.rule.rule,
        mesh,
        placed(sample, [operand.layout for operand in planned.operands], mesh),
        text,
        advice,
    )


def _advice(reference: Reference) -> str:
    try:
        with simulation.without_modes(), leaving_no_trace(reference.sample.device):
            require_repeatable(reference)
    except RuleViolation as reason:
        return str(reason)
    return _ADVICE


def _compare(
    planned: PlannedCall, given: Sample, values: Outcome, reference: Reference, note: str
) -> None:
    """`values` are the sharded call's results, and the state that it has changed."""
    dims = range(max(len(mesh.shape) for mesh in planned.meshes))
    with simulation.without_modes():
        afterwards = joined_operands(planned, given.tensors)
    # An embedding's masked Partial can be reduced only once, and the call has done that.
    values = values | {
        label + AFTERWARDS: tensor
        for label, tensor, operand in zip(given.labels, afterwards, planned.operands, strict=True)
        if operand.name not in given.scratch
        and _C.Pending.foreign not in map(operand.layout.pending, dims)
    }
    values |= {k: None for k in reference.outcome if k.startswith(STATE) and k not in values}
    partial, peers = _pending(planned) != {_C.Pending.none}, peers_of(planned)
    with simulation.without_modes(), leaving_no_trace(given.device):
        found = {label: whole_result(value) for label, value in values.items()}
        text = trouble = ""
        try:
            texts = (reference.difference(label, value, partial) for label, value in found.items())
            text = next(filter(None, texts), "")
        except Exception as error:  # such as running out of memory
            trouble = f"comparing raised {type(error).__name__}: {error}"
        text, trouble = (spread(it, peers) for it in (text, trouble))
        cause = unequal_arguments(given, reference.sample, peers)
        # Each rank has compared with a call on its own arguments, so replicas may still differ.
        if cause and not text and (labels := differing(reference.products(), peers)):
            text = f"{labels[0]} differs among the ranks"
    if text:
        verb = "differs from the unsharded call"
        raise _violation(planned, reference.sample, verb, note + text, cause or _advice(reference))
    if trouble:
        _skip(planned, trouble)


def _values(planned: PlannedCall, given: Sample, results: Any, before: State) -> Outcome:
    with simulation.without_modes():
        results = joined_results(planned, given.tensors, results)
        changes = {label: tensor.detach().clone() for label, tensor in before.changes().items()}
    return label_results(results) | changes


def _zeros(
    callee: Callee, planned: PlannedCall, reference: Reference
) -> tuple[list[int], list[Parameter]]:
    """The tensors and the scalars that may hide a fault by being zero."""
    sample = reference.sample
    parameters = [parameter for parameter, _ in sample.values()]
    with simulation.without_modes(), leaving_no_trace(sample.device):
        # An argument that is written to may have to start at zero.
        flags = [
            is_inexact(tensor)
            and tensor.numel() > 0
            and not (
                i in reference.mutated
                or sample.names[i] in callee.facts.mutated
                or wide(tensor).any()
            )
            for i, tensor in enumerate(sample.tensors)
        ]
        scalar = with_nonzero_scalar(reference)
        place = parameters.index(scalar[0]) if scalar else -1
        place, *agreed = agree([place, *flags], peers_of(planned))
    return [i for i, flag in enumerate(agreed) if flag], [parameters[place]] if place >= 0 else []


def _check_without_zeros(
    callee: Callee, planned: PlannedCall, given: Sample, reference: Reference
) -> None:
    """A bias or a learning rate that starts at zero hides a fault in the first step."""
    tensors, scalars = _zeros(callee, planned, reference)
    if not (tensors or scalars) or _C.Pending.foreign in _pending(planned):
        return
    given = given.with_value(scalars[0], NOT_ZERO) if scalars else given
    names = [*(given.labels[i] for i in tensors), *(parameter.name for parameter in scalars)]
    note = f"With other values in place of the zeros in {', '.join(names)}, "
    planned = callee.plan(given.args, given.kwargs)
    with simulation.without_modes(), leaving_no_trace(given.device):
        copies = given.with_tensors(list(map(copy_of, given.tensors)))
        for i in tensors:
            shard_of(copies.tensors[i]).fill_(NOT_ZERO)
        other = _unsharded(callee, planned, _gathered(planned, copies), reference.state)
        if isinstance(other, str):  # the op needs its zeros
            return
        call = functools.partial(callee.execute, planned, copies.args, copies.kwargs)
        reference.state.restore()
        try:
            results = together(planned, call)
        except SomeRaised as raised:
            raise _violation(
                planned, other.sample, "fails", f"{note}{raised}"
            ) from raised.__cause__
        _compare(planned, copies, _values(planned, copies, results, reference.state), other, note)


def _check(callee: Callee, planned: PlannedCall, args: Args, kwargs: Kwargs) -> Any:
    given = Sample(callee.signature, args, kwargs, scratch=planned.rule.named("scratch"))
    sample = _gathered(planned, given)
    call = functools.partial(callee.execute, planned, args, kwargs)
    before = State(callee.kernel)
    try:
        results = together(planned, call)
    except SomeRaised as raised:
        with before.now().kept():
            fails_alike = isinstance(_unsharded(callee, planned, sample, before), str)
        if not fails_alike:
            with simulation.without_modes():
                cause = unequal_arguments(given, sample, peers_of(planned)) or _ADVICE
            raise _violation(planned, sample, "fails", str(raised), cause) from raised.__cause__
        raise raised.__cause__ or ShardingError(f"{planned.name}: {raised}") from None
    values = _values(planned, given, results, before)
    if _fits(planned, (value for label, value in values.items() if not label.startswith(STATE))):
        with before.now().kept():
            reference = _unsharded(callee, planned, sample, before)
            if isinstance(reference, str):
                _skip(planned, reference)
            else:
                _compare(planned, given, values, reference, "")
                _check_without_zeros(callee, planned, given, reference)
    return results


def _is_on() -> bool:
    return os.environ.get(_SWITCH, "").lower() not in ("", "0", "false", "off")


def _breaks_promise(planned: PlannedCall, tensors: list[torch.Tensor]) -> bool:
    if planned.splits is None or not planned.splits.even:
        return False
    return bool(
        planned.splits.gather_shapes(planned.name, tensors, lambda i: planned.operands[i].label)
    )


def _first_use(callee: Callee, planned: PlannedCall, args: Args, kwargs: Kwargs) -> Any:
    if not isinstance(planned.mesh.device_mesh, simulation.SimulatedMesh):
        tensors = planned.tensors(args, kwargs)
        if planned.traced:
            _skip(planned, "torch.compile is tracing it. Run a step in eager mode to check it.")
        elif planned.program.reseeds:
            _skip(planned, "it draws random numbers. Use dtensor_rules.verify.")
        elif any(tensor.is_meta for tensor in tensors):
            pass
        elif _breaks_promise(planned, tensors):
            raise RuleViolation(
                f"{planned.name}: local has even=True, but the ranks' tensors differ in shape. "
                "Leave it out, or pad the parts to one length."
            )
        # A bridged call is checked as the op's own, on DTensors.
        elif not planned.prepared.bridged and _fits(planned):
            return _check(callee, planned, args, kwargs)
    return callee.execute(planned, args, kwargs)


def install() -> None:
    Callee.first_use = _is_on, _first_use
