"""Living with torch.compile."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_leaves

__all__ = ["tree_leaves"]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_frames = torch._C._dynamo.eval_frame


def is_traced(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor | FunctionalTensor)


def _skip_frames(function: Any, below: Any) -> None:
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, below)
    _frames.set_code_exec_strategy(function.__code__, strategy)


def hidden_from_dynamo(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.disable` for code that C++ calls, without importing Dynamo.

    After a graph break, Dynamo would otherwise try to compile each Python frame below the op.
    """

    @functools.wraps(function)
    def hidden(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        prior = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(prior)

    _skip_frames(hidden, _frames._FrameAction.DEFAULT)
    return hidden


def never_compiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """The same at no cost per call, for a short function. It holds for all that share its code."""
    _skip_frames(function, _frames._FrameAction.SKIP)
    return function


def forget_compiled_graphs() -> None:
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def forbids_graph_breaks() -> bool:
    """Whether Dynamo is tracing right now, with fullgraph=True."""
    tracer = getattr(sys.modules["torch._dynamo.symbolic_convert"].tls, "current_tx", None)
    return tracer is not None and bool(tracer.one_graph or tracer.error_on_graph_break)
