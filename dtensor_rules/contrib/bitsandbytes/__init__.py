"""Importing this makes bitsandbytes' optimizers, quantisers and 4-bit product work on DTensors."""

from dtensor_rules.contrib.bitsandbytes import _optimizers, _product, _quantization  # noqa: F401
from dtensor_rules.contrib.bitsandbytes._linear import shard_linear4bit

__all__ = ["shard_linear4bit"]
