"""verify accepts every rule that the package registers."""

import importlib

import pytest
import torch

import dtensor_rules as dr
from tests.checking.ops import randn
from tests.op_table import OPS, Sample


def _reached(subject, args, kwargs=None):
    differentiable = subject not in ("torchvision::nms", "torchvision::box_iou_rotated")
    coverage = dr.verify(subject, args, kwargs, gradients=differentiable)
    assert bool(coverage.gradients) == differentiable
    assert any(any(trial.choices) for trial in coverage.trials) == (subject != "torchvision::nms")
    return {coverage.name, *coverage.backward_ops}


def _registered(namespace):
    return {name for name in dr.rules() if name.startswith(f"{namespace}::")}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_fused_ops(dtype):
    reached = set()
    for op in OPS:
        reached |= _reached(op.overload, op.typical.tensors(dtype), op.typical.kwargs)
    # In float32, one process has this op's gradients from forward.
    spared = {"dtensor_rules::linear_cross_entropy_backward"} if dtype == torch.float32 else set()
    assert reached == _registered("dtensor_rules") - spared


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_the_other_rules_of_the_losses(name, reduction):
    operands = [randn(5, 7)] if name == "cross_entropy" else [randn(5, 3), randn(7, 3)]
    args = *operands, torch.tensor([0, 6, -100, 3, 3])
    options = {"reduction": reduction, "label_smoothing": 0.1}
    assert f"dtensor_rules::{name}_forward" in _reached(f"dtensor_rules::{name}", args, options)


@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_token_log_probs"])
def test_a_bias(name):
    args = randn(5, 3), randn(7, 3), torch.tensor([0, 6, -100, 3, 3]), randn(7)
    reached = _reached(f"dtensor_rules::{name}", args, {"softcap": 2.5})
    assert f"dtensor_rules::{name}_forward" in reached


@pytest.mark.parametrize(
    ("name", "sample"),
    [
        ("softmax", Sample((5, 6), dim=0, half_to_float=True)),
        ("rms_norm", Sample((5, 6), None)),
        ("add_rms_norm", Sample((5, 6), (5, 6), None)),
        ("rope", Sample((5, 6), (5, 6), (5, 6), interleaved=True)),
    ],
)
def test_other_arguments(name, sample):
    args = sample.tensors(torch.float16)
    assert len(_reached(f"dtensor_rules::{name}", args, sample.kwargs)) == 2


def _deform_sample(groups, offset_groups, use_mask):
    mask = randn(2, offset_groups * 4, 2, 2) if use_mask else torch.zeros(2, 1, dtype=torch.float64)
    tensors = randn(2, 4, 3, 3), randn(2, 4 // groups, 2, 2), randn(2, offset_groups * 8, 2, 2)
    return *tensors, mask, randn(2), 1, 1, 0, 0, 1, 1, groups, offset_groups, use_mask


def test_torchvision():
    pytest.importorskip("torchvision")
    importlib.import_module("dtensor_rules.contrib.torchvision")
    rois = torch.tensor([[1, 0.5, 0, 3, 4], [0, 1, 1.5, 4, 3], [1, 0, 2, 2.5, 4]]).double()
    pooling = randn(2, 12, 5, 5), rois, 1.0, 2, 2
    calls = [
        ("nms", (rois[:, 1:], randn(3), 0.3)),
        ("box_iou_rotated", ((rois + 1).float(), (rois[:2] + 1.5).float())),
        ("roi_align", (*pooling, 2, True)),
        ("roi_pool", pooling),
        ("ps_roi_align", (*pooling, 2)),
        ("ps_roi_pool", pooling),
        ("deform_conv2d", _deform_sample(1, 1, True)),
        ("deform_conv2d", _deform_sample(2, 2, False)),
    ]
    reached = set().union(*(_reached(f"torchvision::{name}", args) for name, args in calls))
    assert reached == _registered("torchvision")
