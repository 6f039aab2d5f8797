"""Importing this makes torch_scatter's compiled ops work with DTensor and torch.compile.

All of them are catch-alls with autograd inside, so each is repaired and given a rule. The rules
split every dim but the one that is reduced or gathered.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch_scatter  # noqa: F401

from dtensor_rules.doctor import repair
from dtensor_rules.sharding import register

Tensor = torch.Tensor


def _rule(
    src: Any, index: Any, out: Any, *, dim: int, first: int, results: int, open_size: bool
) -> str:
    """`index` lines up with the dims of `src` from `first` on; `out` is the argument's name.

    With `open_size`, the largest index sets the result's size, so all ranks need all of them.
    """
    dims = [f"d{i}" for i in range(src.ndim)]
    dims[dim] = "_"
    for i, size in enumerate(index.shape, first):
        if open_size and size != 1:
            dims[i] = "_"
    spanned = [dims[i] if size != 1 else "_" for i, size in enumerate(index.shape, first)]
    shape = f"[{' '.join(dims)}]"
    operands = f"_0{shape}, _1[{' '.join(spanned)}], {out}{shape}"
    return f"{operands} -> {', '.join([shape] * results)}; plain _1"


def _results(src: Tensor, dim: int, size: Any, out: Tensor | None, count: int) -> Any:
    if out is not None:
        size = out.shape[dim]
    elif size is None:
        size = torch.library.get_ctx().new_dynamic_size()
    shape = list(src.shape)
    shape[dim] = size
    values = src.new_empty(shape)
    return values if count == 1 else (values, src.new_empty(shape, dtype=torch.int64))


def _add(name: str, out: str, fake: Callable[..., Any], rule: Callable[..., str]) -> None:
    repair(f"torch_scatter::{name}", fake=fake, mutates=[out])
    register(f"torch_scatter::{name}", rule)


def _add_scatter(name: str, count: int) -> None:
    def fake(src: Tensor, index: Tensor, dim: int, out: Tensor | None, size: Any) -> Any:
        return _results(src, dim, size, out, count)

    def rule(_0: Any, _1: Any, _2: int, _3: Any, _4: int | None) -> str:
        if not -_0.ndim <= _2 < _0.ndim or _1.ndim > _0.ndim:
            raise IndexError(
                f"torch_scatter::{name}: src has {_0.ndim} dims, which is too few for dim={_2} "
                f"and an index with {_1.ndim}"
            )
        dim = _2 % _0.ndim
        first = dim if _1.ndim == 1 else 0
        open_size = _3 is None and _4 is None
        return _rule(_0, _1, "_3", dim=dim, first=first, results=count, open_size=open_size)

    _add(name, "_3", fake, rule)


def _add_segment_coo(name: str, count: int) -> None:
    def fake(src: Tensor, index: Tensor, out: Tensor | None, size: Any) -> Any:
        return _results(src, index.ndim - 1, size, out, count)

    def rule(_0: Any, _1: Any, _2: Any, _3: int | None) -> str:
        open_size = _2 is None and _3 is None
        return _rule(_0, _1, "_2", dim=_1.ndim - 1, first=0, results=count, open_size=open_size)

    _add(name, "_2", fake, rule)


def _add_other(name: str, count: int, size: Callable[[Tensor], Any]) -> None:
    def fake(src: Tensor, index: Tensor, out: Tensor | None) -> Any:
        return _results(src, index.ndim - 1, size(index), out, count)

    def rule(_0: Any, _1: Any, _2: Any) -> str:
        open_size = name == "gather_csr" and _2 is None
        return _rule(_0, _1, "_2", dim=_1.ndim - 1, first=0, results=count, open_size=open_size)

    _add(name, "_2", fake, rule)


for _reduce, _count in {"sum": 1, "mean": 1, "min": 2, "max": 2}.items():
    _add_scatter(f"scatter_{_reduce}", _count)
    _add_segment_coo(f"segment_{_reduce}_coo", _count)
    _add_other(f"segment_{_reduce}_csr", _count, lambda ptr: torch.sym_max(ptr.shape[-1] - 1, 0))
_add_scatter("scatter_mul", 1)
_add_other("gather_coo", 1, lambda index: index.shape[-1])
_add_other("gather_csr", 1, lambda _: None)
