"""Puts a function that Dynamo cannot trace into a graph, as one op.

The rule gives the sizes of factors. A trial on made-up tensors gives the rest: dtypes, the sizes of
`_`, and what is written to. The backward op runs the function again and differentiates that, since
nothing that a kernel saves would survive Inductor's reuse of buffers.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

from dtensor_rules import _C
from dtensor_rules._compat import autograd, symbols
from dtensor_rules._compat.tracing import tree_leaves
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _observers, _operands, _probe
from dtensor_rules.sharding._function import FunctionCallee
from dtensor_rules.sharding._function_results import map_results
from dtensor_rules.sharding._operands import Args, Kwargs, Seat

_ADVICE = "Make it a torch.library.custom_op with a fake kernel, or compile without fullgraph=True."


@dataclass
class _Call:
    """A call with all but its tensors filled in, and what the trial showed."""

    name: str
    function: Callable[..., Any]
    seats: Sequence[Seat]
    args: Args
    kwargs: Kwargs
    autocast: tuple[str, torch.dtype] | None
    written: list[int] = field(default_factory=list)
    results: Any = None  # as the function returns them, on the meta device

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        args, kwargs = _operands.replace(self.seats, tensors, self.args, self.kwargs)
        with torch.autocast(*self.autocast) if self.autocast else contextlib.nullcontext():
            return self.function(*args, **kwargs)

    def outputs(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The results, then the new values of what it writes to. `tensors` stay as they are."""
        own = [t.clone() if i in self.written else t for i, t in enumerate(tensors)]
        return _tensors(self.run(own)) + [own[i] for i in self.written]


_calls: dict[str, _Call] = {}


def _tensors(results: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]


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


def _shapes(call: _Call, sizes: Sequence[int]) -> Iterator[tuple[list[int], torch.dtype]]:
    rest = iter(sizes)
    for result in _tensors(call.results):
        yield [next(rest) for _ in result.shape], result.dtype


@torch.library.custom_op("dtensor_rules_wrap::forward", mutates_args=())
def _forward(key: str, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    call = _calls[key]
    outputs = call.outputs(tensors)
    found = [(list(t.shape), t.dtype) for t in outputs[: len(outputs) - len(call.written)]]
    if found != (due := list(_shapes(call, sizes))):
        raise ShardingError(f"{call.name} returned {found}, but was compiled for {due}. {_ADVICE}")
    return _unshared(outputs, tensors)


@_forward.register_fake
def _(key: str, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    call = _calls[key]
    results = [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in _shapes(call, sizes)]
    return results + [tensors[i].new_empty(tensors[i].shape) for i in call.written]


@torch.library.custom_op("dtensor_rules_wrap::backward", mutates_args=())
def _backward(
    key: str, tensors: list[torch.Tensor], gradients: list[torch.Tensor], wanted: list[int]
) -> list[torch.Tensor]:
    with autograd.recording_inside_an_op():
        leaves = [t.detach().requires_grad_(i in wanted) for i, t in enumerate(tensors)]
        pairs = zip(_calls[key].outputs(leaves), gradients, strict=True)
        outputs, seeds = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        inputs = [leaves[i] for i in wanted]
        found = torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)
    return _unshared(found, [*tensors, *gradients])


@_backward.register_fake
def _(
    key: str, tensors: list[torch.Tensor], gradients: list[torch.Tensor], wanted: list[int]
) -> list[torch.Tensor]:
    return [tensors[i].new_empty(tensors[i].shape) for i in wanted]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: str, sizes: list[int], *tensors: torch.Tensor) -> Any:
        ctx.key = key
        ctx.save_for_backward(*tensors)
        return tuple(_forward(key, list(tensors), sizes))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        tensors = list(ctx.saved_tensors)
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        found = dict(zip(wanted, _backward(ctx.key, tensors, list(gradients), wanted), strict=True))
        return None, None, *map(found.get, range(len(tensors)))


