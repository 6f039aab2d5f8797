"""The op that stands for a repaired op's backward pass in graphs and for tensor subclasses.

A kernel with autograd inside keeps what it saves out of sight, so this op runs it again.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch

from dtensor_rules._compat import dispatcher
from dtensor_rules._compat.dispatcher import ALL_BACKENDS, Kernel, OpOverload
from dtensor_rules._schema import resolve_op
from dtensor_rules.doctor._calls import Call, unshared, written_by
from dtensor_rules.doctor._gradients import Gradients, recompute_gradients, refusing_backward
from dtensor_rules.doctor._schema_text import argument_texts

_NAMESPACE = "dtensor_rules_repaired"


class BackwardOp:
    """Its arguments are the gradients, which tensors need one, and those of the forward op."""

    def __init__(self, forward: OpOverload, kernel: Kernel) -> None:
        """`kernel` is the forward op for plain tensors, with autograd."""
        self._forward, self._kernel = forward, kernel
        name = re.sub(r"::|\.", "__", forward.name()) + "_backward"
        texts = argument_texts(dispatcher.schema_of(forward))
        arguments = ", ".join(re.sub(r"^Tensor\(.*?\)", "Tensor", text) for text in texts)
        additions = dispatcher.Additions(_NAMESPACE)
        additions.define(f"{name}(Tensor?[] grads_, bool[] needed_, {arguments}) -> Tensor[]")
        self._op = resolve_op(f"{_NAMESPACE}::{name}")
        additions.kernel(self._op, ALL_BACKENDS, self._run)
        additions.fake(self._op, self._fake, __file__)

    def __call__(self, call: Call, grads: Gradients, needed: Sequence[bool], _: Any) -> Gradients:
        whole = Call(dispatcher.schema_of(self._op), (list(grads), list(needed), *call.values))
        with torch.no_grad():
            found = whole.run(self._op)
        if whole.needs_grad:
            message = f"{self._forward.name()} has a second derivative only for plain tensors."
            found = refusing_backward(found, whole, message)
        supply = iter(found)
        return [next(supply) if need else None for need in needed]

    def _run(self, grads: Gradients, needed: list[bool], *args: Any, **kwargs: Any) -> Any:
        call = Call.of(self._forward, args, kwargs)
        found = recompute_gradients(
            self._kernel,
            call,
            grads,
            needed,
            written=written_by(call.schema),
            advice="Give it a formula with torch.library.register_autograd, after repair.",
        )
        dense = [
            (torch.zeros_like(tensor) if gradient is None else gradient).contiguous()
            for tensor, gradient, need in zip(call.tensors, found, needed, strict=True)
            if need
        ]
        return unshared(dense, [*call.tensors, *(grad for grad in grads if grad is not None)])

    def _fake(self, _: Gradients, needed: list[bool], *args: Any, **kwargs: Any) -> Any:
        pairs = zip(Call.of(self._forward, args, kwargs).tensors, needed, strict=True)
        return [tensor.new_empty(tensor.shape) for tensor, need in pairs if need]
