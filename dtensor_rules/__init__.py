"""One-line DTensor sharding rules for custom PyTorch ops."""

from dtensor_rules import _C, nn, ops  # noqa: F401
