"""Puts a kernel that cannot be traced, or that must be seeded, into a graph as one op.

A fake function gives the sizes of the results. Without one, the rule gives the sizes of factors,
and a trial on made-up tensors the rest.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dtensor_rules import _C
from dtensor_rules._compat import symbols, tracing
from dtensor_rules._compat.dispatcher import pytree
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _operands
from dtensor_rules.sharding._callee import Callee
from dtensor_rules.sharding._checked_rule import UNLISTED
from dtensor_rules.sharding._kernel_op import Kernel, OpNode, Writes, forward_op, kernels
from dtensor_rules.sharding._operands import Args, Kwargs
from dtensor_rules.sharding._planned import PlannedCall
from dtensor_rules.sharding._shard import ShardContext


def ends(planned: PlannedCall, sources: Sequence[int]) -> dict[int, int]:
    """For the kernel's tensors that hold bounds, the length that these divide."""
    return {
        source: symbols.example(share.length) or 0
        for mention in planned.rule.positions
        if mention.clause == "bounds"
        for share in planned.plan.shares(planned.mesh.coordinate, of=mention.of)
        if share.name == mention.factor
        for operand, source in zip(planned.operands, sources, strict=True)
        if operand.name == planned.rule.parameters[mention.name].name
    }


def try_out(kernel: Kernel, facts: Sequence[Any], seeded: bool, lengths: dict[int, int]) -> None:
    generator = torch.Generator().manual_seed(0)
    tensors = []
    for shape, dtype, device, needs_grad in facts:
        # Zero is a valid index, and other floats make a write show.
        values = torch.rand(shape, generator=generator, device="cpu") + 0.5
        values = values if dtype.is_floating_point or dtype.is_complex else values * 0
        tensors.append(values.to(device, dtype).requires_grad_(needs_grad).clone())
    for i, length in lengths.items():
        torch.atleast_1d(tensors[i])[..., -1:] = length
    histories = [tensor.grad_fn for tensor in tensors]
    writes = Writes(tensors, kernel.compares)
    kernel.keep_form(kernel.run(tensors, torch.tensor(0, device="cpu") if seeded else None))
    kernel.written = sorted({*kernel.written, *writes.found()} - {*kernel.unwatched})
    kernel.without_history.update(i for i, t in enumerate(tensors) if t.grad_fn is histories[i])


def _sizes(kernel: Kernel, planned: PlannedCall, shards: Sequence[torch.Tensor]) -> list[int]:
    """Sizes of factors stay symbolic. The trial holds only for these values of all others."""
    factors = [share.size for share in planned.shares()]
    symbols.pin_all_but([size for shard in shards for size in shard.shape], factors)
    sizes: list[int] = []

    def visit(value: Any, index: int, element: int) -> None:
        if value is None:
            return
        shape: Sequence[int] = value.shape
        if index != UNLISTED:
            mesh = planned.mesh_of(element)
            place = planned.plan.result(index, element, None, mesh.coordinate)
            local = place.kernel_shape(mesh.shape, mesh.coordinate)
            shape = local if len(local) == value.ndim else shape
        for size, tried in zip(shape, value.shape, strict=True):
            if symbols.example(size) != tried:  # a `_` is part of it
                symbols.pinned(size)
                size = tried
            sizes.append(size)

    planned.prepared.map_results(kernel.results, visit)
    return sizes


def _note_writes(
    kernel: Kernel,
    callee: Callee,
    planned: PlannedCall,
    given: Sequence[torch.Tensor],
    sources: Sequence[int],
) -> None:
    rule, facts = planned.rule, callee.facts
    exempt = rule.named("const") | rule.named("scratch")
    # A function with no result writes somewhere, and a trial may not show where.
    writable = set() if rule.combines or facts.declares_writes else set(planned.program.writable)
    written, unwatched = set(), set()
    for i, (operand, source) in enumerate(zip(planned.operands, sources, strict=True)):
        if operand.name in exempt:
            unwatched.add(source)
        elif operand.name in facts.mutated or (
            i in writable and not operand.derives_gradient and 0 not in given[i].stride()
        ):
            written.add(source)
        if operand.derives_gradient and given[i].is_leaf:
            kernel.without_history.add(source)
        if kernel.fake is not None and rule.combines and not operand.derives_gradient:
            kernel.buffers.add(source)
    kernel.written, kernel.unwatched = sorted(written), sorted(unwatched - written)


