"""What a rule has passed, and what it has not been tried on."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from dtensor_rules.checking._bench import Bench
from dtensor_rules.checking._sample import is_inexact
from dtensor_rules.checking._trials import LINEAR, MAX_RANKS, Options, Trial
from dtensor_rules.sharding import Rule


@dataclass(frozen=True)
class Passed:
    """``choices`` has, for each mesh dim, the factor that it splits or its linear group."""

    mesh: tuple[int, ...]
    choices: tuple[str, ...]
    even: bool


@dataclass
class Coverage:
    """What ``verify`` has tried. ``str()`` of it is a summary.

    ``samples`` names the sets of values, ``gradients`` the tensors whose gradients were compared,
    and ``backward_ops`` the other ops whose rules were checked on the way. ``untested`` says what
    the sample could not exercise.
    """

    name: str
    rule: Rule
    trials: list[Passed] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)
    gradients: list[str] = field(default_factory=list)
    backward_ops: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"rule": str(self.rule)}

    def __str__(self) -> str:
        counts: dict[str, list[str]] = {}
        for trial in self.trials:
            if len(trial.mesh) == 1 and (choice := trial.choices[0]):
                label = choice if choice.startswith(LINEAR) else f"split {choice}"
                counts.setdefault(label, []).append(f"{trial.mesh[0]}{'' if trial.even else '*'}")
        rows = [(label, f"on {', '.join(ranks)} ranks") for label, ranks in counts.items()]
        if not all(trial.even for trial in self.trials if len(trial.mesh) == 1):
            rows.append(("", "(* unevenly)"))
        if pairs := sum(len(trial.mesh) == 2 for trial in self.trials):
            rows.append(("2-D meshes", f"{pairs} pair{'s' * (pairs > 1)} of these"))
        rows.append(("values", ", ".join(self.samples)))
        if self.gradients:
            through = f", through {', '.join(self.backward_ops)}" if self.backward_ops else ""
            rows.append(("gradients", ", ".join(self.gradients) + through))
        rows += [("not tested", text) for text in self.untested]
        width = max(len(label) for label, _ in rows)
        lines = (f"  {label:{width}}  {text}" for label, text in rows)
        return "\n".join([f"{self.name} passes with {self.rule}", *lines])

    __repr__ = __str__


def _gaps_in_factors(options: Options, trials: Sequence[Trial]) -> Iterator[str]:
    for factor, size in options.sizes.items():
        kinds = {trial.even for trial in trials if set(trial.choices) == {factor}}
        if factor not in options.choices:
            why = options.rule.whole_because or "the planner never splits it in such a call"
            yield f"{factor} stays whole, as {why}"
        elif size < 2:
            yield f"{factor} is {size} in the sample, too small to split"
        elif not kinds:
            yield f"{factor} is {size}, which no mesh of up to {MAX_RANKS} ranks can split"
        elif kinds == {True}:
            yield f"uneven shards of {factor}: at size {size} it splits only evenly"
        elif kinds == {False}:
            yield f"even shards of {factor}: at size {size} it splits only unevenly"


def may_hold_padding(bench: Bench, combines: Collection[str]) -> list[str]:
    """A loss may leave some targets out of its mean, and nothing in its arguments says which."""
    sample = bench.sample
    pairs = zip(sample.names, sample.tensors, strict=True)
    names = [n for n, t in pairs if t.dtype in (torch.int32, torch.int64) and t.numel() > 1]
    beside_floats = any(map(is_inexact, sample.tensors))
    return [*dict.fromkeys(names)] if "mean" in combines and beside_floats else []


def _gaps(bench: Bench, options: Options, trials: Sequence[Trial]) -> Iterator[str]:
    yield from _gaps_in_factors(options, trials)
    rule, sample = options.rule, bench.sample
    if "..." in str(rule.rule) and not any(name.startswith("...") for name in options.sizes):
        yield "... stands for no dim in the sample"
    named = [parameter.name for parameter in rule.roles["operand"]]
    for parameter, value in sample.values():
        if value is None and (parameter.name in named or parameter.kind in ("tensor", "tensors")):
            yield f"{parameter.name} is None in the sample"
    for i, label in enumerate(sample.labels):
        if bench.given.values.is_regular(i) and sample.names[i] not in bench.fixed:
            yield f"irregular values of {label}: the sample's are evenly spaced or balanced"
    for name in may_hold_padding(bench, rule.combines):
        yield f"values of {name} that the op ignores, such as padding: mean is wrong with those"
    numbers = any(not isinstance(v, torch.Tensor | None) for v in bench.given.outcome.values())
    if numbers and bench.target.op is None and "same" not in rule.combines:
        yield "any split at all: the function returns a number, so everything is gathered"
    if callable(bench.target.rule):
        yield "the other rules that the rule function may return"
    if len(bench.references) == 1 and not bench.fixed:
        single = all(tensor.numel() < 2 for tensor in sample.tensors)
        why = "no tensor has two elements" if single else "the op accepted none"
        yield f"other values than the sample's, as {why}"
    for label in bench.given.products():
        values = (reference.outcome.get(label) for reference in bench.references)
        if all(torch.is_tensor(v) and v.numel() and bool((v != v).all()) for v in values):
            yield f"{label} is all NaN"


def coverage_of(bench: Bench, options: Options, trials: Sequence[Trial]) -> Coverage:
    return Coverage(
        bench.target.name,
        options.rule.rule,
        [Passed(trial.mesh, trial.choices, trial.even) for trial in trials],
        [reference.sample.origin for reference in bench.references],
        untested=list(_gaps(bench, options, trials)),
    )
