"""Autograd's private corners."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


def in_autograd_function() -> bool:
    """Whether the forward of an autograd.Function is running, which no_grad does not imitate."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python frame that serves functorch."""
    apply: Callable[..., Any] = torch._C._FunctionBase.__dict__["apply"].__get__(None, function)
    return apply


@contextlib.contextmanager
def recording_inside_an_op() -> Iterator[None]:
    """The dispatcher switches autograd off for the kernels below it."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(keys, name), False))
        stack.enter_context(torch.enable_grad())
        yield
