"""Under the real checker of spmd_types, results get their types from the rule."""

import contextlib

import pytest
import spmd_types as spmd
import torch
import torch.nn.functional as F
from spmd_types import I, P, R, S, V
from spmd_types.checker import typecheck
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import dtensor_rules as dr
from tests.distributed import support
from tests.distributed.parts import part
from tests.distributed.support import Kernel, assert_same, spread

pytestmark = pytest.mark.distributed(mesh_shape=(2,), mesh_dim_names=("tp",))
PRODUCT = "x[m k], w[k n] -> sum[m n], sum[m]; linear x"
randn = spmd.no_typecheck(support.randn)


@contextlib.contextmanager
def checking(mesh, local=False):
    with spmd.set_current_mesh(mesh), typecheck(local=local):
        yield


def typed(whole, mesh, kind, grad=False):
    with spmd.no_typecheck():
        half = whole.shape[getattr(kind, "dim", 0)] // 2
        own = part(whole, kind.dim, (half, half), mesh) if isinstance(kind, spmd.Shard) else whole
        own = own.to(mesh.device_type, copy=True).requires_grad_(grad)
    return spmd.assert_type(own, {"tp": kind})


def type_of(tensor, axis="tp"):
    for dim, entry in enumerate(spmd.get_partition_spec(tensor) or ()):
        if spmd.normalize_axis(axis) in (entry if isinstance(entry, tuple) else (entry,)):
            return S(dim)
    return spmd.get_axis_local_type(tensor, axis)


def product(x, w):
    return x @ w, (x @ w).sum(1)


def entry(kind, kernel=product, rule=PRODUCT):
    if kind == "wrap":
        return dr.wrap(kernel, rule)
    if kind == "op":
        op = Kernel("f(Tensor x, Tensor w) -> (Tensor, Tensor)", kernel, fake=False).op
        dr.register(op, rule)
        return op

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            return kernel(x, w)

    dr.register(Product, rule)
    return Product.apply


@pytest.mark.parametrize("kind", ["op", "wrap", "class"])
def test_results_get_the_types_of_the_plan(mesh, kind):
    function, x, w = entry(kind), randn(4, 6), randn(6, 8)
    for given, due in [
        ((S(0), R), (S(0), S(0))),
        ((S(1), S(0)), (P, P)),
        ((R, S(1)), (S(1), P)),
        ((P, R), (P, P)),
        ((R, R), (R, R)),
        ((I, I), (I, I)),
    ]:
        with checking(mesh):
            results = function(typed(x, mesh, given[0]), typed(w, mesh, given[1]))
            assert tuple(map(type_of, results)) == due
    with checking(mesh):
        result, _ = function(typed(x, mesh, S(1)), typed(w, mesh, S(0)))
        whole = spmd.all_reduce(result, mesh.get_group(), src=P, dst=I)
    torch.testing.assert_close(whole, (x @ w).to(whole))


@pytest.mark.parametrize("kind", ["op", "wrap", "class"])
@pytest.mark.parametrize(
    ("rule", "given", "why"),
    [
        (PRODUCT, (S(0), S(1)), "needs the step all_gather"),
        (PRODUCT, (S(1), R), "w needs the step slice"),
        (PRODUCT, (R, P), "w needs the step"),
        ("x[m k], w[k n] -> mean[m n], mean[m]", (S(1), S(0)), "is no sum"),
        ("x[m k], w[k n] -> sum[m n], sum[m]; halo m(1, 0)", (S(0), R), "needs the step halo"),
    ],
)
def test_a_split_that_needs_more_than_the_kernel_is_refused(mesh, kind, rule, given, why):
    function = entry(kind, rule=rule)
    with checking(mesh), pytest.raises(spmd.SpmdTypeError, match=f"{why}.*dtensor_rules.local"):
        function(typed(randn(40, 6), mesh, given[0]), typed(randn(6, 80), mesh, given[1]))


@pytest.mark.parametrize("local", [False, True])
def test_a_norm_never_sees_a_shard_of_its_rows_alone(mesh, local):
    x, weight = randn(4, 6), randn(6)
    due = F.rms_norm(x, (6,), weight, 1e-6)
    with checking(mesh, local):
        assert type_of(dr.ops.rms_norm(typed(x, mesh, S(0)), typed(weight, mesh, R))) == S(0)
        arguments = typed(x, mesh, S(1), grad=True), typed(weight, mesh, S(0), grad=True)
        with pytest.raises(dr.ShardingError, match=r"must communicate.*dtensor_rules.local"):
            dr.ops.rms_norm(*arguments)
        result = dr.local(dr.ops.rms_norm, mesh, {"tp": "h"})(*arguments)
        assert type_of(result) == S(1)
    torch.testing.assert_close(result, part(due, 1, (3, 3), mesh))


