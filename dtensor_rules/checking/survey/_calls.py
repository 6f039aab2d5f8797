"""The calls of one kernel that a survey keeps, with copies of their arguments."""

import copy
import dataclasses
import enum
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from dtensor_rules._compat.operators import OpOverload
from dtensor_rules._compat.simulation import outside_modes, tree_map
from dtensor_rules.checking.child._settings import ThreadSettings
from dtensor_rules.checking.oracle._comparison import describe
from dtensor_rules.checking.oracle._sample import Sample, is_inexact
from dtensor_rules.sharding.internals import Args, Kwargs, kernel_and_signature

Subject = OpOverload | type[torch.autograd.Function]
# The kernels that were running around a call, outermost first. A rule on one hides the call.
Owners = tuple[Subject, ...]

_MAX_FORMS = 32
_MAX_CALLS_OF_A_FORM = 16
_MAX_COPIED = 1 << 20  # elements. Larger floats are shared: any values of theirs make a sample.
_MAX_SHOWN = 40
_CONSTANTS = (int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype)


def is_plain_data(value: Any) -> bool:
    """Whether its `repr` says all about it, and is the same in every process."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        return all(it.repr and is_plain_data(getattr(value, it.name)) for it in fields)
    if isinstance(value, list | tuple | dict):
        return all(map(is_plain_data, value.items() if isinstance(value, dict) else value))
    return isinstance(value, _CONSTANTS)


def flags_of(value: Any) -> Hashable:
    """What of an argument may select another computation, short of sizes and numbers."""
    if isinstance(value, torch.Tensor):
        return value.ndim, value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(flags_of, value))
    if isinstance(value, bool | str | enum.Enum | torch.dtype):
        return value
    if not isinstance(value, _CONSTANTS) and is_plain_data(value):
        return repr(value)
    return type(value).__name__, isinstance(value, float) and value == 0


def _sizes(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_sizes, value))
    if isinstance(value, torch.Tensor):
        return tuple(value.shape)
    return repr(value) if isinstance(value, int | float) else None


def _kept(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value) if is_plain_data(value) else value
    with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False), outside_modes():
        tensor = value.detach().as_subclass(torch.Tensor)
        shared = is_inexact(tensor) and tensor.numel() > _MAX_COPIED and not tensor.is_inference()
        return tensor if shared else tensor.clone()


def _shown(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return describe(value)
    if isinstance(value, list | tuple):
        text = ", ".join(map(_shown, value[:_MAX_SHOWN]))
        return f"[{text}]" if len(text) <= 2 * _MAX_SHOWN else f"[{len(value)} items]"
    if is_plain_data(value) or isinstance(value, torch.device | torch.layout):
        return text if len(text := repr(value)) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."
    return f"<{type(value).__name__}>"


def text_of(sample: Sample) -> str:
    return ", ".join(f"{parameter.name}={_shown(value)}" for parameter, value in sample.values())


@dataclass(eq=False)
class RecordedCall:
    """It stands for all calls with the same shapes, dtypes, flags and numbers."""

    sample: Sample
    flags: Hashable
    settings: ThreadSettings
    in_backward: bool
    count: int = 1
    results: int = 1  # that a rule lists for a Function class


@dataclass(eq=False)
class RecordedKernel:
    subject: Subject
    caller: str  # the module whose code made the first call
    # Whether __torch_dispatch__ has seen the op, as DTensor would.
    reached: bool = False
    # Of an op that has a strategy: why that fails, and calls for which it works.
    refusal: str = ""
    accepted: list[Sample] = field(default_factory=list)
    _forms: dict[tuple[Owners, Hashable], dict[Hashable, RecordedCall]] = field(
        default_factory=dict
    )
    _dropped: dict[Owners, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.signature = kernel_and_signature(self.subject)[1]

    @property
    def op(self) -> OpOverload | None:
        return self.subject if isinstance(self.subject, OpOverload) else None

    @property
    def name(self) -> str:
        """As `rules()` lists it."""
        subject = self.subject
        if isinstance(subject, OpOverload):
            return str(subject.name())
        return f"{subject.__module__}.{subject.__qualname__}"

    def reach(self) -> None:
        """From here on the op is recorded as DTensor gets it, after autocast and autograd."""
        if not self.reached:
            self.reached = True
            self._forms.clear()

    def add(
        self, args: Args, kwargs: Kwargs, owners: Owners, in_backward: bool
    ) -> RecordedCall | None:
        given = Sample(self.signature, args, kwargs)
        values = [value for _, value in given.values()]
        flags = flags_of(values)
        broadcasts = tuple(size < 2 for tensor in given.tensors for size in tensor.shape)
        key, sizes = (owners, (flags, broadcasts)), _sizes(values)
        calls = self._forms.get(key, {})
        if sizes in calls:
            calls[sizes].count += 1
        elif len(calls) == _MAX_CALLS_OF_A_FORM or (not calls and len(self._forms) == _MAX_FORMS):
            self._dropped[owners] = self._dropped.get(owners, 0) + 1
        else:
            sample = Sample(self.signature, *tree_map(_kept, (list(args), dict(kwargs))))
            device = sample.device if sample.tensors else torch.device("cpu")
            calls[sizes] = RecordedCall(sample, flags, ThreadSettings.current(device), in_backward)
            self._forms[key] = calls
        return calls.get(sizes)

    def calls(self, open_kernels: set[Subject]) -> Iterator[RecordedCall]:
        """Those that would get DTensors, if only the `open_kernels` pass DTensors on."""
        for (owners, _), calls in self._forms.items():
            yield from calls.values() if open_kernels.issuperset(owners) else ()

    def runs_inside(self, subject: Subject) -> bool:
        return any(subject in owners for owners, _ in self._forms)

    def dropped(self, open_kernels: set[Subject]) -> int:
        return sum(n for owners, n in self._dropped.items() if open_kernels.issuperset(owners))
