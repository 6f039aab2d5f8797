"""Keeps the compiler from merging collectives, which each rank would decide on its own.

Under a rule, the ranks' graphs differ: one pads its shard, say, where another views it. Two
collectives may then look alike on one rank only, and the others wait for the one that it drops.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import fx
from torch._functorch import compile_utils, partitioners
from torch._guards import TracingContext

from dtensor_rules._compat.operators import OpOverload

_MARK = "dtensor_rules_keeps_apart"
_NAMESPACES = (
    "_c10d_functional",
    "_c10d_functional_autograd",
    "c10d_functional",
    "_dtensor",
    "dtensor_rules_wrap",  # a kernel as one op, which may communicate inside
)


def _communicates(node: fx.Node) -> bool:
    op = node.target
    return isinstance(op, OpOverload) and op.namespace in _NAMESPACES and "wait" not in op.name()


def _merge_the_rest(
    merge: Callable[..., fx.Graph], graph: fx.Graph, *args: Any, **kwargs: Any
) -> fx.Graph:
    """For as long as `merge` runs, each collective has an argument that no other has."""
    context = TracingContext.try_get()
    if context is not None and not hasattr(context, _MARK):
        return merge(graph, *args, **kwargs)
    for number, node in enumerate(filter(_communicates, graph.nodes)):
        node.kwargs = {**node.kwargs, _MARK: number}
    merged = merge(graph, *args, **kwargs)
    for node in filter(_communicates, [*graph.nodes, *merged.nodes]):
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != _MARK}
    return merged


@functools.cache
def _install() -> None:
    merge = functools.partial(_merge_the_rest, compile_utils.fx_graph_cse)
    for module in (compile_utils, partitioners, sys.modules.get("torch._inductor.freezing")):
        if module is not None:
            vars(module)["fx_graph_cse"] = merge


def keep_collectives_apart() -> None:
    """In the graph that is being traced."""
    _install()
    if (context := TracingContext.try_get()) is not None:
        setattr(context, _MARK, True)
