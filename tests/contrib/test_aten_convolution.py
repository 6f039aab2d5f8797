"""contrib.aten.convolution against one process."""

import pytest
import torch
import torch.nn.functional as F

import dtensor_rules as dr
from tests.contrib.aten_support import PACKAGE, S0, S1, S2, R, aten, compare, imported, on_two_ranks
from tests.distributed.support import (
    assert_same,
    randn,
    spread,
)

IMAGES = randn(5, 4, 6, 6)


class TestConvolution:
    @pytest.fixture(scope="class", autouse=True)
    def rules(self):
        with imported(f"{PACKAGE}.convolution"):
            yield

    @pytest.mark.parametrize(
        "transposed, groups, bias", [(False, 1, False), (True, 1, True), (True, 2, True)]
    )
    def test_every_split_and_its_gradients(self, transposed, groups, bias):
        weight = randn(4, 6 // groups, 3) if transposed else randn(6, 4 // groups, 3)
        tensors = randn(3, 4, 7), weight, randn(6) if bias else None
        settings = [2], [1], [1], transposed, [0], groups
        dr.verify(aten.convolution.default, (*tensors, *settings), gradients=True)

    @on_two_ranks
    @pytest.mark.parametrize("form", ["eager", "fullgraph"])
    @pytest.mark.parametrize("groups", [1, 2])
    def test_split_channels_send_nothing_in_forward(self, mesh, form, groups):
        def conv(x, weight, bias):
            return F.conv2d(x, weight, bias, padding=1, groups=groups)

        placed = [(IMAGES, S1 if groups > 1 else R), (randn(6, 4 // groups, 3, 3), S0)]
        assert compare(mesh, conv, [*placed, (randn(6), S0)], form=form).placements == (S1,)

    @on_two_ranks
    def test_a_split_image_is_moved(self, mesh):
        placed = [(IMAGES, S2), (randn(6, 4, 3, 3), R)]
        with torch.no_grad():
            found = F.conv2d(*(spread(it, mesh, at) for it, at in placed), padding=1)
        assert_same(found, F.conv2d(*(it for it, _ in placed), padding=1))
