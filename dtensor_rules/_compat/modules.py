"""What torch.nn.Module keeps to itself."""

from collections.abc import Callable
from typing import Any

from torch import nn


def call_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks of this module that run only if it is called."""
    tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return [hook for table in tables for hook in table.values()]
