"""A wrapped function under `torch.func`, which hides DTensors in tensors of its own.

An `autograd.Function` gets them unwrapped. The one here makes the ordinary call, and keeps its
graph for backward.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor

from dtensor_rules._compat import autograd
from dtensor_rules._compat.dispatcher import pytree
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _operands
from dtensor_rules.sharding._callee import Callee
from dtensor_rules.sharding._operands import Args, Kwargs


def _refuse(name: str, what: str) -> ShardingError:
    return ShardingError(
        f"{name}: {what} is not possible with DTensors. Apply it inside the wrapped function, "
        "or use torch.autograd.grad."
    )


def meet_dtensors(name: str, args: Args, kwargs: Kwargs) -> bool:
    """Whether a transform is active around a call that has DTensors."""
    tensors = [tensor for *_, tensor in _operands.find(args, kwargs, torch.Tensor)]
    if autograd.transforms_are_active():
        return any(isinstance(autograd.untransformed(tensor), DTensor) for tensor in tensors)
    if autograd.in_dual_level() and any(isinstance(tensor, DTensor) for tensor in tensors):
        tangents = (forward_ad.unpack_dual(tensor).tangent for tensor in tensors)
        if any(tangent is not None for tangent in tangents):
            raise _refuse(name, "forward-mode differentiation")
    return False


class _Unwrapped(torch.autograd.Function):
    """`run` gives tensors, and a function of their gradients that gives those of its inputs."""

    @staticmethod
    def forward(name: str, run: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        *results, pull_back = run(*tensors)
        return *(result.detach() for result in results), pull_back

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.name, ctx.pull_back = inputs[0], output[-1]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if ctx.pull_back is None:
            raise _refuse(ctx.name, "a second derivative by torch.func")
        # The inputs go along, so that a second derivative finds this node and is refused.
        inputs = ctx.saved_tensors
        found = iter(_Unwrapped.apply(ctx.name, ctx.pull_back, *gradients[:-1], *inputs))
        return None, None, *(next(found) if _is_inexact(t) else None for t in inputs)

    @staticmethod
    def vmap(info: Any, in_dims: Any, name: str, *_: Any) -> Any:
        raise _refuse(name, "torch.func.vmap")

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        raise _refuse(ctx.name, "forward-mode differentiation")


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def call(callee: Callee, args: Args, kwargs: Kwargs) -> Any:
    if callee.facts.mutated:
        raise _refuse(callee.name, "torch.func on a function that writes to its arguments")
    positions, _, tensors = zip(*_operands.find(args, kwargs, torch.Tensor), strict=True)
    returned: list[Any] = []

    def run(*given: torch.Tensor) -> Any:
        with torch.enable_grad():
            leaves = [t.detach().requires_grad_(_is_inexact(t)) for t in given]
            local_args, local_kwargs = _operands.replace(positions, leaves, args, kwargs)
            returned.append(callee(*local_args, **local_kwargs))
        results = [leaf for leaf in pytree.tree_leaves(returned) if torch.is_tensor(leaf)]

        def pull_back(*seeds: torch.Tensor) -> Any:
            live = [i for i, result in enumerate(results) if result.requires_grad]
            found = torch.autograd.grad(
                [results[i] for i in live],
                [leaf for leaf in leaves if leaf.requires_grad],
                [seeds[i] for i in live],
                retain_graph=True,
                materialize_grads=True,
            )
            return *found, None

        return *results, pull_back

    made = iter(_Unwrapped.apply(callee.name, run, *tensors))
    return pytree.tree_map_only(torch.Tensor, lambda _: next(made), returned[0])
