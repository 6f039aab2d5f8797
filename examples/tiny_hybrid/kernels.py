"""Kernels for one device, in plain torch, with the arguments that their fast versions take.

Documents lie end to end along the first dim. Document i has the positions from cu_seqlens[i] up to
cu_seqlens[i + 1], and may be empty.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import dtensor_rules as dr

_CHUNK = 64


def _documents(cu_seqlens: Tensor, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """For each document, its part of each tensor."""
    lengths = cu_seqlens.diff().tolist()
    return list(zip(*(tensor.split(lengths) for tensor in tensors), strict=True))


def causal_conv(x: Tensor, weight: Tensor, cu_seqlens: Tensor) -> Tensor:
    """A depthwise convolution of x [tokens, channels] with weight [channels, width], then SiLU."""
    positions = torch.arange(len(x), device=x.device)
    starts = cu_seqlens[torch.searchsorted(cu_seqlens, positions, right=True) - 1]
    out = x * weight[:, -1]
    for back in range(1, weight.shape[1]):
        inside = (positions - back >= starts)[:, None]
        out = out + x.roll(back, 0).where(inside, 0.0) * weight[:, -1 - back]
    return F.silu(out)


def _delta_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Heads lead. One triangular solve finds what all the chunk's tokens write to the state."""
    total = g.cumsum(1)
    decay = (total - total.mT).tril().exp().tril()  # [i, j]: from token j to token i
    errors = beta * (v - total.exp() * k @ state)
    overlaps = beta * decay * (k @ k.mT)
    writes = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    out = total.exp() * q @ state + decay * (q @ k.mT) @ writes
    return out, total[:, -1:].exp() * state + (decay[:, -1:] * k.mT) @ writes


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """For each token and head: S *= exp(g); S += beta k (v - k S); out = q S, with unit q and k.

    q and k are [tokens, heads, K], v is [tokens, heads, V], g and beta are [tokens, heads], and the
    states S are [documents, heads, K, V].
    """
    if initial_state is None:
        initial_state = v.new_zeros(len(cu_seqlens) - 1, *k.shape[1:], v.shape[2])
    q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
    documents = _documents(cu_seqlens, q, k, v, g[..., None], beta[..., None])
    outs, final_states = [], []
    for state, document in zip(initial_state, documents, strict=True):
        for start in range(0, len(document[0]), _CHUNK):
            chunk = (tensor[start : start + _CHUNK].transpose(0, 1) for tensor in document)
            out, state = _delta_chunk(state, *chunk)
            outs.append(out.transpose(0, 1))
        final_states.append(state)
    return torch.cat(outs), torch.stack(final_states) if output_final_state else None


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, window: int | None = None
) -> Tensor:
    """Causal attention on [tokens, heads, size]. A document's last query is at its last key.

    A query sees the key at its own position and `window` keys before it, or with None all of them.
    """
    outs = []
    for (queries,), (keys, values) in zip(_documents(cu_q, q), _documents(cu_k, k, v), strict=True):
        if len(queries):
            earlier = len(keys) - len(queries)
            seen = q.new_ones(len(queries), len(keys), dtype=torch.bool).tril(earlier)
            seen = seen if window is None else seen.triu(earlier - window)
            queries, keys, values = (t.transpose(0, 1)[None] for t in (queries, keys, values))
            out = F.scaled_dot_product_attention(queries, keys, values, attn_mask=seen)
            outs.append(out[0].transpose(0, 1))
    return torch.cat(outs)


def route(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Each token's best experts and their weights, both [tokens, top_k].

    Plain top-k jumps where rounding decides a near tie, and then two runs that round differently
    soon part. Here a weight fades to zero as the best expert that is left out catches up. Like the
    step that it replaces, the fade gets no gradient, so the gradients do not jump either.
    """
    scores, ids = logits.softmax(-1).topk(top_k + 1)
    weights, left_out = scores[:, :-1], scores[:, -1:]
    fade = 1 - left_out / weights.clamp(min=torch.finfo(weights.dtype).tiny)
    return ids[:, :-1].contiguous(), weights * fade.detach()


def routed_experts(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The weighted sum of each token's SwiGLU experts. The id len(up) stands for no expert.

    up is [experts, 2 * hidden, dim], and down is [experts, dim, hidden].
    """
    counts = ids.flatten().bincount(minlength=len(up) + 1)[:-1].tolist()
    slots = ids.flatten().argsort(stable=True)[: sum(counts)]
    tokens = slots // ids.shape[1]
    outs = [
        F.linear(dr.ops.swiglu_packed(F.linear(rows, first)), second)
        for rows, first, second in zip(x[tokens].split(counts), up, down, strict=True)
    ]
    return torch.zeros_like(x).index_add(
        0, tokens, torch.cat(outs) * weights.flatten()[slots, None]
    )
