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
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _operands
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


def _result_forms(callee: LocalCallee, planned: PlannedCall, args: Args, kwargs: Kwargs) -> Any:
    """This rank's results, on the meta device."""
    mesh = planned.mesh
    devices = [tensor.device for tensor in planned.tensors(args, kwargs)]
    shapes = symbols.pinned([list(operand.shape) for operand in planned.operands])
    args, kwargs = symbols.pinned(
        _operands.replace(planned.positions, [None] * len(shapes), args, kwargs)
    )

    def part(value: Any, index: int, element: int) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        place = planned.plan.result(index, element, None, mesh.coordinate)
        shape = _C.local_shape(value.shape, place.destination, mesh.shape, mesh.coordinate)
        return torch.empty(shape, dtype=value.dtype, device=value.device)

    with tracing.outside_the_trace(), tracing.fakes_of([]), torch.no_grad():
        wholes = [
            torch.empty(shape, dtype=operand.dtype, device=device)
            for shape, operand, device in zip(shapes, planned.operands, devices, strict=True)
        ]
        args, kwargs = _operands.replace(planned.positions, wholes, args, kwargs)
        try:
            results = (callee.fake or callee.kernel)(*args, **kwargs)
        except Exception as error:
            raise ShardingError(
                f"{callee.name}: it does not run on fake tensors ({type(error).__name__}), so the "
                f"sizes of its results are unknown. Give wrap a fake= function. Or: {_ADVICE}"
            ) from error
        return planned.prepared.map_results(results, part, as_called=True)


def execute(callee: LocalCallee, args: Args, kwargs: Kwargs) -> Any:
    planned = callee.plan(args, kwargs)
    if not planned.traced:  # a backend that runs the graph as it is
        return callee(*args, **kwargs)
    given = planned.tensors(args, kwargs)
    exempt = planned.rule.named("const") | planned.rule.named("scratch")
    if callee.facts.mutated - exempt or not planned.rule.combines:
        raise ShardingError(
            f"{callee.name}: a graph cannot hold a write to parts of unknown lengths. {_ADVICE}"
        )
    forms = [
        {
            "device_mesh": t.device_mesh,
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
    constants = symbols.pinned(blank)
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
    kernel.keep_form(_result_forms(callee, planned, args, kwargs))
    facts = [(symbols.pinned(list(shard.shape)), shard.dtype) for shard in shards]
    key = repr((callee.token, constants, forms, autocast, kernel.wanted, facts))
    kernel = kernels.setdefault(key, kernel)
    results = [leaf for leaf in pytree.tree_leaves(kernel.results) if torch.is_tensor(leaf)]
    sizes = [size for result in results for size in result.shape]
    seed = torch.randint(1 << 62, (1,), device="cpu") if planned.rule.has("random") else None
    if kernel.wanted:
        outputs = list(OpNode.apply(key, sizes, seed, *shards))
    else:
        outputs = forward_op(key, shards, seed, sizes)
    return pytree.tree_map_only(torch.Tensor, lambda _: outputs.pop(0), kernel.results)
