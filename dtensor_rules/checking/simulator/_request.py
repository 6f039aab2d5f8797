"""What a user has asked to check, in a form that can be sent to a child process."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from dtensor_rules._compat.simulation import ThreadMode, simulated_mesh
from dtensor_rules._errors import ShardingError
from dtensor_rules._schema import is_op, resolve_op
from dtensor_rules.checking.child._children import in_child
from dtensor_rules.checking.child._experiments import Crashed, packed, unpacked
from dtensor_rules.checking.oracle._randomness import leaving_no_trace
from dtensor_rules.checking.oracle._reference import Reference
from dtensor_rules.checking.oracle._sample import Sample, as_names, require_small, take_sample
from dtensor_rules.checking.oracle._state import State
from dtensor_rules.checking.oracle._variants import (
    first_reference,
    most_telling,
    references_for,
    require_options,
)
from dtensor_rules.checking.simulator._harness import Harness, simulating
from dtensor_rules.checking.simulator._target import Target
from dtensor_rules.sharding.internals import Kwargs, subject_named

_T = TypeVar("_T")
_USUAL_MESHES = ((2,), (3,), (4,), (5,), (6,), (2, 2), (2, 3), (3, 2))


def prepare_meshes(device: torch.device) -> None:
    """They are cached, and a fork would make them anew for every check."""
    for shape in _USUAL_MESHES if device.type == "cpu" else ():
        for rank in range(math.prod(shape)):
            simulated_mesh("cpu", shape, rank)


@dataclass(frozen=True)
class ProvenValues:
    """Other values than the sample's, on which a child has called the kernel without harm."""

    origin: str
    tensors: bytes
    ignored: dict[int, int]

    @staticmethod
    def of(harness: Harness) -> "ProvenValues":
        sample = most_telling(harness.references).sample
        return ProvenValues(sample.origin, packed(sample.tensors), harness.given.ignored)

    def references(self, given: Reference) -> list[Reference]:
        if self.origin == given.sample.origin:
            return [given]
        other = given.of(given.sample.with_tensors(unpacked(self.tensors), self.origin))
        given.mutated, given.ignored = other.mutated, self.ignored
        return [given, other]


class Request:
    """The subject and the sample as the user has passed them, and the options."""

    def __init__(
        self,
        subject: Any,
        args: Any,
        kwargs: Kwargs | None,
        fixed: str | Iterable[str],
        rtol: float | None,
        max_elements: int,
    ) -> None:
        subject = subject_named(subject)
        self.subject = resolve_op(subject) if is_op(subject) else subject
        self._args, self._kwargs = args, kwargs
        self.fixed, self.rtol, self._max_elements = as_names(fixed), rtol, max_elements

    def sample(self, target: Target) -> Sample:
        """Refuses bad input."""
        sample = take_sample(target.signature, self._args, self._kwargs)
        require_options(sample, self.fixed, self.rtol)
        elements = sum(tensor.numel() for tensor in sample.tensors)
        require_small(target.name, "arguments", elements, self._max_elements)
        return sample

    @contextlib.contextmanager
    def first_reference(self, target: Target, sample: Sample) -> Iterator[Reference]:
        """Afterwards the function's own state, and any Generator argument, are as they were."""
        with contextlib.ExitStack() as stack:
            state = stack.enter_context(State(target.call).kept())
            for _, value in sample.values():
                if isinstance(value, torch.Generator):
                    stack.callback(value.set_state, value.get_state())
            given = first_reference(target.call, sample, self.rtol, state)
            results = (v for label, v in given.outcome.items() if label.startswith("result"))
            elements = sum(value.numel() for value in results if torch.is_tensor(value))
            require_small(target.name, "results", elements, self._max_elements)
            yield given

    @contextlib.contextmanager
    def harness(
        self,
        target: Target,
        sample: Sample,
        mode: Callable[[], ThreadMode] | None = None,
        proven: ProvenValues | None = None,
    ) -> Iterator[Harness]:
        with (
            simulating(sample.device, mode) as simulator,
            self.first_reference(target, sample) as given,
        ):
            references = proven.references(given) if proven else references_for(given, self.fixed)
            # A catch-all kernel runs before DTensor sees the call, and would pass with any rule.
            if target.op is not None and not given.calls_of({target.name}):
                target = target.as_function()
            yield Harness(target, references, simulator, self.fixed)

    def in_child(
        self, target: Target, check: Callable[[], _T], answer: Callable[[Any], object] | None = None
    ) -> _T:
        """Raises NoChild if none can run the check."""
        sample = self.sample(target)
        prepare_meshes(sample.device)

        def call_sample() -> None:
            with leaving_no_trace(sample.device), self.first_reference(target, sample):
                pass

        try:
            return in_child(check, sample.device, call_sample, answer)
        except Crashed as crash:
            raise ShardingError(
                f"{target.name} fails on whole tensors, before anything is split: a call that had "
                f"worked before {crash}. It may write outside its tensors. Mend that first, or "
                "name in fixed= the tensors whose values must not be varied."
            ) from None
