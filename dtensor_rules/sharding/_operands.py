"""Finds the tensors of a call, and asks the rule engine for a plan."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dtensor_rules import _C
from dtensor_rules._compat import dtensor
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding._checked_rule import CheckedRule
from dtensor_rules.sharding._signature import Signature

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
# The position or keyword of an argument, and the index in it if it is a list.
Position = tuple[int | str, int]

NOT_IN_LIST = -1
_INT_BITS = 62
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, numbers.Number)


@dataclass(frozen=True)
class KernelFacts:
    """What a plan needs to know of a kernel, besides its rule."""

    mutated: frozenset[str] = frozenset()
    declares_writes: bool = True  # it writes to nothing else
    is_op: bool = False  # it runs below autograd
    held: frozenset[str] = frozenset()  # by a module, which is the same on all ranks


@dataclass(slots=True)
class Operand:
    """What every rank knows of a tensor argument."""

    name: str
    index: int
    list_length: int
    shape: Sequence[int]
    dtype: torch.dtype
    layout: _C.Layout
    first: int | None = None  # the first operand that is this very tensor
    derives_gradient: bool = False
    plain: bool = False
    mesh: int = 0  # among the call's

    @property
    def label(self) -> str:
        return self.name if self.index == NOT_IN_LIST else f"{self.name}[{self.index}]"


def by_key(args: Args, kwargs: Kwargs) -> list[tuple[int | str, Any]]:
    return [*enumerate(args), *kwargs.items()]


def find(args: Args, kwargs: Kwargs, kind: type) -> Iterator[tuple[Position, int, Any]]:
    """The values of this kind, with their positions and their lists' lengths, in C++'s order."""
    for key, value in by_key(args, kwargs) if kwargs else enumerate(args):
        if isinstance(value, kind):
            yield (key, NOT_IN_LIST), 0, value
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                if isinstance(item, kind):
                    yield (key, index), len(value), item


def values_at(positions: Sequence[Position], args: Args, kwargs: Kwargs) -> list[Any]:
    values = []
    for key, index in positions:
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
    positions: Sequence[Position], values: Sequence[Any], args: Args, kwargs: Kwargs
) -> tuple[list[Any], dict[str, Any]]:
    new_args, new_kwargs = list(args), dict(kwargs)
    lists: dict[int | str, list[Any]] = {}
    for (key, index), value in zip(positions, values, strict=True):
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
        if value is not None and argument.element is not None:
            if not isinstance(value, list | tuple) or not -len(value) <= argument.element < len(
                value
            ):
                raise ShardingError(
                    f"the rule names {argument.label}, but {argument.parameter.name} is {value!r}. "
                    "Pass a list of ints that has this element, or correct the rule."
                )
            value = value[argument.element]
        if value is None:
            continue
        if isinstance(value, numbers.Integral):
            value = int(value)
            if argument.keyed and value.bit_length() > _INT_BITS:
                raise ShardingError(
                    f"{argument.label} is {value}, which is no size or dim of a tensor. "
                    "Correct the argument or the rule."
                )
        elif not isinstance(value, torch.SymInt):
            raise ShardingError(
                f"{argument.label} is a {type(value).__name__}, but the rule uses it as an int. "
                "Pass an int, or a function that returns the rule."
            )
        integers[argument.label] = value if argument.keyed else 0
    return integers


def _require_tensors(rule: CheckedRule, args: Args, kwargs: Kwargs) -> None:
    """Positions in any other form would stay global."""
    for mention in rule.positions:
        value = Signature.value(rule.parameters[mention.name], args, kwargs)
        items = value if isinstance(value, list | tuple) else (value,)
        if not all(isinstance(item, torch.Tensor | None) for item in items):
            raise ShardingError(
                f"{rule.parameters[mention.name].name} is a {type(value).__name__}, but the rule "
                f"says {mention.name} = {mention.clause}({mention.factor}). "
                "Pass a tensor of integers, and convert it inside the function."
            )


def make_plan(
    name: str,
    rule: CheckedRule,
    kernel: KernelFacts,
    mesh_shape: Sequence[int],
    operands: Sequence[Operand],
    args: Args,
    kwargs: Kwargs,
    *other_mesh_shapes: Sequence[int],
    local: _C.Local | None = None,
    unstated: Mapping[int, int] | None = None,
) -> _C.Plan:
    """`unstated` has, for each DTensor on a sub-mesh, a bit for each mesh dim that it lacks."""
    tensors = [
        (
            rule.names.get(operand.name, operand.name),
            operand.name,
            operand.index,
            operand.list_length,
            operand.shape,
            operand.dtype.itemsize,
            operand.layout,
            i if operand.first is None else operand.first,
            operand.name in kernel.mutated,
            operand.derives_gradient,
            operand.plain,
            not (operand.plain and operand.shape)
            or operand.name in kernel.held
            or dtensor.allows_plain_tensors(),
            operand.dtype.is_floating_point,
            operand.mesh,
        )
        for i, operand in enumerate(operands)
    ]
    given_numbers = {
        rule.names[parameter.name]
        for parameter in rule.mentioned
        if isinstance(Signature.value(parameter, args, kwargs), _NUMBERS)
    }
    meshes = [mesh_shape, *other_mesh_shapes]
    try:
        _require_tensors(rule, args, kwargs)
        return _C.Plan(
            *(rule.parsed, meshes, tensors, _integers(rule, args, kwargs), given_numbers),
            *(rule.result_kinds, rule.whole_because, kernel.is_op, kernel.declares_writes),
            local,
            unstated or {},
        )
    except ShardingError as error:
        raise ShardingError(f"{name}: {error}") from None
