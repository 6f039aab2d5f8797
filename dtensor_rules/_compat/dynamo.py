"""Asks Dynamo about the trace that it is making. Importing this imports Dynamo."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch._dynamo import allow_in_graph, exc, graph_break, symbolic_convert
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, TensorProperty, TensorPropertySource
from torch._dynamo.variables import AutogradFunctionVariable, TensorVariable, VariableTracker
from torch.distributed.tensor import DTensor

from dtensor_rules._compat import symbols
from dtensor_rules._compat.tracing import hidden_from_dynamo
from dtensor_rules._errors import ShardingError

__all__ = ["graph_break"]

# An op that fails on fake tensors may arrive as an error of the traced code.
_UNTRACEABLE = (exc.Unsupported, exc.TorchRuntimeError, exc.ObservedException)
# Called when Dynamo gives up in the middle of `trace_whole`.
on_abort: list[Callable[[], object]] = []
# The message of the last ShardingError in a node, of which Dynamo keeps only a description.
_refusals: list[str] = []


class _TracedShardingError(ShardingError, exc.TorchRuntimeError):
    """Dynamo lets its own errors through, and would report any other as a bug of its own."""

    def __init__(self, message: str) -> None:
        RuntimeError.__init__(self, message)
        self.msg = message


def graph_node(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo puts a call of it into the graph without looking inside. AOTAutograd does look."""

    @functools.wraps(function)
    def noting(*args: Any) -> Any:
        try:
            return function(*args)
        except ShardingError as error:
            _refusals[:] = [str(error)]
            raise

    node: Callable[..., Any] = allow_in_graph(hidden_from_dynamo(noting))
    return node


def _has_dtensor(values: Any) -> bool:
    found: list[Any] = []
    VariableTracker.visit(lambda value: found.append(value.realize()), values)
    return any(isinstance(v, TensorVariable) and v.python_type() is DTensor for v in found)


@functools.cache
def route_functions(attribute: str) -> None:
    """Dynamo traces a Function's forward whatever its `apply` does. With DTensors, it is to trace
    the callable that the class holds in `attribute` instead."""
    variable: Any = AutogradFunctionVariable
    call_method = variable.call_method

    def routing(self: Any, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
        routed = vars(self.fn_cls).get(attribute)
        if name != "apply" or routed is None or not _has_dtensor((args, kwargs)):
            return call_method(self, tracer, name, args, kwargs)
        cls = self.fn_cls
        source = self.source or AttrSource(tracer.import_source(cls.__module__), cls.__name__)
        callee = VariableTracker.build(tracer, routed, AttrSource(source, attribute))
        return callee.call_function(tracer, args, kwargs)

    variable.call_method = routing


def _tracer() -> Any:
    return getattr(symbolic_convert.tls, "current_tx", None)


def forbids_graph_breaks() -> bool:
    """Whether Dynamo is tracing right now, with fullgraph=True."""
    tracer = _tracer()
    return tracer is not None and bool(tracer.one_graph or tracer.error_on_graph_break)


def _guard_if_fixed(builder: GuardBuilder, guard: Any, size: Any) -> None:
    """An open size has guards of its own, unless the rest of the trace has fixed it."""
    if symbols.is_fixed(size):
        builder.EQUALS_MATCH(guard)


def guard_global_sizes() -> None:
    """Dynamo guards on a DTensor's shard alone, which may keep its size while the whole changes.
    Offsets, means and the other ranks' parts would then be those of the older call."""
    if (tracer := _tracer()) is None:
        return
    inputs = tracer.output.tracked_fakes
    done: set[object] = vars(tracer.output).setdefault("guarded_global_sizes", set())
    for given in inputs:
        if isinstance(given.fake, DTensor) and given.source not in done:
            done.add(given.source)
            for dim in {getattr(placement, "dim", None) for placement in given.fake.placements}:
                if dim is not None:
                    source = TensorPropertySource(given.source, TensorProperty.SIZE, dim)
                    guard = functools.partial(_guard_if_fixed, size=given.fake.shape[dim])
                    install_guard(source.make_guard(guard))


def _failures() -> set[str]:
    # The log is the one thing that outlives a restart, and no more than that.
    found: set[str] = vars(_tracer().speculation_log).setdefault("untraceable_functions", set())
    return found


def has_failed(key: str) -> bool:
    """Whether a trace has given up on this key, in the frame that is being compiled."""
    return _tracer() is not None and key in _failures()


def _inline_work(context: Any) -> None:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    work = context.get_local("work")._i_will_not_complain_if_bc_breaks_VariableTracker()
    tracer.symbolic_locals["result"] = work.call_function(tracer, [], {})


def _inline_whole(context: Any) -> None:
    _refusals.clear()
    try:
        _inline_work(context)
    except Exception as error:
        # An error of the traced code may yet be caught there, and an outer call then goes on.
        for abort in on_abort if _refusals or not isinstance(error, exc.ObservedException) else ():
            abort()
        if _refusals:
            raise _TracedShardingError(_refusals.pop()) from None
        raise


def _inline_or_restart(context: Any) -> None:
    try:
        _inline_work(context)
    except _UNTRACEABLE as error:
        if not forbids_graph_breaks() or _refusals or isinstance(error, ShardingError):
            raise
        _restart(context)


def _inline_or_leave_out(context: Any) -> None:
    try:
        _inline_work(context)
    except _UNTRACEABLE:
        if forbids_graph_breaks():
            raise
        _refusals.clear()
        _restart(context)


def _restart(context: Any) -> NoReturn:
    _failures().add(context.get_local("key").as_python_constant())
    _tracer().speculation_log.clear()
    raise exc.RestartAnalysis(restart_reason="a wrapped function cannot be traced") from None


def trace_whole(work: Callable[[], Any]) -> Any:
    """`work()`, with no graph break inside, and with its ShardingErrors keeping their type."""
    result = None
    comptime(_inline_whole)
    return result


def trace_or_restart(key: str, work: Callable[[], Any]) -> Any:
    """`work()`. If Dynamo cannot trace that and must not break the graph, it starts anew."""
    result = None
    comptime(_inline_or_restart)
    return result


def trace_or_leave_out(key: str, work: Callable[[], Any]) -> Any:
    """`work()`. If a node of it fails and the graph may break, Dynamo starts anew."""
    result = None
    comptime(_inline_or_leave_out)
    return result
