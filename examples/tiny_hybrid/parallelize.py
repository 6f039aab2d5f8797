"""One rule for each kernel. Tokens are split on "cp" and "ep", experts on "ep", FSDP2 on "dp"."""

from collections.abc import Callable, Container

import torch
from torch import Tensor, nn
from torch._dynamo import maybe_mark_dynamic
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import dtensor_rules as dr
from common.sharding import shard_data_parallel
from tiny_hybrid.fakes import FAKES
from tiny_hybrid.model import Hybrid

_PACKED = "cu_seqlens = bounds(s); plain cu_seqlens"
RULES: dict[str, str | Callable[..., str]] = {
    "conv": lambda weight: f"x[s _] -> [s _]; halo s({weight.shape[1] - 1}, 0); {_PACKED}",
    "delta": (
        "q[s h _], k[s h _], v[s h d], g[s h], beta[s h], initial_state[_ h _ d] "
        f"-> [s h d], last[_ h _ d]; {_PACKED}; "
        "carry initial_state along s per cu_seqlens last if output_final_state; "
        "linear v+initial_state; whole h; keep q, k"  # the tokens stay split, however few they are
    ),
    "attention": lambda window: (
        f"q[s _ _], k[s _ _], v[s _ _] -> [s _ _]; halo s({window or 'all'}, 0) of k, v; "
        "cu_q = bounds(s of q); cu_k = bounds(s of k); plain cu_q, cu_k"
    ),
    "route": "logits[s _] -> [s _], [s _]",
    "experts": (
        "x[s _], ids[s _], weights[s _], up[e _ _], down[e _ _] -> sum[s _]; "
        "ids = index(e) else size; keep up, down; like x"
    ),
}


def parallelize(model: Hybrid, mesh: DeviceMesh, *, compiled: bool = False) -> None:
    for name, rule in RULES.items():
        kernel = getattr(model.kernels, name)
        setattr(model.kernels, name, dr.wrap(kernel, rule, mutates=(), fake=FAKES.get(name)))

    # DTensor plans more slowly for each mesh dim, even one of size 1.
    dims = tuple(dim for dim in ("cp", "ep") if mesh[dim].size() > 1) or ("cp",)
    inner = mesh[dims]

    def place(tensor: Tensor, split_on: Container[str]) -> Tensor:
        placements = [Shard(0) if dim in split_on else Replicate() for dim in dims]
        return distribute_tensor(tensor, inner, placements, src_data_rank=None)  # all ranks have it

    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            split_on = ["ep"] if name in ("up", "down") else []
            setattr(module, name, nn.Parameter(place(weight, split_on)))
    model.embedding.register_forward_pre_hook(lambda _, args: place(args[0], dims))

    if compiled:
        for block in model.blocks:
            block.forward = torch.compile(block.forward, fullgraph=True)
            # The number of documents changes from step to step.
            block.register_forward_pre_hook(lambda _, args: maybe_mark_dynamic(args[1], 0))
    shard_data_parallel(model, model.blocks, mesh["dp"])
