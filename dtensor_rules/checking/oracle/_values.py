"""Other values for a sample's tensors, since the given ones may hide a fault by luck.

Nothing tells which values a kernel can take, and an index out of range may crash it. So integers
keep their range, floats that look like indices stay, and only the largest tensors change sign.
"""

from collections.abc import Callable, Collection, Mapping

import torch

from dtensor_rules.checking.oracle._sample import (
    Sample,
    generator,
    is_inexact,
    normal,
    uniform,
    wide,
)
from dtensor_rules.checking.oracle._terms import split_into_terms

# Takes the position of a tensor in the sample, and returns the values to use for it.
Recipe = Callable[[int], torch.Tensor]


def _is_constant(values: torch.Tensor) -> bool:
    return values.numel() == 0 or bool((values == values.flatten()[0]).all())


def _positions(like: torch.Tensor) -> list[torch.Tensor]:
    """For each dim, where along it an element lies, from 0 to 1."""
    return [
        torch.linspace(0, 1, size, dtype=torch.float64, device=like.device).view(
            -1, *[1] * (like.ndim - 1 - dim)
        )
        for dim, size in enumerate(like.shape)
        if size > 1
    ]


def _ramp(like: torch.Tensor) -> torch.Tensor:
    """Factors up to 1, which give every shard other statistics than the whole has."""
    ramp = torch.ones(like.shape, dtype=torch.float64, device=like.device)
    for position in _positions(like):
        ramp = ramp * (0.4 + 0.6 * position)
    return ramp


