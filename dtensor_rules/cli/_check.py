"""The commands `verify` and `infer`."""

import argparse
import functools
import math
import pickle
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from dtensor_rules._errors import LoadError, RuleViolation, ShardingError
from dtensor_rules._schema import suggest
from dtensor_rules.checking.infer._infer import inference
from dtensor_rules.checking.oracle._sample import MAX_ELEMENTS, generator, require_small
from dtensor_rules.checking.simulator._target import target_of
from dtensor_rules.checking.verify._verify import verify
from dtensor_rules.cli import _loading
from dtensor_rules.cli._samples import TensorSample, as_tensors, parse_samples
from dtensor_rules.sharding.internals import REQUIRED, Signature

_EXAMPLE = "example: dtensor-rules {} mylib::rms_norm --import mylib x=10x6x16 weight=16: eps=1e-6"
# Takes the options, the op, args and kwargs. Returns what to print as text, and as JSON.
_Check = Callable[
    [argparse.Namespace, Any, list[Any], dict[str, Any]], tuple[object, dict[str, Any]]
]


def _draw(label: str, sample: TensorSample) -> torch.Tensor:
    if sample.placements is not None:
        raise ShardingError(f"{label} has placements, but all are tried. Give just its shape.")
    source, dtype = generator("command line", label), sample.dtype
    inexact = dtype.is_floating_point or dtype.is_complex
    if sample.bounds is None and inexact:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return torch.randn(sample.shape, generator=source, dtype=wide).to(dtype)
    low, high = sample.bounds or (0, 1)
    if low > high:
        raise ShardingError(f"{label}: the range {low:g}..{high:g} is empty. Write LOW..HIGH.")
    if not inexact:
        return torch.randint(int(low), int(high) + 1, sample.shape, generator=source).to(dtype)
    return (low + (high - low) * torch.rand(sample.shape, generator=source)).to(dtype)


def _elements(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_elements, value))
    return math.prod(max(size, 1) for size in value.shape) if isinstance(value, TensorSample) else 0


def _made(label: str, value: Any, device: str) -> Any:
    if isinstance(value, list):
        return [_made(f"{label}[{i}]", item, device) for i, item in enumerate(value)]
    try:
        value = _draw(label, value) if isinstance(value, TensorSample) else value
        return value.to(device) if isinstance(value, torch.Tensor) else value
    except ShardingError:
        raise
    except (RuntimeError, AssertionError) as error:
        raise ShardingError(f"{label} cannot be made on the device {device}: {error}") from None


def _saved(path: str) -> dict[str, Any]:
    fix = "Write it with torch.save({'x': x, 'dim': 1}, path)."
    try:
        values = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, LookupError, RuntimeError, pickle.UnpicklingError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not a file of plain tensors"
        raise LoadError(f"cannot read {path}: {why}. {fix}") from None
    if not isinstance(values, dict) or not all(isinstance(name, str) for name in values):
        raise LoadError(f"{path} holds no dict of arguments by name. {fix}")
    return values


def _call(signature: Signature, options: argparse.Namespace) -> tuple[list[Any], dict[str, Any]]:
    given = (_saved(options.sample) if options.sample else {}) | parse_samples(
        options.arguments, signature
    )
    values, elements = {}, 0
    for name, value in given.items():
        if (parameter := signature.find(name)) is None:
            raise ShardingError(
                f"{signature.name} has no argument {name}. {suggest(name, signature.parameters)}"
                f"It takes {', '.join(signature.parameters)}."
            )
        is_tensor = parameter.kind in ("tensor", "tensors")
        described = as_tensors(value) if is_tensor else value
        elements += _elements(described)
        require_small(signature.name, "arguments", elements, options.max_elements)
        values[parameter.name] = _made(name, described, options.device)
    for name, parameter in signature.parameters.items():
        if name not in values and parameter.default is REQUIRED:
            form = {"tensor": "8x16", "tensors": "[8x16,4x16]"}.get(parameter.kind, "VALUE")
            raise ShardingError(f"{signature.name} needs the argument {name}. Add {name}={form}.")
    args: list[Any] = []
    while (name := signature.name_of(len(args))) in values:
        args.append(values.pop(name))
    return args, values


def _verify(
    options: argparse.Namespace, op: Any, args: list[Any], kwargs: dict[str, Any]
) -> tuple[object, dict[str, Any]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the report repeats them
        coverage = verify(
            op,
            args,
            kwargs,
            rule=options.rule,
            gradients=options.gradients,
            fixed=options.fixed,
            rtol=options.rtol,
            max_elements=options.max_elements,
        )
    return coverage, coverage.as_dict()


def _infer(
    options: argparse.Namespace, op: Any, args: list[Any], kwargs: dict[str, Any]
) -> tuple[object, dict[str, Any]]:
    found = inference(op, args, kwargs, options.fixed, options.rtol, options.max_elements)
    return found, {"rule": str(found.rule), "line": found.line, "caveats": found.caveats}


def _run(check: _Check, options: argparse.Namespace) -> tuple[int, object]:
    _loading.load(options)
    op = _loading.subject(options.op)
    signature = target_of(op).signature
    try:
        text, report = check(options, op, *_call(signature, options))
    except RuleViolation as violation:
        if options.json:
            report = {"op": signature.name, "message": str(violation), **violation.details}
            return 1, {"ok": False, **report}
        print(f"RuleViolation: {violation}", file=sys.stderr)
        return 1, None
    report = {"ok": True, "op": report.pop("name", signature.name), **report}
    return 0, report if options.json else text


def add_commands(commands: Any) -> None:
    verifying = commands.add_parser(
        "verify", help="check a rule against one process", epilog=_EXAMPLE.format("verify")
    )
    verifying.add_argument("--rule", help="check this rule in place of the op's own")
    verifying.add_argument(
        "--gradients",
        action=argparse.BooleanOptionalAction,
        help="fail if the backward pass cannot run on DTensors, or leave gradients out",
    )
    inferring = commands.add_parser(
        "infer", help="find a rule by experiment", epilog=_EXAMPLE.format("infer")
    )
    for parser, check in ((verifying, _verify), (inferring, _infer)):
        parser.add_argument(
            "op",
            help="namespace::name[.overload], or module:name of a function, a class or a module",
        )
        parser.add_argument(
            "arguments",
            nargs="*",
            metavar="NAME=VALUE",
            help="a tensor as SHAPE[:DTYPE][:LOW..HIGH], such as 8x16:bfloat16 or 8:int64:0..9; "
            "or a number, text, None, or a [list]",
        )
        parser.add_argument("--sample", metavar="FILE.pt", help="a saved dict of arguments by name")
        parser.add_argument(
            "--fixed", action="append", default=[], metavar="NAME", help="never vary this tensor"
        )
        parser.add_argument("--rtol", type=float, help="in place of the dtypes' own tolerance")
        parser.add_argument(
            "--max-elements",
            type=int,
            default=MAX_ELEMENTS,
            metavar="N",
            help="refuse a sample with more (default: %(default)s)",
        )
        parser.add_argument("--device", default="cpu", help="where the tensors lie (default: cpu)")
        parser.add_argument("--json", action="store_true", help="print JSON")
        _loading.add_arguments(parser)
        parser.set_defaults(run=functools.partial(_run, check))
