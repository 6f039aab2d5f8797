"""verify accepts every rule that the package registers."""

import importlib

import pytest
import torch

import dtensor_rules as dr
from tests.checking.ops import randn
from tests.op_table import OPS


def _reached(subject, args, kwargs=None):
    coverage = dr.verify(subject, args, kwargs, gradients=True)
    assert not [text for text in coverage.untested if "cannot run" in text]
    return {coverage.name, *coverage.backward_ops}


def _registered(namespace):
    return {name for name in dr.rules() if name.startswith(f"{namespace}::")}


def test_the_fused_ops():
    reached = set()
    for op in OPS:
        reached |= _reached(op.overload, op.typical.tensors(torch.bfloat16), op.typical.kwargs)
    assert reached == _registered("dtensor_rules")


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_the_other_rules_of_the_loss(reduction):
    args = randn(5, 7), torch.tensor([0, 6, -100, 3, 3])
    options = {"reduction": reduction, "label_smoothing": 0.1}
    assert "dtensor_rules::cross_entropy_backward" in _reached(
        "dtensor_rules::cross_entropy", args, options
    )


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
        ("roi_align", (*pooling, 2, True)),
        ("roi_pool", pooling),
        ("ps_roi_align", (*pooling, 2)),
        ("ps_roi_pool", pooling),
        ("deform_conv2d", _deform_sample(1, 1, True)),
        ("deform_conv2d", _deform_sample(2, 2, False)),
    ]
    reached = set().union(*(_reached(f"torchvision::{name}", args) for name, args in calls))
    assert reached == _registered("torchvision")
