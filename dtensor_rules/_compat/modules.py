"""What torch.nn.Module keeps to itself."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils._mode_utils import no_dispatch

Subclass = TypeVar("Subclass", bound=Tensor)


def call_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks of this module that run only if it is called."""
    tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return [hook for table in tables for hook in table.values()]


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own parameters and buffers. These take any tensor, as its attributes do not."""
    return module._parameters, module._buffers


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """All that getattr finds on the instance, its parameters, buffers and submodules included."""
    return module._modules | module._buffers | module._parameters | vars(module)


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def blank(cls: type[Subclass]) -> Subclass:
    """An empty tensor of this class, even where models are built under FakeTensorMode."""
    with no_dispatch():
        return cls()


def is_fsdp_unit(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def after_pre_hooks(module: nn.Module, x: Any) -> Any:
    """What the forward of `module(x)` would get."""
    args: Any = (x,)
    for key, hook in module._forward_pre_hooks.items():
        if key in module._forward_pre_hooks_with_kwargs:
            args, _ = hook(module, args, {}) or (args, {})
        elif (result := hook(module, args)) is not None:
            args = result if isinstance(result, tuple) else (result,)
    return args[0]


def _replicate(module: nn.Module) -> nn.Module:
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    for name, value in vars(module).items():
        if isinstance(value, partial) and len(value.args) == 1 and value.args[0] is module:
            vars(replica)[name] = rebound = partial(value.func, replica, **value.keywords)
            vars(rebound).update(vars(value))
    return replica


def rebind_in_replicas(module: nn.Module) -> None:
    """Makes attributes that are a `partial` of the module follow it into DataParallel's replicas.

    A replica starts as a shallow copy, so it would compute with the original's parameters.
    """
    vars(module)["_replicate_for_data_parallel"] = partial(_replicate, module)
