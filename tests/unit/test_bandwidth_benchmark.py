"""What the GPU benchmark does with peers that fail, on the CPU."""

import pytest
import torch

from benchmarks.bandwidth import measure_row
from benchmarks.harness import Settings
from tests.op_table import BY_NAME

OP = BY_NAME["softmax"]


def row_beside(**peers):
    functions = {"ours": OP.function, **peers}
    tensors = [torch.randn(4, 9)]
    return measure_row(
        Settings("cpu", quick=True), "", OP, functions, tensors, both=True, traffic=5
    )


def out_of_memory(_x):
    raise torch.OutOfMemoryError


def test_a_peer_that_fails_or_differs_gets_a_note_and_no_figure():
    row = row_beside(eager=out_of_memory, right=OP.reference, wrong=torch.exp)
    assert list(row.figures) == ["ours", "right"]
    assert all(it in row.note for it in ("copy bandwidth", "eager failed", "wrong failed"))


def test_differing_from_eager_is_an_error():
    with pytest.raises(AssertionError, match="results differ"):
        row_beside(eager=torch.exp)
