from collections.abc import Callable

import torch

from dtensor_rules.sharding import register

_rope: Callable[..., torch.Tensor] = torch.ops.dtensor_rules.rope.default


def rope(
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool = False,
    rotary_dim: int | None = None,
) -> torch.Tensor:
    """Rotates each pair ``(a, b)`` of the last dim to ``(a cos - b sin, b cos + a sin)``.

    A pair is one element of each half, or two neighbours if ``interleaved``. The tables' last dim
    has an entry for each pair or for each element, and their other dims broadcast to those of
    ``x``. They have the dtype of ``x``, or float32 for a 16-bit ``x``.

    With ``rotary_dim``, all this holds for ``x[..., :rotary_dim]``, and the rest of ``x`` is kept.
    """
    return _rope(x, cos, sin, interleaved, rotary_dim)


_REST = "cos[... _], sin[... _] -> [... _]; plain cos, sin"
register("dtensor_rules::rope", f"x[... _], {_REST}; linear x")
register("dtensor_rules::rope_backward", f"grad[... _], {_REST}; linear grad")
