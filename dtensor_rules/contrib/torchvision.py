"""Importing this gives rules to torchvision's detection ops, forward and backward.

Boxes hold global batch indices, so the pooling ops split boxes or channels and never the batch.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torchvision  # noqa: F401  (defines the ops)

from dtensor_rules.sharding import ShardContext, register, wrap

_ops = torch.ops.torchvision

register(_ops.nms, "dets[_ _], scores[_] -> [_]")

if hasattr(_ops, "box_iou_rotated"):  # older releases lack it
    register(_ops.box_iou_rotated, "boxes1[n _], boxes2[m _] -> [n m]")

_ROI_ALIGN = "input[_ c _ _], rois[k _] -> [k c _ _]; linear input"
register(_ops.roi_align, _ROI_ALIGN)
register(
    "torchvision::_roi_align_backward",
    "grad[k c _ _], rois[k _] -> sum[_ c _ _]; linear grad; channels = size(c)",
)

# Under deterministic algorithms on a GPU, torchvision calls this Python function and not the op.
# Its decorator would overwrite the name at the first call, so the function is compiled here.
_module: Any = importlib.import_module("torchvision.ops.roi_align")
_module._roi_align = wrap(
    torch.compile(inspect.unwrap(_module._roi_align), dynamic=True), _ROI_ALIGN, mutates=()
)

register(_ops.roi_pool, "input[_ c _ _], rois[k _] -> [k c _ _], [k c _ _]")
register(
    "torchvision::_roi_pool_backward",
    "grad[k c _ _], rois[k _], argmax[k c _ _] -> sum[_ c _ _]; linear grad; channels = size(c)",
)


# Each output channel of a position-sensitive op reads a block of input channels, one for each bin.
# The channel mapping holds global input channels, so a split needs an offset and sends nothing.
def _sensitive_rule(pooled_height: int, pooled_width: int) -> str:
    bins = pooled_height * pooled_width
    return f"input[_ (c {bins}) _ _], rois[k _] -> [k c _ _], [k c _ _]; collective c"


def _sensitive_backward_rule(pooled_height: int, pooled_width: int) -> str:
    bins = pooled_height * pooled_width
    operands = "grad[k c _ _], rois[k _], channel_mapping[k c _ _]"
    return f"{operands} -> sum[_ (c {bins}) _ _]; linear grad; collective c"


def _first_channel(shard: ShardContext, pooled: torch.Tensor) -> int:
    return shard.offset("c") * pooled.shape[2] * pooled.shape[3]


def _sensitive(op: Callable[..., Any], shard: ShardContext, *args: Any) -> Any:
    pooled, mapping = op(*args)
    return pooled, mapping + _first_channel(shard, pooled)


def _sensitive_backward(
    op: Callable[..., Any],
    shard: ShardContext,
    grad: torch.Tensor,
    rois: torch.Tensor,
    mapping: torch.Tensor,
    *args: Any,
) -> Any:
    *settings, _, height, width = args
    channels = grad.shape[1] * grad.shape[2] * grad.shape[3]
    return op(grad, rois, mapping - _first_channel(shard, grad), *settings, channels, height, width)


for _name in ("ps_roi_align", "ps_roi_pool"):
    _op = getattr(_ops, _name)
    register(_op, _sensitive_rule, collective=functools.partial(_sensitive, _op))
    _op = getattr(_ops, f"_{_name}_backward")
    register(_op, _sensitive_backward_rule, collective=functools.partial(_sensitive_backward, _op))


def _deform_dims(
    groups: int, offset_groups: int, use_mask: bool
) -> tuple[dict[str, str], str, str]:
    """The dims of the operands and of the output, and the clauses that both directions share."""
    inner, outer, taps, shifts, clauses = "_", "_", "_", "_", ""
    if groups == 1:
        inner = taps = "c" if offset_groups == 1 else "_"
        outer = "o"
    elif offset_groups in (1, groups):
        inner = outer = "(g _)"
        clauses = "; groups = size(g)"
        if offset_groups > 1:
            shifts = "(g _)"
            clauses += "; offset_groups = size(g)"
    operands = {
        "input": f"[b {inner} _ _]",
        "weight": f"[{outer} {taps} _ _]",
        "offset": f"[b {shifts} _ _]",
        "mask": f"[b {shifts} _ _]" if use_mask else "[b _]",
        "bias": f"[{outer}]",
    }
    # torchvision passes plain zeros for a bias or a mask that is left out.
    clauses += "; plain bias" if use_mask else "; plain bias, mask"
    return operands, f"[b {outer} _ _]", clauses


def _deform_rule(groups: int, offset_groups: int, use_mask: bool) -> str:
    operands, output, clauses = _deform_dims(groups, offset_groups, use_mask)
    listed = ", ".join(name + dims for name, dims in operands.items())
    return f"{listed} -> sum{output}; once bias{clauses}"


def _deform_backward_rule(groups: int, offset_groups: int, use_mask: bool) -> str:
    operands, output, clauses = _deform_dims(groups, offset_groups, use_mask)
    listed = ", ".join(name + dims for name, dims in operands.items())
    gradients = ", ".join(f"sum{dims}" for dims in operands.values())
    clauses += "; collective c" if groups == offset_groups == 1 else ""
    return f"grad{output}, {listed} -> {gradients}{clauses}"


def _deform_backward(shard: ShardContext, *args: Any) -> Any:
    """The bias's gradient is a sum over the batch but the same for all input channels."""
    *inputs, offset, mask, bias = _ops._deform_conv2d_backward(*args)
    use_mask = args[-1]
    mask = shard.all_reduce(mask, "c") if use_mask else mask
    return *inputs, shard.all_reduce(offset, "c"), mask, bias


register(_ops.deform_conv2d, _deform_rule)
register("torchvision::_deform_conv2d_backward", _deform_backward_rule, collective=_deform_backward)
