"""torchvision's public functions on DTensors, against one process."""

import importlib.util

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from tests.distributed.support import Traffic, assert_same, randn, spread

pytestmark = [
    pytest.mark.distributed(world_size=4, mesh_shape=(2, 2)),
    pytest.mark.skipif(not importlib.util.find_spec("torchvision"), reason="needs torchvision"),
]
R = Replicate()


@pytest.fixture
def ops():
    import torchvision

    import dtensor_rules.contrib.torchvision  # noqa: F401

    return torchvision.ops


def boxes(count):
    corners = randn(count, 2).abs() * 2
    return torch.cat([corners, corners + 2 + randn(count, 2, seed=1).abs() * 2], 1)


def compare(function, mesh, tensors, placements):
    """Returns the collectives of both passes. Tensors other than boxes get gradients."""
    wholes = {
        name: t.to(mesh.device_type).requires_grad_(name != "boxes") for name, t in tensors.items()
    }
    shards = {
        name: spread(t, mesh, *placements.get(name, (R, R)), grad=t.requires_grad)
        for name, t in wholes.items()
    }
    expected = function(**wholes)
    seed = randn(*expected.shape, device=mesh.device_type)
    names = [name for name in wholes if name != "boxes"]
    with Traffic() as traffic:
        result = function(**shards)
        dseed = spread(seed, mesh, *[R if p.is_partial() else p for p in result.placements])
        found = torch.autograd.grad(result, [shards[name] for name in names], dseed)
    due = torch.autograd.grad(expected, [wholes[name] for name in names], seed)
    assert_same((result, found), (expected, due))
    return traffic.kinds


@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"])
def test_pooling_splits_boxes_and_channels_but_not_the_batch(ops, mesh, name):
    def pool(input, boxes):
        return getattr(ops, name)(input, boxes, output_size=(2, 3))

    images = torch.tensor([3, 0, 2, 1, 3, 0, 2])[:, None]
    tensors = {"input": randn(4, 24, 8, 8), "boxes": torch.cat([images, boxes(7)], 1)}
    assert not compare(pool, mesh, tensors, {"input": (R, Shard(1)), "boxes": (Shard(0), R)})
    assert not compare(pool, mesh, tensors, {"input": (Shard(1), Shard(1))})
    assert compare(pool, mesh, tensors, {"input": (Shard(0), R), "boxes": (Shard(0), R)})


@pytest.fixture
def deterministic_gpu(monkeypatch):
    """torchvision asks the input whether it is on a GPU. Inductor would take a minute."""
    monkeypatch.setattr(DTensor, "is_cuda", True, raising=False)
    torch.use_deterministic_algorithms(True)
    with torch.compiler.set_stance(force_backend="eager"):
        yield
    torch.use_deterministic_algorithms(False)


def test_deterministic_roi_align(ops, mesh, deterministic_gpu, monkeypatch):
    kernel = torch.ops.torchvision.roi_align

    def pool(input, boxes):
        if isinstance(input, DTensor):
            return ops.roi_align(input, boxes, (2, 3), sampling_ratio=2)
        return kernel(input, boxes, 1.0, 2, 3, 2, False)

    monkeypatch.setattr(torch.ops.torchvision, "roi_align", None)  # the Python path must do it all
    images = torch.tensor([3, 0, 2, 1, 3, 0, 2])[:, None]
    tensors = {"input": randn(4, 12, 11, 13), "boxes": torch.cat([images, boxes(7)], 1)}
    assert not compare(pool, mesh, tensors, {"input": (R, Shard(1)), "boxes": (Shard(0), R)})
    assert compare(pool, mesh, tensors, {"input": (R, Shard(0)), "boxes": (Shard(0), R)})


@pytest.mark.parametrize("fmt", ["cxcywhr", "xywhr", "xyxyxyxy"])
def test_iou_of_rotated_boxes(ops, mesh, fmt):
    first, second = (
        ops.box_convert(torch.cat([boxes(n), randn(n, 1) * 40], 1).float(), "cxcywhr", fmt)
        for n in (7, 5)
    )
    with Traffic() as traffic:
        iou = ops.box_iou(spread(first, mesh, Shard(0), R), spread(second, mesh, R, Shard(0)), fmt)
    assert not traffic.kinds
    assert iou.placements == (Shard(0), Shard(1))
    assert_same(iou, ops.box_iou(first, second, fmt))


@pytest.mark.parametrize(
    ("groups", "offset_groups", "split", "moves"),
    [
        (1, 1, {"weight": 0, "bias": 0}, []),
        (1, 1, {"input": 1, "weight": 1}, ["all_reduce"]),
        (2, 1, {"input": 1, "weight": 0}, []),
        (2, 2, {"input": 1, "weight": 0, "offset": 1, "mask": 1}, []),
        (1, 2, {"weight": 0}, []),
        (2, 4, {"weight": 0}, ["all_gather"] * 2),
    ],
    ids=str,
)
@pytest.mark.parametrize("optional", [False, True])
def test_deform_conv2d(ops, mesh, groups, offset_groups, split, moves, optional):
    tensors = {
        "input": randn(3, 4, 5, 5),
        "offset": randn(3, offset_groups * 18, 3, 3),
        "weight": randn(6, 4 // groups, 3, 3),
    }
    if optional:
        tensors |= {"bias": randn(6), "mask": randn(3, offset_groups * 9, 3, 3)}
    placements = {
        name: (
            R if name in ("weight", "bias") else Shard(0),
            Shard(split[name]) if name in split else R,
        )
        for name in tensors
    }
    found = compare(ops.deform_conv2d, mesh, tensors, placements)
    assert found == moves * (2 if optional and moves == ["all_reduce"] else 1)


def test_nms(ops, mesh):
    dets, scores = boxes(21), randn(21)
    kept = ops.nms(spread(dets, mesh, Shard(0), R), spread(scores, mesh, R, Shard(0)), 0.3)
    assert 1 < len(kept) < 21
    assert_same(kept, ops.nms(dets, scores, 0.3))