def execute(
    callee: Callee,
    planned: PlannedCall,
    args: Args,
    kwargs: Kwargs,
    token: str,
    fake: Callable[..., Any] | None,
) -> Any:
    """Runs a traced call, with an op in the place of its kernel. `token` names the kernel."""
    function, shares = callee.kernel, []
    if planned.program.runs_collective:
        if any(operand.derives_gradient for operand in planned.operands):
            raise ShardingError(
                f"{callee.name}: a collective function that draws random numbers and needs a "
                "gradient cannot be part of a graph. Compile without fullgraph=True."
            )
        assert callee.collective is not None
        shares = symbols.pinned(planned.shares())
        context = ShardContext(callee.name, shares, _C.Peers(planned.mesh), planned.mesh)
        function = functools.partial(callee.collective, context)
    invocation = callee.calls.start(planned.prepared, tuple(args), dict(kwargs))
    wholes, results = planned.tensors(args, kwargs), None
    while invocation.run_to_kernel(results):
        results = _call(callee, planned, invocation, wholes, (token, shares), function, fake)
    return invocation.finish(results)


def _call(
    callee: Callee,
    planned: PlannedCall,
    invocation: _C.Invocation,
    wholes: Sequence[torch.Tensor],
    identity: object,
    function: Callable[..., Any],
    fake: Callable[..., Any] | None,
) -> Any:
    """One call of the kernel, as an op. `identity` tells `function` from any other."""
    arguments = invocation.arguments()
    positions, _, found = zip(*_operands.find(*arguments, torch.Tensor), strict=True)
    numbers: dict[int, int] = {}
    sources = [numbers.setdefault(id(tensor), len(numbers)) for tensor in found]
    shards = list({id(tensor): tensor for tensor in found}.values())
    constants = symbols.pinned(_operands.replace(positions, [None] * len(found), *arguments))
    local_args, local_kwargs = constants
    # A carry may pass a state that the caller did not.
    places = {(callee.signature.name_of(key), index): i for i, (key, index) in enumerate(positions)}
    operands = [places[operand.name, operand.index] for operand in planned.operands]
    for whole, i in zip(wholes, operands, strict=True):
        symbols.pin_alike(whole.shape, found[i].shape[found[i].ndim - whole.ndim :])
    own_sources = [sources[i] for i in operands]
    device = shards[0].device.type
    enabled = torch.is_autocast_enabled(device)
    autocast = (device, torch.get_autocast_dtype(device)) if enabled else None
    is_op = callee.facts.is_op
    records = not is_op and torch.is_grad_enabled()
    kernel = Kernel(
        callee.name, function, fake, positions, sources, local_args, local_kwargs, autocast, records
    )
    kernel.wanted = [i for i, shard in enumerate(shards) if records and shard.requires_grad]
    kernel.compares = not callee.facts.declares_writes
    kernel.labels = {sources[i]: name for (name, _), i in reversed(places.items())}
    _note_writes(kernel, callee, planned, wholes, own_sources)
    facts = [
        (tuple(map(symbols.example, s.shape)), s.dtype, s.device, records and s.requires_grad)
        for s in shards
    ]
    writes = kernel.written, kernel.unwatched, sorted(kernel.without_history)
    key = repr((identity, constants, positions, sources, autocast, records, facts, writes))
    if fake is None and key not in kernels:
        with tracing.outside_the_trace():
            try_out(kernel, facts, planned.program.reseeds, ends(planned, own_sources))
    kernel = kernels[key] = kernels.get(key, kernel) if fake is None else kernel

    sizes = _sizes(kernel, planned, shards) if fake is None else []
    # Backward needs the old values, so the node must not see the write.
    inputs = [shard.clone() if i in kernel.written else shard for i, shard in enumerate(shards)]
    if not kernel.wanted:
        outputs = forward_op(key, inputs, invocation.seed, sizes)
    else:
        outputs = list(OpNode.apply(key, sizes, invocation.seed, *inputs))
    results = pytree.tree_map_only(torch.Tensor, lambda _: outputs.pop(0), kernel.results)
    for i, new in zip(kernel.written, outputs, strict=True):
        with torch.set_grad_enabled(records and i not in kernel.without_history | kernel.buffers):
            shards[i].copy_(new)
    return results
