"""Living with torch.compile."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

__all__ = ["tree_leaves"]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_frames = torch._C._dynamo.eval_frame
TRACED_TYPES = (FakeTensor, FunctionalTensor)
# Whether the current CUDA stream is capturing a graph. Only a CUDA build of torch can say.
is_capturing: Callable[[], bool] = getattr(torch._C, "_cuda_isCurrentStreamCapturing", bool)


def captures_cuda_graph(device: torch.device) -> bool:
    return device.type == "cuda" and is_capturing()


def is_traced(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, TRACED_TYPES)


@contextlib.contextmanager
def fakes_of(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Unlike meta tensors, these keep their device, so autocast applies to them."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        yield [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in tensors]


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


@contextlib.contextmanager
def outside_the_trace() -> Iterator[None]:
    """Tensors are real again. It stays on this thread, which has this rank's device and stream."""
    torch.autograd._enable_record_function(False)
    try:
        with (
            unset_fake_temporarily(),
            _disable_current_modes(),
            torch._C._DisablePythonDispatcher(),
            torch._C.DisableTorchFunction(),
        ):
            yield
    finally:
        torch.autograd._enable_record_function(True)


def keep_trace_out_of_cache() -> None:
    """If AOTAutograd is tracing, it will not save this graph to its disk cache.

    It has no call for that, but saves only if its configuration holds a key.
    """
    frame: Any = sys._getframe()
    while (frame := frame.f_back) is not None:
        if frame.f_globals.get("__name__", "").startswith("torch._functorch."):
            config = frame.f_locals.get("aot_config")
            if getattr(config, "cache_info", None) is not None:
                object.__setattr__(config, "cache_info", None)
