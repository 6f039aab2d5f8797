"""Changes the sizes of a recorded call: smaller to save time, or larger, as a real run's are.

Nothing tells which sizes belong together, so each change is tried on the kernel. A rule that is
found on a resized sample counts only once it has passed on the call as it was.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from dtensor_rules.checking.oracle._sample import Sample, is_inexact

SMALL = 1 << 14  # elements, below which a smaller sample saves no time
_SHORT = 16  # a dim that is no longer than this stays
_GROWN = 3
LONG = 260
_MAX_LENGTHENED = 1 << 19  # elements
_MAX_GROUPS = 24


def elements(sample: Sample) -> int:
    return sum(tensor.numel() for tensor in sample.tensors)


def _sizes(sample: Sample) -> set[int]:
    return {size for tensor in sample.tensors for size in tensor.shape}


def _holds_positions(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.numel() > 0


@dataclass(frozen=True)
class Resize:
    """`sizes` maps the call's sizes to new ones. With `ints`, int arguments follow them."""

    sizes: Mapping[int, int]
    ints: bool = False
    grows: bool = False  # leading dims of size 1

    def _tensor(self, tensor: torch.Tensor, known: set[int]) -> torch.Tensor:
        part = tensor
        for dim, size in enumerate(tensor.shape):
            length = self.sizes.get(size, size)
            if tensor.ndim == 1 and not is_inexact(tensor) and length < size:
                # Offsets keep their two ends.
                part = part[torch.linspace(0, size - 1, length, device=part.device).round().long()]
            elif length > size:
                part = part.index_select(dim, torch.arange(length, device=part.device) % size)
            else:
                part = part.narrow(dim, 0, length)
        if _holds_positions(tensor):
            # Indices and offsets lie along the shortest dim that has room for them.
            top = int(tensor.max())
            extent = min((size for size in known if size >= max(top, 1)), default=1)
            scaled = part.long() * self.sizes.get(extent, extent) // extent
            part = torch.where(part > 0, scaled.to(part.dtype), part)
        if self.grows and part.shape[:1] == (1,):
            return torch.cat([part] * _GROWN)
        return part.clone()

    def applied(self, sample: Sample) -> Sample:
        if not self.grows and all(old == new for old, new in self.sizes.items()):
            return sample
        made = sample.with_tensors([self._tensor(t, _sizes(sample)) for t in sample.tensors])
        pairs = zip(sample.tensors, made.tensors, strict=True)
        lengths = {old.numel(): new.numel() for old, new in pairs if old.numel() > _SHORT}
        lengths.update(self.sizes)

        def followed(value: Any) -> Any:
            if isinstance(value, list | tuple) and all(type(item) is int for item in value):
                return type(value)(map(followed, value))
            return lengths.get(value, value) if type(value) is int else value

        for parameter, value in sample.values() if self.ints else ():
            if isinstance(value, int | list | tuple) and (new := followed(value)) is not value:
                made = made.with_value(parameter, new)
        return made


def lengthened(sample: Sample) -> Iterator[tuple[int, Iterator[Sample]]]:
    """For each short size, the sample with those dims longer than usual blocks and windows are,
    as far as it stays small: at an odd length and, in case the kernel refuses that, at a multiple.
    """
    sizes = {size: size for size in _sizes(sample)}
    for size in sorted(it for it in sizes if 1 < it < LONG):
        times = LONG // size + 1
        while (
            sum(t.numel() * times ** t.shape.count(size) for t in sample.tensors) > _MAX_LENGTHENED
            and times > 1
        ):
            times //= 2
        if times > 1:
            longer = [sizes | {size: it} for it in dict.fromkeys((size * times | 1, size * times))]
            yield size, (Resize(it, ints=True).applied(sample) for it in longer)


def _halved(sample: Sample, sizes: Mapping[int, int], group: tuple[int, ...]) -> dict[int, int]:
    new = {old: -(-now // 2) if old in group else now for old, now in sizes.items()}
    for tensor in sample.tensors:
        # Offsets are one more than their segments.
        if tensor.ndim == 1 and _holds_positions(tensor) and len(tensor) - 1 in new:
            new[len(tensor)] = new[len(tensor) - 1] + 1
    return new


def _groups(long: list[int], lead: int) -> Iterator[tuple[int, ...]]:
    """The sizes that may have to shrink together with `lead`, the safest first."""
    others = [size for size in long if size != lead]
    counts = dict.fromkeys((len(others), *range(len(others))))
    groups = ((lead, *more) for count in counts for more in itertools.combinations(others, count))
    return itertools.islice(groups, _MAX_GROUPS)


def resizes(sample: Sample, accepts: Callable[[Sample], bool]) -> list[Resize]:
    """Ever smaller forms of the sample that the kernel accepts, after the sample itself.

    The last one may have a larger batch.
    """
    found = [Resize({size: size for size in _sizes(sample)})]
    stuck: set[int] = set()
    while elements(found[-1].applied(sample)) > SMALL:
        sizes = found[-1].sizes
        long = sorted((old for old in sizes if sizes[old] > _SHORT), key=lambda old: -sizes[old])
        if (lead := next((old for old in long if old not in stuck), None)) is None:
            break
        halved = (_halved(sample, sizes, group) for group in _groups(long, lead))
        tried = (Resize(new, ints) for new in halved if new != sizes for ints in (True, False))
        if smaller := next((it for it in tried if accepts(it.applied(sample))), None):
            found.append(smaller)
        else:
            stuck.add(lead)
    lead_tensor = next((tensor for tensor in sample.tensors if tensor.ndim), None)
    if lead_tensor is not None and lead_tensor.ndim > 1 and len(lead_tensor) == 1:
        grown = replace(found[-1], grows=True)
        found += [grown] if accepts(grown.applied(sample)) else []
    return found
