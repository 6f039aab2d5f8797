"""Looks among the dims that plain splits have left whole for one that a clause can split."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from dtensor_rules._errors import RuleError
from dtensor_rules.checking.child._experiments import guessed
from dtensor_rules.checking.infer._draft import WHOLE, Dim, Dims, Draft, factors_in
from dtensor_rules.checking.infer._positional import Proposals
from dtensor_rules.checking.infer._search import lengths_of
from dtensor_rules.checking.oracle._reference import perform
from dtensor_rules.checking.simulator._harness import Harness

_MAX_TRIED = 6  # sets of dims, for each length
_MAX_STRIDE = 4
_MIN_SEQUENCE = 4

# An operand's name or a result's index, and one of its dims.
_Place = tuple[str | int, int]


def _whole_dims(harness: Harness, draft: Draft) -> dict[_Place, int]:
    """With their lengths."""
    lengths = lengths_of(harness.sample)
    tensors: list[tuple[str | int, Dims, Sequence[int | None]]] = [
        (name, dims, lengths.get(name, ())) for name, dims in draft.operands.items()
    ]
    for index, (_, dims) in enumerate(draft.results):
        value = harness.given.outcome.get(f"result {index}")
        tensors.append((index, dims, value.shape if torch.is_tensor(value) else ()))
    return {
        (owner, at): length
        for owner, dims, shape in tensors
        for at, (dim, length) in enumerate(zip(dims, shape, strict=False))
        if dim == WHOLE and length
    }


def _sets_of_dims(whole: dict[_Place, int], size: int) -> Iterator[list[_Place]]:
    """At most one dim of each tensor. Those that agree in length and position come first."""
    options: dict[str | int, list[tuple[float, _Place | None]]] = {}
    for (owner, at), length in whole.items():
        strided = isinstance(owner, str) and length % size == 0 and length <= _MAX_STRIDE * size
        if length == size or strided:
            weight = 0.0 if length == size else 1.5
            options.setdefault(owner, [(1.0, None)]).append((weight, (owner, at)))
    ranked = []
    for picks in itertools.islice(itertools.product(*options.values()), 4096):
        places = [place for _, place in picks if place is not None]
        if any(isinstance(owner, str) for owner, _ in places):
            ranked.append((sum(w for w, _ in picks) + 0.1 * len({at for _, at in places}), places))
    yield from (places for _, places in sorted(ranked, key=lambda pair: pair[0])[:_MAX_TRIED])


def _named(draft: Draft, dims: dict[_Place, Dim]) -> Draft:
    def change(owner: str | int, own: Dims) -> Dims:
        return tuple(dims.get((owner, at), dim) for at, dim in enumerate(own))

    operands = {name: change(name, own) for name, own in draft.operands.items()}
    results = tuple((word, change(i, own)) for i, (word, own) in enumerate(draft.results))
    return replace(draft, operands=operands, results=results)


def _skips(harness: Harness, name: str, other: int) -> bool:
    """Whether the op makes nothing of an id, as it must for those of other ranks."""
    sample, given = harness.sample, harness.given

    def run() -> bool:
        pairs = zip(sample.names, sample.tensors, strict=True)
        tensors = [torch.full_like(t, other) if own == name else t.clone() for own, t in pairs]
        try:
            outcome = perform(given.call, sample, tensors, state=given.state)
        except Exception:
            return False
        results = (value for label, value in outcome.items() if label.startswith("result"))
        return any(torch.is_tensor(value) and not value.any() for value in results)

    return guessed(run, False)


def _proposed(harness: Harness, draft: Draft, factor: str, size: int) -> Iterator[Draft]:
    proposals = Proposals(harness, draft, factor, size)
    in_results = any(factor in factors_in(dims) for _, dims in draft.results)
    written = {harness.sample.names[i] for i in harness.given.mutated}
    is_output = in_results or any(factor in factors_in(draft.operands.get(n, ())) for n in written)
    drafts: list[Iterator[Draft]] = [proposals.segments()]
    if not in_results:
        indices = proposals.indices()
        drafts.append(d for n, it, d in indices if _skips(harness, n, size if it == "size" else -1))
    if size >= _MIN_SEQUENCE:
        drafts += [proposals.carries(), *[proposals.halos()] * is_output]
    return map(proposals.finished, itertools.chain(*drafts))


def with_positions(harness: Harness, draft: Draft, holds: Callable[[Draft], bool]) -> Draft:
    """`holds` tries a whole rule, once the new factor alone has passed."""

    def passes(wider: Draft, factor: str) -> bool:
        try:
            return harness.with_rule(wider).passes(factor) and holds(wider)
        except RuleError:
            return False

    def widen(draft: Draft, size: int) -> Draft | None:
        whole = _whole_dims(harness, draft)
        names = (f"{letter}{n or ''}" for n in itertools.count() for letter in "se")
        factor = next(name for name in names if name not in factors_in(draft.dims))
        for places in _sets_of_dims(whole, size):
            blocks = {place: whole[place] // size for place in places}
            dims = {at: Dim((factor,) if n == 1 else (factor, n)) for at, n in blocks.items()}
            drafts = _proposed(harness, _named(draft, dims), factor, size)
            for wider in {str(it): it for it in drafts}.values():
                if passes(wider, factor):
                    return wider
        return None

    for size in sorted({length for length in _whole_dims(harness, draft).values() if length > 1}):
        while wider := widen(draft, size):
            draft = wider
    return draft
