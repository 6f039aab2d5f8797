"""Puts a kernel that cannot be traced, or that must be seeded, into a graph as one op.

A fake function gives the sizes of the results. Without one, the rule gives the sizes of factors,
and a trial on made-up tensors the rest.

The forward op keeps the function's autograd graph for the backward op. That graph refers to the
op's inputs, whose memory Inductor may reuse, so it serves only if backward gets the very same
memory. Otherwise, as under checkpointing, the function runs again.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from dtensor_rules import _C
from dtensor_rules._compat import autograd, dtensor, symbols, tracing
from dtensor_rules._compat.dispatcher import pytree
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _operands
from dtensor_rules.sharding._callee import Callee
from dtensor_rules.sharding._checked_rule import UNLISTED
from dtensor_rules.sharding._operands import Args, Kwargs, Position
from dtensor_rules.sharding._planned import PlannedCall
from dtensor_rules.sharding._shard import ShardContext

_ADVICE = "Give wrap a fake= function that says so, or compile without fullgraph=True."
_Sizes = list[tuple[list[int], torch.dtype]]


def _tensors(results: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(results) if isinstance(leaf, torch.Tensor)]


def _sizes_of(tensors: Sequence[torch.Tensor]) -> _Sizes:
    return [(list(tensor.shape), tensor.dtype) for tensor in tensors]


@dataclass
class _Kernel:
    """A call with all but its tensors filled in. A tensor that is passed twice is listed once."""

    name: str
    function: Callable[..., Any]
    fake: Callable[..., Any] | None
    positions: Sequence[Position]
    sources: Sequence[int]  # for each position, its tensor
    args: Args
    kwargs: Kwargs
    autocast: tuple[str, torch.dtype] | None
    records: bool  # autograd is to follow the function
    compares: bool = False  # it has not said what it writes to
    labels: dict[int, str] = field(default_factory=dict)
    written: list[int] = field(default_factory=list)  # the op returns their new values
    unwatched: list[int] = field(default_factory=list)  # they may change without that
    without_history: set[int] = field(default_factory=set)  # autograd does not see these writes
    wanted: list[int] = field(default_factory=list)  # they need a gradient
    results: Any = None  # as the function returns them, on the meta device
    runs: int = 0
    _fake_sizes: dict[str, _Sizes] = field(default_factory=dict)

    def call(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        values = [tensors[source] for source in self.sources]
        args, kwargs = _operands.replace(self.positions, values, self.args, self.kwargs)
        with torch.autocast(*self.autocast) if self.autocast else contextlib.nullcontext():
            return function(*args, **kwargs)

    def run(self, tensors: Sequence[torch.Tensor], seed: torch.Tensor | None) -> Any:
        device = tensors[0].device
        if seed is not None:
            return _C.call_seeded(int(seed), device, lambda: self.call(self.function, tensors))
        mark = _C.generator_mark(device)
        results = self.call(self.function, tensors)
        if _C.generator_mark(device) != mark:
            raise ShardingError(f"{self.name} drew random numbers. Add '; random' to the rule.")
        return results

    def outputs(
        self, tensors: Sequence[torch.Tensor], seed: torch.Tensor | None
    ) -> list[torch.Tensor]:
        """The results, then the new values of what it writes to. `tensors` stay as they are."""
        changing = {*self.written, *self.unwatched}
        own = [t.clone() if i in changing else t for i, t in enumerate(tensors)]
        return _tensors(self.run(own, seed)) + [own[i] for i in self.written]

    def keep_form(self, results: Any) -> None:
        def to_meta(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                shape = [symbols.example(size) or 0 for size in value.shape]
                return torch.empty(shape, dtype=value.dtype, device="meta")
            if value is not None and self.fake is None:
                raise ShardingError(f"{self.name} returned a {type(value).__name__}. {_ADVICE}")
            return value

        with tracing.outside_the_trace():
            self.results = pytree.tree_map(to_meta, results)

    def due(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> _Sizes:
        """What the graph takes the results to be."""
        if self.fake is None:
            rest = iter(sizes)
            return [([next(rest) for _ in t.shape], t.dtype) for t in _tensors(self.results)]
        key = str(_sizes_of(tensors))
        if key not in self._fake_sizes:
            with tracing.fakes_of(tensors) as fakes:
                self._fake_sizes = {key: _sizes_of(_tensors(self.call(self.fake, fakes)))}
        return self._fake_sizes[key]


class _Writable(torch.autograd.Function):
    """The same memory, as neither a leaf nor a view of one, so that a write meets our own error."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return gradients