def test_an_offset_needs_local(mesh):
    def placed(x, start=0):
        return x + torch.arange(len(x), device=x.device) + start

    wrapped = dr.wrap(placed, "x[s] -> [s]; start += offset(s)")
    with checking(mesh):
        x = typed(randn(6), mesh, S(0))
        with pytest.raises(spmd.SpmdTypeError, match="each rank needs its own start"):
            wrapped(x)
        result = dr.local(wrapped, mesh, {"tp": "s"}, even=True)(x)
        assert type_of(result) == S(0)
    torch.testing.assert_close(result, part(placed(randn(6)), 0, (3, 3), mesh))


def test_an_invariant_weight_must_not_get_a_term(mesh):
    wrapped, x, w = entry("wrap"), randn(4, 6), randn(6, 8)
    with checking(mesh):
        rows = typed(x, mesh, S(0))
        with pytest.raises(spmd.SpmdTypeError, match=r"w is I on .*src=I, dst=R"):
            wrapped(rows, typed(w, mesh, I, grad=True))
        assert type_of(wrapped(rows, typed(w, mesh, I))[0]) == S(0)
        for summed, right, wrong in (([], R, I), (["tp"], I, R)):
            sharded = dr.local(wrapped, mesh, {"tp": "m"}, sum_gradients=summed)
            assert type_of(sharded(rows, typed(w, mesh, right, grad=True))[0]) == S(0)
            with pytest.raises(spmd.SpmdTypeError, match="by sum_gradients"):
                sharded(rows, typed(w, mesh, wrong, grad=True))
        inner = dr.local(wrapped, mesh, {"tp": "k"})
        assert type_of(inner(typed(x, mesh, S(1)), typed(w, mesh, S(0)))[0]) is I
        with pytest.raises(spmd.SpmdTypeError, match=r"x is S\(0\) on .*, but local takes it"):
            dr.local(wrapped, mesh, {"tp": "n"})(rows, typed(w, mesh, S(1)))


@pytest.mark.distributed(mesh_shape=(2, 2), mesh_dim_names=("dp", "tp"))
def test_the_axes_that_local_does_not_split_keep_their_types(mesh):
    x, w = torch.ones(2, 3, device=mesh.device_type), torch.ones(3, 8, device=mesh.device_type)
    sharded = dr.local(entry("wrap"), mesh["tp"], {"tp": "k"})
    with checking(mesh):
        spmd.assert_type(x, {"dp": S(0), "tp": S(1)})
        spmd.assert_type(w, {"dp": R, "tp": S(0)})
        assert [type_of(entry("wrap")(x, w)[0], axis) for axis in ("dp", "tp")] == [S(0), P]
        result, _ = sharded(x, w)
        assert [type_of(result, axis) for axis in ("dp", "tp")] == [S(0), I]
    assert result.eq(6).all()


def test_varying_tensors_modules_and_dtensors(mesh):
    module = dr.wrap(nn.Linear(6, 4, bias=False), "input[m k], weight[n k] -> sum[m n]")
    module.to(mesh.device_type, torch.float64)
    with checking(mesh, local=True):
        assert (
            type_of(entry("class")(typed(randn(4, 6), mesh, V), typed(randn(6, 2), mesh, R))[0])
            is V
        )
        with pytest.raises(spmd.SpmdTypeError, match="weight has no type on"):
            module(typed(randn(4, 6), mesh, S(0)))
        spmd.assert_type(module.weight, {"tp": S(0)})
        assert type_of(module(typed(randn(4, 6), mesh, R))) == S(1)
    x, w = spread(randn(4, 6), mesh, Shard(0)), spread(randn(6, 2), mesh, Replicate())
    with checking(mesh):
        results = entry("class")(x, w)
    assert_same(results, product(randn(4, 6), randn(6, 2)))


def test_the_checkers_own_propagation_is_refused_a_collective_too(mesh):
    """It is what types an op that gets a typed Scalar, and the ops of torch."""
    x = randn(4, 6)
    with checking(mesh):
        eps, weight = spmd.Scalar(1e-6, {"tp": R}), randn(6)
        assert type_of(dr.ops.rms_norm(typed(x, mesh, S(0)), typed(weight, mesh, R), eps)) == S(0)
        with pytest.raises(spmd.SpmdTypeError) as refusal:
            dr.ops.rms_norm(typed(x, mesh, S(1)), typed(weight, mesh, S(0)), eps)
    assert "dtensor_rules.local" in str(refusal.value.__cause__)
