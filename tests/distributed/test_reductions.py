"""Reductions over ranks at the ends of a dtype's range, and results that are finished at once."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import dtensor_rules as dr
from tests.distributed.support import FORMS, assert_same, collectives, in_form, randn, spread

pytestmark = pytest.mark.distributed(world_size=4)
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}
whole = dr.wrap(torch.clone, "_0[_] -> [_]")


def awkward(dtype):
    """A row for each rank. Each of the first four columns has its NaN on another."""
    x = randn(4, 12, dtype=dtype)
    info = torch.finfo(dtype)
    x[range(4), range(4)] = torch.tensor([torch.nan, -torch.nan] * 2, dtype=dtype)
    x[1, 4], x[2, 5], x[3, 6], x[0, 6] = torch.inf, -torch.inf, info.max, info.min
    x[:, 7] = -x[:, 7].abs()
    x[:, 8] = torch.tensor([0, info.tiny, -info.tiny, 0], dtype=dtype) / 2
    return x


@pytest.mark.parametrize("op", ["max", "min"])
def test_a_nan_on_any_rank_wins(mesh, op):
    reduce = getattr(torch, f"a{op}")

    def over_ranks(shard, x):
        return shard.all_reduce(reduce(x, 0), "m", op=op)

    functions = [
        dr.wrap(lambda x: reduce(x, 0), f"x[m n] -> {op}[n]"),
        dr.wrap(lambda x: reduce(x, 0), "x[m n] -> [n]; collective m", collective=over_ranks),
    ]
    for dtype in FLOATS:
        x = awkward(dtype)
        for function in functions:
            with collectives("all_reduce"), dr.strict():
                result = function(spread(x, mesh, Shard(0)))
            assert result.placements == (Replicate(),)
            assert_same(result, reduce(x, 0), **EXACT)
        terms = DTensor.from_local(x[mesh.get_local_rank()], mesh, [Partial(op)])
        assert_same(whole(terms), reduce(x, 0), **EXACT)
        scattered = dr.wrap(torch.add, "_0[n], _1[n] -> [n]")
        with collectives("reduce_scatter"):
            result = scattered(terms, spread(torch.zeros_like(x[0]), mesh, Shard(0)))
        assert_same(result, reduce(x, 0), **EXACT)


@pytest.mark.parametrize("form", FORMS[::2])
def test_a_nan_survives_two_mesh_dims(make_mesh, form):
    top = in_form(dr.wrap(lambda x: x.amax(), "x[...] -> max[]"), form)
    mesh, x = make_mesh((2, 2)), randn(4, 4)
    for corner in (x[-1, -1].item(), torch.nan):
        x[-1, -1] = corner
        assert_same(top(spread(x, mesh, Shard(0), Shard(1))), x.amax(), **EXACT)


def test_a_max_of_integers_waits(mesh):
    top = dr.wrap(lambda x: x.long().amax(0), "x[m n] -> max[n]")
    with collectives():
        result = top(spread(randn(8, 3) * 9, mesh, Shard(0)))
    assert result.placements == (Partial("max"),)
    assert_same(result, (randn(8, 3) * 9).long().amax(0))


@pytest.mark.parametrize("form", FORMS[::2])
def test_the_item_of_a_mean_is_the_mean(mesh, form):
    mean = dr.wrap(lambda x: x.square().mean(), "x[...] -> mean[]")
    x = randn(7, 3).requires_grad_()
    dx = spread(x, mesh, Shard(0), grad=True)
    assert [step.kind for step in dr.explain(mean, (dx,)).collectives] == ["all_reduce"]
    result = in_form(mean, form)(dx)
    assert result.item() == pytest.approx(x.square().mean().item())
    with collectives():
        result.backward()
    assert_same([dx.grad], torch.autograd.grad(x.square().mean(), x))


def test_a_mean_with_dims_waits(mesh):
    with collectives():
        result = dr.wrap(lambda x: x.mean(0), "x[m n] -> mean[n]")(
            spread(randn(7, 3), mesh, Shard(0))
        )
    assert_same(result, randn(7, 3).mean(0))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8, torch.int64], ids=str)
def test_an_average_of_equal_terms_is_that_term(mesh, dtype):
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        least = info.tiny * (info.eps if dtype == torch.float16 else 1)
        x = torch.tensor([info.max, info.min, 40000, least], dtype=dtype)
    else:
        x = torch.tensor([100, -100, min(torch.iinfo(dtype).max, 2**53 + 1)], dtype=dtype)
    assert_same(whole(DTensor.from_local(x, mesh, [Partial("avg")])), x, **EXACT)
