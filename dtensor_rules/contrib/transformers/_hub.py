"""Reads transformers' marks for hub kernels, and keeps those kernels out of fused modules.

transformers chooses them in from_pretrained, and again at each change between train() and eval().
Each time it sets or deletes the `forward` attribute of every marked module, which is where fuse
puts its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

PROOF = "_dtensor_rules_proof"  # the attribute that every fused module has
_REPOSITORY = "_kernel_repo"  # where the kernels package notes what it put into a module


def mark(value: object) -> str:
    """The name that `use_kernel_forward_from_hub` gave to a class or a function, if any."""
    return str(getattr(type(value), "kernel_layer_name", ""))


def is_marked_function(value: object) -> bool:
    """The mark turns a function into a module, whose class the kernels package makes."""
    scope = getattr(getattr(type(value), "forward", None), "__globals__", {})
    return bool(mark(value)) and scope.get("__name__", "").startswith("kernels.")


def is_kernel(forward: Callable[..., Any]) -> bool:
    """Whether this bound method is a hub kernel."""
    return hasattr(getattr(forward, "__self__", None), _REPOSITORY)


def _takes_kernel(condition: Callable[[nn.Module], bool] | None, module: nn.Module) -> bool:
    return PROOF not in vars(module) and (condition is None or condition(module))


def keep_out_of(cls: Any) -> None:
    """The kernels package asks the class about each instance. Others get the old answer.

    Turning use_kernels off would not do: it is the outermost model's, which fuse may never see.
    """
    condition = getattr(cls, "kernel_condition", None)
    if hasattr(cls, "kernel_layer_name") and getattr(condition, "func", None) is not _takes_kernel:
        cls.kernel_condition = staticmethod(partial(_takes_kernel, condition))


def keep_out(module: nn.Module) -> None:
    vars(module).pop(_REPOSITORY, None)
    keep_out_of(type(module))
