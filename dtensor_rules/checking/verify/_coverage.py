"""What a rule has passed, and what it has not been tried on."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from dtensor_rules.checking.child._experiments import is_child
from dtensor_rules.checking.infer._draft import Draft
from dtensor_rules.checking.infer._positional import halos_along
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.checking.simulator._positions import are_bounds, varied_positions
from dtensor_rules.checking.simulator._trials import LINEAR, MAX_RANKS, Options, Trial
from dtensor_rules.sharding.internals import Rule

_VARIED = {"bounds": "empty, short and long segments", "index": "ids that leave ranks idle"}


@dataclass(frozen=True)
class Passed:
    """``choices`` has, for each mesh dim, the factor that it splits or its linear group."""

    mesh: tuple[int, ...]
    choices: tuple[str, ...]
    even: bool


@dataclass
class Coverage:
    """What ``verify`` has tried. ``str()`` of it is a summary.

    Attributes:
        name: The name of what was checked.
        rule: The rule that passed.
        trials: The meshes and splits on which it passed.
        samples: The names of the sets of values.
        gradients: The tensors whose gradients were compared.
        backward_ops: The other ops whose rules were checked on the way.
        untested: What the sample could not exercise.
        empty_shards: The factors that were also split so that a rank had no part.
    """

    name: str
    rule: Rule
    trials: list[Passed] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)
    gradients: list[str] = field(default_factory=list)
    backward_ops: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    empty_shards: list[str] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        """The attributes as plain values, for JSON."""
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
        if self.empty_shards:
            rows.append(("empty shards", ", ".join(self.empty_shards)))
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
        if factor.partition("[")[0] in options.rule.named("whole"):
            continue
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


def _gaps_in_positions(harness: Harness, options: Options) -> Iterator[str]:
    sample, draft = harness.sample, Draft.of(options.rule.rule)
    for factor, size in options.sizes.items():
        for halo in halos_along(draft, factor):
            widest = max((int(width) for width in halo.group(2, 3) if width != "all"), default=0)
            if widest + 1 >= size > 1:
                yield f"that the halo of {factor} is wide enough: it covers all {size} positions"
    named = options.rule.named("bounds")
    for name, tensor in zip(sample.names, sample.tensors, strict=True):
        single = tensor.ndim == 1 and len(tensor) < 3 and bool(tensor[:-1].sum() == 0)
        if single and (name in named or are_bounds(sample, tensor)):
            yield f"several segments: {name} has one in the sample"


def _gaps(harness: Harness, options: Options, trials: Sequence[Trial]) -> Iterator[str]:
    yield from _gaps_in_factors(options, trials)
    yield from _gaps_in_positions(harness, options)
    rule, sample = options.rule, harness.sample
    has_dims = "..." in str(rule.rule) and rule.parsed.clauses.get("whole") != "whole"
    if has_dims and not any(name.startswith("...") for name in options.sizes):
        yield "... stands for no dim in the sample"
    named = [parameter.name for parameter in rule.operands]
    for parameter, value in sample.values():
        if value is None and (parameter.name in named or parameter.kind in ("tensor", "tensors")):
            yield f"{parameter.name} is None in the sample"
    for i, label in enumerate(sample.labels):
        if harness.given.values.is_regular(i) and sample.names[i] not in harness.fixed:
            yield f"irregular values of {label}: the sample's are evenly spaced or balanced"
    for name in harness.may_hold_padding(rule.combines):
        yield f"values of {name} that the op ignores, such as padding: mean is wrong with those"
    target, exempt = harness.target, rule.named("const")
    written = {sample.names[i] for i in harness.given.mutated} - target.model.facts.mutated - exempt
    for name in sorted(written) if target.op is None else ():
        yield f"calls that move {name}: it is written to, so they need mutates=[{name!r}]"
    if rule.zipped and max(sample.list_lengths) < 2:
        yield "that the elements of the lists are independent: the sample has only one"
    if callable(harness.target.rule):
        yield "the other rules that the rule function may return"
    if len(harness.references) == 1 and not harness.fixed:
        single = all(tensor.numel() < 2 for tensor in sample.tensors)
        why = "no tensor has two elements" if single else "the op accepted none"
        yield f"other values than the sample's, as {why}"
    for label in harness.given.products():
        values = (reference.outcome.get(label) for reference in harness.references)
        if all(torch.is_tensor(v) and v.numel() and bool((v != v).all()) for v in values):
            yield f"{label} is all NaN"


def coverage_of(harness: Harness, options: Options, trials: Sequence[Trial]) -> Coverage:
    busy = [trial for trial in trials if not trial.idle]
    factors = {trial.choices[0] for trial in busy} if is_child() else set()
    clauses = {it for factor in factors for it in varied_positions(options, factor, harness.fixed)}
    varied = [text for clause, text in _VARIED.items() if clause in clauses]
    return Coverage(
        harness.target.name,
        options.rule.rule,
        [*dict.fromkeys(Passed(trial.mesh, trial.choices, trial.even) for trial in busy)],
        [*(reference.sample.origin for reference in harness.references), *varied],
        untested=list(_gaps(harness, options, busy)),
        empty_shards=[trial.choices[0] for trial in trials if trial.idle],
    )
