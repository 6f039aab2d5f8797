"""Registers a rule unless the op has a strategy.

DTensor also derives strategies from decompositions. No table says where that works, so the package
names a decomposable op only if some of its calls then stop, raise or give wrong numbers.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.torch_version import TorchVersion

from dtensor_rules._compat import operators
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules._compat.strategies import has_strategy
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import register
from dtensor_rules.sharding.internals import RuleLike

# From that version on, the strategies that torch derives for a few more ops work.
BEFORE_2_13 = TorchVersion(torch.__version__) < "2.13"


def lacking(names: str) -> Iterator[OpOverload]:
    """Those of the aten ops, spelled `name` or `name.overload`, that exist and need a rule."""
    for name in names.split():
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        if op is not None and not has_strategy(op) and not operators.runs_before_subclasses(op):
            yield op


def offer(names: str, rule: RuleLike, collective: Callable[..., Any] | None = None) -> None:
    """`collective` gets the op in front of its usual arguments."""
    for op in lacking(names):
        give(op, rule, collective)


def give(op: OpOverload, rule: RuleLike, collective: Callable[..., Any] | None = None) -> None:
    register(op, rule, collective=collective and functools.partial(collective, op))
    for variant, outs in _out_variants(op):
        if not has_strategy(variant):
            operators.set_dtensor_entry(variant, functools.partial(_call_and_copy, op, outs))


def _out_variants(op: OpOverload) -> Iterator[tuple[OpOverload, list[str]]]:
    """The overloads that take the op's arguments and a tensor for each result, with their names."""
    schema = operators.schema_of(op)
    if not schema.returns or any(str(result.type) != "Tensor" for result in schema.returns):
        return
    inputs = [(it.name, str(it.type)) for it in schema.arguments]
    for overload in op.overloadpacket.overloads():
        variant = getattr(op.overloadpacket, overload)
        arguments = operators.schema_of(variant).arguments
        outs = [it.name for it in arguments if it.is_out]
        others = [(it.name, str(it.type)) for it in arguments if not it.is_out]
        if others == inputs and len(outs) == len(schema.returns):
            yield variant, outs


def _call_and_copy(
    op: OpOverload,
    names: list[str],
    cls: type,
    variant: OpOverload,
    types: object,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Runs an `out=` overload. Its kernel would resize a shard without the DTensor knowing."""
    outs = [kwargs[name] for name in names]
    results = op(*args, **{name: it for name, it in kwargs.items() if name not in names})
    results = results if len(names) > 1 else [results]
    for name, out, result in zip(names, outs, results, strict=True):
        if result is None:
            continue
        fits = out.shape == result.shape and torch.can_cast(result.dtype, out.dtype)
        if not (fits and isinstance(out, DTensor)):
            raise ShardingError(
                f"{variant.name()}: {name} is a {type(out).__name__} of {tuple(out.shape)} and "
                f"{out.dtype}. Pass a DTensor of {tuple(result.shape)} and {result.dtype}, as a "
                f"DTensor cannot be resized, or leave {name}= out."
            )
        out.copy_(result)
    return tuple(outs) if len(outs) > 1 else outs[0]
