"""Checks that a carried state of None stands for zeros, where the rule relies on that."""

import torch

from dtensor_rules._errors import RuleViolation
from dtensor_rules.checking.child._experiments import is_child
from dtensor_rules.checking.infer._draft import Draft
from dtensor_rules.checking.infer._positional import carry_along, states_in
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.checking.simulator._trials import Options
from dtensor_rules.sharding.internals import Parameter


def _none_is_zeros(harness: Harness, parameter: Parameter) -> bool:
    """True as well for a kernel that takes no None, or whose sample has it already."""
    sample = harness.sample
    if parameter.name not in sample.names:
        return True
    zeros = torch.zeros_like(sample.tensors[sample.names.index(parameter.name)])
    try:
        due, found = (harness.given.of(sample.with_value(parameter, it)) for it in (zeros, None))
    except Exception:
        return True
    return due.matches({k: v for k, v in found.outcome.items() if k.startswith("result")})


def require_zero_default(harness: Harness, options: Options) -> None:
    """In turn and without `per`, only the first rank's kernel starts from its own default."""
    draft, op = Draft.of(options.rule.rule), harness.target.name
    linear = options.rule.named("linear")
    for clause in filter(None, (carry_along(draft, factor) for factor in options.sizes)):
        for name in states_in(clause) if is_child() else ():
            state = options.rule.parameters[name]
            if (state.name in linear or " per " in clause) and not _none_is_zeros(harness, state):
                problem = (
                    f"{name}=None gives other results than zeros, which ranks would put for it"
                )
                advice = f"Make the default state outside the kernel, and require {name} there."
                raise RuleViolation(
                    f"{op}: {problem}.\n{advice}", op=op, problem=problem, cure=advice
                )