def _try_out(call: _Call, route: Any, facts: Sequence[Any]) -> None:
    generator = torch.Generator().manual_seed(0)
    tensors = []
    for shape, dtype, device, needs_grad in facts:
        # Zero is a valid index, and other floats make a write show.
        values = torch.rand(shape, generator=generator) + 0.5
        values = values if dtype.is_floating_point or dtype.is_complex else values * 0
        tensors.append(values.to(device, dtype).requires_grad_(needs_grad).clone())
    snapshot = _probe.Snapshot(tensors)
    state = _probe.random_state(tensors[0].device)
    results = call.run(tensors)
    if _probe.random_state(tensors[0].device) != state:
        raise ShardingError(f"{call.name} draws random numbers, so it cannot run twice. {_ADVICE}")

    def to_meta(value: Any, *_: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty_like(value, device="meta").requires_grad_(value.requires_grad)
        if value is not None:
            raise ShardingError(f"{call.name} returned a {type(value).__name__}. {_ADVICE}")
        return None

    call.results = map_results(route, results, to_meta)
    returns_nothing = not route.rule.combines
    call.written = [
        i
        for i, operand in enumerate(route.operands)
        if operand.mutated or snapshot.differs(i) or (returns_nothing and not facts[i][3])
    ]


def _key_of_call(
    token: str, function: Callable[..., Any], route: Any, shards: Any, args: Args, kwargs: Kwargs
) -> str:
    blanks: list[Any] = [None] * len(shards)
    args, kwargs = symbols.pinned(route.local_arguments(blanks, args, kwargs))
    device = shards[0].device.type
    enabled = torch.is_autocast_enabled(device)
    autocast = (device, torch.get_autocast_dtype(device)) if enabled else None
    facts = [
        (tuple(map(symbols.example, shard.shape)), shard.dtype, shard.device, shard.requires_grad)
        for shard in shards
    ]
    key = repr((token, args, kwargs, autocast, facts))
    if key not in _calls:
        call = _Call(route.name, function, route.seats, args, kwargs, autocast)
        with ThreadPoolExecutor(1) as outside_the_trace:
            outside_the_trace.submit(_try_out, call, route, facts).result()
        _calls[key] = call
    return key


def _sizes(call: _Call, route: Any, shards: Sequence[torch.Tensor]) -> list[int]:
    """Sizes of factors stay symbolic. The trial holds only for these values of all others."""
    ranks, plan = route.ranks, route.plan
    factors = [share.size for share in plan.shares(ranks.coordinate)]
    symbols.pin_all_but([size for shard in shards for size in shard.shape], factors)
    sizes: list[int] = []

    def visit(value: Any, index: int | None, element: int) -> None:
        if value is None:
            return
        planned: Sequence[int] = value.shape
        if index is not None:
            place = plan.result(index, element, None, ranks.coordinate)
            local = _C.local_shape(place.shape, place.layout, ranks.shape, ranks.coordinate)
            planned = local if len(local) == value.ndim else planned
        for size, tried in zip(planned, value.shape, strict=True):
            if symbols.example(size) != tried:  # a `_` is part of it
                symbols.pinned(size)
                size = tried
            sizes.append(size)

    map_results(route, call.results, visit)
    return sizes


def call_as_op(token: str, callee: FunctionCallee, args: Args, kwargs: Kwargs) -> Any:
    route: Any = callee.route(args, kwargs)
    _observers.announce_call(route)
    tensors = route.tensors(args, kwargs)
    shards = callee.enter(route, tensors)
    key = _key_of_call(token, callee.kernel, route, shards, args, kwargs)
    call = _calls[key]
    undeclared = {route.operands[i].name for i in call.written} - callee.mutated
    if undeclared and route.rule.combines:
        callee.mutated.update(undeclared)
        callee.calls.clear()
        return call_as_op(token, callee, args, kwargs)
    # The function gets the old values again in backward, so the node must not see the write.
    inputs = [shard.clone() if i in call.written else shard for i, shard in enumerate(shards)]
    outputs = list(_Node.apply(key, _sizes(call, route, shards), *inputs))

    def fill(value: Any, *_: Any) -> Any:
        if value is None:
            return None
        return outputs.pop(0) if value.requires_grad else outputs.pop(0).detach()

    results = map_results(route, call.results, fill)
    for i, new in zip(call.written, outputs, strict=True):
        shards[i].copy_(new if shards[i].requires_grad else new.detach())
    return callee.leave(route, tensors, shards, results, call.written)
