"""What is taken from bitsandbytes."""

import inspect
from typing import Any

from dtensor_rules.contrib._signatures import Library

BNB = Library("bitsandbytes", "0.51.0")

# First, since it imports the package, and so defines the ops.
_QuantState = BNB.find(
    "bitsandbytes.functional:QuantState",
    "absmax shape code blocksize quant_type dtype offset state2",
)
functional: Any = inspect.getmodule(_QuantState)
quantize_op = BNB.find("bitsandbytes::quantize_blockwise", "A code blocksize")
dequantize_op = BNB.find(
    "bitsandbytes::dequantize_blockwise.default", "A absmax code blocksize dtype"
)
