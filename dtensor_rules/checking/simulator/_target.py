"""The op or function under test, with the rule that it is tested with."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dtensor_rules._compat import operators
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules._errors import RuleError
from dtensor_rules._schema import is_op, own_op_or
from dtensor_rules.sharding.internals import (
    Callee,
    Collective,
    FunctionCallee,
    Local,
    OpCallee,
    Rule,
    RuleLike,
    Signature,
    callee_of,
    callee_of_wrapped,
    class_of,
    in_place_of,
    kernel_and_signature,
    parsed,
    rules,
    subject_named,
)

_AUTOGRAD_KEYS = ("Autograd", "AutogradCPU", "AutogradCUDA", "CompositeImplicitAutograd")


@dataclass(frozen=True)
class Target:
    """`op` is None where the rule acts above autograd, as `wrap`'s does."""

    call: Callable[..., Any]
    signature: Signature
    op: OpOverload | None
    rule: RuleLike | None = None
    collective: Collective | None = None
    mutates: frozenset[str] | None = None

    @property
    def name(self) -> str:
        return self.signature.name

    @property
    def differentiable(self) -> bool:
        if not isinstance(self.call, OpOverload):
            return True
        return any(operators.has_kernel(self.call, key) for key in _AUTOGRAD_KEYS)

    def as_function(self) -> "Target":
        """An op as `wrap` runs it."""
        return replace(self, op=None, mutates=self.signature.mutated or None)

    def with_rule(self, rule: RuleLike, collective: Collective | None = None) -> "Target":
        if collective is None and (callable(rule) or "collective" in parsed(Rule(rule)).clauses):
            collective = self.collective
        return replace(self, rule=rule, collective=collective)

    @functools.cached_property
    def model(self) -> Callee:
        """To ask about the rule. Making it raises where the rule and the signature disagree."""
        return self.callee()

    def callee(self, kernel: Callable[..., Any] | None = None) -> Callee:
        """A new one, which shares no program with any other."""
        assert self.rule is not None
        if self.op is not None:
            return OpCallee(self.op, self.rule, self.collective)
        collective = in_place_of(self.call, self.collective)
        return FunctionCallee(
            kernel or self.call, self.signature, self.rule, collective, self.mutates
        )


def _of_function(callee: FunctionCallee) -> Target:
    mutates = callee.facts.mutated if callee.facts.declares_writes else None
    return Target(
        callee.kernel, callee.signature, None, callee.source.given, callee.collective, mutates
    )


def target_of(subject: Any) -> Target:
    """It has the subject's own rule, if there is one."""
    subject = subject.subject if isinstance(subject, Local) else subject_named(subject)
    if (wrapped := callee_of_wrapped(subject)) is not None:
        return _of_function(wrapped)
    if not is_op(subject) and not callable(subject):
        raise RuleError(f"{subject!r} is not an op, an op's name or a function. Pass one of those.")
    op, signature = kernel_and_signature(subject)
    if not isinstance(op, OpOverload):
        return Target(op, signature, None)
    if op not in rules():
        return Target(op, signature, op)
    registered = callee_of(op)
    return Target(op, signature, op, registered.source.given, registered.collective)


def ruled_target(subject: Any, rule: RuleLike | None, collective: Collective | None) -> Target:
    target = target_of(own_op_or(subject) if rule is None else subject)
    rule = target.rule if rule is None else rule
    if rule is None:
        verb = "wrap" if target.op is None and class_of(target.call) is None else "register"
        raise RuleError(
            f"{target.name} has no rule. Give it one with dtensor_rules.{verb}, pass one as rule=, "
            "or find one with dtensor_rules.infer."
        )
    try:
        target = target.with_rule(rule, collective)
    except RuleError as error:
        raise RuleError(f"{target.name}: {error}") from None
    return replace(target, rule=target.model.source.given)
