"""Autograd's private corners."""

import contextlib
from collections.abc import Iterator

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


@contextlib.contextmanager
def recording_inside_an_op() -> Iterator[None]:
    """The dispatcher switches autograd off for the kernels below it."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(keys, name), False))
        stack.enter_context(torch.enable_grad())
        yield
