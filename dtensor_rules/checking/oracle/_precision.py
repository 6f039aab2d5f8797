"""Finds kernels that take and return float32, but multiply in TF32 or bfloat16."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from dtensor_rules.checking.oracle._sample import generator, same_bits, uniform

TF32_TOLERANCE = 4e-3
_TOLERANCES = {"tf32": TF32_TOLERANCE, "bf16": 3e-2}
_UNUSED_BITS = 0xFFF  # whether TF32 truncates or rounds to nearest
_TF32_STEP = 2.0**-10


def allowed_by_settings(device: torch.device, convolves: Callable[[], bool]) -> float:
    """The tolerance that torch's own settings call for. Only cuDNN's allows TF32 by default."""
    backends: Any = torch.backends
    precisions = [backends.cuda.matmul.fp32_precision]
    if device.type == "cpu":
        precisions += [backends.mkldnn.matmul.fp32_precision, backends.mkldnn.conv.fp32_precision]
    elif backends.cudnn.conv.fp32_precision == "tf32" and convolves():
        precisions.append("tf32")
    return max(_TOLERANCES.get(precision, 0.0) for precision in precisions)


def rounds_to_tf32(
    tensor: torch.Tensor, expected: torch.Tensor, result_with: Callable[[torch.Tensor], Any]
) -> bool:
    """Whether a result ignores the last bits of an input, and yet follows the next ones.

    Triton's `tl.dot` does so by default, whatever torch's settings say.
    """
    bits = tensor.contiguous().view(torch.int32) & ~_UNUSED_BITS | 1
    blurred = torch.where(tensor.isfinite() & (tensor != 0), bits.view(torch.float32), tensor)
    signs = (uniform(tensor, generator("tf32")) - 0.5).sign()
    same, moved = (
        result_with(torch.empty_like(tensor).copy_(values))
        for values in (blurred, tensor * (1 + 2 * _TF32_STEP * signs))
    )
    if not all(torch.is_tensor(it) and it.shape == expected.shape for it in (same, moved)):
        return False
    change = ((moved - expected) / expected).abs().nanmedian()
    return same_bits(same, expected) and bool(change > _TF32_STEP / 4)


def float32_inputs(tensors: Sequence[torch.Tensor]) -> Mapping[int, torch.Tensor]:
    """Those that use the bits which TF32 drops, by their positions."""
    return {
        i: tensor
        for i, tensor in enumerate(tensors)
        if tensor.dtype == torch.float32
        and tensor.numel() > 1
        and bool((tensor.contiguous().view(torch.int32) & _UNUSED_BITS).any())
    }
