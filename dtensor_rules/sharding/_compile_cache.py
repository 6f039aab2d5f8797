"""Keeps torch.compile from reusing a graph that was made under other rules, or on another rank.

Its disk cache knows a graph by the ops in it, not by what a rule made of them. So the rules and
the rank go into `torch.compiler.config.cache_key_tag`, behind whatever the user has put there.
"""

import hashlib
import re
import types
from typing import Any

import torch
import torch.compiler.config

from dtensor_rules._compat import tracing
from dtensor_rules.sharding._reach import closure_values

_OWN_TAG = re.compile(r"\|dtensor_rules:\w+")
_MAX_DEPTH = 4

_fingerprints: dict[str, str] = {}
_resolved: set[str] = set()  # what rule functions have returned while tracing
_traced = False


def _fingerprint(value: Any, depth: int = 0) -> str:
    """Text that is the same in every run, and changes with a function's code and constants."""
    if isinstance(value, str | bytes | int | float | torch.dtype | None):
        return repr(value)
    if depth > _MAX_DEPTH:
        return ""
    parts: Any = ()
    if isinstance(value, tuple):
        parts = value
    elif isinstance(value, frozenset):
        return str(sorted(_fingerprint(item, depth + 1) for item in value))
    elif isinstance(value, types.CodeType):
        parts = (value.co_code, *value.co_names, *value.co_consts)
    elif isinstance(value, types.FunctionType):
        parts = (value.__code__, value.__defaults__, *_used_by(value))
    elif hasattr(value, "func") and hasattr(value, "keywords"):
        parts = (value.func, value.args, *value.keywords.items())
    elif isinstance(value, types.MethodType):
        parts = (value.__func__,)
    return str([type(value).__name__, *(_fingerprint(part, depth + 1) for part in parts)])


def _used_by(function: types.FunctionType) -> list[Any]:
    values = [function.__globals__.get(name) for name in function.__code__.co_names]
    return values + closure_values(function)


def _retag() -> None:
    distributed = torch.distributed
    rank = distributed.get_rank() if distributed.is_initialized() else None
    state = repr((sorted(_fingerprints.items()), sorted(_resolved), rank))
    digest = hashlib.sha256(state.encode(errors="backslashreplace")).hexdigest()[:24]
    config = torch.compiler.config
    config.cache_key_tag = f"{_OWN_TAG.sub('', config.cache_key_tag)}|dtensor_rules:{digest}"


def note_rule(op_name: str, rule: object, collective: object) -> None:
    replaced = op_name in _fingerprints
    text = _fingerprint((rule if callable(rule) else str(rule), collective))
    _fingerprints[op_name] = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
    _retag()
    if replaced and _traced:
        tracing.forget_compiled_graphs()


def note_trace(resolved: str | None) -> None:
    """Dynamo runs each op on fake tensors before the cache is asked, so this comes in time."""
    global _traced
    _traced = True
    if resolved is not None:
        _resolved.add(resolved)
    _retag()
