"""Which op, Function class or module has which rule."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from dtensor_rules import _C
from dtensor_rules._compat import operators, spmd, strategies
from dtensor_rules._compat.tracing import hidden_from_dynamo
from dtensor_rules._errors import RuleError
from dtensor_rules._schema import is_op, own_op_or, resolve_op
from dtensor_rules.sharding import _compile_cache, _module, _strategy, _typed
from dtensor_rules.sharding._callee import Callee, Collective
from dtensor_rules.sharding._checked_rule import RuleSource
from dtensor_rules.sharding._explanation import Explanation
from dtensor_rules.sharding._function_class import FunctionClass, class_of, route
from dtensor_rules.sharding._op import OpCallee, OpOnShards
from dtensor_rules.sharding._operands import Args, Kwargs
from dtensor_rules.sharding._rule import Rule, RuleFunction, RuleLike
from dtensor_rules.sharding._wrap import callee_of_wrapped
from dtensor_rules.sharding._wrapped import Wrapped


class _Registered(OpCallee):
    """C++ asks `needs_shards` ahead of autograd, about calls that need gradients."""

    exemption: RuleSource | None = None  # holds the function `unless`
    always_on_shards = False

    def is_exempt(self, args: Args, kwargs: Kwargs) -> bool:
        return self.exemption is not None and bool(self.exemption.ask(args, kwargs))

    @hidden_from_dynamo
    def needs_shards(self, args: Args, kwargs: Kwargs) -> bool:
        return self.always_on_shards or self.source.for_call(args, kwargs).is_positional

    @functools.cached_property
    def on_shards(self) -> OpOnShards:
        return OpOnShards(self)

    @hidden_from_dynamo
    def run_on_shards(self, args: Args, kwargs: Kwargs) -> Any:
        if resolve_op(self.name) is not self.op:
            register_again(self.name)
        return _callees[self.name].on_shards(*args, **kwargs)

    def run_redefined(self, args: Args, kwargs: Kwargs | None) -> Any:
        """The rule passes on to an op that was defined again, as happens in a notebook."""
        if resolve_op(self.name) is not self.op:
            register_again(self.name)
        return _callees[self.name](*args, **(kwargs or {}))


_callees: dict[str, _Registered] = {}
_classes: weakref.WeakValueDictionary[str, FunctionClass] = weakref.WeakValueDictionary()


def register(
    op: object,
    rule: RuleLike,
    *,
    collective: Collective | None = None,
    mutates: str | Iterable[str] | None = None,
    fake: Callable[..., Any] | None = None,
    unless: Callable[..., object] | None = None,
    on_shards: bool = False,
) -> None:
    """Gives an op or an ``autograd.Function`` class a sharding rule, in place of any that it had.

    Every call of it then takes DTensors. A custom op that an op's backward calls needs a rule too.

    Args:
        op: An op, as ``"ns::name"``, an ``OpOverload`` or a ``custom_op``, or a Function class.
        rule: The rule as text or a ``Rule``, or a function of some of the op's arguments that
            returns one.
        collective: Runs as ``collective(shard, *local_args)`` in place of the op, where a factor in
            the rule's ``collective`` clause is split. ``shard`` is a ``ShardContext``.
        mutates: For a class only, as in ``wrap``.
        fake: For a class only, as in ``wrap``.
        unless: For an op that DTensor has a strategy for. It takes arguments as a rule function
            does, and the calls for which it is true stay with that strategy.
        on_shards: Runs an op's own autograd on the shards, as that of a class always does. Its
            backward then gets plain tensors, and needs no rules.

    Raises:
        RuleError: The rule is malformed or does not fit the op, or the op has a catch-all kernel.
    """
    if unless is not None and not (is_op(op) and strategies.has_own_strategy(resolve_op(op))):
        raise RuleError(
            f"{op}: unless= leaves calls to DTensor's own strategy, and there is none. "
            "Pass a rule function that has a rule for every call."
        )
    if (cls := class_of(op)) is not None:
        register_class(cls, Wrapped(cls, rule, collective, mutates, fake))
        return
    if isinstance(op, torch.nn.Module):
        raise RuleError(f"{type(op).__name__} is a module. Give it a rule with dtensor_rules.wrap.")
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
    callee.always_on_shards = on_shards
    entry = callee.calls.entry(callee, callee.kernel, overload)
    may_need_shards = callable(rule) or callee.needs_shards((), {})
    if unless is None:
        operators.set_dtensor_entry(overload, entry)
        _strategy.publish(callee)
    else:
        _exempt(callee, entry, unless)
    _C.hook_op(callee.name, callee if may_need_shards else None)
    _callees[callee.name] = callee
    _compile_cache.note_rule(callee.name, callee.source.given)


def _exempt(callee: _Registered, entry: Callable[..., Any], unless: Callable[..., Any]) -> None:
    if not callable(unless):
        raise RuleError(f"{callee.name}: unless= is {unless!r}. Pass a function of the arguments.")
    callee.exemption = RuleSource(unless, callee.signature, has_collective=False)

    @hidden_from_dynamo
    def run_or_decline(cls: type, op: Any, types: Any, args: Args, kwargs: Kwargs | None) -> Any:
        # Torch goes on to DTensor's own dispatch if an entry declines.
        exempt = callee.is_exempt(args, kwargs or {})
        return NotImplemented if exempt else entry(cls, op, types, args, kwargs)

    operators.set_dtensor_entry(callee.op, run_or_decline)
    _compile_cache.note_rule(f"the calls that {callee.name} declines", unless)


def register_again(name: str) -> None:
    """For an op that has changed, with all that it was registered with."""
    old = _callees[name]
    unless: Any = old.exemption and old.exemption.given
    options = {"collective": old.collective, "unless": unless, "on_shards": old.always_on_shards}
    register(name, old.source.given, **options)


def is_registered_on_shards(op: Any) -> bool:
    callee = _callees.get(op.name())
    return callee is not None and callee.always_on_shards


def has_rule_for(op: Any, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call of the op runs under a rule."""
    callee = _callees.get(op.name())
    return callee is not None and not callee.is_exempt(args, kwargs)


