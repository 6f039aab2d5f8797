"""DTensor's tables of sharding strategies."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any
from unittest import mock

import torch
from torch._subclasses import fake_tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._op_schema import (
    OpSchema,
    OpSpec,
    OpStrategy,
    RuntimeSchemaInfo,
    TupleStrategy,
)
from torch.distributed.tensor._ops.utils import generate_redistribute_costs

from dtensor_rules._compat.dtensor import Spec
from dtensor_rules._compat.operators import OpOverload, has_dtensor_entry

# The specs of the tensor arguments, in order, and of the results.
Option = tuple[Sequence[Spec], Sequence[Spec | None]]

_TABLES = ("op_strategy_funcs", "op_single_dim_strategy_funcs", "op_to_rules")
_published: set[OpOverload] = set()


def has_own_strategy(op: OpOverload) -> bool:
    """Whether DTensor's own dispatch runs the op, by anything but a rule's published strategy."""
    dispatcher: Any = DTensor._op_dispatcher
    in_tables = any(op in getattr(dispatcher.sharding_propagator, table, ()) for table in _TABLES)
    return (
        (in_tables and op not in _published)
        or op in dispatcher._custom_op_handlers
        or op is torch.ops.aten._local_scalar_dense.default  # the propagator's one special case
    )


def has_strategy(op: OpOverload) -> bool:
    """Whether torch, a rule or the user has told DTensor how to run the op.

    DTensor may run other ops too, where it can derive a strategy from their decomposition.
    """
    return has_own_strategy(op) or has_dtensor_entry(op)


def refusal(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """Why the op's strategy fails on these DTensors, or nothing. No kernel runs."""
    dispatcher: Any = DTensor._op_dispatcher
    if op in dispatcher._custom_op_handlers or has_dtensor_entry(op):
        return ""
    try:
        # A fake kernel's error is logged with its traceback.
        with mock.patch.object(fake_tensor.log, "disabled", True):
            schema = dispatcher.unwrap_to_op_info(op, tuple(args), kwargs).schema
            dispatcher.sharding_propagator.propagate_op_sharding_non_cached(schema)
    except Exception as error:
        return f"{type(error).__name__}: {error}".partition("\n")[0]
    return ""


def may_derive_strategy(op: OpOverload) -> bool:
    """Whether this torch tries the op's decomposition where it has no strategy."""
    derived = getattr(DTensor._op_dispatcher.sharding_propagator, "decomp_strategy", None)
    return derived is not None and bool(derived.has_decomp(op))


def _convert(schema: OpSchema, options: Callable[..., Iterable[Option]]) -> OpStrategy:
    sources: list[OpStrategy] = []

    def to_spec(value: Any) -> Any:
        if isinstance(value, OpStrategy):
            sources.append(value)
            return value.strategies[0].output_spec
        items = value.children if isinstance(value, TupleStrategy) else value
        return [to_spec(item) for item in items] if isinstance(items, list | tuple) else value

    args = [to_spec(value) for value in schema.args_schema]
    kwargs = {name: to_spec(value) for name, value in schema.kwargs_schema.items()}
    return OpStrategy(
        [
            OpSpec(
                output_specs=(results[0] if len(results) == 1 else tuple(results) or None),
                input_specs=tuple(inputs),
                redistribute_cost=list(map(generate_redistribute_costs, sources, inputs)),
            )
            for inputs, results in options(args, kwargs)
        ]
    )


def set_strategy(
    op: OpOverload,
    options: Callable[..., Iterable[Option]],
    first_static: int,
    static_keywords: list[str],
) -> None:
    """`options(args, kwargs)` gets the arguments with a Spec in place of each DTensor."""
    propagator: Any = DTensor._op_dispatcher.sharding_propagator
    replaced = op in propagator.op_strategy_funcs
    _published.add(op)
    info = RuntimeSchemaInfo(first_static, static_keywords, needs_pytree=True)
    propagator.register_op_strategy(op, lambda schema: _convert(schema, options), info)
    if replaced:
        propagator.propagate_op_sharding.cache_clear()
