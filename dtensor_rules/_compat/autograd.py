"""Autograd's private corners."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import _functorch


def transforms_are_active() -> bool:
    return torch._C._are_functorch_transforms_active()


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def in_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def graph_is_kept() -> bool:
    """Whether the backward pass that is running has `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def current_node() -> Any:
    """The node whose backward this thread is running, or None."""
    return torch._C._current_autograd_node()


def next_node_number() -> int:
    """Each thread numbers the nodes that it makes."""
    return int(torch.autograd._get_sequence_nr())


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


@contextlib.contextmanager
def recording_inside_an_op() -> Iterator[None]:
    """The dispatcher switches autograd off for the kernels below it."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(keys, name), False))
        stack.enter_context(torch.enable_grad())
        # Without it, `shard` would take its collectives to be inside the user's own Function.
        stack.enter_context(torch.autograd.forward_ad._set_fwd_grad_enabled(True))
        yield
