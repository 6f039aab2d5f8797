"""Puts a whole call of `local` into a graph as one op, where the parts may have any lengths.

Its program depends on the other ranks' lengths, which no guard of this rank's graph can see. The
sizes of its results do not, so they are worked out as if the parts were equal.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtensor_rules import _C
from dtensor_rules._compat import symbols, tracing
from dtensor_rules._compat.dispatcher import pytree
from dtensor_rules._compat.dtensor import real_mesh, shard_of
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _operands
from dtensor_rules.sharding._as_op import ends, try_out
from dtensor_rules.sharding._kernel_op import Kernel, OpNode, forward_op, kernels
from dtensor_rules.sharding._local_callee import LocalCallee
from dtensor_rules.sharding._operands import Args, Kwargs, Position
from dtensor_rules.sharding._planned import PlannedCall

_ADVICE = "Pass even=True to local, or compile without fullgraph=True."


def _on_shards(
    callee: LocalCallee,
    positions: Sequence[Position],
    forms: Sequence[Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`forms` says how each tensor that was a DTensor lay."""
    tensors = [
        tensor if form is None else DTensor.from_local(tensor, **form)
        for tensor, form in zip(_operands.values_at(positions, args, kwargs), forms, strict=True)
    ]
    own_args, own_kwargs = _operands.replace(positions, tensors, args, kwargs)
    return callee.call_measured(tuple(own_args), own_kwargs)


def _trial_shape(planned: PlannedCall, operand: int) -> list[int]:
    """As on an idle rank, the kernel gets one row in place of none."""
    shape = _examples(planned.plan.kernel_shape(operand, planned.mesh.coordinate))
    return [max(size, 1) for size in shape] if _is_idle(planned) else shape


def _is_idle(planned: PlannedCall) -> bool:
    return 0 in _examples([share.size for share in planned.shares()])


def _try_kernel(callee: LocalCallee, planned: PlannedCall, call: Kernel, devices: Any) -> Any:
    """What the kernel alone returns for this rank's shards, on the meta device."""
    args, kwargs = list(call.args), dict(call.kwargs)
    for step in planned.program.set_ints:
        parameter, element = planned.rule.parameters[step.argument.name], step.argument.element
        given = planned.signature.value(parameter, args, kwargs)
        values = [given] if element is None else list(given)
        values[element or 0] = values[element or 0] * step.adds + _examples([step.value])[0]
        value = values[0] if element is None else _operands.like(given, values)
        planned.signature.assign(parameter, value, args, kwargs)
    trial = Kernel(
        callee.name,
        callee.kernel,
        callee.fake,
        call.positions,
        call.sources,
        args,
        kwargs,
        call.autocast,
        False,
    )
    facts = [
        (_trial_shape(planned, i), it.dtype, device, False)
        for i, (it, device) in enumerate(zip(planned.operands, devices, strict=True))
    ]
    with tracing.outside_the_trace(), torch.no_grad():
        if callee.fake is None:
            try_out(trial, facts, planned.rule.has("random"), ends(planned, call.sources))
        else:
            with tracing.fakes_of([]):
                fakes = [
                    torch.empty(shape, dtype=dtype, device=at) for shape, dtype, at, _ in facts
                ]
                trial.keep_form(trial.call(callee.fake, fakes))
    return trial.results


def _examples(shape: Sequence[int]) -> list[int]:
    return [symbols.example(size) or 0 for size in shape]


def _own_sizes(planned: PlannedCall, results: Any, shards: Sequence[torch.Tensor]) -> list[int]:
    """Of this rank's results. Those of factors stay symbolic, and all others are fixed."""
    factors = [share.size for share in planned.shares()]
    symbols.pin_all_but([size for shard in shards for size in shard.shape], factors)
    mesh = planned.mesh
    sizes: list[int] = []

    def visit(value: Any, index: int, element: int) -> None:
        if isinstance(value, torch.Tensor):
            place = planned.plan.result(index, element, None, mesh.coordinate)
            own = list(value.shape)
            if _is_idle(planned):
                for dim, size in enumerate(_examples(place.shape[: value.ndim])):
                    own[dim] = own[dim] if size else 0
            shape = _examples(planned.plan.result(index, element, own, mesh.coordinate).shape)
            for dim, size in enumerate(place.shape[: value.ndim]):
                shape[dim] = size if symbols.example(size) == shape[dim] else shape[dim]
                symbols.pinned([] if shape[dim] is size else [size])  # a `_` is part of it
            sizes.extend(_C.local_shape(shape, place.destination, mesh.shape, mesh.coordinate))

    planned.prepared.map_results(results, visit, as_called=True)
    return sizes


def execute(callee: LocalCallee, args: Args, kwargs: Kwargs) -> Any:
    first, *_ = (shard_of(tensor) for *_, tensor in _operands.find(args, kwargs, torch.Tensor))
    if not tracing.is_traced(first):  # a backend that runs the graph as it is
        return callee(*args, **kwargs)
    try:
        planned = callee.plan(args, kwargs)
    except ShardingError as error:
        raise ShardingError(
            f"{error} A whole graph is traced as if all parts were as long as this rank's. If they "
            "are not, compile without fullgraph=True."
        ) from None
    given = planned.tensors(args, kwargs)
    exempt = planned.rule.named("const") | planned.rule.named("scratch")
    if callee.facts.mutated - exempt or not planned.rule.combines:
        raise ShardingError(
            f"{callee.name}: a graph cannot hold a write to parts of unknown lengths. {_ADVICE}"
        )
    forms = [
        {
            "device_mesh": real_mesh(t.device_mesh),
            "placements": t.placements,
            "shape": torch.Size(symbols.pinned(list(t.shape))),
            "stride": tuple(symbols.pinned(list(t.stride()))),
        }
        if isinstance(t, DTensor)
        else None
        for t in given
    ]
    shards = [t.to_local() if isinstance(t, DTensor) else t for t in given]
    blank = _operands.replace(planned.positions, [None] * len(given), args, kwargs)
    constants: tuple[Args, Kwargs] = symbols.pinned(blank)
    device = shards[0].device.type
    enabled, records = torch.is_autocast_enabled(device), torch.is_grad_enabled()
    autocast = (device, torch.get_autocast_dtype(device)) if enabled else None
    function = functools.partial(_on_shards, callee, planned.positions, forms)
    sources = range(len(shards))
    kernel = Kernel(
        callee.name, function, None, planned.positions, sources, *constants, autocast, records
    )
    kernel.communicates = True
    kernel.wanted = [i for i, shard in enumerate(shards) if records and shard.requires_grad]
    kernel.labels = {i: operand.label for i, operand in enumerate(planned.operands)}
    kernel.unwatched = [i for i, operand in enumerate(planned.operands) if operand.name in exempt]
    facts = [(_examples(shard.shape), shard.dtype) for shard in shards]
    key = repr((callee.token, constants, forms, autocast, kernel.wanted, facts))
    if key not in kernels:
        kernel.results = _try_kernel(callee, planned, kernel, [shard.device for shard in shards])
    kernel = kernels.setdefault(key, kernel)
    sizes = _own_sizes(planned, kernel.results, shards)
    seed = torch.randint(1 << 62, (1,), device="cpu") if planned.rule.has("random") else None
    if kernel.wanted:
        outputs = list(OpNode.apply(key, sizes, seed, *shards))
    else:
        outputs = forward_op(key, shards, seed, sizes)
    return pytree.tree_map_only(torch.Tensor, lambda _: outputs.pop(0), kernel.results)
