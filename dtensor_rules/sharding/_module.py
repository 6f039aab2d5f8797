"""Gives a module's forward a rule. Its class, hooks and state dict stay as they are."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.compiler import is_dynamo_compiling

from dtensor_rules import _C
from dtensor_rules._compat import autograd, spmd
from dtensor_rules.sharding._module_kernel import ModuleKernel
from dtensor_rules.sharding._wrapped import Wrapped

_Module = TypeVar("_Module", bound=nn.Module)

# The modules that have been given a rule, under the names that `rules()` lists.
by_name: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()


class _Forward:
    """It runs inside the module's hooks, so after FSDP has gathered the parameters."""

    def __init__(self, wrapped: Wrapped) -> None:
        self.wrapped = wrapped
        kernel = wrapped.callee.kernel
        assert isinstance(kernel, ModuleKernel)
        self.kernel = kernel
        self._takes_parts = wrapped.callee.takes_parts

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.kernel.forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        held = self.kernel.held()
        if not self._takes_parts:
            if is_dynamo_compiling():
                from dtensor_rules.sharding._traced import has_dtensors

                distributed = has_dtensors([*args, *kwargs.values(), *held.values()])
            else:
                distributed = (
                    _C.hides_dtensor((args, kwargs, held))
                    or autograd.transforms_are_active()
                    or spmd.is_checking()
                )
            if not distributed:
                return self.kernel.call_forward(args, kwargs)
        return self.wrapped(*args, **{**kwargs, **held})


def wrapped_of(module: nn.Module) -> Wrapped | None:
    forward = vars(module).get("forward")
    return forward.wrapped if isinstance(forward, _Forward) else None


def install(module: _Module, wrapped: Wrapped) -> _Module:
    if wrapped_of(module) is None:
        name = f"{type(module).__module__}.{type(module).__qualname__}"
        names = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
        by_name[next(name for name in names if name not in by_name)] = module
    vars(module)["forward"] = _Forward(wrapped)
    return module
