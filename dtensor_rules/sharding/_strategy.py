"""States a rule as a DTensor strategy, for the tools that read DTensor's tables.

A strategy cannot rewrite an argument, hold a collective, send a halo or a state, reseed, weigh a
mean, finish a result or write a tensor back, so the options that need one of these are left out.
"""

import itertools
from collections.abc import Iterator, Sequence

from dtensor_rules import _C
from dtensor_rules._compat import dtensor, strategies
from dtensor_rules._compat.dtensor import Spec
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _operands
from dtensor_rules.sharding._checked_rule import UNLISTED, CheckedRule
from dtensor_rules.sharding._layouts import bare_spec, identify
from dtensor_rules.sharding._op import OpCallee
from dtensor_rules.sharding._operands import NOT_IN_LIST, Args, Kwargs, Operand


def _is_plain(layout: _C.Layout, shape: Sequence[int], mesh_shape: Sequence[int]) -> bool:
    """Whether the shards are even, contiguous and nested in the order of the mesh dims."""
    lengths = list(shape)
    for cut in layout.cuts:
        if cut.pieces > 1 or lengths[cut.dim] % mesh_shape[cut.mesh_dim]:
            return False
        lengths[cut.dim] //= mesh_shape[cut.mesh_dim]
    return all(
        a.dim != b.dim or a.mesh_dim < b.mesh_dim for a, b in itertools.pairwise(layout.cuts)
    )


def _state(
    callee: OpCallee,
    plan: _C.Plan,
    rule: CheckedRule,
    operands: Sequence[Operand],
    mesh: _C.LocalMesh,
) -> tuple[list[_C.Layout], list[_C.Layout | None]] | None:
    program = _C.Program(plan, mesh.coordinate)
    rewrites = program.set_ints or program.rebases or program.exchanges
    if program.runs_collective or rewrites or (program.reseeds and program.divided):
        return None
    inputs = [plan.operand(i) for i in range(len(operands))]
    mutated = callee.facts.mutated - rule.named("const") - rule.named("scratch")
    for operand, layout in zip(operands, inputs, strict=True):
        if operand.name in mutated and layout != operand.layout:
            return None
        if not _is_plain(layout, operand.shape, mesh.shape):
            return None
    results: list[_C.Layout | None] = []
    for index, _ in rule.returns:
        place = (
            None if index == UNLISTED else plan.result(index, NOT_IN_LIST, None, mesh.coordinate)
        )
        if place and (
            place.scaled or place.finished or any(c.pieces > 1 for c in place.layout.cuts)
        ):
            return None
        results.append(None if place is None else place.layout)
    return inputs, results


def _options(callee: OpCallee, args: Args, kwargs: Kwargs) -> Iterator[strategies.Option]:
    specs, operands = [], []
    for (key, index), list_length, spec in _operands.find(args, kwargs, Spec):
        name, layout = callee.signature.name_of(key), identify(spec).layout
        dtype = spec.tensor_meta.dtype
        specs.append(spec)
        operands.append(Operand(name, index, list_length, spec.shape, dtype, layout))
    mesh = identify(specs[0]).mesh
    rule = callee.source.for_call(args, kwargs)
    plan = _operands.make_plan(callee.name, rule, callee.facts, mesh.shape, operands, args, kwargs)
    # The length of a list of results shows only when the kernel runs.
    known = not rule.zipped and _C.ResultKind.list not in rule.result_kinds
    choices = [it for it in plan.possible_choices(0) if not it.startswith("(")] if known else [""]

    def spec_of(layout: _C.Layout) -> Spec:
        return bare_spec(mesh.device_mesh, layout)

    stated = False
    for picked in itertools.product(choices, repeat=len(mesh.shape)):
        if plan.force(picked) and (option := _state(callee, plan, rule, operands, mesh)):
            stated = True
            inputs = [
                dtensor.with_meta(spec_of(layout), *spec.tensor_meta)
                for layout, spec in zip(option[0], specs, strict=True)
            ]
            yield inputs, [None if layout is None else spec_of(layout) for layout in option[1]]
    if not stated:
        raise ShardingError(
            f"{callee.name}: a mutated argument would have to move, which a strategy cannot state. "
            "Call the op with DTensors, not a subclass of DTensor."
        )


def publish(callee: OpCallee) -> None:
    parameters = callee.signature.parameters.values()
    others = [p for p in parameters if p.kind not in ("tensor", "tensors")]
    strategies.set_strategy(
        callee.op,
        lambda args, kwargs: _options(callee, args, kwargs),
        min((p.position for p in others if p.position is not None), default=len(parameters)),
        [p.name for p in parameters if p.position is None],
    )
