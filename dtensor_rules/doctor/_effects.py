"""Keeps ops that exist for their side effects in traced graphs."""

import inspect
import itertools
import re
from collections.abc import Callable
from typing import Any

import torch

from dtensor_rules._compat import dispatcher
from dtensor_rules._compat.dispatcher import CATCH_ALL, OpOverload
from dtensor_rules._schema import is_op, resolve_op
from dtensor_rules.doctor import _rules
from dtensor_rules.doctor._repair import is_repaired, repair

_NAMESPACE = "dtensor_rules_effects"
_done: set[OpOverload] = set()


def _as_op(function: Callable[..., Any]) -> torch.library.CustomOpDef:
    if not inspect.isfunction(function):
        raise TypeError(
            f"register_effect takes an op or a plain Python function, not {function!r}."
        )
    base = re.sub(r"\W+", "_", f"{function.__module__}.{function.__qualname__}", flags=re.ASCII)
    # A name that is taken stays with its op, which compiled graphs may still call.
    names = (f"{_NAMESPACE}::{base.strip('_')}{f'_{i}' if i else ''}" for i in itertools.count())
    taken = set(dispatcher.op_names())
    name = next(name for name in names if name not in taken)
    try:
        return torch.library.custom_op(name, function, mutates_args=())
    except ValueError as error:
        raise TypeError(
            f"register_effect: {function.__name__} needs an annotation on each parameter, and "
            f"'-> None', to become an op. {error}"
        ) from None


def register_effect(op: Any) -> Any:
    """Keeps calls to `op` in `make_fx`, export and `torch.compile` graphs, in their order.

    A plain Python function with annotations becomes an op, so this also works as a decorator.
    Returns what to call. Without a sharding rule, the op gets DTensor arguments whole.
    """
    if not is_op(op):
        op = _as_op(op)
    overload = resolve_op(op)
    schema = dispatcher.schema_of(overload)
    if any(value.alias_info is not None for value in (*schema.arguments, *schema.returns)):
        raise ValueError(
            f"register_effect: {schema} writes to an argument or returns a view, and torch cannot "
            "order such an op. It stays in a graph whenever the tensor is used; move any other "
            "effect into an op of its own."
        )
    if overload not in _done:
        additions = dispatcher.Additions(overload.namespace)
        additions.keep_in_graphs(overload)
        additions.order_in_graphs(overload)
        if dispatcher.has_kernel(overload, CATCH_ALL):
            if not is_repaired(overload):
                repair(overload)
        elif not schema.returns and not dispatcher.has_fake_kernel(overload):
            additions.fake(overload, lambda *args, **kwargs: None, "register_effect")
        _rules.replicate_by_default(overload)
        _rules.op_changed(overload)
        _done.add(overload)
    return overload if isinstance(op, str) else op
