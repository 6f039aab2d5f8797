"""A wrapped function under Dynamo.

Dynamo traces `call_traced` and the function itself, as it would without a rule. It cannot trace
the planner, so each stage around the function is one node of its graph. AOTAutograd opens those
up, and they leave only the collectives behind.
"""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from dtensor_rules._compat import dtensor
from dtensor_rules._compat.tracing import forbids_graph_breaks, hidden_from_dynamo, tree_leaves
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _observers, _operands
from dtensor_rules.sharding._as_op import call_as_op
from dtensor_rules.sharding._operands import Args, Kwargs
from dtensor_rules.sharding._reach import reaches_memory
from dtensor_rules.sharding._signature import Signature
from dtensor_rules.sharding._wrap import by_token

# Stands in a graph for an argument that no graph can hold.
_OPAQUE = "<not traceable>"
_SIMPLE = (torch.Tensor, int, float, str, torch.dtype, torch.device, enum.Enum, type(None))

_INLINE, _WHOLE, _AS_OP = range(3)

_versions: Any = WeakIdKeyDictionary()  # of the shards, as the function got them


def _stage(function: Callable[..., Any]) -> Callable[..., Any]:
    stage: Callable[..., Any] = torch.compiler.allow_in_graph(hidden_from_dynamo(function))
    return stage


def _is_opaque(value: Any) -> bool:
    return isinstance(value, str) and value == _OPAQUE


def _route(token: str, args: Args, kwargs: Kwargs) -> Any:
    callee = by_token[token]
    for parameter in callee.source.keyed:
        if _is_opaque(Signature.value(parameter, args, kwargs)):
            raise ShardingError(
                f"{callee.name}: the rule depends on {parameter.name}, which a compiled graph "
                "cannot hold. Let it depend on numbers, strings, dtypes and tensors only."
            )
    return callee.route(args, kwargs)


def _marker(*numbers: int) -> torch.Tensor:
    """A node returns only tensors, but Dynamo can read numbers off an empty one's shape."""
    return torch.empty((0, *numbers), device="cpu")


@_stage
def _survey(token: str, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """How the call enters the graph, then what to add to and take from each argument."""
    route = _route(token, args, kwargs)
    changes = {}
    for argument, share in route.rewrites:
        offset = argument.role == "offset"
        change = (share.offset, 0) if offset else (0, share.size - share.local_size)
        changes[argument.parameter.name] = change
    names = [route.signature.name_of(key) for key, _ in _operands.by_key(args, kwargs)]
    way = _INLINE
    if route.runs_collective or not route.ranks.inside:
        way = _WHOLE
    elif forbids_graph_breaks() and reaches_memory(by_token[token].kernel):
        way = _AS_OP
    return [_marker(way), *(_marker(*changes.get(name, ())) for name in names)]


@_stage
def _whole(token: str, args: Args, kwargs: Kwargs, as_op: bool) -> Any:
    callee = by_token[token]
    for key, value in _operands.by_key(args, kwargs):
        if any(map(_is_opaque, tree_leaves(value))):
            raise ShardingError(
                f"{callee.name}: a compiled graph cannot hold {callee.signature.name_of(key)}. "
                "Pass numbers, strings, dtypes and tensors only."
            )
    return call_as_op(token, callee, args, kwargs) if as_op else callee.run_new(args, kwargs)[1]


@_stage
def _enter(token: str, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    route = _route(token, args, kwargs)
    _observers.announce_plan(route)
    _observers.announce_call(route)
    shards = by_token[token].enter(route, route.tensors(args, kwargs))
    for shard in shards:
        _versions[shard] = dtensor.version_of(shard)
    return shards


@_stage
def _leave(token: str, args: Args, kwargs: Kwargs, shards: list[torch.Tensor], results: Any) -> Any:
    callee, route = by_token[token], _route(token, args, kwargs)
    versions = list(map(dtensor.version_of, shards))
    written = [i for i, s in enumerate(shards) if _versions.get(s, versions[i]) != versions[i]]
    callee.check_traced(route, results, written)
    wrapped = callee.leave(route, route.tensors(args, kwargs), shards, results, written)
    return _tensors_in(wrapped) or [_marker()]


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _with_tensors(value: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return _operands.like(value, [_with_tensors(item, tensors) for item in value])
    return tensors.pop(0) if isinstance(value, torch.Tensor) else value


def _for_graph(value: Any, depth: int) -> Any:
    if isinstance(value, list | tuple) and depth > 0:
        items = [_for_graph(item, depth - 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value if isinstance(value, _SIMPLE) else _OPAQUE


def _holds_dtensor(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any([_holds_dtensor(item) for item in value])  # noqa: C419
    return isinstance(value, DTensor)


def call_traced(
    token: str,
    function: Callable[..., Any],
    signature: Signature | None,
    given_args: Args,
    given_kwargs: Kwargs,
) -> Any:
    """`signature` is given if the rule may rewrite an argument."""
    args, kwargs = list(given_args), dict(given_kwargs)
    if not _holds_dtensor([args, kwargs]):
        return function(*args, **kwargs)
    if signature is not None:
        signature.complete(args, kwargs)
    call = token, _for_graph(args, 2), {name: _for_graph(v, 1) for name, v in kwargs.items()}
    way, *changes = _survey(*call)
    if way.shape[1] != _INLINE:
        return _whole(*call, way.shape[1] == _AS_OP)
    shards = _enter(*call)
    waiting = list(shards)
    values = []
    for value, change in zip([*args, *kwargs.values()], changes, strict=True):
        if change.dim() > 1:
            value = value + change.shape[1] - change.shape[2]
        elif isinstance(value, list | tuple):
            items = [waiting.pop(0) if isinstance(v, torch.Tensor) else v for v in value]
            value = _operands.like(value, items)
        elif isinstance(value, torch.Tensor):
            value = waiting.pop(0)
        values.append(value)
    results = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    return _with_tensors(results, list(_leave(*call, shards, _for_graph(results, 2))))
