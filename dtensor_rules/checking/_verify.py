"""Checks a rule in one process."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from dtensor_rules._errors import RuleViolation, ShardingError
from dtensor_rules.checking import _gradients
from dtensor_rules.checking._bench import Bench, open_bench
from dtensor_rules.checking._coverage import Coverage, coverage_of
from dtensor_rules.checking._cures import cure, found_by_search
from dtensor_rules.checking._sample import take_sample
from dtensor_rules.checking._target import ruled_target
from dtensor_rules.checking._trials import Options, Trial
from dtensor_rules.checking._violation import problem_of, violation
from dtensor_rules.doctor._repair import is_repaired
from dtensor_rules.sharding import rules
from dtensor_rules.sharding._callee import Collective
from dtensor_rules.sharding._operands import Kwargs
from dtensor_rules.sharding._rule import RuleLike

_CATCH_ALL = (
    "The op's kernel is a catch-all, which runs before DTensor sees the call. "
    "Use dtensor_rules.wrap, or call dtensor_rules.repair first."
)
_NO_BACKWARD = "gradients, as the backward pass cannot run on DTensors "
_NO_GRADIENTS = "gradients, as the op gives none in one process"


def _options(bench: Bench, role: str = "") -> Options:
    """The op has accepted the sample, so a rule that does not is wrong."""
    try:
        return bench.options()
    except ShardingError as error:
        name = bench.target.name
        problem, advice = str(error).removeprefix(f"{name}: "), found_by_search(bench)
        raise RuleViolation(
            f"{name}{role}: the rule does not fit a call that the op accepts.\n{problem}{advice}",
            op=name,
            problem=problem,
            cure=advice.strip(),
        ) from None


def _require(bench: Bench, trials: Sequence[Trial], role: str = "") -> None:
    if failure := bench.first_failure(trials):
        raise violation(bench, failure, role=role)


def _check_results(bench: Bench) -> Coverage:
    options = _options(bench)
    trials = [options.replicated(), *options.singles(), *options.pairs()]
    _require(bench, trials)
    return coverage_of(bench, options, trials)


def _check_gradients(bench: Bench, coverage: Coverage, required: bool) -> None:
    role = f", which autograd calls for {bench.target.name}"
    for inner in _gradients.inner_benches(bench):
        options = _options(inner, role)
        pairs = options.pairs() if inner.target.name not in coverage.backward_ops else ()
        _require(inner, [options.replicated(), *options.singles(), *pairs], role)
        if inner.target.name not in coverage.backward_ops:
            coverage.backward_ops.append(inner.target.name)
    failure = bench.first_failure(_gradients.trials_of(bench))
    if failure is None:
        coverage.gradients = [bench.sample.labels[i] for i in bench.given.wanted]
    elif required or failure.backward_op is None or failure.backward_op in rules():
        raise violation(bench, failure)
    else:
        problem = problem_of(failure).partition("\n")[0]
        coverage.untested.append(f"{_NO_BACKWARD}({problem}). {cure(bench, failure)}")


def verify(
    op: Any,
    args: Sequence[Any],
    kwargs: Kwargs | None = None,
    *,
    rule: RuleLike | None = None,
    collective: Collective | None = None,
    gradients: bool | None = None,
    fixed: str | Iterable[str] = (),
    rtol: float | None = None,
) -> Coverage:
    """Tries all that a rule allows on simulated ranks, and compares with one process.

    ``op`` is an op or a function, ``args`` and ``kwargs`` are a call of it on plain tensors, and
    ``rule`` and ``collective`` default to its own. Raises ``RuleViolation``.

    Gradients are compared for the tensors that require them or, if none does, for all that have
    one. A backward pass that cannot run on DTensors is a violation in the first case or with
    ``gradients=True``, and else a warning. ``gradients=True`` also warns if the op has no gradient
    at all. ``gradients=False`` leaves them out.

    Other values than the sample's are tried too, except in the tensors that ``fixed`` names.
    ``rtol`` replaces the tolerance that follows from the dtypes.
    """
    target = ruled_target(op, rule, collective)
    if target.op is not None and is_repaired(target.op):
        target = target.as_function()  # its autograd runs on the shards, as a wrapped function's
    sample = take_sample(target.signature, args, kwargs)
    asked = [i for i, tensor in enumerate(sample.tensors) if tensor.requires_grad]
    required = bool(gradients or asked)
    with open_bench(target, sample, fixed, rtol) as bench:
        if bench.target.op is not target.op and rule is None:
            raise RuleViolation(f"{target.name}: its rule is never used. {_CATCH_ALL}")
        coverage = _check_results(bench)
        if bench.target.op is not target.op:
            coverage.untested.append(f"the rule under register. {_CATCH_ALL}")
        if gradients is not False and (own := _gradients.bench_for(bench, asked)):
            _check_gradients(own, coverage, required)
        elif gradients is not False and required:
            coverage.untested.append(_NO_GRADIENTS)
    for text in coverage.untested:
        if text.startswith(_NO_BACKWARD) or (gradients and text == _NO_GRADIENTS):
            warnings.warn(f"{target.name}: verify did not test {text}", stacklevel=2)
    return coverage
