"""Lets a backend run a composite op as a whole."""

import contextvars
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from dtensor_rules._compat import dispatcher
from dtensor_rules._compat.dispatcher import CATCH_ALL, Kernel, KeySet, OpOverload
from dtensor_rules._schema import resolve_op
from dtensor_rules.doctor._calls import Call, given_defaults, tensors_in, written_by
from dtensor_rules.doctor._gradients import Gradients, recompute_gradients, with_backward
from dtensor_rules.doctor._handle import Handle

_running: contextvars.ContextVar[frozenset["_Interception"]] = contextvars.ContextVar(
    "running", default=frozenset()
)


class _Interception:
    def __init__(self, op: OpOverload, kernel: Kernel, backward: Kernel | None) -> None:
        self._op = op
        self._kernel = given_defaults(op, kernel)
        self._decomposition = functools.partial(dispatcher.call_kernel, op, CATCH_ALL)
        self._written = written_by(dispatcher.schema_of(op))
        self._backward = backward
        self._wants_result = backward is not None and _has_parameter(backward, "result")

    def on_backend(self, *args: Any, **kwargs: Any) -> Any:
        if self in _running.get():  # the kernel calls the op that it replaces
            return self._decomposition(*args, **kwargs)
        token = _running.set(_running.get() | {self})
        try:
            return self._kernel(*args, **kwargs)
        finally:
            _running.reset(token)

    def on_autograd(self, keys: KeySet, *args: Any, **kwargs: Any) -> Any:
        # A subclass or a tracer knows the decomposition's ops and may not know this one.
        if dispatcher.is_transformed() or self._is_for_others(args, kwargs):
            return self._decomposition(*args, **kwargs)
        call = Call.of(self._op, args, kwargs)
        below = functools.partial(dispatcher.call_below_autograd, self._op, keys)
        if not call.needs_grad:
            return call.run(below)
        if self._written:
            return self._in_place(call, below)
        result = with_backward(
            call,
            lambda call: call.run(below),
            self._gradients,
            keep_results=self._wants_result,
            needs_values=self._backward is not None or not self._op.is_view,
        )
        if self._op.is_view and self._backward is None:
            return self._as_view(call, result)
        return result

    @staticmethod
    def _is_for_others(args: Any, kwargs: Any) -> bool:
        return any(map(dispatcher.handles_dispatch, tensors_in((args, kwargs))))

    def _as_view(self, call: Call, result: Any) -> Any:
        """Autograd forbids writing to a view that a custom node made, so aten's is better."""
        views, source = tensors_in(result), call.tensors[0]
        if not all(dispatcher.shares_memory(view, source) for view in views):
            return result
        theirs = call.run(self._decomposition)
        same = list(map(_geometry, views)) == list(map(_geometry, tensors_in(theirs)))
        shared = all(dispatcher.shares_memory(view, source) for view in tensors_in(theirs))
        return theirs if same and shared else result

    def _in_place(self, call: Call, below: Kernel) -> Any:
        """The kernel writes to a copy, which leaves backward the values that it started from."""
        if self._written != (0,) or len(call.schema.returns) != 1:
            return call.run(self._decomposition)  # out=, for which aten has the right error
        result = with_backward(
            call.map(torch.clone, self._written),
            lambda call: call.map(torch.clone, self._written).run(below),
            self._gradients,
            keep_results=self._wants_result,
        )
        return call.values[0].copy_(result)

    def _gradients(
        self, call: Call, grads: Gradients, needed: Sequence[bool], result: Any
    ) -> Gradients:
        if self._backward is None:
            advice = "Pass backward= to intercept."
            return recompute_gradients(
                self._decomposition, call, grads, needed, written=self._written, advice=advice
            )
        backward = self._backward
        if self._wants_result:
            backward = functools.partial(backward, result=result)
        grad = grads[0] if len(grads) == 1 else tuple(grads)
        found = call.run(functools.partial(backward, grad))
        found = list(found) if isinstance(found, (tuple, list)) else [found]
        if len(found) != len(needed):
            raise RuntimeError(
                f"intercept: backward= of {self._op.name()} returned {len(found)} gradients. It "
                f"must return one for each of the {len(needed)} tensor arguments."
            )
        return [gradient if need else None for gradient, need in zip(found, needed, strict=True)]


def _geometry(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _has_parameter(function: Kernel, name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except ValueError:
        return False


def _key_of(device: str | torch.device) -> str:
    name = device.type if isinstance(device, torch.device) else device
    if not isinstance(name, str):
        raise TypeError(f"intercept: device must be a string or a torch.device, not {device!r}")
    if name.lower() in ("privateuse1", "privateuseone"):
        return "PrivateUse1"
    try:
        return dispatcher.backend_key(torch.device(name.lower()).type)
    except RuntimeError:
        raise ValueError(
            f"intercept: {name!r} is not a device type. Name one such as 'cpu', 'cuda' or "
            "'PrivateUse1'."
        ) from None


def intercept(
    op: Any, device: str | torch.device, kernel: Kernel, *, backward: Kernel | None = None
) -> Handle:
    """Runs `kernel` for a composite op on one type of device, in place of its decomposition.

    `kernel` takes the op's arguments, and gets the decomposition if it calls the op itself.
    Gradients come from running the decomposition during backward, unless
    `backward(grad, *args, **kwargs)` is given: it returns one gradient for each tensor argument,
    and also gets the op's result if it has a parameter named `result`.
    """
    overload, key = resolve_op(op), _key_of(device)
    if not callable(kernel) or not (backward is None or callable(backward)):
        raise TypeError(
            f"intercept: the kernel and backward= for {overload.name()} must be callable"
        )
    if not dispatcher.has_kernel(overload, CATCH_ALL):
        raise ValueError(
            f"intercept: {overload.name()} is not a composite op, so backends already see it, "
            f"with gradients. Use torch.library.register_kernel."
        )
    interception = _Interception(overload, kernel, backward)
    additions = dispatcher.Additions(overload.namespace)
    try:
        additions.kernel(overload, key, interception.on_backend)
        additions.kernel(overload, f"Autograd{key}", interception.on_autograd, with_keys=True)
    except BaseException:
        additions.remove()
        raise
    return Handle(overload, additions.remove)
