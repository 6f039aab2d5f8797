"""One fused op. It runs without dtensor_rules, and takes DTensors once that is imported."""

from pathlib import Path

import torch

torch.ops.load_library(str(Path(__file__).with_name("_ops.so")))


def bias_silu(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """``silu(x + bias)`` in float32 or float64, with a bias for each column."""
    result: torch.Tensor = torch.ops.custom_op.bias_silu(x, bias)
    return result
