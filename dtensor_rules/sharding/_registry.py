"""Which op has which rule."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dtensor_rules import _C
from dtensor_rules._compat import operators
from dtensor_rules._compat.tracing import hidden_from_dynamo
from dtensor_rules._errors import RuleError
from dtensor_rules._schema import is_op, own_op_or, resolve_op
from dtensor_rules.sharding import _compile_cache, _strategy
from dtensor_rules.sharding._callee import Callee, Collective
from dtensor_rules.sharding._explanation import Explanation
from dtensor_rules.sharding._function_class import FunctionClass, class_of, route
from dtensor_rules.sharding._op import OpCallee, OpOnShards
from dtensor_rules.sharding._operands import Args, Kwargs
from dtensor_rules.sharding._rule import Rule, RuleFunction, RuleLike
from dtensor_rules.sharding._wrap import Wrapped, callee_of_wrapped


class _Registered(OpCallee):
    """C++ asks `needs_shards` ahead of autograd, about calls that need gradients."""

    @hidden_from_dynamo
    def needs_shards(self, args: Args, kwargs: Kwargs) -> bool:
        return self.source.for_call(args, kwargs).is_positional

    @functools.cached_property
    def on_shards(self) -> OpOnShards:
        return OpOnShards(self)

    @hidden_from_dynamo
    def run_on_shards(self, args: Args, kwargs: Kwargs) -> Any:
        if resolve_op(self.name) is not self.op:
            register(self.name, self.source.given, collective=self.collective)
        return _callees[self.name].on_shards(*args, **kwargs)

    def run_redefined(self, args: Args, kwargs: Kwargs | None) -> Any:
        """The rule passes on to an op that was defined again, as happens in a notebook."""
        if resolve_op(self.name) is not self.op:
            register(self.name, self.source.given, collective=self.collective)
        return _callees[self.name](*args, **(kwargs or {}))


_callees: dict[str, _Registered] = {}


def register(
    op: object,
    rule: RuleLike,
    *,
    collective: Collective | None = None,
    mutates: str | Iterable[str] | None = None,
    fake: Callable[..., Any] | None = None,
) -> None:
    """Gives an op or an ``autograd.Function`` class a sharding rule, in place of any that it had.

    ``rule`` is text, a ``Rule``, or a function of some of the op's arguments that returns one.
    ``collective(shard, *local_args)`` runs in place of the op where a factor in the rule's
    ``collective`` clause is split. ``mutates`` and ``fake`` are for a class, and as in ``wrap``.
    """
    if (cls := class_of(op)) is not None:
        register_class(cls, Wrapped(cls, rule, collective, mutates, fake))
        return
    overload = resolve_op(op)
    if mutates is not None or fake is not None:
        raise RuleError(
            f"{overload.name()}: mutates= and fake= are for autograd.Function classes. An op "
            "declares its writes in its schema, and has torch.library.register_fake."
        )
    if operators.runs_before_subclasses(overload):
        raise RuleError(
            f"{overload.name()} has only a catch-all kernel (CompositeImplicitAutograd). That runs "
            "before DTensor sees the call, so the rule would never be used. Register the kernel "
            f"for CPU and CUDA instead, or call dtensor_rules.repair({overload.name()!r}) first. "
            "If the kernel only calls other ops, it needs no rule."
        )
    callee = _Registered(overload, rule, collective)
    entry = callee.calls.entry(callee, callee.kernel, overload)
    operators.set_dtensor_entry(overload, entry)
    may_need_shards = callable(rule) or callee.needs_shards((), {})
    _C.hook_op(callee.name, callee if may_need_shards else None)
    _strategy.publish(callee)
    _callees[callee.name] = callee
    _compile_cache.note_rule(callee.name, callee.source.given)


def register_class(cls: FunctionClass, wrapped: Wrapped) -> None:
    """`wrapped` takes the arguments of `cls.apply`, and runs its calls on DTensors."""
    route(cls, wrapped)
    _compile_cache.note_rule(f"{cls.__module__}.{cls.__qualname__}", wrapped.callee.source.given)


class _Rules(Mapping[Any, Rule | RuleFunction]):
    def __getitem__(self, op: object) -> Rule | RuleFunction:
        try:
            name = op if isinstance(op, str) and op in _callees else resolve_op(op).name()
            return _callees[name].source.given
        except (RuleError, KeyError):
            raise KeyError(op) from None

    def __iter__(self) -> Iterator[str]:
        return iter(list(_callees))

    def __len__(self) -> int:
        return len(_callees)

    def __repr__(self) -> str:
        return f"rules({dict(self)!r})"


def rules() -> Mapping[Any, Rule | RuleFunction]:
    """A read-only view of the registry. Its keys are op names; any spelling of an op looks up."""
    return _Rules()


def callee_of(op: object) -> Callee:
    """What runs an op that has a rule, or a function that `wrap` returned."""
    if (wrapped := callee_of_wrapped(op)) is not None:
        return wrapped
    op = own_op_or(op)
    if callable(op) and not is_op(op):
        name = getattr(op, "__name__", repr(op))
        raise RuleError(f"{name} has no rule. Give it one with dtensor_rules.wrap.")
    name = resolve_op(op).name()
    if name not in _callees:
        raise RuleError(f"{name} has no rule. Give it one with dtensor_rules.register.")
    return _callees[name]


def explain(op: object, args: Sequence[Any], kwargs: Kwargs | None = None) -> Explanation:
    """The plan for calling an op or a wrapped function with these DTensors. Nothing runs."""
    arguments = tuple(args) if isinstance(args, list | tuple) else (args,)
    return callee_of(op).explain(arguments, kwargs or {})