def nudge(tensor: torch.Tensor, run: int, key: object) -> torch.Tensor:
    """Moves values about as far as rounding does. An odd run undoes the one before, so that a tie
    breaks both ways.
    """
    step = torch.finfo(tensor.dtype).eps * (1 if tensor.element_size() <= 2 else 8)
    draws = 2 * uniform(tensor, generator("nudge", run // 2, key)) - 1
    return wide(tensor) * (1 + (-step if run % 2 else step) * draws)


class Values:
    """`ignored` has, by a tensor's position, a value in it that the op leaves out."""

    def __init__(
        self, sample: Sample, fixed: Collection[str] = (), ignored: Mapping[int, int] | None = None
    ) -> None:
        self.sample, self._ignored = sample, ignored or {}
        tensors = sample.tensors
        self._fixed = {i for i, name in enumerate(sample.names) if name in fixed}
        self._coded: dict[int, torch.Tensor] = {}
        self._terms: dict[tuple[int, int], list[torch.Tensor]] = {}
        self._floats = any(map(is_inexact, tensors))
        data = [i for i, t in enumerate(tensors) if is_inexact(t) or not self._floats]
        largest = max(tensors[i].numel() for i in data)
        self._main = {i for i in data if tensors[i].numel() == largest > 1}

    def coded(self, i: int) -> torch.Tensor:
        """Which elements of a float tensor may stand for indices, flags or counts."""
        if i not in self._coded:
            self._coded[i] = self._find_coded(i)
        return self._coded[i]

    def _find_coded(self, i: int) -> torch.Tensor:
        values = wide(self.sample.tensors[i])
        none = torch.zeros_like(values, dtype=torch.bool)
        if values.is_complex() or values.ndim == 0 or _is_constant(values):
            return none
        whole = (values == values.round()) & (values.abs() < 1 << 31)
        if whole.all():
            return none if i in self._main else whole
        columns = whole.reshape(-1, values.shape[-1]).all(0)
        return none | columns if values.ndim > 1 else none

    def _finish(self, i: int, values: torch.Tensor) -> torch.Tensor:
        given = self.sample.tensors[i]
        if is_inexact(given):
            old = wide(given)
            values = torch.where(self.coded(i), old, values)
            if i not in self._main and _is_sorted(old):
                values = values.sort().values
            if given.is_floating_point():
                limit = torch.finfo(given.dtype).max
                values = torch.where(values.isfinite(), values.clamp(-limit, limit), values)
        return torch.empty_like(given).copy_(values)

    def _integers(self, i: int, seed: str) -> torch.Tensor:
        given = self.sample.tensors[i]
        values, draws = wide(given), uniform(given, generator(seed, i))
        if given.numel() < 2 or given.is_floating_point() or "bits" in str(given.dtype):
            return given
        if given.dtype == torch.bool:
            return self._finish(i, draws < 0.3 + 0.5 * _ramp(given))
        if _is_constant(values):
            value = int(values.flatten()[0])
            # Ones among floats are a mask. Elsewhere they may be divisors.
            low = 0 if value == 0 or (value == 1 and self._floats) else min(value, 1)
            high = max(value, low + 1) if value >= 0 else value
            return self._finish(i, low + (draws * (high - low + 1)).long())
        if i in self._main:
            return self._finish(i, values.flatten()[draws.flatten().argsort()].view(given.shape))
        return self._with_ignored(i, values, draws, seed)

    def _with_ignored(
        self, i: int, values: torch.Tensor, draws: torch.Tensor, seed: str
    ) -> torch.Tensor:
        """Targets of a loss, with some set to its `ignore_index`. A lone one favours one shard."""
        given, ignored = self.sample.tensors[i], self._ignored.get(i)
        if ignored is None:
            return given
        flat = values.flatten().clone()
        if seed != "rescaled":
            flat[:-1][draws.flatten()[:-1] < 0.3] = ignored
        flat[int((flat != ignored).int().argmax())] = ignored
        return self._finish(i, flat.view(given.shape))

    def _recipe(self, seed: str, floats: Recipe) -> Recipe:
        def make(i: int) -> torch.Tensor:
            given = self.sample.tensors[i]
            if i in self._fixed or given.numel() == 0:
                return given
            return self._finish(i, floats(i)) if is_inexact(given) else self._integers(i, seed)

        return make

    def _rescaled(self, i: int) -> torch.Tensor:
        values = wide(self.sample.tensors[i])
        draws = uniform(values, generator("rescaled", i))
        factors = (0.5 + 0.5 * draws) * _ramp(values)
        if not values.any():
            signs = 1 if values.numel() == 1 else (normal(draws, generator("signs", i))).sign()
            return 0.99 * factors * signs
        return values if values.numel() == 1 else values * factors

    def rescaled(self) -> Recipe:
        """Each element keeps its sign and shrinks. Zeros all over become numbers below 1."""
        return self._recipe("rescaled", self._rescaled)

    def fresh(self, scale: float) -> Recipe:
        """The largest tensors are drawn anew, with mixed signs. None is too small to matter."""

        def make(i: int) -> torch.Tensor:
            given = self.sample.tensors[i]
            if i not in self._main:
                values = self._rescaled(i)
                size = float(values.abs().nan_to_num(0, 0, 0).max())
                return values / size * 0.9 if given.numel() > 1 and 0 < size < 0.25 else values
            drift = sum(position - 0.5 for position in _positions(given))
            return scale * (normal(given, generator("fresh", i)) * _ramp(given) + drift)

        return self._recipe(f"fresh {scale}", make)

    def fractions(self) -> Recipe:
        """Between 0 and 1, where logarithms and roots are defined."""

        def make(i: int) -> torch.Tensor:
            given = self.sample.tensors[i]
            return (0.1 + 0.8 * uniform(given, generator("fractions", i))) * _ramp(given)

        return self._recipe("fractions", make)

    def near_one(self) -> Recipe:
        """A long product of these neither vanishes nor overflows."""

        def make(i: int) -> torch.Tensor:
            given = self.sample.tensors[i]
            spread: float = 4 * given.numel() ** 0.5
            return normal(given, generator("near one", i)) / spread + 1

        return self._recipe("near one", make)

    def repeated_rows(self) -> Recipe:
        """Index tensors whose rows repeat, so that ranks collide where the sample's did not."""

        def make(i: int) -> torch.Tensor:
            given = self.sample.tensors[i]
            if i in self._fixed or is_inexact(given) or given.ndim < 2 or given.numel() == 0:
                return given
            rows = wide(given).flatten(0, -2)
            if len(rows) < 4 or _is_sorted(rows.flatten()) or given.is_floating_point():
                return given
            picks = (uniform(rows[:, 0], generator("rows", i)) * 2).long()
            return self._finish(i, rows[picks].view(given.shape))

        return make

    def _index_vector(self, i: int) -> torch.Tensor | None:
        """The values, if they may be the offsets, the counts or the ids of segments."""
        given = self.sample.tensors[i]
        integral = not (
            given.is_floating_point() or given.is_complex() or given.dtype == torch.bool
        )
        fits = integral and given.ndim == 1 and len(given) > 1 and i not in self._main
        return wide(given) if fits else None

    def is_regular(self, i: int) -> bool:
        """Whether a tensor's offsets, counts or ids make segments that are all equally long."""
        values = self._index_vector(i)
        if values is None:
            return False
        if _is_constant(values):
            sizes = {size for tensor in self.sample.tensors for size in tensor.shape}
            return int(values[0]) > 1 and int(values.sum()) in sizes
        counts = values.unique(return_counts=True)[1]
        if len(counts) < len(values):
            return _is_constant(counts)
        return _is_sorted(values) and _is_constant(values.diff())

    def irregular(self) -> Recipe:
        """Unequal segments. Offsets keep their order and ends, and counts their total."""

        def make(i: int) -> torch.Tensor:
            given, values = self.sample.tensors[i], self._index_vector(i)
            if i in self._fixed or values is None:
                return given
            values, distinct = values.clone(), values.unique()
            if 1 < len(distinct) < len(values):  # one id takes all that the others can spare
                values[:] = distinct[0]
                values[-len(distinct) :] = distinct
            elif not self.is_regular(i):
                return given
            elif len(distinct) == 1:
                values[0] += 1
                values[-1] -= 1
            elif values[1] - values[0] > 1:
                values[1:-1] += 1
            else:  # as indices these collide, and as offsets they make one long segment
                values[1:-1] = values[0]
            return self._finish(i, values)

        return make

    def shrunk(self, chosen: Collection[int]) -> Recipe:
        """Some tensors come so near to zero that a small update of them is all that is left."""

        def make(i: int) -> torch.Tensor:
            given = self.sample.tensors[i]
            if i not in chosen or i in self._fixed:
                return given
            return self._finish(i, wide(given) * max(2**-16, torch.finfo(given.dtype).tiny ** 0.5))

        return make

    def corner(self, inside: float | None, outside: float | None, twice: bool = False) -> Recipe:
        """The largest tensors with their last element, or all the others, set to a number.

        `twice` gives the first element the value of the last.
        """

        def make(i: int) -> torch.Tensor:
            given = self.sample.tensors[i]
            if i not in self._main or i in self._fixed or (inside and not is_inexact(given)):
                return given
            flat = wide(given).flatten().clone()
            last = flat[-1].item() or 1
            if outside is not None:
                flat[:] = outside
            flat[[0, -1] if twice else -1] = last if inside is None else inside
            return self._finish(i, flat.view(given.shape))

        return make

    def all_but_last(self, value: float) -> Recipe:
        """The largest float tensors, so that whole shards of them hold nothing else."""
        corner = self.corner(None, value)
        return lambda i: corner(i) if is_inexact(self.sample.tensors[i]) else self.sample.tensors[i]

    def nudged(self, run: int) -> list[torch.Tensor]:
        """The tensors, with all floats nudged that are not indices or settings."""
        return [
            self._finish(i, nudge(given, run, i))
            if is_inexact(given)
            and given.element_size() > 1
            and (i in self._main or not _is_constant(wide(given)))
            else given
            for i, given in enumerate(self.sample.tensors)
        ]

    def terms(self, i: int, count: int) -> list[torch.Tensor]:
        """Lopsided tensors of mixed sign, whose sum is tensor `i` without any rounding."""
        given = self.sample.tensors[i]
        if (i, count) not in self._terms:
            coded = self.coded(i) if is_inexact(given) else None
            self._terms[i, count] = split_into_terms(given, count, i, coded)
        return self._terms[i, count]


def _is_sorted(values: torch.Tensor) -> bool:
    if values.is_complex() or values.ndim == 0 or values.shape[-1] < 3 or _is_constant(values):
        return False
    return bool((values[..., 1:] >= values[..., :-1]).all())
