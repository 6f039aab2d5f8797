"""The command `doctor`."""

import argparse
import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from dtensor_rules._compat import dispatcher
from dtensor_rules._compat.dispatcher import OpOverload, pytree
from dtensor_rules._errors import LoadError, RuleError, ShardingError
from dtensor_rules._schema import is_op, resolve_op, suggest
from dtensor_rules.cli import _loading
from dtensor_rules.cli._samples import TensorSample, as_tensors, parse_samples
from dtensor_rules.doctor._calls import Call, holds_tensors
from dtensor_rules.doctor._diagnose import diagnose
from dtensor_rules.doctor._entry import Entry
from dtensor_rules.doctor._finding import SEVERITIES, Finding
from dtensor_rules.doctor._libraries import UnsafeLibrary, check_import
from dtensor_rules.sharding.internals import (
    Signature,
    callee_of_wrapped,
    kernel_and_signature,
    rules,
    subject_named,
)

_EXAMPLE = "example: dtensor-rules doctor --library ops.so mylib::add a=8x16 b=8x16:float32"


def _namespace(name: str) -> str:
    return name.partition("::")[0]


def _all_names() -> set[str]:
    return {*dispatcher.op_names(), *dispatcher.names_without_schema()}


def _load(options: argparse.Namespace) -> set[str]:
    """Returns the names of the ops that came with it."""
    dispatcher.import_what_probes_need()  # or torch's own late ops would count as new
    before = _all_names()
    _loading.load(argparse.Namespace(library=options.library, modules=[]))
    for module in options.modules:
        check_import(module, _loading.import_module)
        _loading.import_module(module)
    return _all_names() - before


def _names_for(target: str) -> list[str]:
    """A namespace, or an op with all its overloads, or one overload."""
    names = sorted(_all_names())
    text = target.removeprefix("torch.ops.").removesuffix("::")
    if text.isidentifier():
        found = [name for name in names if _namespace(name) == text]
        if not found:
            raise RuleError(
                f"there is no namespace {text}. {suggest(text, set(map(_namespace, names)))}"
                "Load it with --library FILE.so or --import MODULE."
            )
        return found
    text = text if "::" in text else text.replace(".", "::", 1)
    found = [name for name in names if text in (name, name.partition(".")[0])]
    return found or [resolve_op(target).name()]


def _tensor(sample: TensorSample, generator: torch.Generator) -> torch.Tensor:
    if sample.dtype.is_floating_point or sample.dtype.is_complex:
        return torch.rand(sample.shape, generator=generator).add(0.5).to(sample.dtype)
    return torch.zeros(sample.shape, dtype=sample.dtype)  # in range as an index


def _function_samples(signature: Signature, words: list[str]) -> tuple[list[Any], dict[str, Any]]:
    generator = torch.Generator().manual_seed(0)
    values: dict[str, Any] = pytree.tree_map_only(
        TensorSample, lambda sample: _tensor(sample, generator), parse_samples(words, signature)
    )
    args: list[Any] = []
    while (name := signature.name_of(len(args))) in values:
        args.append(values.pop(name))
    return args, values


def _examine_function(subject: Any, words: list[str]) -> tuple[str, None, list[Finding]]:
    callee = callee_of_wrapped(subject)
    signature = kernel_and_signature(subject)[1] if callee is None else callee.signature
    samples = _function_samples(signature, words) if words else ()
    return signature.name, None, diagnose(subject, *samples)


def _samples(op: OpOverload, words: list[str]) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)
    tensors = {a.name for a in dispatcher.schema_of(op).arguments if holds_tensors(a)}
    given = parse_samples(words, kernel_and_signature(op)[1])
    given |= {name: as_tensors(given[name]) for name in tensors & given.keys()}
    values: dict[str, Any] = pytree.tree_map_only(
        TensorSample, lambda sample: _tensor(sample, generator), given
    )
    try:
        Call.of(op, (), values)
    except TypeError as error:
        raise ShardingError(f"{error}. Give each argument as NAME=VALUE.") from None
    return values


