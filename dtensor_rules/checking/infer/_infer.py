"""Finds a rule by experiment."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dtensor_rules._compat.simulation import ThreadMode
from dtensor_rules._errors import ShardingError
from dtensor_rules.checking.child._children import NoChild
from dtensor_rules.checking.child._experiments import history
from dtensor_rules.checking.child._supervisor import progress
from dtensor_rules.checking.infer._discovery import GradientQuestion, discover
from dtensor_rules.checking.infer._draft import WHOLE, Draft
from dtensor_rules.checking.infer._search import SPLITS_TRIED
from dtensor_rules.checking.oracle._sample import MAX_ELEMENTS
from dtensor_rules.checking.simulator._harness import Harness
from dtensor_rules.checking.simulator._request import Request
from dtensor_rules.checking.simulator._target import Target, target_of
from dtensor_rules.checking.simulator._violation import violation
from dtensor_rules.sharding.internals import Kwargs, Return, Rule, class_of, require_random_clause

_MAX_SHOWN = 30


@dataclass(frozen=True)
class Inference:
    rule: Rule
    line: str
    caveats: list[str]

    def __str__(self) -> str:
        return "\n".join([*(f"# {caveat}" for caveat in self.caveats), self.line])


def _line(target: Target, rule: Rule) -> str:
    if target.op is not None:
        return f'dtensor_rules.register("{target.name}", "{rule}")'
    returns: Sequence[Return] | None = target.signature.returns
    function = f'"{target.name}"' if returns is not None else target.name
    writes = sorted(set(target.mutates or ()) - target.signature.mutated)
    mutates = f", mutates={json.dumps(writes)}" if writes else ""
    if (cls := class_of(target.call)) is not None:
        return f'dtensor_rules.register({cls.__name__}, "{rule}"{mutates})'
    function = "module" if target.signature.held else function
    return (
        f'dtensor_rules.wrap({function if "<" not in function else "function"}, "{rule}"{mutates})'
    )


def _caveats(harness: Harness, draft: Draft) -> list[str]:
    sample = harness.sample
    named = {it.name for it in draft.mentions} | {dim.index_argument for dim in draft.dims}
    fixed = [
        f"{parameter.name}={text if len(text := repr(value)) <= _MAX_SHOWN else '...'}"
        for parameter, value in sample.values()
        if parameter.name not in sample.names
        and (value == 0 if isinstance(value, float) else not isinstance(value, torch.device))
        and parameter.name not in named
        and (parameter.name not in sample.signature.held_names or parameter.name == "training")
    ]
    caveats = [f"Tried only with {', '.join(fixed)}. Other values may need another rule."]
    caveats = caveats if fixed else []
    small = [
        name
        for name, tensor in dict(zip(sample.names, sample.tensors, strict=True)).items()
        if any(
            size < 2 and dim == WHOLE
            for size, dim in zip(
                tensor.shape[::-1], draft.operands.get(name, ())[::-1], strict=False
            )
        )
    ]
    if small:
        caveats.append(f"Dims of size 1 or 0 in {', '.join(small)} were too small to split.")
    if names := ", ".join(harness.may_hold_padding([word for word, _ in draft.results])):
        caveats.append(f"mean is wrong if the op ignores some values of {names}, such as padding.")
    if blocks := dict.fromkeys(str(dim) for dim in draft.dims if dim.block_factor):
        caveats.append(f"The block sizes in {', '.join(blocks)} may hold for this sample alone.")
    if halos := [it for it in draft.clauses if it.startswith("halo ") and re.search(r"[1-9]", it)]:
        caveats.append(f"The widths in {'; '.join(halos)} hold for this sample's window alone.")
    if crashes := len(history().crashes):
        caveats.append(f"{crashes} trial calls crashed or hung: the kernel trusts its arguments.")
    return caveats


def _with_separate_results(harness: Harness) -> Harness:
    """A function's list of unlike tensors needs a result in the rule for each, as a tuple does."""
    outcome, call = harness.given.outcome, harness.target.call
    listed = [v for k, v in outcome.items() if re.fullmatch(r"result 0\[\d+\]", k)]
    ranks = {value.ndim for value in listed if torch.is_tensor(value)}
    several = "result 1" in outcome or any(harness.sample.list_lengths)
    if len(ranks) < 2 or several or harness.target.signature.returns is not None:
        return harness
    target = replace(harness.target, call=lambda *args, **kwargs: tuple(call(*args, **kwargs)))
    return replace(harness, target=target).with_sample(harness.sample) or harness


def _with_declared_writes(harness: Harness) -> Harness:
    written = frozenset(harness.sample.names[i] for i in harness.given.mutated)
    if harness.target.op is not None or not written:
        return harness
    return replace(harness, target=replace(harness.target, mutates=written))


def search(
    request: Request,
    make_target: Callable[[], Target],
    mode: Callable[[], ThreadMode] | None = None,
    budget: int = SPLITS_TRIED,
) -> Inference:
    """A child makes a target of its own. The kernel runs under `mode`. `budget` is for each dim."""
    target = make_target()

    def in_child() -> Inference:
        own = make_target()
        with request.harness(own, request.sample(own), mode) as harness:
            harness = _with_declared_writes(_with_separate_results(harness))
            draft, failure = discover(harness, budget, asks=True)
            if failure is not None:
                raise violation(harness.with_rule(draft), failure)
        rule = Rule(str(draft))
        return Inference(rule, _line(harness.target, rule), _caveats(harness, draft))

    def answer(question: GradientQuestion) -> object:
        with request.harness(target, request.sample(target), mode, question.values) as harness:
            return question.answer(_with_declared_writes(_with_separate_results(harness)))

    try:
        with progress(f"infer {target.name}"):
            return request.in_child(target, in_child, answer)
    except NoChild as why:
        raise ShardingError(
            f"{target.name}: infer makes calls that may crash, so it needs a process of its own. "
            f"A fork cannot run this call, nor can a new interpreter: {why}. Define the kernel in "
            "a module that can be imported, or pass CPU tensors."
        ) from None


def inference(
    op: Any,
    args: Any,
    kwargs: Kwargs | None,
    fixed: str | Iterable[str],
    rtol: float | None,
    max_elements: int,
) -> Inference:
    target = target_of(op)
    if target.op is not None:
        require_random_clause(target.op, target.signature, None)
    request = Request(op, args, kwargs, fixed, rtol, max_elements)
    return search(request, functools.partial(target_of, request.subject))


def infer(
    op: Any,
    args: Sequence[Any],
    kwargs: Kwargs | None = None,
    *,
    fixed: str | Iterable[str] = (),
    rtol: float | None = None,
    quiet: bool = False,
    max_elements: int = MAX_ELEMENTS,
) -> Rule:
    """Finds the most permissive rule that passes ``verify`` on a sample, by experiment.

    The kernel runs in a child process, also on shapes and indices that do not fit each other.

    Args:
        op: An op, a function, a Function class or a module.
        args: The positional arguments of a sample call, with small plain tensors.
        kwargs: Its keyword arguments.
        fixed: As in ``verify``.
        rtol: As in ``verify``.
        quiet: Prints nothing. Otherwise it prints a line to paste, below what the rule rests on.
        max_elements: As in ``verify``.
    """
    found = inference(op, args, kwargs, fixed, rtol, max_elements)
    if not quiet:
        print(found)
    return found.rule
