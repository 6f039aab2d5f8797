"""Fused ops that take plain tensors and DTensors alike, also at ``torch.ops.dtensor_rules``.

Each op's sharding rule stands beside it. Where a rule splits a dim that the op reduces, the op's
collective form runs the steps in ``torch.ops.dtensor_rules_local`` and exchanges statistics between
them.
"""

from dtensor_rules.ops._add import add
from dtensor_rules.ops._cross_entropy import cross_entropy, linear_cross_entropy
from dtensor_rules.ops._log_probs import TokenLogProbs as TokenLogProbs
from dtensor_rules.ops._log_probs import linear_token_log_probs, token_log_probs
from dtensor_rules.ops._rms_norm import add_rms_norm, rms_norm
from dtensor_rules.ops._rope import rope
from dtensor_rules.ops._softmax import log_softmax, softmax
from dtensor_rules.ops._swiglu import swiglu, swiglu_packed

__all__ = [
    "add",
    "add_rms_norm",
    "cross_entropy",
    "linear_cross_entropy",
    "linear_token_log_probs",
    "log_softmax",
    "rms_norm",
    "rope",
    "softmax",
    "swiglu",
    "swiglu_packed",
    "token_log_probs",
]
