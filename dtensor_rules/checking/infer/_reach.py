"""Measures how far along a factor the results read each operand, by changing one position."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from dtensor_rules.checking.child._experiments import guessed
from dtensor_rules.checking.infer._draft import ELLIPSIS, Dims, Draft
from dtensor_rules.checking.oracle._reference import AFTERWARDS, Outcome, perform
from dtensor_rules.checking.oracle._sample import generator, is_inexact, normal, wide
from dtensor_rules.checking.oracle._variants import most_telling
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.checking.simulator._positions import are_bounds, with_inner_bounds

_MAX_POSITIONS = 12


@dataclass(frozen=True)
class Reach:
    """In steps of the factor. `wraps` says that one end reads the other, as in a ring."""

    before: int = 0
    after: int = 0
    wraps: bool = False


def _dim_of(dims: Dims, factor: str) -> int | None:
    """From the end, if it stands behind an ellipsis."""
    for at, dim in enumerate(dims):
        if dim.parts[:1] == (factor,) and not (ELLIPSIS in dims[:at] and ELLIPSIS in dims[at:]):
            return at - len(dims) if ELLIPSIS in dims[:at] else at
    return None


def _steps(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    """For each element along `dim`, its step of the factor."""
    length = tensor.shape[dim]
    return torch.arange(length, device=tensor.device) // -(-length // size)


def _changed(old: Outcome, new: Outcome, dims: Mapping[str, int], size: int) -> set[int]:
    found: set[int] = set()
    for label, dim in dims.items():
        if torch.is_tensor(old.get(label)) and old[label].numel():
            a, b = wide(old[label]), wide(new[label])
            differs = ((a != b) & (a == a) & (b == b)).movedim(dim, 0).reshape(a.shape[dim], -1)
            found.update(_steps(a, dim, size)[differs.any(1)].tolist())
    return found


def _reach_of(changes: Mapping[int, set[int]], size: int) -> Reach:
    distances = [0, *(step - at for at, steps in changes.items() for step in steps)]
    rings = {frozenset((step - at) % size for step in steps) for at, steps in changes.items()}
    far = max(map(abs, distances)) > size // 2
    return Reach(max(distances), -min(distances), far and len(rings) == 1 and len(*rings) < size)


def reaches(harness: Harness, draft: Draft, factor: str, size: int) -> dict[str, Reach]:
    """For the float operands that have the factor, by their names in the rule."""
    reference = most_telling(harness.references)
    sample, signature = reference.sample, harness.target.signature
    operands = {
        i: (name, dim)
        for name, dims in draft.operands.items()
        if (dim := _dim_of(dims, factor)) is not None and (parameter := signature.find(name))
        for i, own in enumerate(sample.names)
        if own == parameter.name and sample.tensors[i].shape[dim] >= size
    }
    outputs = {
        sample.labels[i] + AFTERWARDS: operands[i][1] for i in reference.mutated & {*operands}
    }
    for index, (_, dims) in enumerate(draft.results):
        if (dim := _dim_of(dims, factor)) is not None:
            outputs[f"result {index}"] = dim
    # Short segments would hide how far the kernel reads.
    tensors = [with_inner_bounds([0], t) if are_bounds(sample, t) else t for t in sample.tensors]

    def outcome(given: list[torch.Tensor]) -> Outcome:
        return perform(reference.call, sample, [t.clone() for t in given], state=reference.state)

    def changes_from(old: Outcome, i: int, at: int) -> set[int]:
        tensor, dim = tensors[i].movedim(operands[i][1], -1), operands[i][1]
        noise = normal(tensor, generator("reach", i, at)) * (_steps(tensor, -1, size) == at)
        found = set()
        # A large change shows through a decay, and a small one through saturation.
        for scale in (1, min(1e6, torch.finfo(tensor.dtype).max ** 0.5 / 8)):
            moved = torch.empty_like(tensors[i]).copy_(
                (wide(tensor) + scale * noise).movedim(-1, dim)
            )
            found |= _changed(old, outcome([*tensors[:i], moved, *tensors[i + 1 :]]), outputs, size)
        return found

    def measure() -> dict[str, Reach]:
        middle = sorted(range(1, size - 1), key=lambda at: abs(at - size // 2))
        found = {}
        try:
            old = outcome(tensors)
            for i in (i for i in operands if is_inexact(tensors[i]) and tensors[i].numel()):
                changes: dict[int, set[int]] = {}
                for at in (0, size - 1, *middle[: _MAX_POSITIONS - 2]):
                    changes[at] = changes_from(old, i, at)
                    found[operands[i][0]] = reach = _reach_of(changes, size)
                    if len(changes) > 2 and (
                        reach.wraps or size - 1 in (reach.before, reach.after)
                    ):
                        break
        except Exception:
            return {}
        return found

    nothing: dict[str, Reach] = {}
    return guessed(measure, nothing) if outputs else nothing
