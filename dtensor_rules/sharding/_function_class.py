"""Gives a rule to an `autograd.Function` class, so that its call sites need no edit."""

import sys
import types
from typing import Any, cast

import torch

from dtensor_rules import _C
from dtensor_rules._compat import autograd, spmd
from dtensor_rules._compat.tracing import never_compiled
from dtensor_rules.sharding import _transforms
from dtensor_rules.sharding._wrapped import Wrapped

FunctionClass = type[torch.autograd.Function]

# The attribute in which a class holds what runs its calls on DTensors. Dynamo guards on it.
_WRAPPED = "_dtensor_rules_wrapped"
_METHODS = (types.MethodType, types.BuiltinMethodType)


def class_of(subject: object) -> FunctionClass | None:
    """The Function class that `subject` is, or is the `apply` of."""
    if isinstance(subject, _METHODS) and subject.__name__ == "apply":
        subject = subject.__self__
    is_class = isinstance(subject, type) and issubclass(subject, torch.autograd.Function)
    return cast(FunctionClass, subject) if is_class else None


def wrapped_of_class(cls: FunctionClass) -> Wrapped | None:
    """A subclass may compute anything, so it inherits no rule."""
    found: Wrapped | None = vars(cls).get(_WRAPPED)
    return found


def _types_itself(cls: FunctionClass) -> bool:
    return hasattr(cls, "spmd_typecheck") or hasattr(cls, "typecheck_forward")


def _override_apply(owner: Any) -> None:
    own = vars(owner).get("apply")

    @never_compiled
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is owner and (
            _C.hides_dtensor((args, kwargs))
            or (autograd.transforms_are_active() and _transforms.meet_dtensors("", args, kwargs))
            or (spmd.has_function_mode() and spmd.is_checking() and not _types_itself(cls))
        ):
            return getattr(cls, _WRAPPED)(*args, **kwargs)
        earlier = super(owner, cls).apply if own is None else own.__get__(None, cls)
        return earlier(*args, **kwargs)

    owner.apply = classmethod(apply)


def _rebind_aliases(cls: FunctionClass) -> None:
    """Libraries often export `my_op = MyFunction.apply`, which is bound to the earlier method."""
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is types.ModuleType else {}
        for name, value in list(names.items()):
            if type(value) in _METHODS and value.__self__ is cls and value.__name__ == "apply":
                names[name] = cls.apply


def route(cls: FunctionClass, wrapped: Wrapped) -> None:
    """Sends the calls of `cls.apply` that have DTensors to `wrapped`."""
    from dtensor_rules._compat import dynamo

    dynamo.route_functions(_WRAPPED)
    if _WRAPPED not in vars(cls):
        _override_apply(cls)
        _rebind_aliases(cls)
    setattr(cls, _WRAPPED, wrapped)
