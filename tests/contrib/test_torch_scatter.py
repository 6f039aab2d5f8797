"""torch_scatter's ops on DTensors against one process. Run by `make test-torch-scatter`."""

import importlib

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import dtensor_rules as dr

torch_scatter = pytest.importorskip("torch_scatter", reason="needs torch_scatter")
importlib.import_module("dtensor_rules.contrib.torch_scatter")
ops = torch.ops.torch_scatter
# The indices lie on the CPU, and torch_scatter may be built without its CUDA kernels.
on_two_ranks = pytest.mark.distributed(world_size=2, backend="gloo")

INDEX = torch.tensor([0, 0, 1, 3, 3, 3])
POINTERS = torch.tensor([0, 2, 3, 3, 6])
REDUCTIONS = ["sum", "mean", "min", "max"]
CALLS = {
    **{f"scatter_{name}": (6, INDEX.flip(0), 0, None, None) for name in [*REDUCTIONS, "mul"]},
    **{f"segment_{name}_coo": (6, INDEX, None, None) for name in REDUCTIONS},
    **{f"segment_{name}_csr": (6, POINTERS, None) for name in REDUCTIONS},
    "gather_coo": (4, INDEX, None),
    "gather_csr": (4, POINTERS, None),
}


def source(*shape):
    torch.manual_seed(0)
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def check(mesh, function, whole, placement, *rest, sharded_rest=None, run=None):
    """Returns the number of collectives in forward."""
    sharded = distribute_tensor(whole.detach(), mesh, [placement]).requires_grad_()
    with CommDebugMode() as collectives:
        results = listed((run or function)(sharded, *(sharded_rest or rest)))
    expected = listed(function(whole, *rest))
    assert_close([result.full_tensor() for result in results], expected)
    results[0].sin().sum().backward()
    expected[0].sin().sum().backward()
    assert_close(sharded.grad.full_tensor(), whole.grad)
    return collectives.get_total_counts()


@on_two_ranks
@pytest.mark.parametrize("name", CALLS)
def test_each_op(mesh, name):
    rows, *rest = CALLS[name]
    assert check(mesh, getattr(ops, name), source(rows, 5), Shard(1), *rest) == 0
    assert check(mesh, getattr(ops, name), source(rows, 5), Shard(0), *rest) == 1


@on_two_ranks
@pytest.mark.parametrize("dim_size", [None, 5])
def test_a_sharded_index(mesh, dim_size):
    index = torch.tensor([[0, 1, 0], [3, 3, 0]])  # the ranks' largest indices differ
    sharded = distribute_tensor(index, mesh, [Shard(0)])
    rest = -1, None, dim_size
    arguments = torch_scatter.scatter_max, source(2, 3), Shard(0), index, *rest
    count = check(mesh, *arguments, sharded_rest=(sharded, *rest))
    assert (count == 0) == (dim_size is not None)


@on_two_ranks
def test_out(mesh):
    whole, out = source(6, 4).detach(), torch.ones(4, 4, dtype=torch.float64)
    sharded = distribute_tensor(whole, mesh, [Shard(1)])
    sharded_out = distribute_tensor(out.clone(), mesh, [Shard(0)])
    torch_scatter.segment_sum_coo(sharded, INDEX, out=sharded_out)
    assert_close(sharded_out.full_tensor(), out.index_add(0, INDEX, whole))


@on_two_ranks
def test_compiled_with_dtensors(mesh):
    function = torch_scatter.segment_sum_csr
    run = torch.compile(function, backend="aot_eager", fullgraph=True)
    pointers = distribute_tensor(POINTERS, mesh, [Replicate()])
    sharded = distribute_tensor(source(6, 4).detach(), mesh, [Shard(1)]).requires_grad_()
    run(sharded, pointers).square().sum().backward()
    whole = source(6, 4)
    function(whole, POINTERS).square().sum().backward()
    assert_close(sharded.grad.full_tensor(), whole.grad)


@pytest.mark.parametrize("dim_size", [None, 5])
def test_compiled(dim_size):
    def loss(src):
        return torch_scatter.scatter_max(src, INDEX, 0, dim_size=dim_size)[0].square().sum()

    src = source(6, 3)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_close(torch.autograd.grad(compiled(src), src), torch.autograd.grad(loss(src), src))


@pytest.mark.parametrize("name", CALLS)
def test_the_doctor_is_content(name):
    rows, *rest = CALLS[name]
    assert dr.diagnose(getattr(ops, name), (source(rows, 5), *rest)) == []
