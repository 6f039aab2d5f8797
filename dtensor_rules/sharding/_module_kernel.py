"""A module's forward as a function of its parameters and buffers too."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from dtensor_rules._compat import modules
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import _signature
from dtensor_rules.sharding._signature import Parameter, Signature

# Where a module keeps a value: the dict, and the key in it.
_Slot = tuple[dict[str, Any], str]


class ModuleKernel:
    """Takes the arguments of `forward`, and as keywords all that `held` gives.

    While `forward` runs, the module holds those in place of its own.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        # One that the instance has, as where another library has patched it.
        forward = vars(module).get("forward")
        earlier = getattr(forward, "kernel", None)
        self.own_forward: Any = earlier.own_forward if type(earlier) is ModuleKernel else forward
        declared = _signature.of_function(self.forward)
        self._arguments = tuple(declared.parameters)
        self._integers = tuple(
            name
            for name, value in vars(module).items()
            if (type(value) is int and not name.startswith("_")) or name == "training"
        )
        held = [
            Parameter(name, "tensor", "Tensor", None)
            if isinstance(value, torch.Tensor)
            else Parameter(
                name, "int" if type(value) is int else "other", type(value).__name__, None
            )
            for name, value in self.held().items()
        ]
        self.signature = Signature(
            type(module).__name__,
            [*declared.parameters.values(), *held],
            more_positions=declared.more_positions,
            more_keywords=declared.more_keywords,
            held=self.held,
        )

    @property
    def forward(self) -> Callable[..., Any]:
        """As it would be without a rule."""
        if self.own_forward is not None:
            return self.own_forward  # type: ignore[no-any-return]
        return inspect.getattr_static(type(self.module), "forward").__get__(self.module)  # type: ignore[no-any-return]

    def call_forward(self, args: Any, kwargs: Any) -> Any:
        if self.own_forward is not None:
            return self.own_forward(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _slots(self) -> dict[str, _Slot]:
        """Found anew for each call, as FSDP and adapters replace parameters and submodules."""
        slots = {}
        for path, part in self.module.named_modules(remove_duplicate=False):
            for table in modules.tensor_tables(part):
                for key, tensor in table.items():
                    if tensor is not None:
                        slots[self._name(f"{path}.{key}" if path else key)] = table, key
        return slots

    def _name(self, name: str) -> str:
        return f"self.{name}" if name in self._arguments else name

    def held(self) -> dict[str, Any]:
        """The parameters and buffers, the ints that the module keeps, and `training`."""
        found = {name: table[key] for name, (table, key) in self._slots().items()}
        for name in self._integers:
            found[self._name(name)] = getattr(self.module, name)
        return found

    def _refuse_inner_units(self) -> None:
        for path, part in self.module.named_modules():
            if path and modules.is_fsdp_unit(part):
                raise ShardingError(
                    f"{self.signature.name}: {path} is an FSDP unit of its own, so the rule would "
                    "not get the parameters that it computes with. Call fully_shard on the module "
                    "that has the rule, or on one around it."
                )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call_holding(self.call_forward, args, kwargs)

    def _is_cache(self, name: str, own: torch.Tensor, given: torch.Tensor) -> bool:
        """A buffer that is not saved, and that `forward` got whole."""
        path, _, key = name.removeprefix("self.").rpartition(".")
        unsaved = key in modules.unsaved_buffers(self.module.get_submodule(path))
        return unsaved and not isinstance(own, DTensor) and own.shape == given.shape

    def call_holding(self, call: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
        """Takes what the module is to hold out of `kwargs`."""
        self._refuse_inner_units()
        slots = self._slots()
        own = {name: table[key] for name, (table, key) in slots.items()}
        given = {name: kwargs.pop(name, tensor) for name, tensor in own.items()}
        integers = {}
        for name in self._integers:
            value = kwargs.pop(self._name(name), None)
            if value is not None and value != getattr(self.module, name):
                integers[name] = getattr(self.module, name)
                setattr(self.module, name, value)
        for name, (table, key) in slots.items():
            table[key] = given[name]
        replaced = []
        try:
            results = call(args, kwargs)
            for name, (table, key) in slots.items():
                if table[key] is not given[name]:
                    if self._is_cache(name, own[name], given[name]):
                        own[name] = table[key]
                    else:
                        replaced.append(name)
        finally:
            for name, (table, key) in slots.items():
                table[key] = own[name]
            for name, value in integers.items():
                setattr(self.module, name, value)
        if replaced:
            raise ShardingError(
                f"{self.signature.name} assigned to {replaced[0]}, which would hold one rank's "
                f"values. Write to it in place, and say so: wrap(..., mutates=[{replaced[0]!r}])."
            )
        return results


class _InPlaceOfForward:
    """The module holds what `forward` would see. The function gets what it has parameters for."""

    def __init__(self, kernel: ModuleKernel, function: Callable[..., Any]) -> None:
        self._kernel = kernel
        self.__wrapped__: Callable[..., Any] = (
            function.__wrapped__ if isinstance(function, _InPlaceOfForward) else function
        )
        declared = _signature.of_function(self.__wrapped__)
        self._wanted = [
            name
            for name in kernel.signature.held_names
            if declared.more_keywords or name in declared.parameters
        ]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        wanted = {name: kwargs[name] for name in self._wanted if name in kwargs}

        def call(args: Any, kwargs: Any) -> Any:
            return self.__wrapped__(*args, **kwargs, **wanted)

        return self._kernel.call_holding(call, args, kwargs)


def in_place_of(kernel: Any, function: Any) -> Any:
    """`function`, a collective function or a fake, made to take the arguments of `kernel`."""
    if isinstance(kernel, ModuleKernel) and callable(function):
        return _InPlaceOfForward(kernel, function)
    return function
