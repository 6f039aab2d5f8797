"""Says what is likely to mend a rule. An edit is named only once it has passed."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

from dtensor_rules._compat.simulation import CannotSimulate
from dtensor_rules._errors import RuleError, ShardingError
from dtensor_rules.checking.child._experiments import history, is_child
from dtensor_rules.checking.infer._discovery import discover
from dtensor_rules.checking.infer._draft import Draft, dims_text, factors_in
from dtensor_rules.checking.infer._positional import carry_along
from dtensor_rules.checking.infer._search import offset_arguments
from dtensor_rules.checking.infer._splits import result_index
from dtensor_rules.checking.oracle._reference import AFTERWARDS, GRADIENT
from dtensor_rules.checking.oracle._state import STATE
from dtensor_rules.checking.simulator._experiment import Failure
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.checking.simulator._trials import LINEAR
from dtensor_rules.checking.verify._positional_cures import positional_cure
from dtensor_rules.sharding.internals import Rule, rules

_WORDS = ("sum", "mean", "max", "min", "same")
_BACKWARD_CLAUSES = {
    "backward whole": "the whole gradient of a result that ranks share",
    "backward term": "one term of the gradient of a result that ranks share",
}
# Looking for a whole new rule must not make a failure slow.
_MAX_SEARCHED = 1 << 20  # elements
_SPLITS_TRIED = 80
_MAX_LOST_SECONDS = 20  # in children that crashed


def _edits(harness: Harness, draft: Draft, failure: Failure) -> Iterator[tuple[str, Draft]]:
    choice, sample = failure.trial.choices[-1], harness.sample
    # To change an int may send the kernel out of bounds.
    guesses = choice.isidentifier() and is_child()
    elements = {
        f"{parameter.name}[{i}]": item
        for parameter, value in sample.values()
        for i, item in enumerate(value if isinstance(value, list | tuple) else ())
        if type(item) is int
    }
    for name, value in ({p.name: value for p, value in sample.integers()} | elements).items():
        if guesses and value == harness.options().sizes.get(choice):
            clause = f"{name} = size({choice})"
            yield f"{name} is a global size: add `{clause}`.", draft.with_clause(clause)
    # `once` would only make a linear carry run in turn.
    if failure.error is None and not failure.crashes and not carry_along(draft, choice):
        for name, dims in draft.operands.items():
            if choice not in factors_in(dims) and name not in choice.removeprefix(LINEAR).split(
                "+"
            ):
                once = draft.with_clause(f"once {name}")
                yield f"{name} is added on every rank: add `once {name}`.", once
        index = result_index(failure.label)
        for word in _WORDS if index is not None and index < len(draft.results) else ():
            assert index is not None
            old, dims = draft.results[index]
            if old not in ("", "last", word):
                text = f"The ranks' values of result {index} combine by {word}, not {old}"
                yield f"{text}: write `{word}{dims_text(dims)}`.", draft.with_combine(index, word)
    offsets = [*(parameter.name for parameter in offset_arguments(sample)), *elements]
    for name in offsets if guesses else ():
        clause = f"{name} += offset({choice})"
        yield (
            f"Each rank counts from the start of its shard: add `{clause}`.",
            draft.with_clause(clause),
        )


def _mends(harness: Harness, draft: Draft, choice: str) -> bool:
    """An edit such as a result's word holds for other choices too, and must not break those."""
    try:
        edited = harness.with_rule(draft)
    except RuleError:  # at odds with a clause that the rule has already
        return False
    others = (other for other in harness.options().choices if other != choice)
    return edited.passes(choice) and all(edited.passes(c) or not harness.passes(c) for c in others)


def _undeclared_write(harness: Harness, failure: Failure) -> str:
    sample = harness.sample
    # A function that declares nothing may write to its own shard, and any other write raises.
    declares = harness.target.model.facts.declares_writes
    for i in sorted(harness.given.mutated) if declares else ():
        name = sample.names[i]
        if (
            failure.label == sample.labels[i] + AFTERWARDS
            and name not in harness.target.model.facts.mutated
        ):
            how = (
                f"wrap(..., mutates=[{name!r}])"
                if harness.target.op is None
                else f"Tensor(a!) {name} in its schema, or mutates_args=[{name!r}]"
            )
            return f"It writes to {name} without saying so. Declare that: {how}."
    return ""


def _write_on_shards_alone(harness: Harness, failure: Failure) -> str:
    sample = harness.sample
    for i, (name, label) in enumerate(zip(sample.names, sample.labels, strict=True)):
        if failure.label == label + AFTERWARDS and i not in harness.given.mutated:
            return (
                f"It overwrites these shards of {name}, though it leaves the whole tensor alone. "
                "contiguous() may return a shard itself where a dim has size 1. Make it copy, or "
                f"add `scratch {name}` if nobody reads {name} afterwards."
            )
    return ""


