"""Makes a call and lists all that it gives: results, arguments afterwards, and gradients."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch

from dtensor_rules._compat.dtensor import version_of
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules._compat.simulation import ThreadMode, tree_map
from dtensor_rules.checking.child._experiments import (
    end_as_corrupted,
    experiment,
    is_child,
    next_key,
)
from dtensor_rules.checking.oracle import _precision
from dtensor_rules.checking.oracle._comparison import Found, Judge
from dtensor_rules.checking.oracle._sample import (
    Sample,
    checksum,
    generator,
    is_ordinary,
    normal,
    same_values,
)
from dtensor_rules.checking.oracle._state import NO_STATE, STATE, State
from dtensor_rules.checking.oracle._values import Values, nudge
from dtensor_rules.sharding.internals import Args, Kwargs

Outcome = dict[str, Any]
Seed = Callable[[str, torch.Tensor], torch.Tensor]
GRADIENT = "the gradient of "
AFTERWARDS = " after the call"
_NUDGES = 4
_CONVOLUTIONS = ("aten::convolution", "aten::convolution_backward")


def _leaves(label: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{label}[{key!r}]", item)
    else:
        yield label, value


def label_results(results: Any) -> Outcome:
    several = results if isinstance(results, tuple) else (results,)
    return dict(leaf for i, item in enumerate(several) for leaf in _leaves(f"result {i}", item))


def upstream(label: str, result: torch.Tensor) -> torch.Tensor:
    """A gradient for a result. Its mean is not zero, so that sums over it do not vanish."""
    return (normal(result, generator("upstream", label)) + 0.5).to(result.dtype)


def _nudged_upstream(run: int, label: str, result: torch.Tensor) -> torch.Tensor:
    return nudge(upstream(label, result), run, label).to(result.dtype)


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def perform(
    call: Callable[..., Any],
    sample: Sample,
    tensors: Sequence[torch.Tensor],
    wanted: Sequence[int] = (),
    mutated: Collection[int] = (),
    hold: Callable[[Any], Any] = _copy,
    seed: Seed = upstream,
    state: State = NO_STATE,
) -> Outcome:
    """`tensors` are the call's to change. It finds the gradients of those that are `wanted`."""
    state.restore()
    leaves = [tensors[i].requires_grad_() for i in wanted]
    with torch.set_grad_enabled(bool(leaves)):
        given = [t.clone() if i in mutated and i in wanted else t for i, t in enumerate(tensors)]
        pairs = zip(sample.names, given, strict=True)
        args, kwargs = sample.arguments([t.clone() if n in sample.scratch else t for n, t in pairs])
        results = label_results(call(*args, **kwargs))
    afterwards = {label + AFTERWARDS: t for label, t in zip(sample.labels, given, strict=True)}
    afterwards |= {label: _copy(tensor) for label, tensor in state.changes().items()}
    outcome = {label: hold(value) for label, value in (results | afterwards).items()}
    if leaves:
        results |= {sample.labels[i] + AFTERWARDS: given[i] for i in mutated}
        ends = {k: v for k, v in results.items() if torch.is_tensor(v) and v.requires_grad}
        seeds = [seed(label, end) for label, end in ends.items()]
        gradients: Sequence[torch.Tensor | None] = [None] * len(leaves)
        if ends:
            gradients = torch.autograd.grad(list(ends.values()), leaves, seeds, allow_unused=True)
        for i, gradient in zip(wanted, gradients, strict=True):
            outcome[GRADIENT + sample.labels[i]] = hold(gradient)
    return outcome


class _Recorder(ThreadMode):
    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self._names = names
        self.calls: list[tuple[OpOverload, Args, Kwargs]] = []

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op.name() in self._names:
            self.calls.append((op, *tree_map(_copy, (args, kwargs or {}))))
        return op(*args, **(kwargs or {}))


