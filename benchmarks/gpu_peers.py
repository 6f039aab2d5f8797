"""Liger's and QuACK's kernels, with the signatures of ours. Each is imported when it is called."""

import importlib
from collections.abc import Callable
from typing import Any

EPS = 1e-6


def _liger(name: str) -> Any:
    return getattr(importlib.import_module("liger_kernel.transformers.functional"), f"liger_{name}")


def _quack(name: str, module: str = "quack") -> Any:
    return getattr(importlib.import_module(module), name)


# A peer's package, and its function for each op.
PEERS: dict[str, tuple[str, dict[str, Callable[..., Any]]]] = {
    "liger": (
        "liger_kernel",
        {
            "softmax": lambda x: _liger("softmax")(x),
            "rms_norm": lambda x, weight: _liger("rms_norm")(x, weight, EPS, in_place=False),
            "add_rms_norm": lambda *it: _liger("fused_add_rms_norm")(*it, EPS, in_place=False),
            "cross_entropy": lambda *it: _liger("cross_entropy")(*it),
            "swiglu": lambda *it: _liger("swiglu")(*it),
            "linear_cross_entropy": lambda *it: _liger("fused_linear_cross_entropy")(*it),
        },
    ),
    "quack": (
        "quack",
        {
            "softmax": lambda x: _quack("softmax")(x),
            "rms_norm": lambda x, weight: _quack("rmsnorm")(x, weight, eps=EPS),
            "add_rms_norm": lambda x, residual, weight: _quack("rmsnorm")(
                x, weight, residual=residual, eps=EPS, prenorm=True
            ),
            "cross_entropy": lambda *it: _quack("cross_entropy")(*it),
            # Tuning its products would take more time than the whole suite has.
            "linear_cross_entropy": lambda *it: _quack(
                "chunked_linear_cross_entropy", "quack.linear_cross_entropy"
            )(*it, tuned=False),
        },
    ),
}

# These read a number back from the GPU, which a graph cannot capture.
WAIT_FOR_THE_GPU = {("liger", "cross_entropy"), ("liger", "linear_cross_entropy")}
# These write gradients over their inputs, so only a first call gives the right results.
OVERWRITE = {("liger", "cross_entropy"), ("liger", "swiglu")}
