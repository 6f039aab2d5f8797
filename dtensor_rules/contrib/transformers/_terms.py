"""Runs a function on tensors without values or sizes, to find the formula that it computes.

`w * (x.float() * 2).to(x.dtype)` gives a Term with the formula `mul{w, mul{x, 2}}` and the dtype
that aten would give. Equal formulas differ only in rounding. An operation that is not listed here,
such as a clamp, a write or a branch on a value or a size, raises NotFusable.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator
from functools import partial, reduce
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from dtensor_rules._compat.modules import blank

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class NotFusable(Exception):
    """Its text says why a part is left alone."""


class Trace:
    """One run of a function, whose input has one dtype, and its weights or tables another."""

    def __init__(self, input_dtype: torch.dtype, other_dtype: torch.dtype, cls: type) -> None:
        self.input_dtype, self.other_dtype = input_dtype, other_dtype
        self.cls = cls  # what isinstance takes its tensors for
        self.grad_enabled = torch.is_grad_enabled()
        self.calls: list[tuple[str, Hashable, torch.dtype]] = []  # submodule, argument, its dtype
        self.numbers: set[float] = set()
        self.refusal: str | None = None

    def term(self, formula: Hashable, dtype: torch.dtype) -> "Term":
        if torch.is_grad_enabled() != self.grad_enabled:
            self.refuse("it turns gradients on or off")
        term = blank(Term)
        term.run, term.formula, term.precision = self, formula, dtype
        return term

    def refuse(self, why: str) -> NoReturn:
        self.refusal = self.refusal or why  # the function may catch the error
        raise NotFusable(why)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            self.refuse(self.refusal or f"it cannot be traced ({type(error).__name__}: {error})")
        return self.refuse(self.refusal) if self.refusal else result


def under_all_conditions(match: Callable[[Trace], set[Any]], what: str) -> set[Any]:
    """The forms that match whatever a branch finds: dtypes, grad mode, and DTensor or not."""
    found = []
    for grad, cls, own, other in itertools.product(
        (True, False), (Term, DTensor), _FLOATS, _FLOATS
    ):
        if own != other and not (grad and cls is Term):
            continue
        with torch.set_grad_enabled(grad):
            found.append(match(Trace(own, other, cls)))
        if not set.intersection(*found):
            raise NotFusable(f"it computes no known form of {what}")
    return set.intersection(*found)


class Term(Tensor):
    run: Trace
    formula: Hashable
    precision: torch.dtype

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OPERATIONS:
            return _OPERATIONS[func](*args, **(kwargs or {}))
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        what = "branches on a tensor" if name == "__bool__" else f"uses {name}"
        next(_terms([args, list((kwargs or {}).values())])).run.refuse(f"it {what}")

    # hasattr could tell a DTensor from a plain tensor.
    def __getattr__(self, name: str) -> NoReturn:
        self.run.refuse(f"it uses {name}")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.run.cls


def formula(value: Any) -> Hashable:
    if type(value) is Term:
        return value.formula
    if type(value) in (tuple, list):
        return ("list", *map(formula, value))
    if type(value) is slice:
        return ("slice", formula(value.start) or 0, formula(value.stop), formula(value.step))
    if value is None or value is ... or type(value) in (bool, int, float):
        return value  # type: ignore[no-any-return]
    raise NotFusable(f"it uses a {type(value).__name__} from elsewhere")


def _terms(value: Any) -> Iterator[Term]:
    if type(value) is Term:
        yield value
    elif type(value) in (tuple, list):
        for item in value:
            yield from _terms(item)


def _apply(name: str, *operands: Any) -> Term:
    terms, formulas = list(_terms(operands)), [formula(operand) for operand in operands]
    run = terms[0].run
    run.numbers.update(operand for operand in operands if type(operand) is float)
    ordered = frozenset(formulas) if name in ("add", "mul") else tuple(formulas)
    return run.term((name, ordered), reduce(torch.promote_types, (t.precision for t in terms)))


def _cast(x: Term, dtype: torch.dtype) -> Term:
    # Rounding to a type that no operand has is quantisation.
    if dtype not in (torch.float32, torch.float64, x.run.input_dtype, x.run.other_dtype):
        x.run.refuse(f"it casts to {dtype}")
    return x.run.term(x.formula, dtype)


def _rms_norm(x: Term, shape: Any, weight: Term | None = None, eps: float | None = None) -> Term:
    if eps is None or not (
        len(shape) == 1
        if type(shape) in (tuple, list)
        else weight is not None and formula(shape) == formula(weight.shape)
    ):
        x.run.refuse("it has no eps of its own, or spans several dims")
    normed = x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt()
    return _cast(normed if weight is None else normed * weight, x.precision)  # type: ignore[arg-type]


_BY_NAME: dict[str, Callable[..., Any]] = {
    "add __add__ __radd__": partial(_apply, "add"),
    "mul __mul__ __rmul__": partial(_apply, "mul"),
    "sub __sub__": partial(_apply, "sub"),
    "neg __neg__": partial(_apply, "neg"),
    "pow __pow__": partial(_apply, "pow"),
    "__floordiv__": partial(_apply, "floordiv"),
    "__getitem__": partial(_apply, "index"),
    "square": lambda x: _apply("pow", x, 2),
    "rsqrt": lambda x: _apply("pow", x, -0.5),
    "mean": lambda x, dim, keepdim=False: _apply("mean", x, dim, keepdim),
    "silu": lambda x, inplace=False: x.run.refuse("it writes") if inplace else _apply("silu", x),
    "rms_norm": _rms_norm,
    "unsqueeze": lambda x, dim: _apply("unsqueeze", x, dim),
    "flatten": lambda x, start_dim: _apply("flatten", x, start_dim),
    "repeat_interleave": lambda x, repeats, dim: _apply("repeat_interleave", x, repeats, dim),
    "chunk": lambda x, chunks, dim: [_apply("chunk", x, chunks, dim, i) for i in range(chunks)],
    "cat": lambda tensors, dim: _apply("cat", tensors, dim),
    "stack": lambda tensors, dim: _apply("stack", tensors, dim),
    "to": _cast,
    "float": lambda x: _cast(x, torch.float32),
    "type_as": lambda x, other: _cast(x, other.precision),
}
_OPERATIONS: dict[Any, Callable[..., Any]] = {
    getattr(owner, name): operation
    for names, operation in _BY_NAME.items()
    for name, owner in itertools.product(names.split(), (torch, Tensor, F))
    if callable(getattr(owner, name, None))
}
_OPERATIONS[Tensor.dtype.__get__] = lambda x: x.precision  # type: ignore[attr-defined]
_OPERATIONS[Tensor.shape.__get__] = partial(_apply, "shape")  # type: ignore[attr-defined]
