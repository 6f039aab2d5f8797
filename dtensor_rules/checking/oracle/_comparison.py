"""Tells a wrong value from a rounded one."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dtensor_rules.checking.oracle._sample import is_inexact, same_bits, shape_text, wide

# Relative to the size of an element, of the terms that were summed for it, and of a typical one.
_TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 5e-6,
    torch.float16: 1e-3,
    torch.bfloat16: 8e-3,
}
# How many times the effect of nudging the inputs an error may be.
_NOISE_MARGIN = 3
_SMALL_UPDATE = 1 / 8
_MAX_SORTED = 1 << 16


@dataclass
class Found:
    """A value that ranks have put together. `terms` sums the sizes of what they added up."""

    value: Any
    terms: torch.Tensor | None = None


def _tolerance_of(dtype: torch.dtype) -> float:
    real = dtype.to_real()
    return _TOLERANCES.get(real) or torch.finfo(real).eps / 2


def _typical(sizes: torch.Tensor) -> float:
    """A median, as a mask of -1e9 would swamp a mean."""
    flat = sizes.flatten()[:: 1 + sizes.numel() // _MAX_SORTED]
    flat = flat[flat > 0]
    return float(flat.median()) if len(flat) else 0.0


def small_update(before: torch.Tensor, after: Any) -> torch.Tensor | None:
    """How far each element has moved, if `after` is `before` with a small change or none."""
    if not (torch.is_tensor(after) and is_inexact(before) and before.numel()):
        return None
    if (before.shape, before.dtype, before.device) != (after.shape, after.dtype, after.device):
        return None
    old = wide(before)
    step = (wide(after) - old).abs().nan_to_num(0, 0, 0)
    return (
        step if _typical(step) < _SMALL_UPDATE * _typical(old.abs().nan_to_num(0, 0, 0)) else None
    )


def _fits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return tensor.is_floating_point() and torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)


def _by_overflow(got: torch.Tensor, due: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Near the end of float16's range, where loss scaling aims, the order of a sum decides
    whether it overflows, and to what.
    """
    if dtype != torch.float16:
        return torch.zeros_like(due, dtype=torch.bool)
    near = due.abs().nan_to_num(0, 0, 0).max() > torch.finfo(dtype).max / 16
    return ~(got.isfinite() & due.isfinite()) if near else ~(got.isfinite() | due.isfinite())


def _brief(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float | complex) else repr(value)


