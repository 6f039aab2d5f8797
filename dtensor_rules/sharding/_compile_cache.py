"""Keeps torch.compile from reusing a graph that was made for other rules, sizes or ranks.

AOTAutograd's disk cache knows a graph by the ops in it, not by what a rule made of them. So the
rules and the rank go into `torch.compiler.config.cache_key_tag`, behind whatever the user has put
there. A trace that runs a user's function stays out of that cache, and Inductor's own then knows it
by the ops that were traced.
"""

import hashlib
import re
import sys

import torch
import torch.compiler.config

from dtensor_rules._compat import tracing

_OWN_TAG = re.compile(r"\|dtensor_rules:\w+")
_REVISION = 1  # rises when graphs that an older release has cached must not be used

_registered: dict[str, str] = {}
_resolved: set[str] = set()  # what rule functions have returned while tracing
_traced = False


def _retag() -> None:
    distributed = torch.distributed
    rank = distributed.get_rank() if distributed.is_initialized() else None
    state = repr((_REVISION, sorted(_registered.items()), sorted(_resolved), rank))
    digest = hashlib.sha256(state.encode(errors="backslashreplace")).hexdigest()[:24]
    config = torch.compiler.config
    config.cache_key_tag = f"{_OWN_TAG.sub('', config.cache_key_tag)}|dtensor_rules:{digest}"


def note_rule(op_name: str, rule: object) -> None:
    replaced = op_name in _registered
    _registered[op_name] = "a function" if callable(rule) else str(rule)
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
    if "torch._dynamo" in sys.modules:
        from dtensor_rules._compat import dynamo, merging

        dynamo.guard_global_sizes()
        merging.keep_collectives_apart()
