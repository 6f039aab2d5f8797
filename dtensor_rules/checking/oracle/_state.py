"""What a function keeps between calls: the buffers of its modules, and tensors that it captures."""

import contextlib
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch

from dtensor_rules._compat.modules import unsaved_buffers
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules._compat.simulation import outside_modes
from dtensor_rules.checking.oracle._sample import is_ordinary, same_values
from dtensor_rules.sharding.internals import ModuleKernel, Wrapped

STATE = "the function's own "
_MAX_DEPTH = 4
_MAX_ITEMS = 256
_MAX_BYTES = 64 << 20


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What a call of `value`, or a use of it, can reach."""
    if isinstance(value, Wrapped):
        yield name, value.callee.kernel
    elif isinstance(value, ModuleKernel):
        yield name, value.module
    elif isinstance(value, functools.partial):
        yield from ((name, value.func), ("args", value.args), *value.keywords.items())
    elif isinstance(value, types.MethodType):
        yield from (("self", value.__self__), (name, value.__func__))
    elif isinstance(value, types.FunctionType):
        with contextlib.suppress(ValueError):  # a variable that is not yet assigned
            found = inspect.getclosurevars(value)
            yield from (*found.nonlocals.items(), *found.globals.items())
    elif isinstance(value, list | tuple | dict) and len(value) <= _MAX_ITEMS:
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        yield from ((f"{name}[{key!r}]", item) for key, item in items)


def _is_owner(name: str, value: Any) -> bool:
    """A module, or another object whose method is called."""
    if isinstance(value, OpOverload | type | types.FunctionType | types.ModuleType):
        return False
    return isinstance(value, torch.nn.Module) or (name == "self" and hasattr(value, "__dict__"))


def _attributes(name: str, owner: Any) -> Iterator[tuple[str, Any, bool]]:
    """Each with whether it is saved with a model, and so is no cache."""
    if not isinstance(owner, torch.nn.Module):
        yield from ((f"{name}.{key}", value, False) for key, value in vars(owner).items())
        return
    for path, module in owner.named_modules(prefix=name):
        saved = dict(module.named_buffers(recurse=False))
        caches = unsaved_buffers(module)
        saved.update(module.named_parameters(recurse=False))
        for key, value in (vars(module) | saved).items():
            yield f"{path}.{key}", value, key in saved and key not in caches


class State:
    """The state of `function` at the time of making this. Without a function, it is empty."""

    def __init__(self, function: Any = None) -> None:
        self._function = function
        self._owners: list[tuple[str, Any]] = []
        self._captured: dict[str, torch.Tensor] = {}
        self._find("self", function, _MAX_DEPTH, set())
        # A module's own tensors are arguments of its kernel, and are copied and compared as such.
        held = function.held().values() if isinstance(function, ModuleKernel) else ()
        self._arguments = {id(value): value for value in held}
        # A cache and its recorded length must go back together, so all attributes do.
        tables = [
            vars(part)
            for _, owner in self._owners
            for part in (owner.modules() if isinstance(owner, torch.nn.Module) else (owner,))
        ]
        tables += [value for table in tables for value in table.values() if type(value) is dict]
        self._tables = [(table, dict(table)) for table in tables]
        self._values: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._unwatched: set[str] = set()
        room = _MAX_BYTES
        for label, tensor, _ in sorted(self._tensors(), key=lambda found: found[1].nbytes):
            if (room := room - tensor.nbytes) < 0:
                self._unwatched.add(label)
                continue
            with outside_modes():
                self._values[label] = tensor, tensor.clone()

    def _find(self, name: str, value: Any, depth: int, seen: set[int]) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            self._captured[name] = value
        elif parts := list(_parts(name, value)):
            for part in parts if depth else ():
                self._find(*part, depth - 1, seen)
        elif _is_owner(name, value):
            self._owners.append((name, value))

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        captured = [(name, tensor, False) for name, tensor in self._captured.items()]
        owned = [found for owner in self._owners for found in _attributes(*owner)]
        for name, value, saved in (*captured, *owned):
            ordinary = isinstance(value, torch.Tensor) and is_ordinary(value)
            if ordinary and not (value.requires_grad and value.is_leaf):
                yield STATE + name, value, saved

    def now(self) -> "State":
        return State(self._function) if self._owners or self._captured else self

    def restore(self) -> None:
        for table, items in self._tables:
            for key in table.keys() - items.keys():
                del table[key]
            table.update(items)
        with outside_modes():
            for tensor, copy in self._values.values():
                if id(tensor) in self._arguments:
                    continue
                if tensor.shape != copy.shape:
                    tensor.data = copy.clone()
                elif not same_values(tensor, copy):
                    # Autograd may have saved it, and must not count this write.
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data.copy_(copy)

    @contextlib.contextmanager
    def kept(self) -> Iterator["State"]:
        """Restores it afterwards."""
        try:
            yield self
        finally:
            self.restore()

    def initial(self, label: str) -> torch.Tensor | None:
        return self._values[label][1] if label in self._values else None

    def changes(self) -> dict[str, torch.Tensor]:
        """The tensors with new values. One that is new, or has a new shape, may be a cache."""
        found = {}
        for label, tensor, saved in self._tensors():
            before = self.initial(label)
            comparable = saved or (before is not None and before.shape == tensor.shape)
            if comparable and label not in self._unwatched and id(tensor) not in self._arguments:
                with outside_modes():
                    if before is None or not same_values(tensor.detach(), before):
                        found[label] = tensor
        return found


NO_STATE = State()
