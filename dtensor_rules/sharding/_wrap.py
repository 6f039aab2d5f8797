"""Gives a rule to any callable."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

import torch

from dtensor_rules.sharding import _module
from dtensor_rules.sharding._callee import Collective
from dtensor_rules.sharding._function import FunctionCallee
from dtensor_rules.sharding._function_class import class_of, wrapped_of_class
from dtensor_rules.sharding._rule import RuleLike
from dtensor_rules.sharding._wrapped import Wrapped

_Module = TypeVar("_Module", bound=torch.nn.Module)


@overload
def wrap(
    fn: _Module,
    rule: RuleLike,
    *,
    collective: Collective | None = None,
    mutates: str | Iterable[str] | None = None,
    fake: Callable[..., Any] | None = None,
) -> _Module: ...


@overload
def wrap(
    fn: Callable[..., Any] | str,
    rule: RuleLike,
    *,
    collective: Collective | None = None,
    mutates: str | Iterable[str] | None = None,
    fake: Callable[..., Any] | None = None,
) -> Callable[..., Any]: ...


def wrap(
    fn: Any,
    rule: RuleLike,
    *,
    collective: Collective | None = None,
    mutates: str | Iterable[str] | None = None,
    fake: Callable[..., Any] | None = None,
) -> Any:
    """Returns a form of ``fn`` that takes DTensors, and calls ``fn`` on their shards.

    ``fn`` runs once for each call, or twice for some carries. The gradients' placements follow from
    ``rule``, so backward needs no rule. A call without DTensors passes straight through.

    Args:
        fn: Any callable. A module is changed in place, and its parameters and buffers are operands,
            named as in its state dict.
        rule: The rule as text or a ``Rule``, or a function of some of the arguments of ``fn`` that
            returns one.
        collective: Runs as ``collective(shard, *local_args)`` in place of ``fn``, where a factor in
            the rule's ``collective`` clause is split. ``shard`` is a ``ShardContext``.
        mutates: The names of the arguments that ``fn`` writes to.
        fake: Takes the arguments of ``fn``, and returns empty tensors like its results. With it,
            ``torch.compile`` does not look into ``fn``.

    Raises:
        RuleError: The rule is malformed, or does not fit ``fn``.
    """
    wrapped = Wrapped(fn, rule, collective, mutates, fake)
    if not isinstance(fn, torch.nn.Module):
        return wrapped
    earlier = _module.wrapped_of(fn)
    return _module.install(fn, wrapped if earlier is None else earlier.with_rule_of(wrapped))


def callee_of_wrapped(value: object) -> FunctionCallee | None:
    """Of what `wrap` or `local` returned, or of a Function class that has a rule."""
    if isinstance(value, torch.nn.Module):
        value = _module.wrapped_of(value)
    elif (cls := class_of(value)) is not None:
        value = wrapped_of_class(cls)
    return value.callee if isinstance(value, Wrapped) else None