def _for_collective_backward(harness: Harness, failure: Failure) -> str:
    draft = Draft.of(harness.options().rule.rule)
    stated = [clause for clause in draft.clauses if clause in _BACKWARD_CLAUSES]
    for clause, meaning in _BACKWARD_CLAUSES.items() if stated else ():
        clauses = tuple(clause if it in stated else it for it in draft.clauses)
        edited = harness.with_rule(replace(draft, clauses=clauses))
        if clause not in stated and edited.passes(failure.trial.choices[-1]):
            return (
                f"The results are right, but the collective function's backward pass needs "
                f"{meaning}: write `{clause}` in place of `{stated[0]}`."
            )
    neither = "Neither `backward whole` nor `backward term` mends it. " if stated else ""
    return (
        "The results are right, so the fault is in the collective function's backward pass. "
        f"{neither}Where that gets the whole gradient, a use of an operand after the all-reduce, "
        "such as adding a bias, counts once for each rank: move that use out of the function. "
        "Check too that each rank's gradient takes in what the other ranks' results add to it."
    )


def _for_backward(harness: Harness, failure: Failure) -> str:
    op = failure.backward_op
    if op is not None and op not in rules():
        if op.namespace != "aten":
            return (
                f"The backward pass calls {op.name()}, which has no sharding rule. Give it one "
                "with dtensor_rules.register, or use dtensor_rules.wrap, which needs none."
            )
        return (
            f"DTensor cannot run {op.name()} as the backward formula calls it. Make the backward "
            "an op with a rule, or use dtensor_rules.wrap, whose backward sees only shards."
        )
    collective = harness.options().rule.named("collective")
    if harness.target.op is None and failure.trial.choices[-1].partition("[")[0] in collective:
        return _for_collective_backward(harness, failure)
    if harness.target.op is None:
        return (
            "The results are right, so the backward pass depends on more than this rank's shard, "
            "such as a global count or maximum. Keep that dim whole with _, or handle it in a "
            "collective function."
        )
    return (
        "The results are right, so the fault is in the backward formula. It gets DTensors: check "
        "that what it saves or assumes, such as a size, a count or a maximum, is the global one."
    )


def found_by_search(harness: Harness) -> str:
    small = sum(tensor.numel() for tensor in harness.sample.tensors) <= _MAX_SEARCHED
    if small and is_child() and history().lost_seconds < _MAX_LOST_SECONDS:
        with contextlib.suppress(RuleError, ShardingError):
            draft, failure = discover(harness, _SPLITS_TRIED)
            if failure is None:
                found = Rule(str(draft))
                return f"\nThis rule, with factor names of its own, passes on the sample: {found}"
    return ""


def cure(harness: Harness, failure: Failure) -> str:
    if isinstance(failure.error, CannotSimulate):
        return (
            "Simulated ranks have only the collectives of `shard`. Use those, or check on real "
            "ranks with dtensor_rules.testing.assert_matches_one_process."
        )
    refused = isinstance(failure.error, ShardingError) and failure.backward_op is None
    if failure.backward_op is not None or failure.label.startswith(GRADIENT):
        return _for_backward(harness, failure)
    if failure.trial.idle:
        return (
            "A rank whose shards are empty skips the kernel if the rule has no result, and "
            "otherwise gives it ones. Update state, such as a step count, outside the "
            "function, and write _ for a dim whose values the kernel checks."
        )
    if failure.label.startswith(STATE):
        return (
            "Each rank updates its own copy from its own shard, so the copies drift apart. Pass "
            "that tensor as an argument, and name it in mutates=, or in `scratch` if nobody reads "
            "it. Or keep that dim whole with _."
        )
    if failure.hangs:
        return (
            "Every rank must call the same collectives in the same order, on tensors of one shape. "
            "Do not let a rank's place, its shard's size or its values decide that."
        )
    if text := _undeclared_write(harness, failure) or _write_on_shards_alone(harness, failure):
        return text
    choice, rule = failure.trial.choices[-1], harness.options().rule
    if not choice:
        text = "" if refused else "The rule does not describe what the op returns."
        return (text + found_by_search(harness)).strip()
    draft = Draft.of(rule.rule)
    for text, edited in _edits(harness, draft, failure):
        if _mends(harness, edited, choice):
            return text
    if text := positional_cure(harness, draft, failure, functools.partial(_mends, harness)):
        return text
    if refused:  # the error names its own cure
        return found_by_search(harness).strip()
    if choice.startswith(LINEAR):
        names = choice.removeprefix(LINEAR)
        return f"It is not linear in {names}: remove {names} from the `linear` clause."
    if choice.partition("[")[0] in rule.named("collective"):
        return (
            f"The collective function does not give what the op gives. Mind uneven shards, and use "
            f"shard.size and shard.offset for what is global. Or keep {choice} whole with _."
        )
    dim = f"dim {choice[4:-1]} of the ..." if choice.startswith("...") else choice
    return (
        f"The op cannot be split along {dim} as this rule says. Correct the results and clauses, "
        "keep that dim whole by writing _ for it, or handle it in a collective function."
        + found_by_search(harness)
    )
