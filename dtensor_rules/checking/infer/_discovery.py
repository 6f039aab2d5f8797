"""Writes the factors that experiments have found as a rule, and keeps what passes every trial."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dtensor_rules._errors import RuleError, ShardingError
from dtensor_rules.checking.child._experiments import ask_caller, experiment, has_autograd
from dtensor_rules.checking.infer._draft import ELLIPSIS, WHOLE, Dim, Dims, Draft, factors_in
from dtensor_rules.checking.infer._generalize import generalize
from dtensor_rules.checking.infer._search import SPLITS_TRIED, FoundFactor, Search, lengths_of
from dtensor_rules.checking.infer._sequences import with_positions
from dtensor_rules.checking.infer._short_blocks import short_block_failures
from dtensor_rules.checking.infer._splits import Along, result_index
from dtensor_rules.checking.infer._states import showing_state, with_flag
from dtensor_rules.checking.oracle._sample import Sample, is_inexact, wide
from dtensor_rules.checking.oracle._variants import constant_labels, with_other_indices
from dtensor_rules.checking.simulator import _gradients
from dtensor_rules.checking.simulator._blocks import with_full_blocks
from dtensor_rules.checking.simulator._experiment import Failure
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.checking.simulator._request import ProvenValues
from dtensor_rules.checking.simulator._trials import LINEAR
from dtensor_rules.checking.simulator._zipped import dependence
from dtensor_rules.sharding.internals import NOT_IN_LIST

_MAX_LINEAR_GROUPS = 40
_MAX_FILLED = 2


def _names() -> Iterator[str]:
    yield from "mnkpqrstuv"
    yield from (f"d{number}" for number in itertools.count(1))


def _dim(name: str, length: int, size: int, along: Along) -> Dim:
    parts = (along.pieces, name, length // size // along.pieces)
    return Dim(tuple(part for part in parts if part != 1))


def _result_shapes(harness: Harness) -> list[Sequence[int] | None]:
    """Of each result, or of the first tensor in it if it is a list."""
    outcome, returns = harness.given.outcome, harness.target.signature.returns
    found: dict[int, Any] = {}
    for label, value in outcome.items():
        if (index := result_index(label)) is not None and not torch.is_tensor(found.get(index)):
            found[index] = value
    count = 0 if list(found.values()) in ([], [None]) else max(found) + 1 if found else 0
    shapes = (found.get(i) for i in range(count if returns is None else len(returns)))
    return [value.shape if torch.is_tensor(value) else None for value in shapes]


def _write(harness: Harness, factors: dict[str, FoundFactor], linear: Sequence[str] = ()) -> Draft:
    lengths, shapes = lengths_of(harness.sample), _result_shapes(harness)
    operands = {name: [WHOLE] * len(sizes) for name, sizes in lengths.items()}
    results = [[WHOLE] * len(shape or ()) for shape in shapes]
    words = ["same" if shape is None and factors else "" for shape in shapes]
    clauses = [*linear]
    for name, factor in factors.items():
        split = factor.split
        for argument, along in split.dims:
            length = lengths[argument][along.dim] or 0
            operands[argument][along.dim] = _dim(name, length, factor.size, along)
        for argument, dim in factor.broadcasts:
            operands[argument][dim] = Dim((name,))
        for index, way in factor.ways.items():
            if isinstance(way, Along):
                length = (shapes[index] or ())[way.dim]
                results[index][way.dim] = _dim(name, length, factor.size, way)
            else:
                words[index] = way
        clauses += [f"once {argument}" for argument in split.once]
        clauses += [f"{parameter.name} = size({name})" for parameter in split.sizes]
        clauses += [f"{split.offset.name} += offset({name})"] if split.offset else []
    if not operands:
        raise ShardingError(
            f"{harness.target.name}: the tensors of each list differ in their number of dims, and "
            "no rule with zip fits. Pass a sample whose lists hold tensors of one form."
        )
    return Draft(
        {name: tuple(dims) for name, dims in operands.items()},
        tuple(zip(words, map(tuple, results), strict=True)),
        tuple(dict.fromkeys(clauses)),
    )


@dataclass(frozen=True)
class GradientQuestion:
    """Which trial do a rule's gradients fail? A child without autograd asks its caller.

    The results have passed in the child, on these very values.
    """

    rule: str
    values: ProvenValues

    def answer(self, harness: Harness) -> tuple[int, str] | None:
        """The trial's place among all that the rule allows, and what is wrong."""
        harness = harness.with_rule(self.rule)
        if (failure := _gradient_failure(harness)) is None:
            return None
        choices = [trial.choices[-1] for trial in harness.options().all()]
        return choices.index(failure.trial.choices[-1]), failure.text


