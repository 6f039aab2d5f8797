"""Attention splits the batch. The CPU's kernel also splits heads and, unless causal, queries."""

from dtensor_rules.contrib.aten._dims import Facts, blanks, listed
from dtensor_rules.contrib.aten._offer import offer


def _dims(query: Facts, key: Facts, is_causal: bool, mask: Facts | None) -> tuple[str, str, str]:
    """The leading dims of the queries and of the keys, and the operands of both directions."""
    rows = ["b", "h" if query.shape[1] == key.shape[1] else "(h g)", "_" if is_causal else "s"]
    queries, keys = " ".join(rows), "b h _"
    operands = f"query[{queries} _], key[{keys} _], value[{keys} _]"
    if mask is not None:
        names = zip([*rows, "_"][-mask.ndim :], mask.shape, strict=False)
        operands += f", attn_mask{listed(['_' if size == 1 else name for name, size in names])}"
    return queries, keys, operands


def _forward(query: Facts, key: Facts, is_causal: bool, attn_mask: Facts | None) -> str:
    queries, _, operands = _dims(query, key, is_causal, attn_mask)
    # The op is tagged as random, though its kernel refuses dropout.
    return f"{operands} -> [{queries} _], [{queries}]"


def _backward(query: Facts, key: Facts, is_causal: bool, attn_mask: Facts | None) -> str:
    queries, keys, operands = _dims(query, key, is_causal, attn_mask)
    return (
        f"grad_out[{queries} _], {operands}, out[{queries} _], logsumexp[{queries}] -> "
        f"[{queries} _], sum[{keys} _], sum[{keys} _]; linear grad_out"
    )


offer("_scaled_dot_product_flash_attention_for_cpu", _forward)
offer("_scaled_dot_product_flash_attention_for_cpu_backward", _backward)


def _mask(mask: Facts | None, mask_type: int | None) -> str:
    """One of type 0 serves the whole batch."""
    if mask is None or (mask_type != 1 and mask.ndim != 4):
        return ""
    return f", mask[b {blanks(mask.ndim - 1)}]"


def _multi_head(mask: Facts | None, mask_type: int | None, average_attn_weights: bool) -> str:
    weights = "[b _ _]" if average_attn_weights else "[b _ _ _]"
    return f"query[b _ _], key[b _ _], value[b _ _]{_mask(mask, mask_type)} -> [b _ _], {weights}"


# torch.nn's layers call these in evaluation mode.
offer("_native_multi_head_attention", _multi_head)
offer(
    "_transformer_encoder_layer_fwd",
    lambda mask, mask_type: f"src[b _ _]{_mask(mask, mask_type)} -> [b _ _]",
)
