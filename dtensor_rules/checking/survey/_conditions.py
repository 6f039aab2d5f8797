"""Writes the conditions of a rule function: for which calls each rule holds."""

import keyword
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dtensor_rules.checking.oracle._sample import Sample
from dtensor_rules.checking.survey._calls import is_plain_data
from dtensor_rules.checking.survey._report import RuleChoice, quoted
from dtensor_rules.checking.survey._strategies import lists_with_masks
from dtensor_rules.sharding.internals import Parameter, Signature

_USED_NAMES = ("getattr", "repr", "torch")


def _spelled(parameter: Parameter) -> str:
    name = parameter.name
    fits = name.isidentifier() and not keyword.iskeyword(name) and name not in _USED_NAMES
    return name if fits or parameter.position is None else f"_{parameter.position}"


def _literal(value: Any) -> str | None:
    """Python for a value, if it has only numbers, text and dtypes."""
    if isinstance(value, list | tuple):
        items = list(map(_literal, value))
        text = ", ".join(map(str, items))
        brackets = f"[{text}]" if isinstance(value, list) else f"({text}{',' * (len(items) == 1)})"
        return None if None in items else brackets
    if type(value) is str:
        return quoted(value)
    plain = type(value) in (bool, int, type(None), torch.dtype)
    return repr(value) if plain or (type(value) is float and math.isfinite(value)) else None


@dataclass(frozen=True)
class Test:
    """What a condition may ask about one argument. `aspect` tells tests of it apart."""

    parameter: Parameter
    aspect: str
    dim: int = 0
    of: Parameter | None = None  # for the aspect "extent": the tensor whose size an int is
    limit: int = 0  # for the aspect "limit": the largest size of the dim

    def on(self, sample: Sample) -> str:
        """A condition that holds for this call, and for no call that differs in the aspect."""
        value = Signature.value(self.parameter, sample.args, sample.kwargs)
        name = _spelled(self.parameter)
        if value is None:
            return f"{name} is None"
        if self.of is not None:
            shape = getattr(Signature.value(self.of, sample.args, sample.kwargs), "shape", ())
            if len(shape) >= -self.dim and shape[self.dim] == value:
                tensor = _spelled(self.of)
                return f"{tensor}.ndim == {len(shape)} and {name} == {tensor}.shape[{self.dim}]"
        if self.aspect == "limit" and getattr(value, "ndim", 0) >= -self.dim:
            return f"{name}.ndim == {value.ndim} and {name}.shape[{self.dim}] <= {self.limit}"
        if self.aspect in ("value", "extent"):
            return _about_value(name, value)
        if self.aspect == "absence":
            return f"{name} is not None"
        return _about_tensors(name, value, self.aspect.replace("limit", "size"), self.dim)


