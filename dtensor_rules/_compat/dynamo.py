"""Asks Dynamo about the trace that it is making. Importing this imports Dynamo."""

from collections.abc import Callable
from typing import Any

from torch._dynamo import exc, graph_break, symbolic_convert
from torch._dynamo.comptime import comptime

from dtensor_rules._errors import ShardingError

__all__ = ["graph_break"]

# Called when Dynamo gives up in the middle of `trace_whole`.
on_abort: list[Callable[[], object]] = []


class _TracedShardingError(ShardingError, exc.TorchRuntimeError):
    """Dynamo lets its own errors through, and would report any other as a bug of its own."""

    def __init__(self, message: str) -> None:
        RuntimeError.__init__(self, message)
        self.msg = message


def _tracer() -> Any:
    return getattr(symbolic_convert.tls, "current_tx", None)


def forbids_graph_breaks() -> bool:
    """Whether Dynamo is tracing right now, with fullgraph=True."""
    tracer = _tracer()
    return tracer is not None and bool(tracer.one_graph or tracer.error_on_graph_break)


def _failures() -> set[str]:
    # The log is the one thing that outlives a restart, and no more than that.
    found: set[str] = vars(_tracer().speculation_log).setdefault("untraceable_functions", set())
    return found


def has_failed(key: str) -> bool:
    """Whether `trace_or_restart` has given up on this key, in the frame that is being compiled."""
    return _tracer() is not None and key in _failures()


def _inline_work(context: Any) -> None:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    work = context.get_local("work")._i_will_not_complain_if_bc_breaks_VariableTracker()
    tracer.symbolic_locals["result"] = work.call_function(tracer, [], {})


def _sharding_error_behind(error: BaseException | None) -> ShardingError | None:
    while error is not None and not isinstance(error, ShardingError):
        error = error.__cause__ or error.__context__
    return error


def _inline_whole(context: Any) -> None:
    try:
        _inline_work(context)
    except exc.ObservedException:
        raise
    except Exception as error:
        for abort in on_abort:
            abort()
        if (cause := _sharding_error_behind(error)) is not None:
            raise _TracedShardingError(str(cause)) from None
        raise


def _inline_or_restart(context: Any) -> None:
    try:
        _inline_work(context)
    except (exc.Unsupported, exc.TorchRuntimeError) as error:
        if not forbids_graph_breaks() or _sharding_error_behind(error):
            raise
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
