"""Fused ops that take plain tensors and DTensors alike, also at ``torch.ops.dtensor_rules``."""

from dtensor_rules.ops._add import add
from dtensor_rules.ops._rms_norm import rms_norm
from dtensor_rules.ops._softmax import softmax
from dtensor_rules.ops._swiglu import swiglu

__all__ = ["add", "rms_norm", "softmax", "swiglu"]
