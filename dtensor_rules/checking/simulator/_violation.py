"""Words a failed trial."""

from collections.abc import Mapping, Sequence

from dtensor_rules import _C
from dtensor_rules._errors import RuleViolation
from dtensor_rules.checking.oracle._comparison import describe
from dtensor_rules.checking.oracle._sample import Sample, same_values, shape_text
from dtensor_rules.checking.simulator._experiment import Failure
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.sharding.internals import Signature, placements_of, rules


def placed(
    sample: Sample, layouts: Sequence[_C.Layout], mesh: Sequence[int]
) -> dict[str, tuple[str, str]]:
    """For each tensor, its shape and dtype, and its placements."""

    def text(layout: _C.Layout) -> str:
        if any(layout.pending(dim) == _C.Pending.foreign for dim in range(len(mesh))):
            return "Partial"
        return ", ".join(map(repr, placements_of(layout, mesh))).replace("dim=", "")

    rows = zip(sample.labels, sample.tensors, layouts, strict=True)
    return {label: (describe(tensor), text(layout)) for label, tensor, layout in rows}


def worded(
    name: str,
    when: str,
    rule: object,
    mesh: Sequence[int],
    tensors: Mapping[str, tuple[str, str]],
    problem: str,
    advice: str,
) -> RuleViolation:
    wide = max(len(shape) for shape, _ in tensors.values())
    rows = [("rule", str(rule)), ("mesh", shape_text(mesh))]
    rows += [(label, f"{shape:{wide}}  {where}") for label, (shape, where) in tensors.items()]
    width = max(len(label) for label, _ in rows)
    lines = [f"{name}: {when}", *(f"    {label:{width}}  {text}" for label, text in rows)]
    return RuleViolation(
        "\n".join([*lines, problem.rstrip(".") + ".", advice]).rstrip(),
        op=name,
        rule=str(rule),
        mesh=list(mesh),
        tensors={k: {"shape": shape, "placements": at} for k, (shape, at) in tensors.items()},
        problem=problem,
        cure=advice,
    )


def _about_values(harness: Harness, failure: Failure) -> str:
    given, used = harness.sample, failure.reference.sample
    pairs = zip(given.names, given.tensors, used.tensors, strict=True)
    changed = [*dict.fromkeys(name for name, a, b in pairs if not same_values(a, b))]
    if used is given:
        return ""
    text = f"\nThe sample's own values pass this trial, and {used.origin} do not."
    if not changed or any(
        value != Signature.value(parameter, used.args, used.kwargs)
        for parameter, value in given.values()
        if type(value) is float and value == 0
    ):
        return text
    return f"{text} If the op never gets such values,\npass fixed= with some of {changed}."


def problem_of(failure: Failure) -> str:
    """DTensor's words for an op without a rule blame the fake kernel that it would use instead."""
    op = failure.backward_op
    if op is not None and op.namespace != "aten" and op not in rules():
        return f"DTensor cannot run {op.name()}"
    return failure.text


def violation(
    harness: Harness, failure: Failure, advice: str = "", role: str = ""
) -> RuleViolation:
    trial = failure.trial
    made = worded(
        harness.target.name + role,
        f"{'wrong' if failure.error is None and not failure.crashes else 'fails'} when {trial}",
        harness.options().rule.rule,
        trial.mesh,
        placed(harness.sample, trial.layouts, trial.mesh),
        problem_of(failure),
        advice + _about_values(harness, failure),
    )
    made.__cause__ = failure.error
    return made
