"""Reads sample arguments from the command line: x=8x16:S0,R:bfloat16 dim=-1 sizes=[2,3].

The text is matched against patterns, and never evaluated.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from dtensor_rules._compat.dtensor import StridedShard
from dtensor_rules._errors import ShardingError

_NUMBER = r"[0-9]{1,18}"
_SHAPE = re.compile(rf"\(\)|{_NUMBER}(?:x{_NUMBER})*")
_SHARD = re.compile(r"S(?:hard)?\(?(-?[0-9]{1,3})\)?(?:/([1-9][0-9]{0,8}))?")
_PARTIAL = re.compile(r"P(?:artial)?(?:\((sum|avg|max|min|product|)\))?")
_REPLICATE = re.compile(r"R(?:eplicate(?:\(\))?)?")
_BOUND = r"-?[0-9]{1,18}(?:\.[0-9]{1,18})?"
_RANGE = re.compile(rf"({_BOUND})\.\.({_BOUND})")
_CONSTANTS = {"none": None, "true": True, "false": False}
TENSOR_FORM = (
    "Write a tensor as SHAPE[:PLACEMENTS][:DTYPE][:LOW..HIGH], such as 8x16:S0,R:bfloat16 or "
    "8:int64:0..9. "
    "16: has a single dim, and () has none."
)


@dataclass(frozen=True)
class TensorSample:
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    placements: tuple[Placement, ...] | None = None
    bounds: tuple[float, float] | None = None  # of its values, both included


def _dtype(text: str) -> torch.dtype | None:
    found = vars(torch).get(text.removeprefix("torch."))
    return found if isinstance(found, torch.dtype) else None


def _placement(name: str, text: str, ndim: int) -> Placement:
    if _REPLICATE.fullmatch(text):
        return Replicate()
    if match := _PARTIAL.fullmatch(text):
        return Partial(match[1] or "sum")
    match = _SHARD.fullmatch(text)
    if match is None:
        raise ShardingError(
            f"{name}: {text!r} is neither a dtype nor a placement (R, S0, S0/2, P, P(max)). "
            + TENSOR_FORM
        )
    dim, pieces = int(match[1]), int(match[2] or 1)
    if not -ndim <= dim < ndim:
        raise ShardingError(f"{name} has {ndim} dims, so it cannot be {text}. Dims count from 0.")
    return Shard(dim % ndim) if pieces == 1 else StridedShard(dim % ndim, split_factor=pieces)


def _tensor(name: str, text: str) -> TensorSample:
    head, *fields = text.split(":")
    if not _SHAPE.fullmatch(head):
        raise ShardingError(f"{name}: {head!r} is not a shape. {TENSOR_FORM}")
    shape = () if head == "()" else tuple(map(int, head.split("x")))
    dtypes = [dtype for field in fields if (dtype := _dtype(field))]
    placements = [
        tuple(_placement(name, word.strip(), len(shape)) for word in field.split(","))
        for field in fields
        if field and not _dtype(field) and not _RANGE.fullmatch(field)
    ]
    ranges = [(float(m[1]), float(m[2])) for m in map(_RANGE.fullmatch, fields) if m]
    if max(len(dtypes), len(placements), len(ranges)) > 1:
        raise ShardingError(f"{name}: {text!r} has a field twice. {TENSOR_FORM}")
    return TensorSample(
        shape, (*dtypes, torch.float32)[0], (*placements, None)[0], (*ranges, None)[0]
    )


def _items(text: str) -> list[str]:
    """Commas separate the items of a list, except where a placement follows."""
    return [item for item in re.split(r"\s*[,;]\s*(?![RSP])|\s+", text.strip()) if item]


def parse_value(name: str, text: str) -> Any:
    if text.startswith("[") and text.endswith("]") and "[" not in text[1:]:
        return [parse_value(name, item) for item in _items(text[1:-1])]
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if text[:1].isdigit() or text.startswith(("(", "[")):
        return _tensor(name, text)
    return (text.startswith("torch.") and _dtype(text)) or text


def as_tensors(value: Any) -> Any:
    """Where a tensor is due, a count is the shape of one with a single dim."""
    if isinstance(value, list):
        return list(map(as_tensors, value))
    return TensorSample((value,)) if type(value) is int and value >= 0 else value


def parse_samples(words: Iterable[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals or not name.isidentifier():
            raise ShardingError(f"{word!r} is not an argument. Write NAME=VALUE, such as x=8x16.")
        if name in values:
            raise ShardingError(f"{name} is given twice. Remove one of them.")
        values[name] = parse_value(name, text)
    return values
