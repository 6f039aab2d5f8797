"""The commands `explain` and `list`."""

import argparse
import re
from typing import Any

import torch

from dtensor_rules import _C
from dtensor_rules._errors import RuleError, ShardingError
from dtensor_rules.cli import _loading
from dtensor_rules.cli._samples import (
    TENSOR_FORM,
    TensorSample,
    as_numbers,
    as_tensors,
    parse_samples,
    unbracketed,
)
from dtensor_rules.sharding import internals
from dtensor_rules.sharding.internals import (
    REQUIRED,
    CheckedRule,
    Explanation,
    KernelFacts,
    Operand,
    Signature,
    callee_of,
    layout_of,
    rules,
)

_MESH_DIM = re.compile(
    r"""\s*(?:['"]?([A-Za-z_]\w*)['"]?\s*[=:]\s*)?([1-9][0-9]{0,6})\s*""", re.ASCII
)
_EXAMPLE = (
    "example: dtensor-rules explain 'a[m k], b[k n] -> sum[m n]' --mesh dp=2,tp=4 "
    "a=512x1024:S0,S1 b=1024x256:R,S1:bfloat16"
)


def _parse_mesh(text: str) -> dict[str, int]:
    dims = (unbracketed(text) or text).strip().removeprefix("{").removesuffix("}").removesuffix(",")
    words = re.split(r",|(?<=\d)\s*[x\u00d7]\s*(?=\d)|(?<=\d)\s+(?=\w)", dims)
    matches = list(map(_MESH_DIM.fullmatch, words))
    mesh = {m[1] or str(i): int(m[2]) for i, m in enumerate(matches) if m is not None}
    if len(mesh) != len(matches):
        raise ShardingError(f"--mesh {text!r} is not a mesh shape. Write 4, 2,4 or dp=2,tp=4.")
    return mesh


def _check_names(rule: CheckedRule, signature: Signature, values: dict[str, Any]) -> None:
    """A slip in a name would otherwise explain a call in which that tensor is None."""
    for name in values:
        if signature.find(name) is None or (
            signature.returns is not None and name not in signature.parameters
        ):
            known = ", ".join(signature.parameters)
            raise ShardingError(f"{signature.name} has no argument {name}. It takes {known}.")
    for parameter in rule.operands:
        value = values.get(parameter.name)
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, TensorSample | None):
                raise ShardingError(f"{parameter.name}: {item!r} is not a tensor. {TENSOR_FORM}")
    needed = [*rule.operands, *(argument.parameter for argument in rule.integers)]
    for parameter in needed:
        if parameter.name not in values and parameter.default is REQUIRED:
            form = "8x16:S0" if parameter in rule.operands else "1"
            raise ShardingError(
                f"the rule names {parameter.name}, which is not given. "
                f"Add {parameter.name}={form}, or {parameter.name}=None."
            )


def _operand(name: str, index: int, length: int, sample: TensorSample, mesh: list[int]) -> Operand:
    if sample.placements is not None and len(sample.placements) != len(mesh):
        raise ShardingError(
            f"{name} has {len(sample.placements)} placements, but the mesh has {len(mesh)} dims. "
            "Give one for each mesh dim, as in S0,R."
        )
    layout = layout_of(sample.placements or (), mesh)
    return Operand(name, index, length, torch.Size(sample.shape), sample.dtype, layout)


def _explanation(options: argparse.Namespace) -> Explanation:
    _loading.load(options)
    mesh = _parse_mesh(options.mesh)
    shape = list(mesh.values())
    mutated = set(options.mutates)
    if "[" in options.rule:
        signature = Signature("rule", [], more_keywords=True)
        rule = CheckedRule(options.rule, signature, has_collective=True)
        values = parse_samples(options.arguments)
    else:
        callee = callee_of(_loading.subject(options.rule))
        held = callee.signature.with_held(None)
        values = {
            name: TensorSample(tuple(value.shape), value.dtype) if torch.is_tensor(value) else value
            for name, value in held.items()
        } | parse_samples(options.arguments, callee.signature)
        signature, rule = callee.signature, callee.source.for_call((), values)
        mutated |= callee.facts.mutated
    values |= {p.name: as_tensors(values[p.name]) for p in rule.operands if p.name in values}
    integers = values.keys() & {argument.parameter.name for argument in rule.integers}
    values |= {name: as_numbers(values[name]) for name in integers}
    _check_names(rule, signature, values)
    operands = [
        _operand(str(name), index, length, sample, shape)
        for (name, index), length, sample in internals.find((), values, TensorSample)
    ]
    if unknown := set(options.mutates).difference(operand.name for operand in operands):
        raise ShardingError(f"--mutates names {min(unknown)}, which is not among the tensors.")
    facts = KernelFacts(frozenset(mutated))
    plan = internals.make_plan(signature.name, rule, facts, shape, operands, (), values)
    program = _C.Program(plan, [0] * len(shape))
    return Explanation(signature.name, rule.rule, plan, program, operands, shape, list(mesh))


def _explain(options: argparse.Namespace) -> tuple[int, object]:
    explanation = _explanation(options)
    report = {
        "rule": str(explanation.rule),
        "choices": explanation.choices,
        "steps": [vars(step) for step in explanation.steps],
        "bytes": explanation.bytes,
        "runs_collective": explanation.runs_collective,
    }
    return 0, report if options.json else explanation


def _list(options: argparse.Namespace) -> tuple[int, object]:
    _loading.load(options)
    texts = {
        name: f"<function {getattr(rule, '__name__', '')}>" if callable(rule) else str(rule)
        for name, rule in sorted(rules().items())
        if options.namespace in (None, re.split(r"::|\.", name)[0])
    }
    if not texts:
        raise RuleError(
            f"no op in {options.namespace} has a rule. Load its rules with --import or --library."
        )
    width = max(map(len, texts))
    lines = (f"{name:{width}}  {text}" for name, text in texts.items())
    return 0, texts if options.json else "\n".join(lines)


def add_commands(commands: Any) -> None:
    explain = commands.add_parser(
        "explain", help="show what a call would move between ranks, and why", epilog=_EXAMPLE
    )
    explain.add_argument("rule", help="the text of a rule, or an op or a module:name that has one")
    explain.add_argument(
        "arguments",
        nargs="*",
        metavar="NAME=VALUE",
        help="a tensor as SHAPE[:PLACEMENTS][:DTYPE], with placements from R, S0, S0/2 (strided), "
        "P and P(max); or a number, None, or a [list]",
    )
    explain.add_argument("--mesh", required=True, help="its shape: 4, or 2,4, or dp=2,tp=4")
    explain.add_argument(
        "--mutates", action="append", default=[], metavar="NAME", help="a tensor that is written to"
    )
    explain.set_defaults(run=_explain)

    listing = commands.add_parser(
        "list", help="list the ops, Function classes and modules with a rule"
    )
    listing.add_argument("namespace", nargs="?", help="list only this namespace")
    listing.set_defaults(run=_list)
    for parser in (explain, listing):
        parser.add_argument("--json", action="store_true", help="print JSON")
        _loading.add_arguments(parser)
