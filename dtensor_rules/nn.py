"""Modules built on the fused ops."""

from collections.abc import Sequence

import torch

from dtensor_rules._packed import PackedColwiseParallel
from dtensor_rules.ops import rms_norm

__all__ = ["PackedColwiseParallel", "RMSNorm"]


class RMSNorm(torch.nn.RMSNorm):
    """``torch.nn.RMSNorm`` on the fused kernel, with the same parameters and state dict.

    ``eps`` defaults to 1e-6. ``None`` means what it does in torch: the machine epsilon of float32,
    or of float64 for a float64 input.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = 1e-6,
        elementwise_affine: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = normalized_shape
        super().__init__(
            list(shape) if isinstance(shape, Sequence) else shape,
            eps,
            elementwise_affine,
            device,
            dtype,
        )
        if not self.normalized_shape:
            raise ValueError("RMSNorm: normalized_shape is empty. Give it at least one size.")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        dims = len(self.normalized_shape)
        if tuple(x.shape[-dims:]) != self.normalized_shape:
            raise RuntimeError(
                f"RMSNorm: x has shape {list(x.shape)}, but must end in normalized_shape, "
                f"{list(self.normalized_shape)}."
            )
        if dims == 1:
            return rms_norm(x, self.weight, self.eps)
        weight = self.weight.flatten() if self.elementwise_affine else None
        return rms_norm(x.flatten(-dims), weight, self.eps).view(x.shape)
