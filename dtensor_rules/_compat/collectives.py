"""Tracing the in-place collectives of torch.distributed.

Dynamo rewrites them to functional ones. AOTAutograd does not: it would record the op and drop the
wait for it, and the graph would read the tensor too early.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed import _functional_collectives as functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor_rules._compat.tracing import tree_leaves
from dtensor_rules._errors import ShardingError


class _Rewriting(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in functional.traceable_collective_remaps:
            return func(*args, **kwargs)
        named = inspect.signature(func).bind(*args, **kwargs).arguments
        if named.get("async_op"):  # the caller expects a handle
            return func(*args, **kwargs)
        if "op" in named:
            named["op"] = functional.REDUCE_OP_TO_STR[named["op"]]
        rewritten: Any = functional.traceable_collective_remaps[func]
        with torch.no_grad():  # autograd does not see the original either
            rewritten(**named)
        return None


class _Refusing(TorchDispatchMode):
    def __init__(self, name: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.name = name

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            raise ShardingError(
                f"{self.name}: the collective function calls {func.name()}, which a compiled graph "
                "cannot wait for. Use shard or a functional collective, or leave the call out of "
                "the graph."
            )
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _traceable(name: str) -> Iterator[None]:
    with _Rewriting(), _Refusing(name):
        yield


def _trace_backward_too(name: str, node: Any) -> None:
    stack = contextlib.ExitStack()
    node.register_prehook(lambda _: stack.enter_context(_traceable(name)))
    node.register_hook(lambda *_: stack.close())


def call_traced(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` so that it, and the autograd.Functions that it applies, can be traced."""
    seen: set[object] = {None}
    first = torch.autograd._get_sequence_nr()
    with _traceable(name):
        results = function(*args, **kwargs)
    nodes = [getattr(value, "grad_fn", None) for value in tree_leaves((results, args, kwargs))]
    while nodes:
        node: Any = nodes.pop()
        if node not in seen and node._sequence_nr() >= first:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                _trace_backward_too(name, node)
    return results
