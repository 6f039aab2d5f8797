"""The arguments of one call to an op, and the kernels that an op came with."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dtensor_rules._compat.dispatcher import (
    ALL_BACKENDS,
    CATCH_ALL,
    Kernel,
    OpOverload,
    Schema,
    backend_key,
    has_kernel,
    pytree,
    schema_of,
    shares_memory,
)
from dtensor_rules._compat.operators import default_of


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, function, value)


def is_differentiable(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def holds_tensors(argument: Any) -> bool:
    """Of an argument or a result in a schema."""
    return "Tensor" in str(argument.type)


def written_by(schema: Schema) -> tuple[int, ...]:
    aliases = [argument.alias_info for argument in schema.arguments]
    return tuple(i for i, alias in enumerate(aliases) if alias is not None and alias.is_write)


def unshared(results: Any, others: Iterable[torch.Tensor]) -> Any:
    """Copies the results that share memory with `others` or with each other."""
    seen = list(others)

    def own(result: torch.Tensor) -> torch.Tensor:
        if any(shares_memory(result, other) for other in seen):
            return result.clone()
        seen.append(result)
        return result

    return map_tensors(own, results)


@dataclass(frozen=True)
class Call:
    """One value for each argument of the schema, with defaults filled in."""

    schema: Schema
    values: tuple[Any, ...]

    @classmethod
    def of(cls, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        schema = schema_of(op)
        if len(args) > sum(not argument.kwarg_only for argument in schema.arguments):
            raise TypeError(f"{op.name()}: {len(args)} arguments are too many for {schema}")
        values, named = list(args), dict(kwargs)
        for argument in schema.arguments[len(args) :]:
            if argument.name not in named and not argument.has_default_value():
                raise TypeError(f"{op.name()}: the argument {argument.name} of {schema} is missing")
            values.append(named.pop(argument.name, default_of(argument)))
        if named:
            raise TypeError(f"{op.name()}: {', '.join(named)} is unknown to {schema}, or repeated")
        return cls(schema, tuple(values))

    def run(self, function: Kernel) -> Any:
        pairs = list(zip(self.schema.arguments, self.values, strict=True))
        return function(
            *(value for argument, value in pairs if not argument.kwarg_only),
            **{argument.name: value for argument, value in pairs if argument.kwarg_only},
        )

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(self.values)

    @property
    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)

    @property
    def device(self) -> torch.device:
        devices = (tensor.device for tensor in self.tensors)
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def map(
        self, function: Callable[[torch.Tensor], Any], only: Sequence[int] | None = None
    ) -> "Call":
        """Replaces the tensors of all arguments, or of those at the positions `only`."""
        values = [
            map_tensors(function, value) if only is None or i in only else value
            for i, value in enumerate(self.values)
        ]
        return Call(self.schema, tuple(values))

    def with_tensors(self, tensors: Iterable[Any]) -> "Call":
        supply = iter(tensors)
        return self.map(lambda _: next(supply))


def backend_kernel_key(op: OpOverload, device: torch.device) -> str:
    """The key under which the kernel for this device was registered."""
    keys = (backend_key(device.type), ALL_BACKENDS)
    return next((key for key in keys if has_kernel(op, key)), CATCH_ALL)


def accepts(function: Kernel, schema: Schema, *, with_defaults: bool = True) -> bool | None:
    """Whether a call with the schema's arguments binds. None if the function has no signature."""
    given = [a for a in schema.arguments if with_defaults or not a.has_default_value()]
    try:
        inspect.signature(function).bind(
            *(None for argument in given if not argument.kwarg_only),
            **{argument.name: None for argument in given if argument.kwarg_only},
        )
    except TypeError:
        return False
    except ValueError:
        return None
    return True


def given_defaults(op: OpOverload, function: Kernel) -> Kernel:
    """The dispatcher drops trailing arguments that equal their defaults; this puts them back.

    A function that has no parameters for them is left as it is.
    """
    if not accepts(function, schema_of(op)):
        return function
    return lambda *args, **kwargs: Call.of(op, args, kwargs).run(function)
