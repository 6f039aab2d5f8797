"""Gives ops and functions a sharding rule, and runs them on DTensors by it."""

from dtensor_rules.sharding._explanation import Explanation
from dtensor_rules.sharding._local import local
from dtensor_rules.sharding._observers import strict
from dtensor_rules.sharding._registry import explain, register, rules
from dtensor_rules.sharding._rule import Rule
from dtensor_rules.sharding._shard import ShardContext
from dtensor_rules.sharding._wrap import wrap

__all__ = [
    "Explanation",
    "Rule",
    "ShardContext",
    "explain",
    "local",
    "register",
    "rules",
    "strict",
    "wrap",
]
