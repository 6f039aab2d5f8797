"""Importing this gives rules to Liger's norms, activations, softmax, RoPE and cross entropies.

Its modules and functions call these Function classes, so they take DTensors from then on.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from dtensor_rules.contrib._signatures import Library
from dtensor_rules.sharding import ShardContext, register

_liger = Library("liger-kernel", "0.8.7")


def _function(name: str, parameters: str) -> Any:
    return _liger.find(f"liger_kernel.ops:Liger{name}Function", parameters)


def _register(name: str, parameters: str, rule: Any) -> None:
    register(_function(name, parameters), rule, mutates=())


_NORM = "eps offset casting_mode in_place"
_register("RMSNorm", f"X W {_NORM} row_mode", "X[... h], W[h] -> [... h]; whole h; plain W")
_register(
    "FusedAddRMSNorm",
    f"X R W {_NORM}",
    "X[... h], R[... h], W[h] -> [... h], [... h]; whole h; plain W",
)
_register("LayerNorm", "X W B eps", "X[... h], W[h], B[h] -> [... h]; whole h; plain W, B")
_register("SiLUMul", "a b gate_multiplier down_multiplier", "a[... f], b[... f] -> [... f]")
_register("GELUMul", "a b", "a[... f], b[... f] -> [... f]")
_register("Softmax", "input_", "input_[... v] -> [... v]; whole v")


def _rope_rule(q: Any, k: Any, cos: Any, unsqueeze_dim: int) -> str:
    dims = ["s"] if cos.ndim == 2 else ["b", "s"]
    if cos.ndim == 4:
        dims.insert(unsqueeze_dim % 4 if cos.shape[unsqueeze_dim] == 1 else 1, "_")
    whole = ""
    if cos.shape[dims.index("s")] != q.shape[2]:  # a longer table is read from its start
        dims[dims.index("s")] = "_"
        whole = "; whole s"
    grouped = k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0
    heads, key_heads = ("(h g)", "h") if grouped else ("h", "_")
    table = f"[{' '.join(dims)} _]"
    return (
        f"q[b {heads} s _], k[b {key_heads} s _], cos{table}, sin{table} -> "
        f"[b {heads} s _], same[b {key_heads} s _]; scratch q, k; plain cos, sin, position_ids"
        + whole
    )


_register("Rope", "q k cos sin position_ids unsqueeze_dim rotary_dim", _rope_rule)


class _Total(torch.autograd.Function):
    """A sum over the ranks that split the tokens. Each term's gradient is that of the sum."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, shard: ShardContext) -> Tensor:
        return shard.all_reduce(terms, "t")

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return gradients[0], None


def _split_loss(
    function: Any, names: list[str], class_weights: str, shard: ShardContext, *args: Any
) -> Any:
    """Each rank sums its tokens, and the ranks' counts of those not ignored divide the totals."""
    given = dict(zip(names, args, strict=True))
    target, weights, mean = given["target"], given[class_weights], given["reduction"] == "mean"
    kept = target != given["ignore_index"]
    count = kept.sum()
    mass = count if weights is None else (weights.detach()[target * kept] * kept).sum()
    sizes = torch.stack([count.double(), mass.double()])
    changes: dict[str, Any] = {"reduction": "sum"}
    if "loss_dtype" in given:  # a sum could overflow in 16 bits
        changes["loss_dtype"] = torch.float32
    if mean and weights is not None and given["lse_square_scale"]:
        # The loss is divided by the classes' weights, and its z term by the count.
        with torch.no_grad():
            tokens, weight = shard.all_reduce(sizes, "t").tolist()
        changes["lse_square_scale"] = given["lse_square_scale"] * weight / max(tokens, 1)
    loss, z_loss, accuracy, predicted = function.apply(*(given | changes).values())
    none = loss.new_zeros((), dtype=torch.float64)
    z_term = none if z_loss is None else z_loss.detach().double()
    right = none if accuracy is None else (accuracy.detach().double() * count).nan_to_num()
    totals = _Total.apply(torch.stack([loss.double(), z_term, right, *sizes]), shard)
    tokens, weight = totals[3].detach(), totals[4].detach()
    divisor = weight.where(tokens > 0, 1) if mean else 1
    narrow = "loss_dtype" in given and given["loss_dtype"] is None

    def finished(total: Tensor, like: Tensor | None) -> Tensor | None:
        dtype = None if like is None else given["_input"].dtype if narrow else like.dtype
        return None if like is None else (total / divisor).to(dtype)

    accuracy = None if accuracy is None else (totals[2].detach() / tokens).to(accuracy.dtype)
    return finished(totals[0], loss), finished(totals[1].detach(), z_loss), accuracy, predicted


def _loss_rule(operands: str, clauses: str, reduction: str) -> str:
    """A sum is finished too, as `item()` of a Partial loss would give one rank's term."""
    if reduction == "none":
        return f"{operands} -> [t], [t], [t], [t]; {clauses}"
    return f"{operands} -> [], [], [], [t]; collective t; {clauses}"


def _register_loss(
    name: str, parameters: str, class_weights: str, operands: str, clauses: str
) -> None:
    function = _function(name, parameters)
    collective = functools.partial(_split_loss, function, parameters.split(), class_weights)
    rule = functools.partial(_loss_rule, operands, clauses)
    register(function, rule, collective=collective, mutates=())


_LOSS = "ignore_index lse_square_scale label_smoothing reduction softcap return_z_loss"
_EXTRAS = "return_token_accuracy return_predicted_tokens"
_register_loss(
    "CrossEntropy",
    f"_input target weight {_LOSS} {_EXTRAS} loss_dtype in_place",
    "weight",
    "_input[t v], target[t], weight[v]",
    "whole v; scratch _input; plain target, weight",
)
_register_loss(
    "FusedLinearCrossEntropy",
    f"_input weight target bias ce_weight {_LOSS} accum_dtype use_token_scaling {_EXTRAS} "
    "ce_impl ce_mode chunk_mem_const",
    "ce_weight",
    "_input[t h], weight[v h], target[t], bias[v], ce_weight[v]",
    "whole h, v; plain target, ce_weight",
)