def _without_schema(name: str) -> Finding:
    places = ", ".join(f"{key} at {at}" for key, at in dispatcher.registrations(name).items())
    known = [other for other in dispatcher.op_names() if _namespace(other) == _namespace(name)]
    return Finding(
        name,
        "kernel-without-schema",
        "warning",
        f"A kernel is registered ({places}), but no op has this name, so it never runs.",
        f"{suggest(name, known)}Correct the name in m.impl, or define the op with m.def.",
    )


Report = list[tuple[str, Entry | None, list[Finding]]]


def _examine(options: argparse.Namespace) -> Report:
    words = [word for word in options.words if "=" in word]
    targets = [word for word in options.words if "=" not in word]
    ruled = set(rules())
    try:
        loaded = _load(options)
    except UnsafeLibrary as error:
        finding = Finding(error.subject, error.code, "error", error.problem, error.fix)
        return [(error.subject, None, [finding])]
    subjects = list(map(_loading.subject, targets)) or [
        subject_named(name) for name in rules() if name not in ruled
    ]
    functions = [subject for subject in subjects if not is_op(subject)]
    if targets and len(functions) == len(targets) and not (words and len(targets) > 1):
        return [_examine_function(subject, words) for subject in functions]
    ops = [target for target, it in zip(targets, subjects, strict=False) if is_op(it)]
    names = [name for target in ops for name in _names_for(target)] or sorted(loaded)
    if not names and functions and not words:
        return [_examine_function(subject, []) for subject in functions]
    if not names and (options.library or options.modules):
        raise LoadError("what was loaded defines no new op. Name the op or the namespace.")
    if not names:
        raise RuleError("name an op or a namespace, or load one with --library or --import.")
    if words and len(targets) == 1 and targets[0] in names:
        names = targets  # the default overload
    if words and len(names) > 1:
        raise RuleError(f"sample arguments are for one op, but {len(names)} are chosen. Name one.")
    schemaless = set(dispatcher.names_without_schema())
    report: Report = []
    for name in dict.fromkeys(names):
        if name in schemaless:
            report.append((name, None, [_without_schema(name)]))
        else:
            op = resolve_op(name)
            samples = _samples(op, words) if words else None
            report.append((name, Entry(op), diagnose(op, None, samples)))
    return report + [_examine_function(subject, []) for subject in functions]


def _as_json(report: Report) -> list[dict[str, Any]]:
    return [
        {
            "op": name,
            "schema": entry and str(entry.schema),
            "table": [dataclasses.asdict(row) for row in entry.rows()] if entry else [],
            "findings": [dataclasses.asdict(finding) for finding in findings],
        }
        for name, entry, findings in report
    ]


def _lines(report: Report) -> Iterator[str]:
    """A warning's fix is shown for the first op that has it, so that a namespace stays short."""
    shown: set[str] = set()
    for name, entry, findings in report:
        yield str(entry or name)
        for finding in findings:
            repeated = finding.severity != "error" and finding.code in shown and entry is not None
            yield str(dataclasses.replace(finding, fix="") if repeated else finding)
        shown.update(finding.code for finding in findings)
        yield ""


def _run(options: argparse.Namespace) -> tuple[int, object]:
    report = _examine(options)
    counts = collections.Counter(f.severity for _, _, findings in report for f in findings)
    status = 1 if counts["error"] else 0
    if options.json:
        return status, _as_json(report)
    totals = ", ".join(f"{severity}: {counts[severity]}" for severity in SEVERITIES)
    summary = f"ops: {sum(entry is not None for _, entry, _ in report)}, {totals}"
    return status, "\n".join([*_lines(report), summary])


def add_commands(commands: Any) -> None:
    text = "show what serves an op's dispatch keys, and what keeps it from DTensor and tracing"
    parser = commands.add_parser("doctor", help=text, description=text, epilog=_EXAMPLE)
    parser.add_argument(
        "words",
        nargs="*",
        metavar="OP|NAMESPACE|MODULE:NAME|NAME=VALUE",
        help="what to examine (default: all that was loaded), and sample arguments for one op",
    )
    _loading.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=_run)
