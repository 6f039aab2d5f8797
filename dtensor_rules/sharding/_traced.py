"""A wrapped function under Dynamo.

Dynamo traces `call_traced` and the function itself, as it would without a rule. It cannot trace
the interpreter, so the steps before the function are one node of its graph, and those after it
another. AOTAutograd opens these up, and they leave only the collectives behind.

A call enters the graph whole or not at all. After a graph break it runs in eager mode.
"""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from dtensor_rules import _C
from dtensor_rules._compat import dynamo
from dtensor_rules._compat.tracing import hidden_from_dynamo, never_compiled, tree_leaves
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _as_op, _local_as_op, _observers, _operands
from dtensor_rules.sharding._function import by_token
from dtensor_rules.sharding._local_callee import LocalCallee
from dtensor_rules.sharding._operands import Args, Kwargs
from dtensor_rules.sharding._planned import PlannedCall
from dtensor_rules.sharding._signature import Signature

# Stands in a graph for an argument that no graph can hold.
_OPAQUE = "<not traceable>"
_SIMPLE = (torch.Tensor, int, float, str, torch.dtype, torch.device, enum.Enum, type(None))

# How a call enters the graph: with Dynamo tracing the function; as one node, whose function
# AOTAutograd traces; with the function as one op; or not at all.
_INLINE, _ONE_NODE, _AS_OP, _EAGER = range(4)

# What happens to an argument before a call of the function. A tensor follows its marker.
_SET, _ADD, _TENSOR, _TRUE, _NONE = range(5)

# The calls whose function is running, by a tensor that leads from one node to the next.
_running: Any = WeakIdKeyDictionary()


def _is_opaque(value: Any) -> bool:
    return isinstance(value, str) and value == _OPAQUE


def _plan(token: str, args: Args, kwargs: Kwargs) -> PlannedCall:
    callee = by_token[token]
    for parameter in callee.source.keyed:
        if _is_opaque(Signature.value(parameter, args, kwargs)):
            raise ShardingError(
                f"{callee.name}: the rule depends on {parameter.name}, which a compiled graph "
                "cannot hold. Let it depend on numbers, strings, dtypes and tensors only."
            )
    return callee.plan(args, kwargs)


def _marker(*numbers: int) -> torch.Tensor:
    """A node returns only tensors, but Dynamo can read numbers off an empty one's shape."""
    return torch.empty((0, *numbers), device="cpu")


@dynamo.graph_node
def _choose_entry(token: str, args: Args, kwargs: Kwargs) -> torch.Tensor:
    if isinstance(callee := by_token[token], LocalCallee):
        callee.refuse_nesting([planned for planned, _ in _running.values()])
        if callee.splits.measures:
            return _marker(_AS_OP if dynamo.forbids_graph_breaks() else _EAGER)
    planned, fake = _plan(token, args, kwargs), callee.fake
    program = planned.program
    if not planned.mesh.inside or (program.runs_collective and not program.reseeds):
        return _marker(_EAGER if dynamo.has_failed(token) else _ONE_NODE)
    if fake is None and not program.reseeds and not dynamo.has_failed(token):
        return _marker(_ONE_NODE if planned.adds_arguments else _INLINE)
    if (fake is None or program.runs_collective) and not dynamo.forbids_graph_breaks():
        return _marker(_EAGER)
    return _marker(_AS_OP)


@dynamo.graph_node
def _whole_call(token: str, args: Args, kwargs: Kwargs, as_op: bool) -> Any:
    callee = by_token[token]
    for key, value in _operands.by_key(args, kwargs):
        if any(map(_is_opaque, tree_leaves(value))):
            raise ShardingError(
                f"{callee.name}: a compiled graph cannot hold {callee.signature.name_of(key)}. "
                "Pass numbers, strings, dtypes and tensors only."
            )
    if isinstance(callee, LocalCallee) and callee.splits.measures:
        return _local_as_op.execute(callee, args, kwargs)
    if as_op and (planned := callee.plan(args, kwargs)).traced:
        _observers.announce_new(planned)
        return _as_op.execute(callee, planned, args, kwargs, token, callee.fake)
    return callee(*args, **kwargs)


