"""Fused optimizers step each parameter where it lies, on whichever mesh that is."""

from collections.abc import Callable
from typing import Any

from dtensor_rules._compat import operators
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules.contrib.aten._dims import Facts
from dtensor_rules.contrib.aten._offer import give, lacking
from dtensor_rules.sharding.internals import callee_of


def _step(state: str, clauses: str, *constants: str) -> Callable[[Facts | None], str]:
    """`constants` are only read, though the schema says that they are written to."""

    def rule(grad_scale: Facts | None) -> str:
        # Gradients are written to only to unscale them.
        read = ", ".join(constants if grad_scale is not None else ("grads", *constants))
        operands = f"self[...], grads[...], {state}[...]"
        return f"{operands} ->; zip; {clauses}" + (f"; const {read}" if read else "")

    return rule


def _in_memory_order(
    cls: type, op: OpOverload, types: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The kernels pair elements by their place in memory, but a shard that moves is contiguous.

    So the tensors of a parameter that is not contiguous, as under channels_last, go in as views in
    the order of its strides.
    """
    lists = [list(tensors) for tensors in args[:3]]
    for i, parameter in enumerate(args[0]):
        if not parameter.is_contiguous():
            order = sorted(range(parameter.ndim), key=parameter.stride, reverse=True)
            for tensors in filter(None, lists):
                tensors[i] = tensors[i].permute(order)
    return callee_of(op)(*lists, *args[3:], **kwargs)


_PLAIN = "plain grad_scale, found_inf"
for _name, _rule in {
    "_fused_sgd_": _step("momentum_buffer_list", _PLAIN),
    "_fused_sgd_.tensor_lr": _step("momentum_buffer_list", f"{_PLAIN}, lr"),
    "_fused_adagrad_": _step("state_sums", f"{_PLAIN}, state_steps", "state_steps"),
    "_fused_adagrad_.tensor_lr": _step("state_sums", f"{_PLAIN}, state_steps, lr"),
}.items():
    for _op in lacking(_name):
        give(_op, _rule)
        operators.set_dtensor_entry(_op, _in_memory_order)