def _gradient_failure(harness: Harness) -> Failure | None:
    own = _gradients.harness_for(harness, ())
    return None if own is None else own.first_failure(_gradients.trials_of(own))


def _failure(harness: Harness, asks: bool) -> Failure | None:
    """As verify looks for one. An op's gradients are left out: they follow other ops' rules.

    `asks` says that the caller has this sample, and answers a GradientQuestion.
    """
    trials = harness.options().all()
    failure = harness.first_failure(trials)
    if failure is not None or harness.target.op is not None:
        return failure
    if has_autograd():
        return _gradient_failure(harness)
    question = GradientQuestion(str(harness.target.rule), ProvenValues.of(harness))
    found = asks and experiment(question.rule, lambda: ask_caller(question), keep=True)
    return Failure(trials[found[0]], harness.given, found[1]) if found else None


def _may_be_partial(harness: Harness) -> list[str]:
    """Terms of mixed sign must not reach an index, and results that never vary prove nothing."""
    sample = harness.sample
    numbers = any(not isinstance(v, torch.Tensor | None) for v in harness.given.outcome.values())
    if numbers or constant_labels(harness.references):
        return []
    floats = any(map(is_inexact, sample.tensors))
    names = [
        name
        for name, tensor in zip(sample.names, sample.tensors, strict=True)
        if name not in harness.fixed
        and (is_inexact(tensor) if floats else bool((wide(tensor) < 0).any()))
    ]
    return [name for name in lengths_of(sample) if name in names]


def _linear_groups(harness: Harness, draft: Draft) -> list[str]:
    once = {mention.name for mention in draft.mentions if mention.clause == "once"}
    names = [name for name in _may_be_partial(harness) if name not in once]
    counts = dict.fromkeys((1, len(names), *range(2, len(names)))) if names else ()
    groups = (group for count in counts for group in itertools.combinations(names, count))
    clauses = (LINEAR + "+".join(g) for g in itertools.islice(groups, _MAX_LINEAR_GROUPS))
    return [c for c in clauses if harness.with_rule(draft.with_clause(c)).passes(c)]


def _with_named_groups(harness: Harness, draft: Draft, asks: bool) -> Draft:
    """(h _) becomes (h g) if the members of a group may lie on different ranks."""
    for dim in dict.fromkeys(draft.dims):
        alone = Dim(dim.parts[:1])
        if dim.parts[1:] != ("_",) or not any(alone in dims for dims in draft.operands.values()):
            continue
        names = (f"g{number or ''}" for number in itertools.count())
        named = Dim((dim.parts[0], next(it for it in names if it not in factors_in(draft.dims))))
        wider = draft.with_dim(dim, named)
        for index, (word, dims) in enumerate(wider.results):
            wider = wider if word or named in dims else wider.with_combine(index, "sum")
        ruled = harness.with_rule(wider)
        if ruled.passes(str(named.parts[1])) and _failure(ruled, asks) is None:
            draft = wider
    return draft


