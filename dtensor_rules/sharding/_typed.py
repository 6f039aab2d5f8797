"""Calls on plain tensors under the checker of spmd_types: their results get types from the rule.

Without `local` the kernel runs alone on each rank's shards, so a split whose program does any more
is refused. The checker's R is a replica whose gradient is a term, and its I one whose is whole.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.distributed.tensor import DTensor

from dtensor_rules import _C
from dtensor_rules._compat import spmd
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _operands
from dtensor_rules.sharding._callee import Callee
from dtensor_rules.sharding._checked_rule import UNLISTED, CheckedRule, TensorFacts
from dtensor_rules.sharding._local_callee import LocalCallee
from dtensor_rules.sharding._observers import needs_local
from dtensor_rules.sharding._operands import Args, Kwargs, Operand
from dtensor_rules.sharding._planned import PlannedCall

Axis = Any  # a mesh dim, as spmd_types knows it
Run = Callable[[Args, Kwargs], Any]
# Gives a result's type on some axes: R, I, V or P, or the dim that is split.
_Typing = Callable[[torch.Tensor, int, int], dict[Axis, Any]]


@functools.cache
def _error_type() -> type[Exception]:
    return type("ShardingError", (ShardingError, spmd.package().SpmdTypeError), {})


def _refuse(callee: Callee, text: str) -> NoReturn:
    raise _error_type()(f"{callee.name}: {text}")


@dataclasses.dataclass
class _Typed:
    """A tensor argument."""

    operand: Operand
    types: dict[Axis, Any]
    dims: dict[Axis, int]  # that the axes split, outermost first
    needs_gradient: bool

    @staticmethod
    def of(operand: Operand, tensor: torch.Tensor) -> "_Typed":
        package = spmd.package()
        spec = package.normalize_partition_spec(package.get_partition_spec(tensor) or ())
        entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
        dims = {axis: dim for dim, axes in enumerate(entries) for axis in axes if axis is not None}
        needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
        return _Typed(operand, dict(package.get_local_type(tensor)), dims, needs_gradient)


def _plain_type(callee: Callee, axis: Axis, arguments: Sequence[_Typed]) -> Any:
    """The results' type if nothing is known of the kernel but that it sends nothing."""
    package = spmd.package()
    types = {it.types[axis] for it in arguments}
    flows = {it.types[axis] for it in arguments if it.needs_gradient}
    whole = [it for it in arguments if it.needs_gradient and it.types[axis] is package.I]
    if whole and (types - {package.I, package.R} or package.R in flows):
        _refuse(
            callee,
            f"{whole[0].operand.label} is I on {axis}, but each rank would compute one term of its "
            f"gradient. Convert it first: spmd_types.convert(..., src=I, dst=R).",
        )
    if package.V in types or package.P in types:
        return package.P if package.P in types else package.V
    return package.I if whole or types == {package.I} else package.R


def _axes(callee: Callee, arguments: Sequence[_Typed], skipped: Sequence[Axis]) -> list[Axis]:
    axes = []
    for axis in dict.fromkeys(axis for it in arguments for axis in it.types if axis not in skipped):
        lacking = [it for it in arguments if axis not in it.types]
        if not lacking:
            axes.append(axis)
        elif spmd.is_strict():
            label = lacking[0].operand.label
            _refuse(callee, f"{label} has no type on {axis}. Give it one with assert_type.")
    return axes


def _on_axes(typed: _Typed, axes: Sequence[Axis]) -> Operand:
    """The operand as a DTensor on a mesh of these axes would be."""
    shape, cuts = list(typed.operand.shape), []
    for axis, dim in typed.dims.items():
        if axis in axes:
            shape[dim] *= axis.size()
            cuts.append(_C.Cut(dim, axes.index(axis), 1))
    partial = spmd.package().P
    pending = [_C.Pending.sum if typed.types.get(a) is partial else _C.Pending.none for a in axes]
    layout = _C.Layout(cuts, pending)
    return dataclasses.replace(typed.operand, shape=shape, layout=layout, plain=False, first=None)


