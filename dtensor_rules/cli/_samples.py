"""Reads sample arguments from the command line: x=8x16:S0,R:bfloat16 dim=-1 sizes=[2,3].

Python's own spellings, such as (8, 16) and Shard(dim=0), work too. The text is matched against
patterns, and never evaluated.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from dtensor_rules._compat.dtensor import StridedShard
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding.internals import Signature

_NUMBER = r"[0-9]{1,18}"
_SHAPE = re.compile(rf"{_NUMBER}(?:[x\u00d7]{_NUMBER})*")
_SIZES = re.compile(rf"(?:{_NUMBER},)*(?:{_NUMBER})?")
_BRACKETED = re.compile(r"(?:torch\.)?Size\([\[(](.*)[\])]\)|\((.*)\)|\[(.*)\]", re.DOTALL)
_SHARD = re.compile(r"S(?:hard)?\(?(?:dim=)?(-?[0-9]{1,3})\)?(?:/([1-9][0-9]{0,8}))?")
_STRIDED = re.compile(
    r"(?:_S|_?StridedShard)\((?:dim=)?(-?[0-9]{1,3}),(?:sf=|split_factor=)?([1-9][0-9]{0,8})\)"
)
_PARTIAL = re.compile(r"P(?:artial)?(?:\((?:reduce_op=)?['\"]?(sum|avg|max|min|product|)['\"]?\))?")
_REPLICATE = re.compile(r"R(?:eplicate)?(?:\(\))?")
_DTYPE_PREFIXES = {"bf": "bfloat", "fp": "float", "f": "float", "i": "int", "u": "uint"}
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
    is_tuple: bool = False  # it was written as (8, 16) alone, which may also mean two numbers


def _dtype(text: str) -> torch.dtype | None:
    name = text.lower().removeprefix("dtype=").removeprefix("torch.")
    if short := re.fullmatch(r"(bf|fp|f|i|u)([0-9]+)_?(e[0-9]m[0-9].*)?", name):
        name = _DTYPE_PREFIXES[short[1]] + "_".join(filter(None, short.groups()[1:]))
    found = vars(torch).get(name)
    return found if isinstance(found, torch.dtype) else None


def _placement(name: str, text: str, ndim: int) -> Placement:
    if _REPLICATE.fullmatch(text):
        return Replicate()
    if match := _PARTIAL.fullmatch(text):
        return Partial(match[1] or "sum")
    match = _SHARD.fullmatch(text) or _STRIDED.fullmatch(text)
    if match is None:
        raise ShardingError(
            f"{name}: {text!r} is neither a dtype nor a placement (R, S0, S0/2, P, P(max)). "
            + TENSOR_FORM
        )
    dim, pieces = int(match[1]), int(match[2] or 1)
    if not -ndim <= dim < ndim:
        raise ShardingError(f"{name} has {ndim} dims, so it cannot be {text}. Dims count from 0.")
    return Shard(dim % ndim) if pieces == 1 else StridedShard(dim % ndim, split_factor=pieces)


def unbracketed(text: str) -> str | None:
    """What a tuple, a list or a torch.Size holds."""
    match = _BRACKETED.fullmatch(text.strip())
    return match and match[match.lastindex or 0]


def _split(text: str, separator: str) -> list[str]:
    """Splits at the matches of `separator` that lie outside all brackets."""
    pieces, start, depth = [], 0, 0
    for match in re.finditer(rf"([(\[])|([)\]])|{separator}", text):
        depth += bool(match[1]) - bool(match[2])
        if depth == 0 and not match[2]:
            pieces.append(text[start : match.start()])
            start = match.end()
    return [piece for piece in (*pieces, text[start:]) if piece]


def _shape(name: str, text: str) -> tuple[int, ...]:
    sizes = unbracketed(text)
    if not (_SHAPE.fullmatch(text) or _SIZES.fullmatch(text if sizes is None else sizes)):
        raise ShardingError(f"{name}: {text!r} is not a shape. {TENSOR_FORM}")
    return tuple(map(int, re.findall(_NUMBER, text)))


def _placements(name: str, text: str, ndim: int) -> tuple[Placement, ...]:
    # DTensor prints its placements without commas: S(0)R.
    words = _split(unbracketed(text) or text, r",|(?<=[)R])(?=[RSP_])")
    return tuple(_placement(name, word, ndim) for word in words)


def _tensor(name: str, text: str) -> TensorSample:
    head, *fields = re.sub(r"(?<!\d)\s+|\s+(?![\d\s])", "", text).split(":")
    shape = _shape(name, head)
    dtypes = [dtype for field in fields if (dtype := _dtype(field))]
    placements = [
        _placements(name, field, len(shape))
        for field in fields
        if field and not _dtype(field) and not _RANGE.fullmatch(field)
    ]
    ranges = [(float(m[1]), float(m[2])) for m in map(_RANGE.fullmatch, fields) if m]
    if max(len(dtypes), len(placements), len(ranges)) > 1:
        raise ShardingError(f"{name}: {text!r} has a field twice. {TENSOR_FORM}")
    is_tuple = not fields and unbracketed(head) is not None
    return TensorSample(
        shape, (*dtypes, torch.float32)[0], (*placements, None)[0], (*ranges, None)[0], is_tuple
    )


def _items(text: str) -> list[str]:
    """Commas separate the items of a list, except where a placement follows."""
    return _split(text.strip(), r"\s*[,;](?!\s*[RSP_])\s*|(?<![,;\s])\s+(?![,;\s])")


def parse_value(name: str, text: str, in_list: bool = False) -> Any:
    text = text.strip() or text
    inside = unbracketed(text) if len(_split(text, ":")) == 1 and text[-1:] != ":" else None
    if inside is not None and (text[0] == "[" or not _SIZES.fullmatch("".join(inside.split()))):
        if in_list:
            raise ShardingError(f"{name}: lists do not nest. Write a list of shapes as [8x16,4x4].")
        return [parse_value(name, item, True) for item in _items(inside)]
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if text[:1].isdigit() or text.startswith(("(", "[", "torch.Size(", "Size(")):
        return _tensor(name, text)
    return (text.startswith("torch.") and _dtype(text)) or text


def as_tensors(value: Any) -> Any:
    """Where a tensor is due, a count is the shape of one with a single dim."""
    if isinstance(value, list):
        return list(map(as_tensors, value))
    return TensorSample((value,)) if type(value) is int and value >= 0 else value


def as_numbers(value: Any) -> Any:
    """Where numbers are due, (0, 1) is two of them and no shape."""
    return list(value.shape) if isinstance(value, TensorSample) and value.is_tuple else value


def _as_declared(value: Any, declared: str) -> Any:
    types = set(re.findall(r"\w+", declared))
    if isinstance(value, str) and types & {"ScalarType", "dtype"}:
        return _dtype(value) or value
    return (
        as_numbers(value) if types & {"int", "float", "Size"} and "Tensor" not in types else value
    )


def parse_samples(words: Iterable[str], signature: Signature | None = None) -> dict[str, Any]:
    """The signature's types tell `bf16` from text, and the numbers `(8, 16)` from a shape."""
    values: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals or not (name.isidentifier() or re.fullmatch(r"\w+(\.\w+)+", name)):
            raise ShardingError(f"{word!r} is not an argument. Write NAME=VALUE, such as x=8x16.")
        if name in values:
            raise ShardingError(f"{name} is given twice. Remove one of them.")
        parameter = signature and signature.find(name)
        values[name] = _as_declared(
            parse_value(name, text), parameter.type_text if parameter else ""
        )
    return values