def _with_short_blocks(harness: Harness, draft: Draft, budget: int, asks: bool) -> Draft:
    """The search needs whole blocks, so a sample with a short one is filled up for it."""
    sample, shapes = harness.sample, _result_shapes(harness)
    lengths = lengths_of(sample)

    def whole(dims: Dims) -> list[int]:
        """From the end, behind the last ellipsis."""
        tail = itertools.takewhile(lambda dim: dim != ELLIPSIS, reversed(dims))
        return [-1 - i for i, dim in enumerate(tail) if dim == WHOLE]

    free = {name: whole(dims) for name, dims in draft.operands.items()}
    counts = {name: {lengths[name][dim] or 0 for dim in dims} for name, dims in free.items()}
    counts[""] = {
        shape[dim]
        for shape, (_, dims) in zip(shapes, draft.results, strict=True)
        for dim in whole(dims)
        if shape
    }
    for filled in itertools.islice(with_full_blocks(sample, free, counts), _MAX_FILLED):
        if (other := harness.with_sample(filled)) is not None:
            wider, failure = _for_one_problem(other, budget, False)
            ruled = harness.with_rule(wider)
            fewer = wider.dims.count(WHOLE) < draft.dims.count(WHOLE)
            if not failure and fewer and ruled.passes() and _failure(ruled, asks) is None:
                return wider
    return draft


def _for_one_problem(harness: Harness, budget: int, asks: bool) -> tuple[Draft, Failure | None]:
    found = Search(harness, budget).factors()
    barred: set[str] = set()

    def holds(wider: Draft) -> bool:
        return _failure(harness.with_rule(wider), asks) is None

    while True:
        factors = dict(zip(_names(), found, strict=False))
        linear = [c for c in _linear_groups(harness, _write(harness, factors)) if c not in barred]
        draft = _write(harness, factors, linear)
        failure = _failure(harness.with_rule(draft), asks)
        if failure is None:
            draft = with_positions(harness, draft, holds)
            draft = _with_named_groups(harness, generalize(harness, draft), asks)
            for short in short_block_failures(harness.with_rule(draft)):
                draft = draft if short.is_refusal else draft.with_clause(f"whole {short.factor}")
            return draft, None
        choice = failure.trial.choices[-1]
        if not choice:
            return draft, failure
        barred.add(choice)
        found = [factor for name, factor in factors.items() if name != choice]


def _one_element(sample: Sample) -> Sample | None:
    """The call for just one element of the lists, if they are all equally long."""
    lengths = set(sample.list_lengths) - {0}
    if len(lengths) != 1 or lengths == {1}:
        return None
    listed = [i for i, (_, index) in enumerate(sample.positions) if index != NOT_IN_LIST]
    chosen = max(listed, key=lambda i: (sum(n > 1 for n in sample.tensors[i].shape), -i))
    element = sample.positions[chosen][1]

    def cut(value: Any) -> Any:
        is_list = isinstance(value, list | tuple) and len(value) in lengths
        return value[element : element + 1] if is_list else value

    kwargs = {name: cut(value) for name, value in sample.kwargs.items()}
    return Sample(sample.signature, list(map(cut, sample.args)), kwargs)


def _zipped(harness: Harness, budget: int, asks: bool) -> Draft | None:
    sample = _one_element(harness.sample)
    if sample is None or dependence(harness.references):
        return None
    if (single := harness.with_sample(sample)) is None:
        return None
    draft = _for_one_problem(single, budget, False)[0].with_clause("zip")
    zipped = harness.with_rule(draft)
    try:
        return draft if zipped.options().singles() and _failure(zipped, asks) is None else None
    except (RuleError, ShardingError):
        return None


def _with_state(harness: Harness, budget: int, asks: bool) -> Draft | None:
    """A state that the sample neither passes nor asks for shows in a call that does both."""
    full = showing_state(harness)
    if full is None:
        return None
    draft, failure = _for_one_problem(full, budget, False)
    if failure is not None or not any(word == "last" for word, _ in draft.results):
        return None
    ruled = harness.with_rule(draft := with_flag(full, draft))
    return draft if ruled.passes() and _failure(ruled, asks) is None else None


def discover(
    harness: Harness, budget: int = SPLITS_TRIED, asks: bool = False
) -> tuple[Draft, Failure | None]:
    """There is a failure only if the op is wrong even with everything replicated.

    It calls the kernel with shapes that do not fit each other, so only a child process may call it.
    """
    harness = harness.with_references(with_other_indices(harness.references, harness.fixed))
    if found := _zipped(harness, budget, asks) or _with_state(harness, budget, asks):
        return found, None
    draft, failure = _for_one_problem(harness, budget, asks)
    if failure is not None:
        return draft, failure
    return with_flag(harness, _with_short_blocks(harness, draft, budget, asks)), None