def _by_rule(
    callee: Callee,
    arguments: Sequence[_Typed],
    typed: Sequence[_Typed],
    skipped: Sequence[Axis],
    args: Args,
    kwargs: Kwargs,
) -> tuple[_Typing, _C.Prepared]:
    """`typed` are the arguments that are no DTensors."""
    package = spmd.package()
    plain = {axis: _plain_type(callee, axis, typed) for axis in _axes(callee, typed, skipped)}
    # Where a varying tensor does not say which dim is split, each rank has a problem of its own.
    axes = [a for a in plain if all(a in it.dims for it in typed if it.types[a] is package.V)]
    for axis in plain.keys() - set(axes):
        if plain[axis] is package.P:
            _refuse(callee, f"a tensor is P on {axis} beside one that varies. Reduce it first.")
    operands = [_on_axes(it, axes) for it in arguments]
    positions = [position for position, *_ in _operands.find(args, kwargs, torch.Tensor)]
    facts = [TensorFacts(torch.Size(it.shape), it.dtype) for it in operands]
    rule: CheckedRule = callee.source.for_call(*_operands.replace(positions, facts, args, kwargs))
    shape, origin = [axis.size() for axis in axes], [0] * len(axes)
    plan = _operands.make_plan(callee.name, rule, callee.facts, shape, operands, args, kwargs)
    mesh = _C.LocalMesh(None, shape, origin, list(map(str, axes)), [], True)
    anchor = _C.Distribution(mesh, _C.Layout([], []), None, False)
    returns = rule.returns if callee.facts.is_op else ()
    prepared = _C.Prepared(plan, callee.name, [[anchor]], False, 0, (), returns, {})
    if why := needs_local(plan, prepared.program, mesh):
        _refuse(callee, why)

    def typing(value: torch.Tensor, index: int, element: int) -> dict[Axis, Any]:
        layout = plan.result(index, element, None, origin).layout
        cuts = {cut.mesh_dim: cut.dim if cut.pieces == 1 else package.V for cut in layout.cuts}
        found = dict(plain)
        for i, axis in enumerate(axes):
            if plain[axis] in (package.V, package.P):
                owed = layout.pending(i) == _C.Pending.sum
                found[axis] = cuts.get(i, package.P if owed else package.R)
        return found

    return typing, prepared


def _by_splits(callee: LocalCallee, planned: PlannedCall, arguments: Sequence[_Typed]) -> Any:
    """Holds the operands' types against `splits`. Returns its axes, by mesh dim."""
    package, mesh = spmd.package(), planned.mesh
    axes = {i: package.normalize_axis(mesh.device_mesh.get_group(i)) for i in planned.spanned_dims}
    for number, typed in enumerate(arguments):
        terms = planned.plan.arrival(number)[2]
        for mesh_dim, axis in axes.items():
            dims = [cut.dim for cut in typed.operand.layout.cuts if cut.mesh_dim == mesh_dim]
            found = typed.types.get(axis)
            if dims:
                fits = found is package.V and typed.dims.get(axis, dims[0]) == dims[0]
                due = f"a part along dim {dims[0]}"
            elif typed.needs_gradient:
                due = package.R if terms >> mesh_dim & 1 else package.I
                fits, due = found is due, f"{due!r}, by sum_gradients"
            else:
                fits, due = found in (package.R, package.I), "a replica"
            if found is not None and not fits:
                shown = f"S({typed.dims[axis]})" if axis in typed.dims else repr(found)
                _refuse(
                    callee,
                    f"{typed.operand.label} is {shown} on {axis}, but local takes it for {due}. "
                    "Correct its type, or the arguments of local.",
                )
    return axes


def _stamp(tensor: torch.Tensor, types: dict[Axis, Any], order: Sequence[Axis]) -> None:
    package = spmd.package()
    entries: list[list[Axis]] = [[] for _ in range(tensor.ndim)]
    for axis in dict.fromkeys([*order, *types]):
        if type(types.get(axis)) is int:
            entries[types[axis]].append(axis)
    spec = package.PartitionSpec(*(it[0] if len(it) == 1 else tuple(it) or None for it in entries))
    local_types = {axis: package.V if type(it) is int else it for axis, it in types.items()}
    package.assert_type(tensor, local_types, partition_spec=spec if any(entries) else None)


def call(callee: Callee, run: Run, args: Args, kwargs: Kwargs) -> Any:
    """`run` makes the call as it would be without the checker."""
    package = spmd.package()
    with package.no_typecheck():
        found = list(_operands.find(args, kwargs, torch.Tensor))
        tensors = [tensor for *_, tensor in found]
        planned, own_axes = None, {}
        if isinstance(callee, LocalCallee):
            callee = callee.measured(args, kwargs)
            planned, run = callee.plan(args, kwargs), callee.call_as_measured
            operands = planned.operands
        elif _C.hides_dtensor((args, kwargs)) or not any(map(package.get_local_type, tensors)):
            return run(args, kwargs)
        else:
            layout = _C.Layout([], [])
            operands = [
                Operand(callee.signature.name_of(key), index, length, t.shape, t.dtype, layout)
                for (key, index), length, t in found
            ]
        arguments = list(map(_Typed.of, operands, tensors))
        typed = [it for it, t in zip(arguments, tensors, strict=True) if not isinstance(t, DTensor)]
        if planned is not None:
            assert isinstance(callee, LocalCallee)
            own_axes = _by_splits(callee, planned, arguments)
        typing, prepared = _by_rule(callee, arguments, typed, [*own_axes.values()], args, kwargs)
        results = run(args, kwargs)
    order = [axis for it in typed for axis in it.dims]

    def visit(value: Any, index: int, element: int) -> Any:
        if not isinstance(value, torch.Tensor) or index == UNLISTED:
            return value
        types = typing(value, index, element)
        if planned is not None:
            cuts = planned.plan.result(
                index, element, None, planned.mesh.coordinate
            ).destination.cuts
            split = {cut.mesh_dim: cut.dim if cut.pieces == 1 else package.V for cut in cuts}
            types |= {axis: split.get(i, package.I) for i, axis in own_axes.items()}
        if types and not any(value is tensor for tensor in tensors):
            _stamp(value, types, order)
        return value

    return prepared.map_results(results, visit, as_called=True)
