"""Plain kernels for long sequences and experts, and their rules."""

import itertools

import torch
import torch.nn.functional as F

CONV = "x[b c s], w[c _] -> [b c s]; halo s(3, 0)"
PACKED_CONV = f"{CONV}; cu = bounds(s); plain cu"
ATTENTION = (
    "q[s h _], k[s h _], v[s h _] -> [s h _]; halo s(all, 0) of k, v; "
    "cu_q = bounds(s of q); cu_k = bounds(s of k); plain cu_q, cu_k"
)
SCAN = "x[b s c], w[_ _], h[b _] -> [b s c], last[b _]; carry h along s"
DELTA = (
    "q[b s h _], k[b s h _], v[b s h d], state[b h _ d] -> [b s h d], last[b h _ d]; "
    "carry state along s"
)
PACKED_DELTA = (
    "q[s h _], k[s h _], v[s h d], state[_ h _ d] -> [s h d], last[_ h _ d]; "
    "cu = bounds(s); plain cu; carry state along s"
)
LINEAR = "; linear v+state"
EXPERTS = "x[t _], ids[t _], gate[t _], w[e _ _] -> sum[t _]; ids = index(e) else size; keep w"


def conv(x, w):
    """Causal and depthwise."""
    return F.conv1d(F.pad(x, (w.shape[1] - 1, 0)), w[:, None], groups=len(w)).tanh()


def _segments(cu):
    return itertools.pairwise(cu.tolist())


def packed_conv(x, w, cu):
    return torch.cat([conv(x[..., a:b], w) for a, b in _segments(cu) if b > a], -1)


def _documents(cu, length):
    """For each position, its segment and how far from that one's end it lies."""
    positions = torch.arange(length, device=cu.device)
    segment = (positions[:, None] >= cu[1:]).sum(1)
    return segment, cu[segment + 1] - positions


def attention(q, k, v, cu_q, cu_k, window=1 << 30):
    """Causal within each segment, whose last query meets its last key."""
    (of_q, left_q), (of_k, left_k) = _documents(cu_q, len(q)), _documents(cu_k, len(k))
    back = left_k - left_q[:, None]
    seen = (of_q[:, None] == of_k) & (back >= 0) & (back <= window)
    scores = torch.einsum("qhd,khd->hqk", q, k).masked_fill(~seen.to(q.device), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def scan(x, w, h=None):
    """A recurrence that is linear in nothing."""
    h = x.new_zeros(len(x), len(w)) if h is None else h
    outputs = []
    for step in x.unbind(1):
        h = (h @ w + step @ w[: step.shape[1]]).tanh()
        outputs.append(step * h.sum(1, keepdim=True))
    return torch.stack(outputs, 1), h


def _delta_steps(q, k, v, state):
    outputs = []
    for query, key, value in zip(q, F.normalize(k, dim=-1), v, strict=True):
        error = value - (key[..., None] * state).sum(-2)
        state = 0.9 * state + 0.5 * key[..., None] * error[..., None, :]
        outputs.append((query[..., None] * state).sum(-2))
    return torch.stack(outputs) if outputs else v, state


def delta(q, k, v, state=None):
    """A gated delta rule, one position at a time."""
    if state is None:
        state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3])
    out, state = _delta_steps(*(t.transpose(0, 1) for t in (q, k, v)), state)
    return out.transpose(0, 1).contiguous(), state


def delta_on_request(q, k, v, state=None, final=False):
    out, state = delta(q, k, v, state)
    return out, state if final else None


def packed_delta(q, k, v, state, cu):
    """The state has a row for each segment."""
    if state is None:
        state = v.new_zeros(len(cu) - 1, v.shape[1], k.shape[2], v.shape[2])
    parts = zip(_segments(cu), state, strict=True)
    outs, states = zip(
        *(_delta_steps(q[a:b], k[a:b], v[a:b], h) for (a, b), h in parts), strict=True
    )
    return torch.cat(outs), torch.stack(states)


def experts(x, ids, gate, w):
    """An id that names no expert is skipped."""
    weights = ((ids[..., None] == torch.arange(len(w), device=ids.device)) * gate[..., None]).sum(1)
    return torch.einsum("te,teo->to", weights, torch.einsum("ti,eio->teo", x, w).tanh())
