"""Keeps the fused norms in place when transformers chooses hub kernels.

It does so in from_pretrained, and again at each change between train() and eval(). Each time it
sets or deletes the `forward` attribute of every norm, which is where fuse puts its own.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

_REPOSITORY = "_kernel_repo"  # where the kernels package notes what it put into a module
_FUSED = "_dtensor_rules_fused"
_stock_condition: Callable[[nn.Module], bool] | None = getattr(
    LlamaRMSNorm, "kernel_condition", None
)


def is_kernel(forward: Callable[..., Any]) -> bool:
    """Whether this bound method is a hub kernel."""
    return hasattr(getattr(forward, "__self__", None), _REPOSITORY)


def keep_out(module: nn.Module) -> None:
    vars(module).pop(_REPOSITORY, None)
    vars(module)[_FUSED] = True


def _takes_hub_kernel(module: nn.Module) -> bool:
    return _FUSED not in vars(module) and (_stock_condition is None or _stock_condition(module))


# The kernels package asks the class about each instance, and other instances get the old answer.
# Turning use_kernels off would not do: it is the outermost model's, which fuse may never see.
LlamaRMSNorm.kernel_condition = staticmethod(_takes_hub_kernel)  # type: ignore[attr-defined]
