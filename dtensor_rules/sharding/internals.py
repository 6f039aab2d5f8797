"""All that the other packages may use of this one, the public names included."""

from dtensor_rules.sharding._callee import Callee, Collective
from dtensor_rules.sharding._checked_rule import CheckedRule
from dtensor_rules.sharding._compile_cache import note_rule
from dtensor_rules.sharding._explanation import Explanation
from dtensor_rules.sharding._function import FunctionCallee
from dtensor_rules.sharding._layouts import (
    REPLICATED,
    layout_of,
    local_mesh,
    placements_of,
    spec_for,
)
from dtensor_rules.sharding._observers import observe, strict
from dtensor_rules.sharding._op import OpCallee, require_random_clause
from dtensor_rules.sharding._operands import (
    NOT_IN_LIST,
    Args,
    KernelFacts,
    Kwargs,
    Operand,
    find,
    make_plan,
    replace,
)
from dtensor_rules.sharding._planned import PlannedCall
from dtensor_rules.sharding._registry import callee_of, register, register_class, rules
from dtensor_rules.sharding._rule import Rule, RuleLike, parsed
from dtensor_rules.sharding._signature import REQUIRED, Parameter, Return, Signature
from dtensor_rules.sharding._wrap import Wrapped, callee_of_wrapped, kernel_and_signature, wrap

__all__ = [
    "NOT_IN_LIST",
    "REPLICATED",
    "REQUIRED",
    "Args",
    "Callee",
    "CheckedRule",
    "Collective",
    "Explanation",
    "FunctionCallee",
    "KernelFacts",
    "Kwargs",
    "OpCallee",
    "Operand",
    "Parameter",
    "PlannedCall",
    "Return",
    "Rule",
    "RuleLike",
    "Signature",
    "Wrapped",
    "callee_of",
    "callee_of_wrapped",
    "find",
    "kernel_and_signature",
    "layout_of",
    "local_mesh",
    "make_plan",
    "note_rule",
    "observe",
    "parsed",
    "placements_of",
    "register",
    "register_class",
    "replace",
    "require_random_clause",
    "rules",
    "spec_for",
    "strict",
    "wrap",
]
