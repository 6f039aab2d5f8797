"""What only a GPU can show. `make gpu-check` runs this."""

import subprocess
import sys

import pytest
import torch

from tests.op_comparison import assert_matches_float64, differentiate, upstream
from tests.op_table import BY_NAME, DEVICES, OPS, Sample, Target

pytestmark = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
every_op = pytest.mark.parametrize("op", OPS, ids=str)


# Rows that need more shared memory than a block gets without asking, and more than any GPU has.
LONG_CALLS = [
    pytest.param(BY_NAME[name], Sample((9, width), *others), id=f"{name}-{width}")
    for width in (20001, 140001)
    for name, others in {
        "softmax": [],
        "log_softmax": [],
        "rms_norm": [(width,)],
        "add_rms_norm": [(9, width), (width,)],
        "cross_entropy": [Target((9,), width)],
    }.items()
]
every_call = pytest.mark.parametrize(
    ("op", "sample"), [*(pytest.param(op, op.typical, id=op.name) for op in OPS), *LONG_CALLS]
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("op", "sample"), LONG_CALLS)
def test_cuda_long_rows_are_right_and_repeatable(op, sample, dtype):
    tensors = sample.tensors(dtype, "cuda")
    assert_matches_float64(op, tensors, {})
    first, second = (differentiate(op.function, tensors, {}, upstream) for _ in range(2))
    assert all(map(torch.equal, first, second))


@every_op
def test_cuda_side_stream(op):
    """A kernel on the default stream would read the inputs before the side stream wrote them."""

    def late(function, tensors, kwargs, grad):
        differentiate(function, tensors, kwargs, grad)
        copies = [torch.zeros_like(t) for t in tensors]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            results = differentiate(function, [*map(torch.Tensor.copy_, copies, tensors)], {}, grad)
        torch.cuda.synchronize()
        return results

    assert_matches_float64(op, op.typical.tensors(device="cuda"), {}, run=late)


@every_call
def test_cuda_graph_capture(op, sample):
    def replayed(function, tensors, kwargs, _grad):
        static = [torch.zeros_like(t) for t in tensors]
        # The upstream gradients come from the host, which capture forbids.
        ready = {}

        def grad(result):
            if result.shape not in ready:
                ready[result.shape] = upstream(result)
            return ready[result.shape]

        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            differentiate(function, static, kwargs, grad)
        with torch.cuda.graph(graph, stream=stream):
            results = differentiate(function, static, kwargs, grad)
        for buffer, tensor in zip(static, tensors, strict=True):
            buffer.copy_(tensor)
        graph.replay()
        return results

    assert_matches_float64(op, sample.tensors(device="cuda"), {}, run=replayed)


@every_call
def test_cuda_device_that_is_not_current(op, sample):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_matches_float64(op, sample.tensors(device="cuda:1"), {})


def test_target_out_of_range_fails_a_device_assertion():
    script = (
        "import torch, dtensor_rules as dr; torch.set_default_device('cuda');"
        "dr.ops.cross_entropy(torch.randn(1, 4), torch.tensor([4])).item()"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode != 0
    assert "neither a class nor ignore_index" in run.stdout + run.stderr
