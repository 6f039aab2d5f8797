"""Finds a rule by experiment."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dtensor_rules.checking._bench import Bench, open_bench
from dtensor_rules.checking._coverage import may_hold_padding
from dtensor_rules.checking._discovery import discover, mentions
from dtensor_rules.checking._draft import Draft
from dtensor_rules.checking._sample import take_sample
from dtensor_rules.checking._target import Target, target_of
from dtensor_rules.checking._violation import violation
from dtensor_rules.sharding import Rule
from dtensor_rules.sharding._operands import Kwargs
from dtensor_rules.sharding._signature import Return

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
    return f'dtensor_rules.wrap({function if "<" not in function else "function"}, "{rule}")'


def _caveats(bench: Bench, draft: Draft) -> list[str]:
    sample = bench.sample
    fixed = [
        f"{parameter.name}={text if len(text := repr(value)) <= _MAX_SHOWN else '...'}"
        for parameter, value in sample.values()
        if parameter.name not in sample.names
        and (value == 0 if isinstance(value, float) else not isinstance(value, torch.device))
        and not mentions(draft, parameter.name)
    ]
    caveats = [f"Tried only with {', '.join(fixed)}. Other values may need another rule."]
    caveats = caveats if fixed else []
    small = [
        name
        for name, tensor in dict(zip(sample.names, sample.tensors, strict=True)).items()
        if any(
            size < 2 and dim == "_"
            for size, dim in zip(
                tensor.shape[::-1], draft.operands.get(name, ())[::-1], strict=False
            )
        )
    ]
    if small:
        caveats.append(f"Dims of size 1 or 0 in {', '.join(small)} were too small to split.")
    if names := ", ".join(may_hold_padding(bench, [word for word, _ in draft.results])):
        caveats.append(f"mean is wrong if the op ignores some values of {names}, such as padding.")
    if blocks := dict.fromkeys(re.findall(r"\((?:\d+ )?\w+ \d+\)", str(draft))):
        caveats.append(f"The block sizes in {', '.join(blocks)} may hold for this sample alone.")
    return caveats


def _with_separate_results(bench: Bench) -> Bench:
    """A function's list of unlike tensors needs a result in the rule for each, as a tuple does."""
    outcome, call = bench.given.outcome, bench.target.call
    listed = [v for k, v in outcome.items() if re.fullmatch(r"result 0\[\d+\]", k)]
    ranks = {value.ndim for value in listed if torch.is_tensor(value)}
    several = "result 1" in outcome or any(bench.sample.list_lengths)
    if len(ranks) < 2 or several or bench.target.signature.returns is not None:
        return bench
    target = replace(bench.target, call=lambda *args, **kwargs: tuple(call(*args, **kwargs)))
    return replace(bench, target=target).with_sample(bench.sample) or bench


def inference(
    op: Any, args: Any, kwargs: Kwargs | None, fixed: str | Iterable[str], rtol: float | None
) -> Inference:
    target = target_of(op)
    sample = take_sample(target.signature, args, kwargs)
    with open_bench(target, sample, fixed, rtol) as bench:
        bench = _with_separate_results(bench)
        draft, failure = discover(bench)
        if failure is not None:
            raise violation(bench.with_draft(draft), failure, search=False)
    rule = Rule(str(draft))
    return Inference(rule, _line(bench.target, rule), _caveats(bench, draft))


def infer(
    op: Any,
    args: Sequence[Any],
    kwargs: Kwargs | None = None,
    *,
    fixed: str | Iterable[str] = (),
    rtol: float | None = None,
    quiet: bool = False,
) -> Rule:
    """The most permissive rule that experiments on these plain tensors support.

    ``op`` is an op or any function. Unless ``quiet``, a line to paste is printed, under the limits
    of what was tried. ``fixed`` and ``rtol`` are as in ``verify``.
    """
    found = inference(op, args, kwargs, fixed, rtol)
    if not quiet:
        print(found)
    return found.rule
