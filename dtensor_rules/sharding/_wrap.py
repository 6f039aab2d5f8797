"""Gives a rule to any callable."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from dtensor_rules._errors import RuleError
from dtensor_rules._schema import is_op, resolve_op, suggest
from dtensor_rules.sharding import _signature
from dtensor_rules.sharding._callee import Collective
from dtensor_rules.sharding._function import FunctionCallee
from dtensor_rules.sharding._op import refuse_random
from dtensor_rules.sharding._rule import RuleLike
from dtensor_rules.sharding._signature import Signature

_tokens = itertools.count()
# A compiled graph can hold text, but no Python object.
by_token: weakref.WeakValueDictionary[str, FunctionCallee] = weakref.WeakValueDictionary()
_wrapped: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def _mutated_names(mutates: str | Iterable[str], signature: Signature) -> list[str]:
    names = []
    for name in [mutates] if isinstance(mutates, str) else mutates:
        parameter = signature.find(name) if isinstance(name, str) else None
        if parameter is None:
            raise RuleError(
                f"{signature.name}: mutates names {name!r}, but there is no such argument. "
                f"{suggest(str(name), signature.parameters)}"
                f"The arguments are ({', '.join(signature.parameters)}), or _0, _1, ... in order."
            )
        names.append(parameter.name)
    return names


def make_callee(
    fn: Any, rule: RuleLike, collective: Collective | None, mutates: str | Iterable[str] | None
) -> FunctionCallee:
    if isinstance(fn, type) and issubclass(fn, torch.autograd.Function):
        fn = fn.apply
    if is_op(fn):
        op = resolve_op(fn)
        fn, signature = op, _signature.of_op(op)
        refuse_random(op, signature)
        # A schema that was inferred from a C++ signature declares no mutation, true or not.
        if mutates is None and any(p.mutated for p in signature.parameters.values()):
            mutates = ()
    elif callable(fn):
        signature = _signature.of_function(fn)
    else:
        raise RuleError(f"wrap needs a function or an op, not {fn!r}. The rule comes second.")
    names = None if mutates is None else _mutated_names(mutates, signature)
    return FunctionCallee(fn, signature, rule, collective, names)


def wrap(
    fn: Callable[..., Any] | str,
    rule: RuleLike,
    *,
    collective: Collective | None = None,
    mutates: str | Iterable[str] | None = None,
) -> Callable[..., Any]:
    """Returns ``fn`` made fit for DTensors. Their gradients' placements follow from ``rule``.

    ``fn`` gets shards. A call without DTensors passes straight through. ``mutates`` names the
    arguments that ``fn`` writes to; without it, the first calls are watched to find them.
    """
    callee = make_callee(fn, rule, collective, mutates)
    token = f"{callee.name}#{next(_tokens)}"
    by_token[token] = callee
    kernel, call = callee.kernel, callee.calls.call
    is_compiling = torch.compiler.is_dynamo_compiling
    rewrites = callable(rule) or bool(callee.source.for_call((), {}).rewritten)
    signature = callee.signature if rewrites else None

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            # Dynamo runs this import, so that nobody else pays for importing Dynamo.
            from dtensor_rules.sharding._traced import call_traced

            return call_traced(token, kernel, signature, args, kwargs)
        return call(callee, kernel, args, kwargs)

    # Dynamo keeps its graphs, and counts recompilations, by code object.
    wrapped.__code__ = wrapped.__code__.replace()
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        if isinstance(text := getattr(kernel, name, None), str):
            setattr(wrapped, name, text)
    functools.update_wrapper(wrapped, kernel, assigned=(), updated=())
    _wrapped[wrapped] = token
    return wrapped


def callee_of_wrapped(value: object) -> FunctionCallee | None:
    token = _wrapped.get(value) if isinstance(value, type(wrap)) else None
    return None if token is None else by_token[token]
