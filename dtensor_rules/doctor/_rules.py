"""Where the doctor meets the registry of sharding rules."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

from torch.distributed.tensor import DTensor

from dtensor_rules import _C
from dtensor_rules._compat import dispatcher, operators, strategies, tracing
from dtensor_rules._compat.dispatcher import Kernel, OpOverload, pytree
from dtensor_rules._errors import RuleError
from dtensor_rules.doctor._calls import map_tensors, tensors_in
from dtensor_rules.sharding.internals import (
    Explanation,
    Rule,
    callee_of,
    is_registered_on_shards,
    note_rule,
    observe,
    register,
    register_again,
    rules,
    wrap,
)

# By op: why the rule that an extension wrote beside the schema was refused.
refused: dict[str, str] = {}


def rule_of(op: OpOverload) -> object | None:
    return rules().get(op.name())


def takes_dtensors(op: OpOverload) -> bool:
    return rule_of(op) is not None or strategies.has_strategy(op)


def runs_autograd_on_shards(op: OpOverload) -> bool:
    """Then the ops that its backward calls need no rule. A rule function may not say so always."""
    rule = rule_of(op)
    positional = isinstance(rule, Rule) and callee_of(op).source.for_call((), {}).is_positional
    return positional or is_registered_on_shards(op)


def on_shards(op: OpOverload) -> Kernel:
    """The op under its rule, but applied above autograd."""
    return _wrapped(op, callee_of(op))


@functools.lru_cache(maxsize=256)
def _wrapped(op: OpOverload, callee: Any) -> Kernel:
    return wrap(op, callee.source.given, collective=callee.collective)


def replicate_by_default(op: OpOverload) -> None:
    """Until it gets a rule, the op runs on whole tensors."""
    if not takes_dtensors(op):
        operators.set_dtensor_entry(op, _run_whole)


@tracing.hidden_from_dynamo
def _run_whole(_cls: type, op: OpOverload, _types: Any, args: Any, kwargs: Any) -> Any:
    sharded = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, DTensor)]
    if _C.is_strict() and not all(p.is_replicate() for t in sharded for p in t.placements):
        _C.forbid(f"{op.name()} has no rule, so its arguments are gathered")
    mesh = sharded[0].device_mesh
    if mesh.get_coordinate() is None and not dispatcher.schema_of(op).returns:
        return None
    args, kwargs = pytree.tree_map_only(DTensor, DTensor.full_tensor, (args, kwargs or {}))
    return map_tensors(lambda result: DTensor.from_local(result, mesh), op(*args, **kwargs))


def op_changed(op: OpOverload, has_fake: bool = False) -> None:
    """Drops the plans and the compiled graphs, those on disk too, that knew the op as it was."""
    schema = dispatcher.schema_of(op)
    if rule_of(op) is not None:
        with contextlib.suppress(RuleError):  # the op may be a catch-all again
            register_again(op.name())
    whole = dispatcher.has_kernel(op, dispatcher.ALL_BACKENDS)
    state = f"{schema} {dispatcher.has_effect(op)} {whole} {has_fake}"
    note_rule(f"the registration of {op.name()}", state)
    tracing.forget_compiled_graphs()


def take_declared() -> None:
    """Registers the rules that extensions wrote with dtensor_rules/library.h.

    It runs between any two bytecodes after a library has loaded, so it must not raise.
    """
    for op, rule, source in _C.take_declared_rules():
        try:
            register(op, rule.decode(errors="replace"))
            refused.pop(op, None)
        except RuleError as error:
            refused[op] = f"{error}\nThe rule is {source.decode(errors='replace')}."
            with contextlib.suppress(Warning):  # warnings may be errors
                warnings.warn(refused[op], RuntimeWarning, stacklevel=1)


def watch_declared() -> None:
    _C.watch_declared_rules(take_declared)
    take_declared()


@contextlib.contextmanager
def noting_plans() -> Iterator[None]:
    def note(plan: Explanation) -> None:
        choices = "; ".join(f"mesh dim {name} {choice}" for name, choice in plan.choices.items())
        _C.note_in_trace("plan", f"{plan.rule} ({choices})", "")
        for step in plan.collectives:
            what = f"{step.kind} of {step.tensor} on mesh dim {step.mesh_dim}, {step.bytes} B"
            _C.note_in_trace("collective", what, step.why)

    with observe(note):
        yield