def describe(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return _brief(value)
    return f"{shape_text(value.shape)} {str(value.dtype).removeprefix('torch.')}"


class Judge:
    """For the results of a call with these inputs. `at_least` is for a kernel that rounds them."""

    def __init__(
        self, inputs: Iterable[torch.Tensor], rtol: float | None = None, at_least: float = 0.0
    ) -> None:
        self._inputs = [t for t in inputs if is_inexact(t) and t.element_size() > 1 and t.numel()]
        self._rtol, self._at_least = rtol, at_least

    def rtol(self, expected: torch.Tensor) -> float:
        if self._rtol is not None:
            return self._rtol
        of_inputs = (_tolerance_of(tensor.dtype) for tensor in self._inputs)
        return max(self._at_least, self._own_rtol(expected), *of_inputs)

    def _own_rtol(self, expected: torch.Tensor) -> float:
        dtypes = [expected.dtype]
        # Values that are wide in name only come from a kernel that computes in a narrow dtype.
        if expected.element_size() > 2 and expected.numel() >= 8 and expected.is_floating_point():
            dtypes += [
                narrow
                for narrow in (torch.float32, torch.float16, torch.bfloat16)
                if _fits(expected, narrow)
                and not torch.equal(expected, expected.round())
                and not all(_fits(tensor, narrow) for tensor in self._inputs)
            ]
        return max(map(_tolerance_of, dtypes))

    def _allowed(self, expected: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
        """Where a result updates an input, as of a float32 weight by a bfloat16 gradient, only the
        update has the error of the coarser dtype.
        """
        rtol, own, typical = self.rtol(expected), self._own_rtol(expected), _typical(size)
        allowed = rtol * (size + typical)
        for tensor in self._inputs if self._rtol is None and own < rtol else ():
            if (step := small_update(tensor, expected)) is not None:
                share = _typical(step) / (typical or 1)
                allowed = allowed.minimum((own + rtol * share) * (size + typical) + rtol * step)
        limits = torch.finfo(expected.dtype)
        return allowed + 4 * limits.tiny * limits.eps

    def difference(
        self,
        found: Found,
        expected: Any,
        nudged: Callable[[], Sequence[Any]] = tuple,
        from_terms: bool = False,
    ) -> str:
        """How `found` is wrong, or nothing.

        `nudged` gives what one process computes from inputs that are off by a rounding error.
        `from_terms` says that inputs were Partial, whose terms overflow sooner than their sum.
        """
        value = found.value
        if type(value) is type(expected) and isinstance(expected, float | complex):
            dtype = torch.float64 if isinstance(expected, float) else torch.complex128
            value, expected = (torch.tensor(number, dtype=dtype) for number in (value, expected))
        if not isinstance(value, torch.Tensor) or not isinstance(expected, torch.Tensor):
            same = type(value) is type(expected) and _equal_objects(value, expected)
            return "" if same else f"is {describe(value)}, not {describe(expected)}"
        if value.shape != expected.shape or value.dtype != expected.dtype:
            return f"is {describe(value)}, not {describe(expected)}"
        value = value.to(expected.device)
        if same_bits(value, expected):
            return ""
        got, due = wide(value), wide(expected)
        wrong = (got != due) & ~(got.isnan() & due.isnan())
        error = (got - due).abs().nan_to_num(math.inf, math.inf)
        allowed: torch.Tensor | int = 0
        if is_inexact(expected):
            terms = 0 if found.terms is None else found.terms.to(due.device)
            allowed = self._allowed(expected, (due.abs() + terms).nan_to_num(0, 0, 0))
            wrong &= error > allowed
            wrong &= ~_by_overflow(got, due, expected.dtype)
            if from_terms:
                wrong &= due.abs() < torch.finfo(expected.dtype).max / 16
        if not wrong.any():
            return ""
        others = [wide(t) for t in nudged() if torch.is_tensor(t) and t.shape == due.shape]
        if others and self._is_noise(got, expected, torch.stack(others), wrong, allowed):
            return ""
        at = int(torch.where(wrong, error, -1).flatten().argmax())
        index = [int(i) for i in torch.unravel_index(torch.tensor(at), due.shape or (1,))]
        mine, right, by = (t.flatten()[at].item() for t in (got, due, error))
        text = f"is {_brief(mine)}, not {_brief(right)}: an error of {by:.3g}"
        if due.numel() == 1:
            return text
        return f"is wrong in {int(wrong.sum())} of {due.numel()} elements. At {index} it {text}"

    def _is_noise(
        self,
        got: torch.Tensor,
        expected: torch.Tensor,
        others: torch.Tensor,
        wrong: torch.Tensor,
        allowed: torch.Tensor | int,
    ) -> bool:
        """Cancellation makes errors that are small beside the inputs. Ties make large ones, but
        few. Beyond that, an op whose results jump at every nudge must not excuse everything.
        """
        due = wide(expected)
        if not is_inexact(expected):
            jumps = (others == got).any(0)
        else:
            error, noise = (got - due).abs(), (others - due).abs().nan_to_num(0, 0, 0).amax(0)
            sizes = [_typical(wide(t).abs().nan_to_num(0, 0, 0)) for t in (due, *self._inputs)]
            small = error <= math.sqrt(self.rtol(expected)) * (due.abs() + max(sizes))
            wrong = wrong & ~(small & (error <= allowed + _NOISE_MARGIN * noise))
            jumps = error <= allowed + noise
        return int(wrong.sum()) <= max(2, due.numel() // 4) and not (wrong & ~jumps).any()


def _equal_objects(a: Any, b: Any) -> bool:
    """Objects that define no equality, such as handles, count as equal."""
    if not any("__eq__" in vars(kind) for kind in type(a).__mro__[:-1]):
        return True
    equal = a == b
    return bool(equal.all() if hasattr(equal, "all") else equal)
