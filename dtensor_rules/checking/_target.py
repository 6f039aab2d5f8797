"""The op or function under test, with the rule that it is tested with."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dtensor_rules._compat import operators
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules._errors import RuleError
from dtensor_rules._schema import is_op, own_op_or, resolve_op
from dtensor_rules.sharding import Rule, rules
from dtensor_rules.sharding._callee import Callee, Collective
from dtensor_rules.sharding._function import FunctionCallee
from dtensor_rules.sharding._op import OpCallee
from dtensor_rules.sharding._registry import callee_of
from dtensor_rules.sharding._rule import RuleLike, parsed
from dtensor_rules.sharding._signature import Signature
from dtensor_rules.sharding._wrap import callee_of_wrapped, make_callee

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
        mutated = frozenset(p.name for p in self.signature.parameters.values() if p.mutated)
        return replace(self, op=None, mutates=mutated or None)

    def with_rule(self, rule: RuleLike, collective: Collective | None = None) -> "Target":
        if collective is None and (callable(rule) or parsed(Rule(rule)).collective):
            collective = self.collective
        return replace(self, rule=rule, collective=collective)

    @functools.cached_property
    def model(self) -> Callee:
        """To ask about the rule. Making it raises where the rule and the signature disagree."""
        return self.callee()

    def callee(self, kernel: Callable[..., Any] | None = None) -> Callee:
        """A new one, which shares no plan and nothing learned with any other."""
        assert self.rule is not None
        if self.op is not None:
            return OpCallee(self.op, self.rule, self.collective)
        return FunctionCallee(
            kernel or self.call, self.signature, self.rule, self.collective, self.mutates
        )


def _of_function(callee: FunctionCallee) -> Target:
    mutates = frozenset(callee.mutated) if callee.declares_mutation else None
    return Target(
        callee.kernel, callee.signature, None, callee.source.given, callee.collective, mutates
    )


def target_of(subject: Any) -> Target:
    """It has the subject's own rule, if there is one."""
    if (wrapped := callee_of_wrapped(subject)) is not None:
        return _of_function(wrapped)
    if not is_op(subject) and not callable(subject):
        raise RuleError(f"{subject!r} is not an op, an op's name or a function. Pass one of those.")
    op = resolve_op(subject) if is_op(subject) else None
    # A callee is the one place that finds a signature and refuses random ops.
    bare = _of_function(make_callee(op or subject, lambda: "", None, None))
    if op is None:
        return replace(bare, rule=None)
    if op not in rules():
        return Target(op, bare.signature, op)
    registered = callee_of(op)
    return Target(op, bare.signature, op, registered.source.given, registered.collective)


def ruled_target(subject: Any, rule: RuleLike | None, collective: Collective | None) -> Target:
    target = target_of(own_op_or(subject) if rule is None else subject)
    rule = target.rule if rule is None else rule
    if rule is None:
        verb = "wrap" if target.op is None else "register"
        raise RuleError(
            f"{target.name} has no rule. Give it one with dtensor_rules.{verb}, pass one as rule=, "
            "or find one with dtensor_rules.infer."
        )
    try:
        target = target.with_rule(rule, collective)
    except RuleError as error:
        raise RuleError(f"{target.name}: {error}") from None
    return replace(target, rule=target.model.source.given)
