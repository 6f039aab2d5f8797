"""Autograd for a kernel that has none of its own where it now runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dtensor_rules import _C
from dtensor_rules._compat.dispatcher import (
    Kernel,
    TorchDispatchMode,
    autograd_on,
    pytree,
    shares_memory,
)
from dtensor_rules.doctor._calls import Call, is_differentiable, tensors_in

Gradients = Sequence[torch.Tensor | None]
# (call, a gradient for each tensor result, which tensor arguments need one, the results if they
# were kept) -> a gradient for each tensor argument.
Backward = Callable[[Call, Gradients, Sequence[bool], Any], Gradients]


class _Tree:
    """A nested value with its tensors taken out, since a node must not hold them itself."""

    _HOLE = object()

    def __init__(self, value: Any) -> None:
        leaves, self._spec = pytree.tree_flatten(value)
        self._leaves = [self._HOLE if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def fill(self, tensors: Sequence[Any]) -> Any:
        supply = iter(tensors)
        leaves = [next(supply) if leaf is self._HOLE else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._spec)


def with_backward(
    call: Call,
    forward: Callable[[Call], Any],
    backward: Backward,
    *,
    keep_results: bool = False,
    needs_values: bool = True,
) -> Any:
    """Runs `forward` as one autograd node. Without `needs_values`, arguments may change later."""
    node = _Node(call, forward, backward, keep_results, needs_values)
    tensors = KernelCall.apply(node, *call.tensors)
    return node.results.fill(tensors)


class _Node:
    results: _Tree

    def __init__(
        self,
        call: Call,
        forward: Callable[[Call], Any],
        backward: Backward,
        keep_results: bool,
        needs_values: bool,
    ) -> None:
        self.schema, self.arguments = call.schema, _Tree(call.values)
        self.forward, self.backward = forward, backward
        self.keep_results, self.needs_values = keep_results, needs_values
        self.device = call.device.type
        self.autocast = None
        if torch.amp.is_autocast_available(self.device) and torch.is_autocast_enabled(self.device):
            self.autocast = torch.get_autocast_dtype(self.device)

    def call(self, tensors: Sequence[torch.Tensor]) -> Call:
        return Call(self.schema, self.arguments.fill(tensors))


class KernelCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: _Node, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = node.forward(node.call(tensors))
        node.results, outputs = _Tree(results), tensors_in(results)
        saved = tensors if node.needs_values else [tensor.data for tensor in tensors]
        ctx.save_for_backward(*saved, *(outputs if node.keep_results else ()))
        ctx.set_materialize_grads(False)
        ctx.node = node
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        node, needed, saved = ctx.node, ctx.needs_input_grad[1:], ctx.saved_tensors
        if all(grad is None for grad in grads):
            return (None,) * (len(needed) + 1)
        results = node.results.fill(saved[len(needed) :]) if node.keep_results else None
        inputs = (node.call(saved[: len(needed)]), grads, needed, results)
        if node.autocast is None:
            return None, *node.backward(*inputs)
        with torch.autocast(node.device, node.autocast):
            return None, *node.backward(*inputs)


def recompute_gradients(
    kernel: Kernel,
    call: Call,
    grads: Gradients,
    needed: Sequence[bool],
    *,
    written: Sequence[int],
    advice: str,
    check_randomness: bool = True,
) -> list[torch.Tensor | None]:
    """Runs `kernel` again with autograd on, and differentiates that. With grad on, so is this."""
    again = torch.is_grad_enabled()
    with autograd_on():
        # An alias for each, or a tensor that is passed twice would get both gradients twice.
        inputs = [
            torch.ops.aten.alias(tensor)
            if again and tensor.requires_grad
            else tensor.detach().requires_grad_(need)
            for tensor, need in zip(call.tensors, needed, strict=True)
        ]
        before = _C.generator_mark(call.device) if check_randomness else None
        outputs = tensors_in(call.with_tensors(inputs).map(torch.clone, written).run(kernel))
        if check_randomness and _C.generator_mark(call.device) != before:
            raise RuntimeError(
                f"{call.schema.name} draws random numbers, so running it again in backward would "
                f"give the gradient of another result. {advice}"
            )
        pairs = [
            (output, grad.to(output.dtype))
            for output, grad in zip(outputs, grads, strict=True)
            if grad is not None and output.requires_grad
        ]
        wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
        found: Gradients = [None] * len(wanted)
        if pairs:
            roots, seeds = zip(*pairs, strict=True)
            found = torch.autograd.grad(roots, wanted, seeds, create_graph=again, allow_unused=True)
    supply = iter(found)
    return [next(supply) if need else None for need in needed]


def own_nodes(results: Any, earlier: Sequence[Any] = ()) -> list[Any]:
    """The autograd functions, other than aten's, between the nodes `earlier` and the results."""
    seen = set(earlier)
    nodes, found = [result.grad_fn for result in tensors_in(results)], []
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name():
            found.append(node)
        nodes += [parent for parent, _ in node.next_functions]
    return found


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Equality for which NaN equals itself."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.layout != torch.strided:
        return same_bits(a.to_dense(), b.to_dense())
    dense = (t.detach().resolve_conj().resolve_neg().contiguous().view(-1) for t in (a, b))
    return torch.equal(*(t.as_strided(t.shape, (1,)).view(torch.uint8) for t in dense))


class PointerWrites(TorchDispatchMode):
    """Notices floating-point values that are written through a pointer, unseen by autograd."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._found = False
        self._known: list[tuple[torch.Tensor, torch.Tensor]] = []  # and its values as last seen

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = tensors_in((args, kwargs))
        touched = [pair for pair in self._known if any(shares_memory(pair[0], t) for t in inputs)]
        self._found = self._found or not all(same_bits(*pair) for pair in touched)
        results = func(*args, **(kwargs or {}))
        for tensor, values in touched:
            values.resize_as_(tensor).copy_(tensor)
        for result in filter(is_differentiable, tensors_in(results)):
            if result.layout == torch.strided and not any(shares_memory(result, t) for t in inputs):
                if "empty" in func.name():  # it may hold the very values that the kernel writes
                    result.fill_(torch.nan)
                self._known.append((result.detach(), result.clone()))
        return results

    def found(self) -> bool:
        return self._found or not all(same_bits(*pair) for pair in self._known)


def loses_gradients(kernel: Kernel, call: Call) -> tuple[Any, bool]:
    """Runs a call that needs gradients. Returns its results, and whether autograd missed a step."""
    before = [tensor.grad_fn for tensor in call.tensors]
    with PointerWrites() as writes:
        results = call.run(kernel)
    if own_nodes(results, before):
        return results, False
    wanted = list(filter(is_differentiable, tensors_in(results)))
    if not wanted:
        return results, False
    return results, writes.found() or not any(result.requires_grad for result in wanted)


def refusing_backward(results: Any, call: Call, message: str) -> Any:
    """The same results, but differentiating through them raises `message`."""
    arguments = call.tensors

    def refuse(*_: object) -> Gradients:
        raise RuntimeError(message)

    def is_new(result: Any) -> bool:
        return (
            isinstance(result, torch.Tensor)
            and is_differentiable(result)
            and not any(result is argument for argument in arguments)
        )

    leaves, spec = pytree.tree_flatten(results)
    new = [leaf.detach() for leaf in leaves if is_new(leaf)]
    if not new:
        return results
    # Popping leaves the node with no reference to its own results.
    box = [new]
    supply = iter(with_backward(call, lambda _: box.pop(), refuse, needs_values=False))
    return pytree.tree_unflatten([next(supply) if is_new(leaf) else leaf for leaf in leaves], spec)
