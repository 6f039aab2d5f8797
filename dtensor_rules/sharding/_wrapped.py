"""A callable with its rule."""

import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from dtensor_rules._compat import backports, spmd
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules._errors import RuleError
from dtensor_rules._schema import is_op, resolve_op, suggest
from dtensor_rules.sharding import _signature, _typed
from dtensor_rules.sharding._callee import Collective
from dtensor_rules.sharding._function import FunctionCallee
from dtensor_rules.sharding._module_kernel import ModuleKernel
from dtensor_rules.sharding._op import require_random_clause
from dtensor_rules.sharding._rule import RuleLike
from dtensor_rules.sharding._signature import Signature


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


def kernel_and_signature(fn: Any) -> tuple[Callable[..., Any], Signature]:
    if isinstance(fn, type) and issubclass(fn, torch.autograd.Function):
        fn = fn.apply
    if isinstance(fn, torch.nn.Module):
        fn = ModuleKernel(fn)
    if isinstance(fn, ModuleKernel):
        return fn, fn.signature
    if is_op(fn):
        op = resolve_op(fn)
        return op, _signature.of_op(op)
    if not callable(fn):
        raise RuleError(f"wrap needs a function or an op, not {fn!r}. The rule comes second.")
    return fn, _signature.of_function(fn)


class Wrapped:
    """What `wrap` returns. Unlike a closure, it can be copied and pickled with its function."""

    def __init__(
        self,
        fn: Any,
        rule: RuleLike,
        collective: Collective | None,
        mutates: str | Iterable[str] | None,
        fake: Callable[..., Any] | None,
    ) -> None:
        kernel, signature = kernel_and_signature(fn)
        if fake is not None and not callable(fake):
            raise RuleError(
                f"{signature.name}: fake= is a {type(fake).__name__}. Pass a function that takes "
                "the same arguments, and returns empty tensors like the results."
            )
        names = None if mutates is None else _mutated_names(mutates, signature)
        callee = FunctionCallee(kernel, signature, rule, collective, names, fake)
        if isinstance(kernel, OpOverload):
            require_random_clause(kernel, signature, callee.source.given)
        self._serve(callee)

    def _serve(self, callee: FunctionCallee) -> None:
        backports.let_instances_hold(Wrapped)
        self.callee, kernel, signature = callee, callee.kernel, callee.signature
        self._takes_parts = callee.takes_parts
        self._call = callee.calls.entry(callee, kernel, None)
        self._token = callee.token
        fixed = None if callable(callee.source.given) else callee.source.for_call((), {})
        rewrites = fixed is None or fixed.rewritten or fixed.carried
        self._signature = signature if rewrites else None
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            if isinstance(text := getattr(kernel, name, None), str):
                setattr(self, name, text)
        self.__wrapped__ = kernel

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            # Dynamo runs this import, so that nobody else pays for importing Dynamo.
            from dtensor_rules.sharding._traced import call_traced

            return call_traced(
                self._token, self.__wrapped__, self._signature, self._takes_parts, args, kwargs
            )
        if spmd.has_function_mode() and spmd.is_checking():
            return _typed.call(self.callee, self._call, args, kwargs)
        return self._call(args, kwargs)

    def with_rule_of(self, wrapped: "Wrapped") -> "Wrapped":
        """What takes the place of this when its module is wrapped again."""
        return wrapped

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if is_dynamo_compiling():  # Dynamo cannot make a method
            return functools.partial(self, instance)
        return types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"wrap({self.callee.name}, {self.callee.source.given!r})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Where this has taken the function's name, as a decorator does, that name finds only this.
        name = vars(self).get("__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:
            return str(name)
        callee = self.callee
        fn = callee.name if isinstance(callee.kernel, OpOverload) else callee.kernel
        mutates = sorted(callee.facts.mutated) if callee.facts.declares_writes else None
        # As state, the function may be a method of an object that holds this one.
        state = fn, callee.source.given, callee.collective, mutates, callee.fake
        return object.__new__, (Wrapped,), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Wrapped.__init__(self, *state)
