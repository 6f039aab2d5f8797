"""Makes a call and lists all that it gives: results, arguments afterwards, and gradients."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from dtensor_rules._compat.dtensor import version_of
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules._compat.simulation import ThreadMode, tree_map
from dtensor_rules.checking.oracle._comparison import Found, Judge
from dtensor_rules.checking.oracle._sample import Sample, generator, normal, same_values
from dtensor_rules.checking.oracle._values import Values, nudge
from dtensor_rules.sharding.internals import Args, Kwargs

Outcome = dict[str, Any]
Seed = Callable[[str, torch.Tensor], torch.Tensor]
GRADIENT = "the gradient of "
AFTERWARDS = " after the call"
_NUDGES = 4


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
) -> Outcome:
    """`tensors` are the call's to change. It finds the gradients of those that are `wanted`."""
    leaves = [tensors[i].requires_grad_() for i in wanted]
    with torch.set_grad_enabled(bool(leaves)):
        given = [t.clone() if i in mutated and i in wanted else t for i, t in enumerate(tensors)]
        pairs = zip(sample.names, given, strict=True)
        args, kwargs = sample.arguments([t.clone() if n in sample.scratch else t for n, t in pairs])
        results = label_results(call(*args, **kwargs))
    afterwards = {label + AFTERWARDS: t for label, t in zip(sample.labels, given, strict=True)}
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
    ) -> None:
        self.call, self.sample, self.rtol, self.wanted = call, sample, rtol, wanted
        self.mutated = set(mutated)
        self.values = Values(sample)
        self.judge = Judge(sample.tensors, rtol)
        # If not None, the labels that this sample is meant to test.
        self.only: Collection[str] | None = None
        tensors = list(map(_copy, sample.tensors))
        versions = list(map(version_of, tensors))
        self.outcome = perform(call, sample, tensors, wanted, mutated)
        counted = {i for i, used in enumerate(tensors) if version_of(used) != versions[i]}
        pairs = enumerate(zip(sample.tensors, tensors, strict=True))
        changed = {i for i, (given, used) in pairs if not same_values(given, used.detach())}
        self.mutated |= counted | changed

    def again(self, tensors: Sequence[torch.Tensor], seed: Seed = upstream) -> Outcome:
        copies = list(map(_copy, tensors))
        return perform(self.call, self.sample, copies, self.wanted, self.mutated, seed=seed)

    def calls_of(self, names: Collection[str]) -> list[tuple[OpOverload, Args, Kwargs]]:
        """The calls of these ops that a DTensor would get to see."""
        recorder = _Recorder(names)
        with recorder.active():
            self.again(self.sample.tensors)
        return recorder.calls

    def of(self, sample: Sample) -> "Reference":
        return Reference(self.call, sample, self.rtol, self.wanted, self.mutated)

    def with_gradients(self, wanted: Sequence[int]) -> "Reference":
        return Reference(self.call, self.sample, self.rtol, wanted, self.mutated)

    def products(self) -> Outcome:
        """The outcome without the arguments that the call leaves alone."""
        labels = self.sample.labels
        idle = {label + AFTERWARDS for i, label in enumerate(labels) if i not in self.mutated}
        return {label: value for label, value in self.outcome.items() if label not in idle}

    @functools.cached_property
    def _nudged(self) -> list[Outcome]:
        outcomes = []
        for run in range(2 * _NUDGES):
            with contextlib.suppress(Exception):  # such values may be out of the kernel's range
                seed = functools.partial(_nudged_upstream, run)
                outcomes.append(self.again(self.values.nudged(run), seed))
        return outcomes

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
        text = self.judge.difference(
            found, expected, lambda: [other.get(label) for other in self._nudged], from_terms
        )
        return text and f"{label} {text}"

    def matches(self, outcome: Outcome) -> bool:
        return not any(self.difference(label, Found(value)) for label, value in outcome.items())
