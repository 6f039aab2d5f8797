"""What torch.nn.Module keeps to itself."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._mode_utils import no_dispatch

Subclass = TypeVar("Subclass", bound=Tensor)


def call_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that run only if this module is called.

    torch's own global hooks are left out: they count and trace, and must not change what they see.
    """
    own = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    shared = (
        torch_module._global_forward_pre_hooks,
        torch_module._global_forward_hooks,
        torch_module._global_backward_pre_hooks,
        torch_module._global_backward_hooks,
    )
    return [hook for table in own for hook in table.values()] + [
        hook
        for table in shared
        for hook in table.values()
        if not (getattr(hook, "__module__", "") or "").startswith("torch.")
    ]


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


_Unbound = dict[str, tuple[Callable[..., Any], dict[str, Any], dict[str, Any]]]


def _unbound(module: nn.Module) -> _Unbound:
    """The attributes that are a `partial` of the module, without the module."""
    return {
        name: (value.func, value.keywords, vars(value))
        for name, value in vars(module).items()
        if isinstance(value, partial) and len(value.args) == 1 and value.args[0] is module
    }


def _bind(module: nn.Module, attributes: _Unbound) -> nn.Module:
    for name, (function, keywords, own) in attributes.items():
        vars(module)[name] = bound = partial(function, module, **keywords)
        vars(bound).update(own)
    return module


def _replicate(module: nn.Module) -> nn.Module:
    return _bind(type(module)._replicate_for_data_parallel(module), _unbound(module))


def _rebuild(make: Callable[..., nn.Module], args: Any, attributes: _Unbound) -> nn.Module:
    return _bind(make(*args), attributes)


def _reduce(module: nn.Module, protocol: int) -> Any:
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    if len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    make, args, state, *rest = reduced
    # Those of other libraries may refer to the module in more ways.
    ours = {
        name: parts
        for name, parts in _unbound(module).items()
        if getattr(parts[0], "__module__", "").startswith("dtensor_rules.")
    }
    state = {name: value for name, value in state.items() if name not in ours}
    return _rebuild, (make, args, ours), state, *rest


def rebind_in_copies(module: nn.Module) -> None:
    """Makes attributes that are a `partial` of the module follow it into shallow copies.

    Those of `copy.copy` and DataParallel would compute with the original's parameters.
    """
    vars(module)["_replicate_for_data_parallel"] = partial(_replicate, module)
    vars(module)["__reduce_ex__"] = partial(_reduce, module)
