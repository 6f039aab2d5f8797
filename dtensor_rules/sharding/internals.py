"""All that the other packages may use of this one, the public names included."""

from dtensor_rules.sharding._callee import Callee, Collective
from dtensor_rules.sharding._checked_rule import CheckedRule
from dtensor_rules.sharding._compile_cache import note_rule
from dtensor_rules.sharding._explanation import Explanation
from dtensor_rules.sharding._function import FunctionCallee
from dtensor_rules.sharding._function_class import class_of
from dtensor_rules.sharding._layouts import (
    REPLICATED,
    layout_of,
    local_mesh,
    placements_of,
    spec_for,
)
from dtensor_rules.sharding._local import Local
from dtensor_rules.sharding._module_kernel import ModuleKernel, in_place_of
from dtensor_rules.sharding._observers import observe, strict
from dtensor_rules.sharding._op import OpCallee, is_declared_random, require_random_clause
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
from dtensor_rules.sharding._registry import (
    callee_of,
    has_rule_for,
    is_registered_on_shards,
    register,
    register_again,
    register_class,
    rules,
    subject_named,
)
from dtensor_rules.sharding._rule import Rule, RuleLike, parsed
from dtensor_rules.sharding._signature import REQUIRED, Parameter, Return, Signature
from dtensor_rules.sharding._wrap import callee_of_wrapped, wrap
from dtensor_rules.sharding._wrapped import Wrapped, kernel_and_signature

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
    "Local",
    "ModuleKernel",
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
    "class_of",
    "find",
    "has_rule_for",
    "in_place_of",
    "is_declared_random",
    "is_registered_on_shards",
    "kernel_and_signature",
    "layout_of",
    "local_mesh",
    "make_plan",
    "note_rule",
    "observe",
    "parsed",
    "placements_of",
    "register",
    "register_again",
    "register_class",
    "replace",
    "require_random_clause",
    "rules",
    "spec_for",
    "strict",
    "subject_named",
    "wrap",
]
