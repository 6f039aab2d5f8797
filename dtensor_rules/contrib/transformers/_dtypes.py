"""transformers mixes dtypes freely and relies on aten's promotion, and the ops do not."""

import torch
from torch import Tensor


def result_dtype(x: Tensor, other: Tensor | None, promotes: bool) -> torch.dtype:
    """Some layers give the wider dtype of their operands, and others cast back to that of `x`."""
    return torch.promote_types(x.dtype, other.dtype) if promotes and other is not None else x.dtype


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def beside(x: Tensor, other: Tensor) -> Tensor:
    """A weight or a table in a dtype that an op takes with `x`."""
    if other.dtype == x.dtype:
        return other
    return cast(other, torch.promote_types(x.dtype, torch.float32))
