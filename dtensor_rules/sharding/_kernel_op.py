"""The ops that run a kernel which a compiled graph cannot look into, and its backward pass.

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
from dtensor_rules.sharding._operands import Args, Kwargs, Position

_ADVICE = "Give wrap a fake= function that says so, or compile without fullgraph=True."
_Sizes = list[tuple[list[int], torch.dtype]]


def _tensors(results: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(results) if isinstance(leaf, torch.Tensor)]


def _sizes_of(tensors: Sequence[torch.Tensor]) -> _Sizes:
    return [(list(tensor.shape), tensor.dtype) for tensor in tensors]


@dataclass
class Kernel:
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
    communicates: bool = False  # so it must not run again on only some ranks
    labels: dict[int, str] = field(default_factory=dict)
    written: list[int] = field(default_factory=list)  # the op returns their new values
    unwatched: list[int] = field(default_factory=list)  # they may change without that
    without_history: set[int] = field(default_factory=set)  # autograd does not see these writes
    buffers: set[int] = field(default_factory=set)  # `fake` implies that of these writes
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

    def __init__(self, kernel: Kernel, tensors: Sequence[torch.Tensor]) -> None:
        self._has_copies = kernel.communicates and bool(kernel.wanted)
        tensors = [t.detach().clone() for t in tensors] if self._has_copies else tensors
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
        return self._has_copies or all(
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


kernels: dict[str, Kernel] = {}
# By the number in a ticket: a tensor that the compiled graph saves for backward, and then frees.
_graphs: dict[int, _Graph] = {}
_numbers = itertools.count()


def _ticket_for(graph: _Graph) -> torch.Tensor:
    number = next(_numbers)
    ticket = torch.tensor(number, device="cpu")
    # What hooks do with saved tensors, such as checkpointing, they cannot do for this graph.
    if not autograd.has_saved_tensor_hooks():
        _graphs[number] = graph
        weakref.finalize(ticket.untyped_storage(), _graphs.pop, number, None)
    return ticket


class Writes:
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
def forward_op(
    key: str, tensors: list[torch.Tensor], seed: torch.Tensor | None, sizes: list[int]
) -> list[torch.Tensor]:
    kernel = kernels[key]
    due = kernel.runs & (kernel.runs + 1) == 0 and not tracing.captures_cuda_graph(
        tensors[0].device
    )
    with autograd.recording_inside_an_op(), torch.set_grad_enabled(kernel.records):
        graph = _Graph(kernel, tensors)
        writes = Writes(graph.leaves, kernel.compares and due)
        run = functools.partial(kernel.outputs, graph.inputs(), seed)
        outputs = graph.end_at(_C.call_audited(kernel.name, run) if due else run())
    if written := writes.found():
        name = kernel.labels[written[0]]
        raise ShardingError(
            f"{kernel.name} wrote to {name}, which a compiled graph cannot know. "
            f"Say so: wrap(..., mutates=[{name!r}])."
        )
    _C.refuse_captured(kernel.name, outputs, graph.leaves)
    count = len(outputs) - len(kernel.written)
    for i, new in zip(kernel.written, outputs[count:], strict=True):
        if i in kernel.buffers and new.requires_grad:
            raise ShardingError(
                f"{kernel.name} computed {kernel.labels[i]} from a tensor that needs a gradient, "
                "which a compiled graph cannot know. Write to it under torch.no_grad(), or return "
                "it from both the function and fake=."
            )
    found = _sizes_of(outputs[:count])
    if found != (sized := kernel.due(tensors, sizes)):
        raise ShardingError(
            f"{kernel.name} returned {found}, but was compiled for {sized}. {_ADVICE}"
        )
    kernel.runs += 1
    return _unshared(outputs, tensors) + ([_ticket_for(graph)] if kernel.wanted else [])


@forward_op.register_fake
def _(
    key: str, tensors: list[torch.Tensor], seed: torch.Tensor | None, sizes: list[int]
) -> list[torch.Tensor]:
    kernel = kernels[key]
    if kernel.fake is None:
        sized = kernel.due(tensors, sizes)
    else:
        kernel.keep_form(results := kernel.call(kernel.fake, tensors))
        sized = _sizes_of(_tensors(results))
        kernel.buffers -= {i for i, t in enumerate(tensors) if id(t) in map(id, _tensors(results))}
    sized += _sizes_of([tensors[i] for i in kernel.written])
    outputs = [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in sized]
    return outputs + ([torch.empty((), dtype=torch.int64, device="cpu")] if kernel.wanted else [])


@torch.library.custom_op("dtensor_rules_wrap::backward", mutates_args=())
def backward_op(
    key: str,
    tensors: list[torch.Tensor],
    seed: torch.Tensor | None,
    ticket: torch.Tensor,
    gradients: list[torch.Tensor],
) -> list[torch.Tensor]:
    # The compiler may have merged two equal calls, and a graph that is not kept serves only one.
    graph = (_graphs.get if autograd.graph_is_kept() else _graphs.pop)(int(ticket), None)
    with autograd.recording_inside_an_op():
        if graph is None or not graph.starts_at(tensors):
            graph = _Graph(kernels[key], tensors)
            graph.end_at(kernels[key].outputs(graph.inputs(), seed))
        return _unshared(graph.differentiate(gradients), [*tensors, *gradients])


@backward_op.register_fake
def _(key: str, tensors: list[torch.Tensor], *_: Any) -> list[torch.Tensor]:
    return [tensors[i].new_empty(tensors[i].shape) for i in kernels[key].wanted]


class OpNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, key: str, sizes: list[int], seed: torch.Tensor | None, *tensors: torch.Tensor
    ) -> Any:
        *outputs, ticket = forward_op(key, list(tensors), seed, sizes)
        ctx.key = key
        ctx.save_for_backward(seed, ticket, *tensors)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        seed, ticket, *tensors = ctx.saved_tensors
        found = backward_op(ctx.key, tensors, seed, ticket, list(gradients))
        by_input = dict(zip(kernels[ctx.key].wanted, found, strict=True))
        return None, None, None, *map(by_input.get, range(len(tensors)))
