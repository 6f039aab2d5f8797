"""What each fused op computes, in plain torch."""

import torch
import torch.nn.functional as F


def softmax(x, dim=-1, half_to_float=False):
    return torch.softmax(x, dim)


def log_softmax(x, dim=-1, half_to_float=False):
    return torch.log_softmax(x, dim)


def rms_norm(x, weight, eps=1e-6):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def add_rms_norm(x, residual, weight, eps=1e-6):
    total = x + residual
    return rms_norm(total, weight, eps), total


def swiglu(gate, up):
    return F.silu(gate) * up


def rope(x, cos, sin, interleaved=False, rotary_dim=None):
    if rotary_dim is not None:
        turned = rope(x[..., :rotary_dim], cos, sin, interleaved)
        return torch.cat([turned, x[..., rotary_dim:]], -1)
    if cos.size(-1) != x.size(-1):
        cos, sin = (
            t.repeat_interleave(2, -1) if interleaved else torch.cat([t, t], -1) for t in (cos, sin)
        )
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        half = x.size(-1) // 2
        turned = torch.cat([-x[..., half:], x[..., :half]], -1)
    return x * cos + turned * sin


def _capped(logits, softcap):
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def cross_entropy(logits, target, softcap=None, z_loss=0.0, **options):
    rows, flat = _capped(logits, softcap).reshape(-1, logits.size(-1)), target.reshape(-1)
    loss = F.cross_entropy(rows, flat, **options)
    if z_loss:
        counts = flat != options.get("ignore_index", -100)
        terms = torch.where(counts, z_loss * rows.logsumexp(-1).square(), 0)
        reduction = options.get("reduction", "mean")
        if reduction == "mean":
            terms = terms / counts.sum().clamp_min(1)
        loss = loss + (terms if reduction == "none" else terms.sum())
    return loss.view(target.shape) if options.get("reduction") == "none" else loss


def token_log_probs(logits, target, temperature=1.0, softcap=None, ignore_index=-100):
    counts = target != ignore_index
    scores = _capped(logits.masked_fill(~counts[..., None], 0), softcap) / temperature
    log_probs = scores.log_softmax(-1)
    picked = log_probs.gather(-1, (target * counts)[..., None])[..., 0]
    probs = log_probs.exp()
    entropy = -(probs * log_probs.masked_fill(probs == 0, 0)).sum(-1)
    # The gradient of aten's logsumexp is inexact where the scores are large.
    peak = scores.detach().amax(-1).nan_to_num(torch.nan, torch.nan, 0)
    logsumexp = peak + (scores - peak[..., None]).logsumexp(-1)
    return tuple(torch.where(counts, result, 0) for result in (picked, entropy, logsumexp))


def plain_log_probs(logits, target, temperature=1.0, softcap=None):
    """With the fewest passes that aten allows. Masked classes make it NaN."""
    scores = _capped(logits, softcap)
    scores = scores if temperature == 1 else scores / temperature
    log_probs, index = scores.log_softmax(-1), target.clamp_min(0)[..., None]
    picked = log_probs.gather(-1, index)[..., 0]
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    results = picked, entropy, scores.gather(-1, index)[..., 0] - picked
    return tuple(result * (target >= 0) for result in results)


def linear(reference):
    def projected(hidden, weight, target, bias=None, **options):
        return reference(F.linear(hidden, weight, bias), target, **options)

    return projected