@dynamo.graph_node
def _enter(token: str, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """A ticket that tells the number of calls, then the shards, then the other changes."""
    planned = _plan(token, args, kwargs)
    _observers.announce_new(planned)
    invocation = by_token[token].calls.start(planned.prepared, tuple(args), dict(kwargs))
    invocation.run_to_kernel()
    ticket = _marker(planned.program.kernel_calls)
    _running[ticket] = planned, invocation
    names = [planned.signature.name_of(key) for key, _ in _operands.by_key(args, kwargs)]
    changes = []
    for step in planned.program.set_ints:
        parameter, element = planned.rule.parameters[step.argument.name], step.argument.element
        if element is not None:
            element %= len(Signature.value(parameter, args, kwargs))
        where = names.index(parameter.name), 0 if element is None else element + 1
        changes.append(_marker(_ADD if step.adds else _SET, *where, step.value))
    shards = planned.tensors(*invocation.arguments())
    if planned.program.carries:
        changes += _changes(_operands.replace(planned.positions, shards, args, kwargs), invocation)
    return [ticket, *shards, *changes]


def _changes(before: tuple[Args, Kwargs], invocation: _C.Invocation) -> list[torch.Tensor]:
    """Of the tensors, the states and the flag that the function now gets."""
    changes = []
    pairs = zip(_operands.by_key(*before), _operands.by_key(*invocation.arguments()), strict=True)
    for index, ((_, old), (_, new)) in enumerate(pairs):
        listed = zip(old, new, strict=True) if isinstance(new, list | tuple) else ()
        for element, (was, now) in enumerate([(old, new), *listed]):
            if now is not was and isinstance(now, torch.Tensor):
                changes += [_marker(_TENSOR, index, element, 0), now]
            elif now is not was and (now is None or now is True):
                changes.append(_marker(_TRUE if now else _NONE, index, element, 0))
    return changes


@dynamo.graph_node
def _again(ticket: torch.Tensor, results: Any) -> list[torch.Tensor]:
    """A new ticket, then the changes for the next call."""
    planned, invocation = _running.pop(ticket)
    before = invocation.arguments()
    invocation.run_to_kernel(results)
    ticket = _marker()
    _running[ticket] = planned, invocation
    return [ticket, *_changes(before, invocation)]


@dynamo.graph_node
def _leave(ticket: torch.Tensor, results: Any) -> list[torch.Tensor]:
    """A marker of the states that the caller has not asked for, then the tensors."""
    planned, invocation = _running.pop(ticket)
    invocation.run_to_kernel(results)
    tensors = _tensors_in(invocation.finish(results))
    if not planned.program.carries or planned.plan.wants_states:
        return [_marker(0), *tensors]
    states = [i for i, combine in enumerate(planned.rule.combines) if combine == "last"]
    marks = planned.prepared.map_results(results, lambda _, index, element: index in states)
    marks = marks if isinstance(marks, list) else [marks]
    unasked = (position for position, mark in enumerate(marks) if mark is True)
    return [_marker(int(planned.plan.omits_states), *unasked), *tensors]


def _without(results: Any, omits: int, positions: list[int]) -> Any:
    if not isinstance(results, list | tuple):
        return None
    if not omits:
        return _operands.like(
            results, [None if i in positions else r for i, r in enumerate(results)]
        )
    kept = [result for i, result in enumerate(results) if i not in positions]
    return kept[0] if len(kept) == 1 else tuple(kept)


def _apply(changes: list[torch.Tensor], values: list[Any]) -> None:
    while changes:
        _, kind, index, element, number = changes.pop(0).shape
        items = list(values[index]) if element else [values[index]]
        at = max(element - 1, 0)
        if kind == _TENSOR:
            items[at] = changes.pop(0)
        elif kind in (_TRUE, _NONE):
            items[at] = True if kind == _TRUE else None
        else:
            items[at] = items[at] + number if kind == _ADD else number
        values[index] = _operands.like(values[index], items) if element else items[0]


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def has_dtensors(values: list[Any]) -> bool:
    return any([isinstance(tensor, DTensor) for tensor in _tensors_in(values)])  # noqa: C419


def _with_tensors(value: Any, tensors: list[torch.Tensor], depth: int) -> Any:
    if isinstance(value, list | tuple) and depth > 0:
        return _operands.like(value, [_with_tensors(item, tensors, depth - 1) for item in value])
    return tensors.pop(0) if isinstance(value, torch.Tensor) else value


def _for_graph(value: Any, depth: int) -> Any:
    if isinstance(value, list | tuple) and depth > 0:
        items = [_for_graph(item, depth - 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value if isinstance(value, _SIMPLE) else _OPAQUE


def _results_for_graph(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_results_for_graph(item) for item in value]
    if isinstance(value, dict):
        return {}
    return value if isinstance(value, _SIMPLE) else _OPAQUE


def _trace(token: str, function: Callable[..., Any], args: list[Any], kwargs: Kwargs) -> Any:
    call = token, _for_graph(args, 2), {name: _for_graph(v, 1) for name, v in kwargs.items()}
    entry = _choose_entry(*call).shape[1]
    if entry == _EAGER:
        dynamo.graph_break()
    if entry == _ONE_NODE:
        return dynamo.trace_or_leave_out(token, lambda: _whole_call(*call, False))
    if entry == _AS_OP:
        return _whole_call(*call, True)
    rest = list(_enter(*call))
    ticket = rest.pop(0)
    values = _with_tensors([*args, *kwargs.values()], rest, 2)

    def call_function(changes: list[torch.Tensor]) -> Any:
        _apply(changes, values)
        keywords = dict(zip(kwargs, values[len(args) :], strict=True))
        return dynamo.trace_or_restart(token, lambda: function(*values[: len(args)], **keywords))

    results = call_function(rest)
    for _ in range(ticket.shape[1] - 1):
        rest = list(_again(ticket, _results_for_graph(results)))
        ticket = rest.pop(0)
        results = call_function(rest)
    # Dynamo in torch 2.11 makes a tuple of a starred target, and that has no pop.
    tensors = list(_leave(ticket, _results_for_graph(results)))
    _, omits, *positions = tensors.pop(0).shape
    return _with_tensors(_without(results, omits, positions) if positions else results, tensors, 2)


@hidden_from_dynamo
def _call_eagerly(token: str, args: Args, kwargs: Kwargs) -> Any:
    return by_token[token](*args, **kwargs)


@never_compiled
def call_traced(
    token: str,
    function: Callable[..., Any],
    signature: Signature | None,
    takes_parts: bool,
    given_args: Args,
    given_kwargs: Kwargs,
) -> Any:
    """`signature` is given if the rule may rewrite an argument."""
    if not torch.compiler.is_dynamo_compiling():
        return _call_eagerly(token, given_args, given_kwargs)
    args, kwargs = list(given_args), dict(given_kwargs)
    if not takes_parts and not has_dtensors([*args, *kwargs.values()]):
        return function(*args, **kwargs)
    if signature is not None:
        signature.complete(args, kwargs)
    return dynamo.trace_whole(lambda: _trace(token, function, args, kwargs))


dynamo.on_abort.append(_running.clear)