class _Graph:
    """One run of a kernel, as autograd has recorded it."""

    def __init__(self, kernel: _Kernel, tensors: Sequence[torch.Tensor]) -> None:
        self.leaves = [t.detach().requires_grad_(i in kernel.wanted) for i, t in enumerate(tensors)]
        self.wanted = kernel.wanted
        self.ends: dict[int, GradientEdge] = {}

    def inputs(self) -> list[torch.Tensor]:
        return [_Writable.apply(t) if t.requires_grad else t for t in self.leaves]

    def end_at(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Copies of those with a history, as the function may have saved them."""
        copies = [output.clone() if output.requires_grad else output for output in outputs]
        self.ends = {i: get_gradient_edge(t) for i, t in enumerate(copies) if t.requires_grad}
        return copies

    def starts_at(self, tensors: Sequence[torch.Tensor]) -> bool:
        return all(
            leaf.is_set_to(tensor) for leaf, tensor in zip(self.leaves, tensors, strict=True)
        )

    def differentiate(self, gradients: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        inputs = [self.leaves[i] for i in self.wanted]
        if not self.ends:
            return list(map(torch.zeros_like, inputs))
        seeds = [gradients[i] for i in self.ends]
        keep = autograd.graph_is_kept()
        return torch.autograd.grad(
            [*self.ends.values()], inputs, seeds, keep, materialize_grads=True
        )


_kernels: dict[str, _Kernel] = {}
# By the number in a ticket: a tensor that the compiled graph saves for backward, and then frees.
_graphs: dict[int, _Graph] = {}
_numbers = itertools.count()


def _ticket_for(graph: _Graph) -> torch.Tensor:
    number = next(_numbers)
    ticket = torch.tensor([number], device="cpu")
    # What hooks do with saved tensors, such as checkpointing, they cannot do for this graph.
    if not autograd.has_saved_tensor_hooks():
        _graphs[number] = graph
        weakref.finalize(ticket.untyped_storage(), _graphs.pop, number)
    return ticket


class _Writes:
    """Tells which of some tensors have been written to since it was made."""

    def __init__(self, tensors: Sequence[torch.Tensor], compares: bool) -> None:
        self._tensors = tensors
        self._versions = list(map(dtensor.version_of, tensors))
        self._snapshots = list(map(_C.Snapshot, tensors)) if compares else []

    def found(self) -> list[int]:
        return [
            i
            for i, tensor in enumerate(self._tensors)
            if dtensor.version_of(tensor) != self._versions[i]
            or (self._snapshots and self._snapshots[i].differs())
        ]


def _unshared(
    outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """An op's outputs are contiguous, as its fake kernel says, and share no memory."""
    taken = {t.untyped_storage().data_ptr() for t in inputs}
    made = []
    for output in outputs:
        address = output.untyped_storage().data_ptr()
        if address in taken or output.storage_offset() or not output.is_contiguous():
            output = output.clone(memory_format=torch.contiguous_format)
        taken.add(address)
        made.append(output.detach())
    return made


@torch.library.custom_op("dtensor_rules_wrap::forward", mutates_args=())
def _forward(
    key: str, tensors: list[torch.Tensor], seed: torch.Tensor | None, sizes: list[int]
) -> list[torch.Tensor]:
    kernel = _kernels[key]
    due = kernel.runs & (kernel.runs + 1) == 0 and not tracing.captures_cuda_graph(
        tensors[0].device
    )
    with autograd.recording_inside_an_op(), torch.set_grad_enabled(kernel.records):
        graph = _Graph(kernel, tensors)
        writes = _Writes(graph.leaves, kernel.compares and due)
        run = functools.partial(kernel.outputs, graph.inputs(), seed)
        outputs = graph.end_at(_C.call_audited(kernel.name, run) if due else run())
    if written := writes.found():
        name = kernel.labels[written[0]]
        raise ShardingError(
            f"{kernel.name} wrote to {name}, which a compiled graph cannot know. "
            f"Say so: wrap(..., mutates=[{name!r}])."
        )
    _C.refuse_captured(kernel.name, outputs, graph.leaves)
    found = _sizes_of(outputs[: len(outputs) - len(kernel.written)])
    if found != (sized := kernel.due(tensors, sizes)):
        raise ShardingError(
            f"{kernel.name} returned {found}, but was compiled for {sized}. {_ADVICE}"
        )
    kernel.runs += 1
    return _unshared(outputs, tensors) + ([_ticket_for(graph)] if kernel.wanted else [])


@_forward.register_fake
def _(
    key: str, tensors: list[torch.Tensor], seed: torch.Tensor | None, sizes: list[int]
) -> list[torch.Tensor]:
    kernel = _kernels[key]
    if kernel.fake is None:
        sized = kernel.due(tensors, sizes)
    else:
        kernel.keep_form(results := kernel.call(kernel.fake, tensors))
        sized = _sizes_of(_tensors(results))
    sized += _sizes_of([tensors[i] for i in kernel.written])
    outputs = [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in sized]
    return outputs + ([torch.empty(1, dtype=torch.int64, device="cpu")] if kernel.wanted else [])


@torch.library.custom_op("dtensor_rules_wrap::backward", mutates_args=())
def _backward(
    key: str,
    tensors: list[torch.Tensor],
    seed: torch.Tensor | None,
    ticket: torch.Tensor,
    gradients: list[torch.Tensor],
) -> list[torch.Tensor]:
    graph = _graphs.get(int(ticket))
    with autograd.recording_inside_an_op():
        if graph is None or not graph.starts_at(tensors):
            graph = _Graph(_kernels[key], tensors)
            graph.end_at(_kernels[key].outputs(graph.inputs(), seed))
        return _unshared(graph.differentiate(gradients), [*tensors, *gradients])


@_backward.register_fake
def _(key: str, tensors: list[torch.Tensor], *_: Any) -> list[torch.Tensor]:
    return [tensors[i].new_empty(tensors[i].shape) for i in _kernels[key].wanted]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, key: str, sizes: list[int], seed: torch.Tensor | None, *tensors: torch.Tensor
    ) -> Any:
        *outputs, ticket = _forward(key, list(tensors), seed, sizes)
        ctx.key = key
        ctx.save_for_backward(seed, ticket, *tensors)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        seed, ticket, *tensors = ctx.saved_tensors
        found = _backward(ctx.key, tensors, seed, ticket, list(gradients))
        by_input = dict(zip(_kernels[ctx.key].wanted, found, strict=True))
        return None, None, None, *map(by_input.get, range(len(tensors)))