def register_class(cls: FunctionClass, wrapped: Wrapped) -> None:
    """`wrapped` takes the arguments of `cls.apply`, and runs its calls on DTensors."""
    route(cls, wrapped)
    name = f"{cls.__module__}.{cls.__qualname__}"
    _classes[name] = cls
    _compile_cache.note_rule(name, wrapped.callee.source.given)


def subject_named(name: object) -> object:
    """The class or the module that `rules()` lists under this name. Anything else as it is."""
    return _classes.get(name, _module.by_name.get(name, name)) if isinstance(name, str) else name


class _Rules(Mapping[Any, Rule | RuleFunction]):
    def __getitem__(self, op: object) -> Rule | RuleFunction:
        if (wrapped := callee_of_wrapped(subject_named(op))) is not None:
            return wrapped.source.given
        try:
            name = op if isinstance(op, str) and op in _callees else resolve_op(op).name()
            return _callees[name].source.given
        except (RuleError, KeyError):
            raise KeyError(op) from None

    def __iter__(self) -> Iterator[str]:
        modules = [name for name, module in _module.by_name.items() if _module.wrapped_of(module)]
        return iter([*_callees, *_classes, *modules])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"rules({dict(self)!r})"


def rules() -> Mapping[Any, Rule | RuleFunction]:
    """A read-only view of the rules of ops, Function classes and modules.

    Its keys are their names. You may also index it with an op in any spelling, a class or a module.
    """
    return _Rules()


def callee_of(op: object) -> Callee:
    """What runs an op that has a rule, or anything else that has one."""
    if (wrapped := callee_of_wrapped(subject_named(op))) is not None:
        return wrapped
    op = own_op_or(op)
    if callable(op) and not is_op(op):
        cls = class_of(op)
        name = getattr(cls or op, "__name__", type(op).__name__)
        verb = "wrap" if cls is None else "register"
        raise RuleError(f"{name} has no rule. Give it one with dtensor_rules.{verb}.")
    name = resolve_op(op).name()
    if name not in _callees:
        raise RuleError(f"{name} has no rule. Give it one with dtensor_rules.register.")
    return _callees[name]


def explain(op: object, args: Sequence[Any], kwargs: Kwargs | None = None) -> Explanation:
    """Returns the plan of a call: what would be redistributed, and why. No kernel runs.

    Args:
        op: Anything that has a rule. For what ``local`` returns without ``even=True``, all ranks
            must ask, as they tell each other their lengths.
        args: The call's positional arguments, with DTensors or, for ``local``, plain shards.
        kwargs: Its keyword arguments.
    """
    arguments = tuple(args) if isinstance(args, list | tuple) else (args,)
    callee = callee_of(op)
    return callee.explain(arguments, callee.signature.with_held(kwargs))


def _typed_call(op: Any) -> Callable[..., Any] | None:
    """For a custom op with a rule, what runs it under the checker of spmd_types."""
    if not isinstance(op, operators.OpOverload | operators.OpOverloadPacket) or op not in rules():
        return None
    callee = callee_of(op)
    if callee.name.startswith("aten::"):
        return None
    return functools.partial(_typed.call, callee, lambda args, kwargs: op(*args, **kwargs))


spmd.take_over_ops(_typed_call)