class Reference:
    """What one process gives for a sample. Making it raises whatever the call raises."""

    def __init__(
        self,
        call: Callable[..., Any],
        sample: Sample,
        rtol: float | None = None,
        wanted: Sequence[int] = (),
        mutated: Collection[int] = (),
        state: State = NO_STATE,
    ) -> None:
        self.state = state
        # Names this reference in the keys of experiments.
        self.key = next_key(), sample.origin, *(tuple(t.shape) for t in sample.tensors)
        self._narrow: dict[str, float] = {}
        # By the position of a tensor, a value in it that the op is known to leave out.
        self.ignored: dict[int, int] = {}
        self.call, self.sample, self.rtol, self.wanted = call, sample, rtol, wanted
        self.mutated = set(mutated)
        self.values = Values(sample)
        self.judge = Judge(sample.tensors, rtol)
        # If not None, the labels that this sample is meant to test.
        self.only: Collection[str] | None = None
        tensors = list(map(_copy, sample.tensors))
        versions = list(map(version_of, tensors))
        self.outcome = experiment(
            self.key, lambda: perform(call, sample, tensors, wanted, mutated, state=state)
        )
        counted = {i for i, used in enumerate(tensors) if version_of(used) != versions[i]}
        pairs = enumerate(zip(sample.tensors, tensors, strict=True))
        changed = {i for i, (given, used) in pairs if not same_values(given, used.detach())}
        self.mutated |= counted | changed
        self._checksum = self._current_checksum() if is_child() else None

    def _current_checksum(self) -> int:
        values = (*self.sample.tensors, *self.outcome.values())
        return checksum(v for v in values if torch.is_tensor(v) and is_ordinary(v))

    def require_intact(self) -> None:
        """A kernel that overruns its own tensors may hit these, and spoil every later verdict."""
        if self._checksum is not None and self._current_checksum() != self._checksum:
            end_as_corrupted()

    def again(
        self, tensors: Sequence[torch.Tensor], seed: Seed = upstream, purpose: Hashable = None
    ) -> Outcome:
        """Each set of other values than the sample's needs a `purpose` of its own."""
        arguments = self.call, self.sample, list(map(_copy, tensors)), self.wanted, self.mutated
        return experiment(
            (self.key, purpose), lambda: perform(*arguments, seed=seed, state=self.state)
        )

    def calls_of(self, names: Collection[str]) -> list[tuple[OpOverload, Args, Kwargs]]:
        """The calls of these ops that a DTensor would get to see."""
        recorder = _Recorder(names)
        with recorder.active():
            self.again(self.sample.tensors)
        return recorder.calls

    def of(self, sample: Sample) -> "Reference":
        return Reference(self.call, sample, self.rtol, self.wanted, self.mutated, self.state)

    def with_gradients(self, wanted: Sequence[int]) -> "Reference":
        return Reference(self.call, self.sample, self.rtol, wanted, self.mutated, self.state)

    def products(self) -> Outcome:
        """The outcome without the state, and the arguments that the call leaves alone."""
        labels = self.sample.labels
        idle = {label + AFTERWARDS for i, label in enumerate(labels) if i not in self.mutated}
        return {
            label: value
            for label, value in self.outcome.items()
            if label not in idle and not label.startswith(STATE)
        }

    @functools.cached_property
    def _nudged(self) -> list[Outcome]:
        outcomes = []
        for run in range(2 * _NUDGES):
            with contextlib.suppress(Exception):  # such values may be out of the kernel's range
                seed = functools.partial(_nudged_upstream, run)
                outcomes.append(self.again(self.values.nudged(run), seed, run))
        return outcomes

    def _rounds_an_input(self, label: str) -> bool:
        tensors = self.sample.tensors

        def result_with(i: int, tensor: torch.Tensor) -> Any:
            with contextlib.suppress(Exception):
                others = [*tensors[:i], tensor, *tensors[i + 1 :]]
                return self.again(others, purpose=("rounded", i)).get(label)

        return any(
            _precision.rounds_to_tf32(it, self.outcome[label], functools.partial(result_with, i))
            for i, it in _precision.float32_inputs(tensors).items()
        )

    def _narrow_tolerance(self, label: str) -> float:
        """For a float32 value that the kernel computes in a narrower format. Otherwise 0."""
        expected = self.outcome.get(label)
        if self.rtol is not None or not torch.is_tensor(expected):
            return 0.0
        if expected.dtype == torch.float32 and label not in self._narrow:
            self._narrow[label] = _precision.allowed_by_settings(
                self.sample.device, lambda: bool(self.calls_of(_CONVOLUTIONS))
            ) or _precision.TF32_TOLERANCE * self._rounds_an_input(label)
        return self._narrow.get(label, 0.0)

    def difference(self, label: str, found: Found, from_terms: bool = False) -> str:
        """A sentence on how `found` is wrong, or nothing."""
        if self.only is not None and label not in self.only:
            return ""
        expected = self.outcome.get(label)
        if label.startswith(GRADIENT):  # None stands for zeros
            if found.value is None and expected is not None and not expected.any():
                return ""
            if expected is None and found.value is not None:
                expected = torch.zeros_like(found.value)
        if label.startswith(STATE):  # None stands for the value before the call
            expected = self.state.initial(label) if expected is None else expected
            found = Found(self.state.initial(label)) if found.value is None else found

        def by(judge: Judge) -> str:
            return judge.difference(
                found, expected, lambda: [other.get(label) for other in self._nudged], from_terms
            )

        text = by(self.judge)
        if text and (narrow := self._narrow_tolerance(label)):
            text = by(Judge(self.sample.tensors, at_least=narrow))
        return text and f"{label} {text}"

    def matches(self, outcome: Outcome) -> bool:
        return not any(self.difference(label, Found(value)) for label, value in outcome.items())