def _try_out(kernel: _Kernel, facts: Sequence[Any], seeded: bool) -> None:
    generator = torch.Generator().manual_seed(0)
    tensors = []
    for shape, dtype, device, needs_grad in facts:
        # Zero is a valid index, and other floats make a write show.
        values = torch.rand(shape, generator=generator, device="cpu") + 0.5
        values = values if dtype.is_floating_point or dtype.is_complex else values * 0
        tensors.append(values.to(device, dtype).requires_grad_(needs_grad).clone())
    histories = [tensor.grad_fn for tensor in tensors]
    writes = _Writes(tensors, kernel.compares)
    kernel.keep_form(kernel.run(tensors, torch.tensor(0, device="cpu") if seeded else None))
    kernel.written = sorted({*kernel.written, *writes.found()} - {*kernel.unwatched})
    kernel.without_history.update(i for i, t in enumerate(tensors) if t.grad_fn is histories[i])


def _sizes(kernel: _Kernel, planned: PlannedCall, shards: Sequence[torch.Tensor]) -> list[int]:
    """Sizes of factors stay symbolic. The trial holds only for these values of all others."""
    mesh, plan = planned.mesh, planned.plan
    factors = [share.size for share in plan.shares(mesh.coordinate)]
    symbols.pin_all_but([size for shard in shards for size in shard.shape], factors)
    sizes: list[int] = []

    def visit(value: Any, index: int, element: int) -> None:
        if value is None:
            return
        shape: Sequence[int] = value.shape
        if index != UNLISTED:
            place = plan.result(index, element, None, mesh.coordinate)
            local = _C.local_shape(place.shape, place.layout, mesh.shape, mesh.coordinate)
            shape = local if len(local) == value.ndim else shape
        for size, tried in zip(shape, value.shape, strict=True):
            if symbols.example(size) != tried:  # a `_` is part of it
                symbols.pinned(size)
                size = tried
            sizes.append(size)

    planned.prepared.map_results(kernel.results, visit)
    return sizes


