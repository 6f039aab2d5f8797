"""Picks the samples that a rule is tried on: the given one, and others that the op accepts."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from dtensor_rules._errors import ShardingError
from dtensor_rules.checking.child._children import SampleCrashes, SampleFails, SampleHangs
from dtensor_rules.checking.child._experiments import Crashed, Hung, is_child
from dtensor_rules.checking.oracle._comparison import small_update
from dtensor_rules.checking.oracle._idleness import idle_labels, with_nonzero_scalar
from dtensor_rules.checking.oracle._ignored import find_ignored
from dtensor_rules.checking.oracle._randomness import require_repeatable
from dtensor_rules.checking.oracle._reference import Reference
from dtensor_rules.checking.oracle._sample import Sample, is_inexact, same_values, wide
from dtensor_rules.checking.oracle._state import NO_STATE, State
from dtensor_rules.checking.oracle._values import Recipe, Values

_LARGE = 24


def first_reference(
    call: Callable[..., Any], sample: Sample, rtol: float | None, state: State = NO_STATE
) -> Reference:
    detached = sample.with_tensors([tensor.detach() for tensor in sample.tensors])
    try:
        return Reference(call, detached, rtol, state=state)
    except Exception as error:
        what = error if isinstance(error, Crashed) else f"raised {type(error).__name__}: {error}"
        text = (
            f"{sample.signature.name} fails on the sample itself, before anything is split. "
            f"Pass arguments that it accepts. It {what}"
        )
        if isinstance(error, Crashed):
            raise (SampleHangs if isinstance(error, Hung) else SampleCrashes)(text) from None
        raise (SampleFails if is_child() else ShardingError)(text) from error


def _unusable(reference: Reference) -> dict[str, int]:
    """How many elements of each result are NaN, infinite, or about to overflow."""
    return {
        label: int((~(wide(value).abs() <= _largest_safe(value.dtype))).sum())
        for label, value in reference.products().items()
        if isinstance(value, torch.Tensor) and is_inexact(value)
    }


def _largest_safe(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max / (1 if dtype.itemsize == 1 else 64)


def follow(given: Reference, recipe: Recipe, origin: str, finite: bool = True) -> Reference | None:
    """Changes as many tensors by the recipe as the op accepts."""
    old = given.sample.tensors
    new = list(map(recipe, range(len(old))))
    changed = [i for i in range(len(old)) if not same_values(old[i], new[i])]
    allowed = _unusable(given)

    def attempt(chosen: Collection[int]) -> Reference | None:
        tensors = [new[i] if i in chosen else old[i] for i in range(len(old))]
        try:
            made = given.of(given.sample.with_tensors(tensors, origin))
        except Exception:
            return None
        worse = finite and any(n > allowed.get(k, 0) for k, n in _unusable(made).items())
        return None if worse else made

    best = attempt(changed) if changed else None
    if best is None and len(changed) > 1:
        accepted: list[int] = []
        for i in changed:
            if (made := attempt([*accepted, i])) is not None:
                best, accepted = made, [*accepted, i]
    return best


def constant_labels(references: Collection[Reference]) -> set[str]:
    """The results that come out the same for all the samples."""

    def same(a: Any, b: Any) -> bool:
        if torch.is_tensor(a) and torch.is_tensor(b):
            return a.numel() > 0 and same_values(a, b)
        return isinstance(a, int | float) and isinstance(b, int | float) and a == b

    first, *others = references
    return {
        label
        for label, value in first.products().items()
        if all(same(value, other.outcome.get(label)) for other in (first, *others))
    }


def _says_nothing(references: Sequence[Reference]) -> bool:
    """Whether some result only ever vanishes or overflows."""

    def tells(value: Any) -> bool:
        if not isinstance(value, torch.Tensor) or not is_inexact(value) or value.numel() == 0:
            return True
        sizes, limits = wide(value).abs(), torch.finfo(value.dtype)
        return bool(((sizes > limits.tiny) & (sizes < _largest_safe(value.dtype))).any())

    labels = references[0].products()
    return not all(any(tells(r.outcome.get(label)) for r in references) for label in labels)


def with_other_indices(references: Sequence[Reference], fixed: Collection[str]) -> list[Reference]:
    """For infer alone: a written rule may rely on indices being distinct, or evenly spaced."""
    values = Values(references[0].sample, fixed)
    recipes = {"repeated indices": values.repeated_rows(), "uneven indices": values.irregular()}
    made = (follow(references[0], recipe, origin) for origin, recipe in recipes.items())
    return [*references, *filter(None, made)]


def _barely_updated(references: Sequence[Reference]) -> set[int]:
    """The tensors that an optimizer's step, say, changes by little more than rounding does."""
    given = references[0]
    labels = {label for reference in references for label in reference.products()}
    return {
        i
        for i, tensor in enumerate(given.sample.tensors)
        if any(small_update(tensor, given.outcome.get(label)) is not None for label in labels)
    }


