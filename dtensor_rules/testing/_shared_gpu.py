"""Lets ranks that share a GPU, which NCCL refuses, run DTensor's collectives over gloo.

gloo copies CUDA tensors through the host by itself, except in the coalesced all-gather, where it
reads device pointers and crashes. Every functional all-gather ends there.
"""

import functools
from typing import Any

import torch

from dtensor_rules._compat import dispatcher
from dtensor_rules._compat.dispatcher import ALL_BACKENDS, OpOverload, pytree

_FUNCTIONAL = torch.ops._c10d_functional


def _on_host(op: OpOverload, inputs: Any, *args: Any) -> Any:
    device = pytree.tree_leaves(inputs)[0].device
    copies = pytree.tree_map(torch.Tensor.cpu, inputs)
    results = dispatcher.call_kernel(op, ALL_BACKENDS, copies, *args)
    return pytree.tree_map(lambda result: _FUNCTIONAL.wait_tensor(result).to(device), results)


def _into(tensor: torch.Tensor, *args: Any, out: torch.Tensor) -> torch.Tensor:
    return out.copy_(_on_host(_FUNCTIONAL.all_gather_into_tensor.default, tensor, *args))


def gather_through_host(key: str) -> dispatcher.Additions:
    """Serves the functional all-gathers of the dispatch key `key`, until the result is removed."""
    additions = dispatcher.Additions("_c10d_functional")
    for name in ("all_gather_into_tensor", "all_gather_into_tensor_coalesced"):
        op = getattr(_FUNCTIONAL, name).default
        additions.kernel(op, key, functools.partial(_on_host, op))
    additions.kernel(_FUNCTIONAL.all_gather_into_tensor_out.default, key, _into)
    return additions