def _note_writes(
    kernel: _Kernel, callee: Callee, planned: PlannedCall, given: Sequence[torch.Tensor]
) -> None:
    rule, facts = planned.rule, callee.facts
    exempt = rule.named("const") | rule.named("scratch")
    # A function with no result writes somewhere, and a trial may not show where.
    writable = set() if rule.combines or facts.declares_writes else set(planned.program.writable)
    written, unwatched = set(), set()
    for i, (operand, source) in enumerate(zip(planned.operands, kernel.sources, strict=True)):
        kernel.labels.setdefault(source, operand.name)
        if operand.name in exempt:
            unwatched.add(source)
        elif operand.name in facts.mutated or (
            i in writable and not operand.derives_gradient and 0 not in given[i].stride()
        ):
            written.add(source)
        if operand.derives_gradient and given[i].is_leaf:
            kernel.without_history.add(source)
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
        context = ShardContext(callee.name, shares, _C.Peers(planned.mesh))
        function = functools.partial(callee.collective, context)
    invocation = callee.calls.start(planned.prepared, tuple(args), dict(kwargs))
    invocation.run_to_kernel()
    arguments = invocation.arguments()
    positions, _, found = zip(*_operands.find(*arguments, torch.Tensor), strict=True)
    numbers: dict[int, int] = {}
    sources = [numbers.setdefault(id(tensor), len(numbers)) for tensor in found]
    shards = list({id(tensor): tensor for tensor in found}.values())
    constants = symbols.pinned(_operands.replace(positions, [None] * len(found), *arguments))
    local_args, local_kwargs = constants
    for whole, shard in zip(planned.tensors(args, kwargs), found, strict=True):
        symbols.pin_alike(whole.shape, shard.shape)
    device = shards[0].device.type
    enabled = torch.is_autocast_enabled(device)
    autocast = (device, torch.get_autocast_dtype(device)) if enabled else None
    is_op = callee.facts.is_op
    records = not is_op and torch.is_grad_enabled()
    kernel = _Kernel(
        callee.name, function, fake, positions, sources, local_args, local_kwargs, autocast, records
    )
    kernel.wanted = [i for i, shard in enumerate(shards) if records and shard.requires_grad]
    kernel.compares = not callee.facts.declares_writes
    _note_writes(kernel, callee, planned, planned.tensors(args, kwargs))
    facts = [
        (tuple(map(symbols.example, s.shape)), s.dtype, s.device, records and s.requires_grad)
        for s in shards
    ]
    writes = kernel.written, kernel.unwatched, sorted(kernel.without_history)
    key = repr((token, constants, sources, autocast, records, facts, writes, shares))
    if fake is None and key not in _kernels:
        with tracing.outside_the_trace():
            _try_out(kernel, facts, planned.program.reseeds)
    kernel = _kernels[key] = _kernels.get(key, kernel) if fake is None else kernel

    sizes = _sizes(kernel, planned, shards) if fake is None else []
    # Backward needs the old values, so the node must not see the write.
    inputs = [shard.clone() if i in kernel.written else shard for i, shard in enumerate(shards)]
    if not kernel.wanted:
        outputs = _forward(key, inputs, invocation.seed, sizes)
    else:
        outputs = list(_Node.apply(key, sizes, invocation.seed, *inputs))
    results = pytree.tree_map_only(torch.Tensor, lambda _: outputs.pop(0), kernel.results)
    for i, new in zip(kernel.written, outputs, strict=True):
        with torch.set_grad_enabled(records and i not in kernel.without_history):
            shards[i].copy_(new)
    invocation.run_to_kernel()
    return invocation.finish(results)
