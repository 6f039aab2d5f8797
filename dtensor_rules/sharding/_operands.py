"""Finds the tensors of a call, and asks the rule engine for a plan."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dtensor_rules import _C
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding._checked_rule import CheckedRule
from dtensor_rules.sharding._signature import Signature

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
# The position or keyword of an argument, and the index in it if it is a list.
Seat = tuple[int | str, int]

NOT_IN_LIST = -1


@dataclass(slots=True)
class Operand:
    """What every rank knows of a tensor argument."""

    name: str
    index: int
    list_length: int
    shape: Sequence[int]
    dtype: torch.dtype
    layout: _C.Layout
    mutated: bool = False
    derives_gradient: bool = False

    @property
    def label(self) -> str:
        return self.name if self.index == NOT_IN_LIST else f"{self.name}[{self.index}]"


def by_key(args: Args, kwargs: Kwargs) -> list[tuple[int | str, Any]]:
    return [*enumerate(args), *kwargs.items()]


def find(args: Args, kwargs: Kwargs, kind: type) -> Iterator[tuple[Seat, int, Any]]:
    """The values of this kind, each with its seat and the length of its list, in C++'s order."""
    for key, value in by_key(args, kwargs):
        if isinstance(value, kind):
            yield (key, NOT_IN_LIST), 0, value
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                if isinstance(item, kind):
                    yield (key, index), len(value), item


def values_at(seats: Sequence[Seat], args: Args, kwargs: Kwargs) -> list[Any]:
    values = []
    for key, index in seats:
        value = args[key] if isinstance(key, int) else kwargs[key]
        values.append(value if index == NOT_IN_LIST else value[index])
    return values


def like(sequence: Sequence[Any], items: list[Any]) -> Any:
    """`items` in the type of `sequence`, which may be a named tuple."""
    if isinstance(sequence, list):
        return items
    kind: Any = type(sequence)
    return kind(*items) if hasattr(sequence, "_fields") else kind(items)


def replace(
    seats: Sequence[Seat], values: Sequence[Any], args: Args, kwargs: Kwargs
) -> tuple[list[Any], dict[str, Any]]:
    new_args, new_kwargs = list(args), dict(kwargs)
    lists: dict[int | str, list[Any]] = {}
    for (key, index), value in zip(seats, values, strict=True):
        holder: Any = new_args if isinstance(key, int) else new_kwargs
        if index == NOT_IN_LIST:
            holder[key] = value
            continue
        if key not in lists:
            lists[key] = list(holder[key])
        lists[key][index] = value
    for key, items in lists.items():
        holder = new_args if isinstance(key, int) else new_kwargs
        holder[key] = like(holder[key], items)
    return new_args, new_kwargs


def _integers(rule: CheckedRule, args: Args, kwargs: Kwargs) -> dict[str, int]:
    integers: dict[str, Any] = {}
    for argument in rule.integers:
        value = Signature.value(argument.parameter, args, kwargs)
        if value is None:
            continue
        if isinstance(value, numbers.Integral):
            value = int(value)
        elif not isinstance(value, torch.SymInt):
            raise ShardingError(
                f"{argument.name} is a {type(value).__name__}, but the rule uses it as an int. "
                "Pass an int, or a function that returns the rule."
            )
        integers[argument.name] = 0 if argument.role == "offset" else value
    return integers


def _added_number(
    rule: CheckedRule, operands: Sequence[Operand], mesh_dims: int, args: Args, kwargs: Kwargs
) -> str:
    """A number in the place of a tensor cannot be Partial, so every rank would add it."""
    for role in ("once", "linear"):
        for parameter in rule.roles[role]:
            if isinstance(Signature.value(parameter, args, kwargs), numbers.Number) and (
                role == "once"
                or any(
                    operand.layout.pending(mesh_dim) == _C.Pending.sum
                    for operand in operands
                    for mesh_dim in range(mesh_dims)
                )
            ):
                return f"{parameter.name} is a number, but {role} needs a tensor"
    return ""


def make_plan(
    name: str,
    rule: CheckedRule,
    mesh_shape: Sequence[int],
    operands: Sequence[Operand],
    args: Args,
    kwargs: Kwargs,
    whole_because: str = "",
) -> _C.Plan:
    names = rule.names
    tensors = [
        (
            names.get(operand.name, operand.name),
            operand.index,
            operand.list_length,
            operand.shape,
            operand.dtype.itemsize,
            operand.layout,
            operand.mutated,
            operand.derives_gradient,
        )
        for operand in operands
    ]
    whole_because = (
        whole_because
        or rule.whole_because
        or _added_number(rule, operands, len(mesh_shape), args, kwargs)
    )
    try:
        integers = _integers(rule, args, kwargs)
        return _C.Plan(rule.parsed, mesh_shape, tensors, integers, rule.result_kinds, whole_because)
    except ShardingError as error:
        raise ShardingError(f"{name}: {error}") from None
