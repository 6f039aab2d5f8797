"""The forms of RoPE, which attention calls as a function of its Python module."""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from dtensor_rules import ops
from dtensor_rules.contrib.transformers import _functions, _hub, _proofs
from dtensor_rules.contrib.transformers._dtypes import beside, cast, result_dtype
from dtensor_rules.contrib.transformers._terms import (
    NotFusable,
    Term,
    Trace,
    formula,
    under_all_conditions,
)


def _first_half(x: Tensor) -> Tensor:
    return x[..., : x.shape[-1] // 2]


def _halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + torch.cat((-x[..., x.shape[-1] // 2 :], _first_half(x)), -1) * sin


def _neighbours(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def _pairs(a: Tensor, b: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


@dataclass(frozen=True)
class _Form:
    """`layout` says where the pairs are, and what the tables hold:

    halves      one element of each half, and an entry for each element (Llama)
    chunks      the same, and an entry for each pair (gpt-oss)
    neighbours  two neighbours, and an entry for each element (Cohere)
    repeated    the same, and an entry for each pair in the tables' first half (GLM)
    sorted      as repeated, and the result has its pairs in halves (DeepSeek-V3)
    """

    layout: str
    dim: int  # where the tables get a dim for the heads
    partial: bool
    promotes: bool

    def unfused(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        dtype = result_dtype(x, cos, self.promotes)
        if self.layout == "sorted":
            cos, sin = _first_half(cos), _first_half(sin)
        cos, sin = cos.unsqueeze(self.dim), sin.unsqueeze(self.dim)
        if self.layout == "repeated":
            cos, sin = (_first_half(t).repeat_interleave(2, -1) for t in (cos, sin))
        if self.layout == "sorted":
            return _pairs(x[..., ::2], x[..., 1::2], cos, sin).to(dtype)
        if self.layout == "chunks":
            first, second = x.chunk(2, -1)
            return _pairs(first, second, cos, sin).to(dtype)
        turn, width = _halves if self.layout == "halves" else _neighbours, cos.shape[-1]
        if self.partial:
            return torch.cat((turn(x[..., :width], cos, sin), x[..., width:]), -1).to(dtype)
        return turn(x, cos, sin).to(dtype)

    def takes(self, x: Tensor, cos: Tensor, sin: Tensor) -> bool:
        """aten would broadcast other tables, where the op refuses them or reads them otherwise."""
        width = cos.shape[-1] * (2 if self.layout == "chunks" else 1)
        fits = width <= x.shape[-1] if self.partial else width == x.shape[-1]
        alike = cos.shape == sin.shape and cos.dtype == sin.dtype and cos.ndim < x.ndim
        if not (fits and alike and width % 2 == 0 and width > 0):
            return False
        sizes = zip(cos.unsqueeze(self.dim).shape[-2::-1], x.shape[-2::-1], strict=False)
        return all(table == 1 or table == size for table, size in sizes)

    def fused(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x, width = cast(x, result_dtype(x, cos, self.promotes)), cos.shape[-1]
        if self.layout in ("repeated", "sorted"):
            cos, sin = _first_half(cos), _first_half(sin)
        if self.layout == "sorted":
            x = x.unflatten(-1, (width // 2, 2)).transpose(-1, -2).flatten(-2)
        cos, sin = beside(x, cos.unsqueeze(self.dim)), beside(x, sin.unsqueeze(self.dim))
        interleaved = self.layout in ("neighbours", "repeated")
        return ops.rope(x, cos, sin, interleaved, width if self.partial else None)


_FORMS = [
    _Form(layout, dim, partly, promotes)
    for layout in ("halves", "chunks", "neighbours", "repeated", "sorted")
    for dim, partly, promotes in itertools.product((1, 2, -2), (False, True), (False, True))
    if not (partly and layout in ("chunks", "sorted"))
]


def _matches(
    function: Any, count: int, options: dict[str, int], forms: set[_Form], trace: Trace
) -> set[_Form]:
    """Narrows `forms` to those of `function(x, cos, sin)` or `function(q, k, cos, sin)`."""
    inputs = [trace.term(("x", i), trace.input_dtype) for i in range(count)]
    tables = [trace.term(name, trace.other_dtype) for name in ("cos", "sin")]
    result = trace.call(function, *inputs, *tables, **options)
    results = result if count == 2 and type(result) is tuple else (result,)
    got = [(formula(r), r.dtype) if type(r) is Term else None for r in results]
    for form in list(forms):
        expected = (form.unfused(x, *tables) for x in inputs)
        if got != [(formula(e), e.dtype) for e in expected]:
            forms.remove(form)
    return forms


def _fused_function(function: Any) -> Callable[..., Any]:
    """Proves the calls that attention makes: tensors, and at most one dim by its keyword."""
    source = type(function).forward if _hub.is_marked_function(function) else function
    parameters = list(inspect.signature(source).parameters.values())[source is not function :]
    dims = [{p.name: dim} for p in parameters if type(p.default) is int for dim in (1, 2)]
    count = 1 if sum(type(p.default) is not int for p in parameters) == 3 else 2
    calls = []
    for options in [{}, *dims]:
        match = partial(_matches, function, count, options, set(_FORMS))
        (form,) = under_all_conditions(match, "RoPE")
        calls.append((tuple(options.items()), form))

    def rotate(*args: Any, **kwargs: Any) -> Any:
        if len(args) == count + 2 and all(isinstance(arg, Tensor) for arg in args):
            *inputs, cos, sin = args
            for options, form in calls:
                if options == tuple(kwargs.items()) and all(
                    form.takes(x, cos, sin) for x in inputs
                ):
                    results = tuple(form.fused(x, cos, sin) for x in inputs)
                    return results if count == 2 else results[0]
        return function(*args, **kwargs)

    return rotate


def _rotations(forward: Any) -> dict[str, Any]:
    inner = _functions.layers_of(forward)[-1]
    found = _functions.globals_of(inner) if isinstance(inner, FunctionType) else {}
    return {
        name: value
        for name, value in found.items()
        if _hub.mark(value) == "rotary_pos_emb"
        or (name.startswith("apply_rot") and callable(value))
    }


def _prove(evidence: _proofs.Evidence) -> tuple[str, _proofs.Run]:
    """Patching the function would change every model, so a copy of `forward` gets another."""
    body = _functions.stock_body(evidence.function)
    evidence.pin_globals(body)
    rotations = _rotations(evidence.function)
    if not rotations:
        raise NotFusable("its forward leaves RoPE to that of a base class")
    for function in rotations.values():
        evidence.pin_code(function)
    fused = {name: _fused_function(function) for name, function in rotations.items()}
    return "rope", _functions.with_body(evidence.function, _functions.with_globals(body, fused))


def _rotates(module: nn.Module) -> bool:
    return any(_rotations(vars(cls).get("forward")) for cls in type(module).__mro__)


ROPE = _proofs.Kind("rope", "forward", _rotates, _prove)
