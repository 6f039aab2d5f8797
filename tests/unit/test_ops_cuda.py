"""What only a GPU can show. `make gpu-check` runs this."""

import subprocess
import sys

import pytest
import torch

from tests.op_table import DEVICES, OPS, assert_matches_float64, differentiate, upstream

pytestmark = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
every_op = pytest.mark.parametrize("op", OPS, ids=str)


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


@every_op
def test_cuda_graph_capture(op):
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

    assert_matches_float64(op, op.typical.tensors(device="cuda"), {}, run=replayed)


@every_op
def test_cuda_device_that_is_not_current(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_matches_float64(op, op.typical.tensors(device="cuda:1"), {})


def test_target_out_of_range_fails_a_device_assertion():
    script = (
        "import torch, dtensor_rules as dr; torch.set_default_device('cuda');"
        "dr.ops.cross_entropy(torch.randn(1, 4), torch.tensor([4])).item()"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode != 0
    assert "neither a class nor ignore_index" in run.stdout + run.stderr