def _for_updates(references: Sequence[Reference], values: Values) -> Iterator[Reference]:
    """A step may be too small to show its error, be scaled by 0, or be skipped on an overflow."""
    given = references[0]
    updated = _barely_updated(references)
    if updated and (shrunk := follow(given, values.shrunk(updated), "values near 0")):
        yield shrunk
    if updated or any(reference.mutated for reference in references):
        recipe = values.corner(math.inf, None)
        if overflowed := follow(given, recipe, "values with an overflow", finite=False):
            overflowed.only = idle_labels(overflowed) - idle_labels(most_telling(references))
            yield from [overflowed] if overflowed.only else []
    if found := with_nonzero_scalar(most_telling(references)):
        yield found[1]


def _with_skipped_nan(given: Reference, values: Values) -> list[Reference]:
    """For an op that computes with the other values where one is NaN, as `nanmean` does."""
    products = given.products()
    if not all(torch.is_tensor(value) and is_inexact(value) for value in products.values()):
        return []
    made = follow(given, values.corner(math.nan, None), "values with a NaN")
    unused = made is None or given.matches({label: made.outcome.get(label) for label in products})
    found = [] if made is None or unused else [made]
    # A rank that has only NaNs has nothing to leave them out for.
    mostly = made and follow(given, values.all_but_last(math.nan), "mostly NaNs", finite=False)
    return [*found, mostly] if mostly else found


def _vary_with_care(given: Reference, fixed: Collection[str]) -> list[Reference]:
    """Outside a child process. Floats only shrink, so one that serves as an index stays valid."""
    sample = given.sample
    pairs = zip(sample.names, sample.tensors, strict=True)
    values = Values(sample, {*fixed, *(name for name, tensor in pairs if not is_inexact(tensor))})
    return [given, *filter(None, [follow(given, values.rescaled(), "rescaled values")])]


def _vary(given: Reference, fixed: Collection[str]) -> list[Reference]:
    """`given`, and references for other values in the same shapes."""
    given.ignored = find_ignored(given)
    values = Values(given.sample, fixed, given.ignored)
    recipes = {"rescaled values": values.rescaled(), "fresh values": values.fresh(1)}
    if any(map(is_inexact, given.sample.tensors)):
        recipes["large values"] = values.fresh(_LARGE)
    recipes["values with a zero"] = values.corner(0, None)
    if any(_unusable(given).values()):
        recipes["values between 0 and 1"] = values.fractions()
    made = (follow(given, recipe, origin) for origin, recipe in recipes.items())
    references = [given, *filter(None, made)]
    references += _for_updates(tuple(references), values)
    if _says_nothing(references):
        references += filter(None, [follow(given, values.near_one(), "values near 1")])
    references += _with_skipped_nan(given, values)
    # A test such as any() or isinf() gives one answer for all ordinary values.
    if constant := constant_labels(references):
        for origin, recipe in {
            "mostly zeros": values.corner(None, 0),
            "values with an infinity": values.corner(math.inf, None),
            "values with a NaN": values.corner(math.nan, None),
            "values with two infinities": values.corner(math.inf, None, twice=True),
            "values with two NaNs": values.corner(math.nan, None, twice=True),
            "mostly NaNs": values.all_but_last(math.nan),
            "mostly infinities": values.all_but_last(math.inf),
            "mostly negative infinities": values.all_but_last(-math.inf),
        }.items():
            special = follow(given, recipe, origin, finite=False)
            if special is not None:
                # Where one element decides, the result may be as before, and no shard's is.
                mostly = origin.startswith("mostly")
                steady = set() if mostly else constant_labels([given, special])
                special.only = constant - steady
                references += [special] if special.only else []
    return references


def require_options(sample: Sample, fixed: Collection[str], rtol: float | None) -> None:
    if unknown := set(fixed).difference(sample.names):
        raise ShardingError(
            f"{sample.signature.name}: fixed names {min(unknown)!r}, which is not among the "
            f"sample's tensors. They are {', '.join(dict.fromkeys(sample.names))}."
        )
    if rtol is not None and not 0 <= rtol < 1:
        raise ShardingError(f"{sample.signature.name}: rtol is {rtol}. Pass one from 0 to below 1.")


def references_for(given: Reference, fixed: Collection[str]) -> list[Reference]:
    references = (_vary if is_child() else _vary_with_care)(given, fixed)
    mutated = set().union(*(reference.mutated for reference in references))
    for reference in references:
        reference.mutated = mutated
    for reference in references[:3]:
        require_repeatable(reference)
    return references


def most_telling(references: Sequence[Reference]) -> Reference:
    by_origin = {reference.sample.origin: reference for reference in references}
    return by_origin.get("fresh values") or by_origin.get("rescaled values") or references[0]