def _about_value(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return name if value else f"not {name}"
    if (literal := _literal(value)) is not None:
        return f"{name} == {literal}"
    if is_plain_data(value):
        return f"repr({name}) == {quoted(repr(value))}"
    return f"{name} is not None"


def _about_tensors(name: str, value: Any, aspect: str, dim: int) -> str:
    if isinstance(value, list | tuple):
        aspect = "shape" if aspect == "size" else aspect
        found = _literal([getattr(item, aspect, None) for item in value])
        return f'[getattr(t, "{aspect}", None) for t in {name}] == {found}'
    if not isinstance(value, torch.Tensor):
        return f'getattr({name}, "ndim", None) is None'
    if aspect == "size" and value.ndim >= -dim:
        return f"{name}.ndim == {value.ndim} and {name}.shape[{dim}] == {value.shape[dim]}"
    aspect = "ndim" if aspect == "size" else aspect
    return f"{name}.{aspect} == {_literal(getattr(value, aspect))}"


def _all_tests(samples: Sequence[Sample]) -> Iterator[Test]:
    """Those that hold for more calls come first."""
    parameters = list({it.name: it for s in samples for it, _ in s.values()}.values())
    names = {name for sample in samples for name in sample.names}
    tensors = [it for it in parameters if it.name in names]
    deepest = max(tensor.ndim for sample in samples for tensor in sample.tensors)
    yield from (Test(it, "absence") for it in parameters)
    yield from (Test(it, "ndim") for it in tensors)
    yield from (Test(it, "value") for it in parameters if it.name not in names)
    yield from (Test(it, "dtype") for it in tensors)
    yield from (Test(it, "size", -dim) for dim in range(1, deepest + 1) for it in tensors)


@dataclass(frozen=True)
class Branch:
    """A rule, the calls that it is for, and the tests that other calls must agree with them in."""

    rule: str
    samples: Sequence[Sample]
    guards: Sequence[Test]


def _separating(branch: Branch, others: Sequence[Sample]) -> list[Test]:
    """The guards, and as few more tests as set the branch's calls apart from the others."""
    pairs = [(own, other) for own in branch.samples for other in others]
    chosen = list(branch.guards)
    candidates = list(_all_tests([*branch.samples, *others]))
    while pairs := [(a, b) for a, b in pairs if all(it.on(a) == it.on(b) for it in chosen)]:
        counts = {it: sum(it.on(a) != it.on(b) for a, b in pairs) for it in candidates}
        # Sizes hold for the fewest other calls.
        test = max(candidates, key=lambda it: (counts[it] > 0, it.aspect != "size", counts[it]))
        if not counts[test]:
            break
        chosen.append(test)
    return chosen


def _condition(samples: Sequence[Sample], tests: Sequence[Test], seen: Sequence[Sample]) -> str:
    def may_be_none(parameter: Parameter) -> bool:
        values = (Signature.value(parameter, it.args, it.kwargs) for it in seen)
        return parameter.default is None or any(value is None for value in values)

    def terms(sample: Sample) -> tuple[str, ...]:
        found = []
        for test in tests:
            text, asked = test.on(sample), test.of or test.parameter
            looks_inside = test.aspect not in ("value", "absence") and not text.endswith("is None")
            found += [f"{_spelled(asked)} is not None"] * (looks_inside and may_be_none(asked))
            found += [text] if test.aspect == "value" else text.split(" and ")
        return tuple(dict.fromkeys(found))

    rows = list(dict.fromkeys(map(terms, samples)))
    shared = [term for term in rows[0] if all(term in row for row in rows)]
    rests = [[term for term in row if term not in shared] for row in rows]
    if not all(rests):
        return " and ".join(shared) or "True"
    equalities = [re.fullmatch(r"([\w.]+(?:\[-\d+\])?) == (.*)", rest[0]) for rest in rests]
    subjects = {match and match[1] for match in equalities}
    if all(len(rest) == 1 for rest in rests) and len(subjects) == 1 and None not in subjects:
        values = ", ".join(match[2] for match in equalities if match)
        return " and ".join([*shared, f"{subjects.pop()} in ({values})"])
    either = " or ".join(f"({' and '.join(it)})" if len(it) > 1 else it[0] for it in rests)
    return " and ".join([*shared, f"({either})"]) if shared else either


def _parameters(tests: Iterable[Test]) -> tuple[str, ...]:
    asked = (it for test in tests for it in (test.parameter, test.of) if it is not None)
    places = {_spelled(it): it.position for it in asked}
    return tuple(sorted(places, key=lambda name: (places[name] is None, places[name] or 0)))


def choice_among(branches: Sequence[Branch], rest: Sequence[Sample], whole: str) -> RuleChoice:
    """The calls in `rest`, and any that no branch is known to hold for, get the rule `whole`."""
    samples = [*(sample for branch in branches for sample in branch.samples), *rest]
    written, asked = [], []
    for branch in branches:
        tests = _separating(branch, [it for it in samples if it not in branch.samples])
        if not tests:
            return RuleChoice(branch.rule)
        written.append((_condition(branch.samples, tests, samples), branch.rule))
        asked += tests
    names = _parameters(asked)
    if len(written) == 2 and {it for it, _ in written} == {names[0], f"not {names[0]}"}:
        whole = written.pop()[1]  # a flag has no third value
    return RuleChoice(whole, names, tuple(written))


def exemption(accepted: Sequence[Sample], refused: Sequence[Sample]) -> str | None:
    """A lambda that is true for the `accepted` calls, and false for the `refused` ones."""
    if len(masked := {name for sample in refused for name in lists_with_masks(sample)}) == 1:
        (name,) = masked
        if all(map(lists_with_masks, refused)):
            return f"lambda {name}: all(t is None or t.dtype != torch.bool for t in {name})"
    if not accepted:
        return None
    tests = _separating(Branch("", accepted, ()), refused)
    condition = _condition(accepted, tests, [*accepted, *refused])
    return f"lambda {', '.join(_parameters(tests))}: {condition}" if tests else None
