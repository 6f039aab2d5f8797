"""The shapes of the kernels' results, for --compile: a graph cannot trace loops over documents."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def _like_first(first: Tensor, *_: Any, **__: Any) -> Tensor:
    return first.new_empty(first.shape)


def _delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor,
) -> tuple[Tensor, Tensor | None]:
    states = v.new_empty(cu_seqlens.shape[0] - 1, *k.shape[1:], v.shape[2])
    return v.new_empty(v.shape), states if output_final_state else None


FAKES: dict[str, Callable[..., Any]] = {
    "delta": _delta,
    "attention": _like_first,
    "experts": _like_first,
}
