"""Ops in which each element of the result depends on one element of each tensor."""

from typing import Any

import torch

from dtensor_rules._compat import operators
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules.contrib.aten._dims import Facts
from dtensor_rules.contrib.aten._offer import give, lacking, offer
from dtensor_rules.sharding import ShardContext, wrap
from dtensor_rules.sharding.internals import callee_of


def _elementwise(names: str, clauses: str = "") -> None:
    for op in lacking(names):
        schema = operators.schema_of(op)
        tensors = [it.name for it in schema.arguments if str(it.type) == "Tensor"]
        operands = ", ".join(f"{name}[...]" for name in tensors)
        results = ", ".join("[...]" for _ in schema.returns)
        give(op, f"{operands} -> {results}{clauses.format(first=tensors[0])}")


_elementwise(
    "hardshrink_backward softshrink_backward hardsigmoid_backward hardswish_backward "
    "hardtanh_backward _prelu_kernel_backward",
    "; linear {first}",
)
_elementwise("complex polar _conj_physical floor_divide_.Tensor")
_elementwise("_standard_gamma_grad _dirichlet_grad")
_elementwise(
    "normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor poisson binomial _standard_gamma "
    "rrelu_with_noise_",
    "; random",
)
offer("_sample_dirichlet", "self[... _] -> [... _]; random")


def _log_sigmoid(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.logsigmoid(x)


_without_buffer = wrap(_log_sigmoid, "x[...] -> [...]", mutates=())
_FILLS_BUFFER = ("cpu",)


def _log_sigmoid_forward(
    cls: type, op: OpOverload, types: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """On other devices the second result is empty, and a rule does not see the device."""
    (x,) = args
    if x.device.type in _FILLS_BUFFER:
        return callee_of(op)(x)
    return _without_buffer(x.detach()), x.new_empty(0)


for _op in lacking("log_sigmoid_forward"):
    give(_op, "self[...] -> [...], [...]")
    operators.set_dtensor_entry(_op, _log_sigmoid_forward)


def _log_sigmoid_backward(self: Facts, buffer: Facts) -> str:
    filled = ", buffer[...]" if buffer.shape == self.shape else ""
    return f"grad_output[...], self[...]{filled} -> [...]; linear grad_output"


offer("log_sigmoid_backward", _log_sigmoid_backward)


def _allclose(op: OpOverload, shard: ShardContext, self: torch.Tensor, *rest: Any) -> bool:
    close = torch.tensor(op(self, *rest), dtype=torch.uint8, device=self.device)
    return bool(shard.all_reduce(close, "...", "min"))


offer("allclose", "self[...], other[...] -> same[]; collective ...", _allclose)
