"""Uneven, empty, strided and nested shards, and the rules whose obvious form is wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import dtensor_rules as dr
from tests.distributed.support import (
    Kernel,
    assert_same,
    collectives,
    in_form,
    randn,
    spread,
    strided,
)

pytestmark = pytest.mark.distributed(world_size=4)
R = Replicate()


MUL = ("mul(Tensor a, Tensor b) -> Tensor", torch.mul, "a[...], b[...] -> [...]")
LINEAR = (
    "linear(Tensor x, Tensor w, Tensor bias) -> Tensor",
    lambda x, w, bias: (x[..., None, :] * w).sum(-1) + bias,
    "x[... k], w[n k], bias[n] -> sum[... n]; linear x, w; once bias",
)


@pytest.mark.distributed(world_size=4, mesh_shape=(2, 2))
def test_strided_shards_that_agree_stay(check, mesh):
    nested = strided(0, 2), Shard(0)
    result, seen = check(*MUL, mesh, (randn(8, 3), *nested), (randn(8, 3, seed=1), *nested))
    assert (result.placements, seen) == (nested, [(2, 3), (2, 3)])
    result, _ = check(*MUL, mesh, (randn(8, 3), *nested), (randn(8, 1), R, Shard(0)))
    assert result.placements == nested


@pytest.mark.distributed(world_size=4, mesh_shape=(2, 2))
def test_shards_in_another_order_move(check, mesh):
    a, b = (randn(8, 30), strided(0, 2), Shard(0)), (randn(8, 1), Shard(0), Shard(0))
    result, _ = check(*MUL, mesh, a, b, moves=["all_gather", "all_gather"])
    assert result.placements == a[1:]


@pytest.mark.distributed(world_size=4, mesh_shape=(2, 2), mesh_dim_names=("dp", "tp"))
@pytest.mark.parametrize("rows", [8, 12])
def test_parameters_of_fsdp_with_tensor_parallelism(mesh, rows):
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, rows, bias=False, device=mesh.device_type)
    weight = layer.weight.detach().clone()
    fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
    op = Kernel("scan(Tensor x) -> Tensor", lambda x: x.cumsum(1)).op
    with torch.no_grad():
        dr.register(op, "x[m _] -> [m _]")
        with collectives():
            result = op(layer.weight)
        assert result.placements == layer.weight.placements
        assert_same(result, weight.cumsum(1), gather=False)
        dr.register(op, "x[_ _] -> [_ _]")
        assert_same(op(layer.weight), weight.cumsum(1))


@pytest.mark.parametrize(("rows", "moves"), [(8, []), (10, ["all_gather"])])
def test_a_result_with_twice_the_rows(check, mesh, rows, moves):
    twice = ("twice(Tensor x) -> Tensor", lambda x: x.repeat_interleave(2, 0))
    check(*twice, "x[m _] -> [(m 2) _]", mesh, (randn(rows, 3), Shard(0)), moves=moves)


def test_no_kernel_sees_an_empty_shard(check, mesh):
    top = ("top(Tensor x) -> Tensor", lambda x: x - x.amax(1, keepdim=True), "x[m _] -> [m _]")
    _, seen = check(*top, mesh, (randn(5, 3), Shard(0)), moves=["all_gather"])
    assert seen == [(5, 3)]
    check(*top, mesh, (randn(0, 3), Shard(0)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
@pytest.mark.parametrize("x_placement", [Shard(1), Partial()], ids=str)
def test_a_bias_is_added_once_and_keeps_its_dtype(check, mesh, dtype, x_placement):
    x, w, bias = ((randn(*shape) * 5).to(dtype) for shape in ((3, 8), (5, 8), (5,)))
    w_placement = R if x_placement == Partial() else Shard(1)
    result, _ = check(*LINEAR, mesh, (x, x_placement), (w, w_placement), (bias, R))
    assert (result.placements, result.dtype) == ((Partial(),), dtype)


def test_only_one_operand_of_a_product_stays_partial(check, mesh):
    arguments = (randn(30, 8), Partial()), (randn(5, 8), Partial()), (randn(5), R)
    check(*LINEAR, mesh, *arguments, moves=["all_reduce"])


@pytest.mark.distributed(world_size=4, mesh_shape=(2, 2))
@pytest.mark.parametrize("batch", [(Shard(0), R), (R, Shard(0)), (Shard(0), Shard(1))], ids=str)
def test_a_replicated_weight_under_a_split_batch(check, mesh, batch):
    check(*LINEAR, mesh, (randn(5, 3, 8), *batch), (randn(6, 8), R, R), (randn(6), R, R))


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=str)
def test_a_mean_weighs_uneven_shards(check, make_mesh, shape):
    mean = ("mean(Tensor x) -> Tensor", lambda x: x.square().mean(), "x[m n] -> mean[]")
    x, moves = (randn(7, 3), *map(Shard, range(len(shape)))), ["all_reduce"] * len(shape)
    result, _ = check(*mean, make_mesh(shape), x, moves=moves)
    assert result.item() == pytest.approx(x[0].square().mean().item())


def test_a_mean_that_ignores_some_targets(check, mesh):
    def loss(logits, target):
        return F.cross_entropy(logits, target, ignore_index=0)

    def over_ranks(shard, logits, target):
        total = F.cross_entropy(logits, target, ignore_index=0, reduction="sum")
        total, count = shard.all_reduce(torch.stack([total, (target != 0).sum()]), "m")
        return total / count

    schema, rule = "loss(Tensor logits, Tensor target) -> Tensor", "logits[m _], target[m] -> []"
    arguments = (randn(7, 5), Shard(0)), (torch.tensor([0, 0, 1, 0, 4, 2, 3]), Shard(0))
    rule += "; collective m"
    check(schema, loss, rule, mesh, *arguments, moves=["all_reduce"], collective=over_ranks)


def test_a_max_is_split_only_without_gradients(mesh):
    top = dr.wrap(lambda x: x.amax(0), "x[m n] -> max[n]")
    x = randn(8, 3).requires_grad_()
    with collectives("all_reduce"):
        result = top(spread(x, mesh, Shard(0)))
    assert result.placements == (R,)
    assert_same(result, x.amax(0))
    dx = spread(x, mesh, Shard(0), grad=True)
    top(dx).sum().backward()
    assert_same([dx.grad], torch.autograd.grad(x.amax(0).sum(), x))


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


@pytest.mark.parametrize(
    ("width", "placement", "moves"),
    [(8, strided(1, 2), []), (8, Shard(1), ["all_gather"]), (6, Shard(1), ["all_gather"])],
    ids=str,
)
def test_packed_halves(check, mesh, width, placement, moves):
    packed = ("swiglu(Tensor x) -> Tensor", swiglu, "x[_ (2 f)] -> [_ f]")
    check(*packed, mesh, (randn(3, width), placement), moves=moves)


@pytest.mark.distributed(world_size=4, mesh_shape=(2, 2))
def test_packed_halves_of_odd_width(check, mesh):
    packed = ("swiglu(Tensor x) -> Tensor", swiglu, "x[_ (2 f)] -> [_ f]")
    check(*packed, mesh, (randn(3, 6), R, Shard(1)), moves=["all_gather"])
    check(*packed, mesh, (randn(3, 6), R, strided(1, 2)))


def test_a_global_size_becomes_the_local_one(check, mesh):
    norm = ("norm(Tensor x, int groups) -> Tensor", F.group_norm)
    rule = "x[b (g _) _] -> [b (g _) _]; groups = size(g)"
    assert check(*norm, rule, mesh, (randn(2, 24, 3), Shard(1)), 8)[1] == [(2, 6, 3), 2]
    _, seen = check(*norm, rule, mesh, (randn(2, 24, 3), Shard(1)), 6, moves=["all_gather"])
    assert seen == [(2, 24, 3), 6]


@pytest.mark.parametrize(
    ("shape", "length", "moves", "local"),
    [((4,), 32, [], 8), ((4,), 24, ["all_gather"], 24), ((2, 2), 8, ["all_gather"], 4)],
    ids=str,
)
def test_a_block_is_never_cut(check, make_mesh, shape, length, moves, local):
    def scales(x):
        return x.view(-1, 4).abs().amax(1)

    blocks = ("scales(Tensor x) -> Tensor", scales, "x[(n 4)] -> [n]")
    x = randn(length), *[Shard(0)] * len(shape)
    assert check(*blocks, make_mesh(shape), x, moves=moves)[1] == [(local,)]


@pytest.mark.parametrize(("queries", "keys", "moves"), [(8, 4, 0), (8, 2, 3), (20, 10, 3)])
def test_queries_stay_with_their_keys(check, mesh, queries, keys, moves):
    def attend(q, k, v):
        heads_first = (t.transpose(1, 2) for t in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first, enable_gqa=True).transpose(1, 2)

    schema = "attend(Tensor q, Tensor k, Tensor v) -> Tensor"
    rule = "q[b _ (h _) _], k[b _ h _], v[b _ h _] -> [b _ (h _) _]"
    qkv = [(randn(1, 3, h, 2, seed=i), Shard(2)) for i, h in enumerate((queries, keys, keys))]
    check(schema, attend, rule, mesh, *qkv, moves=["all_gather"] * moves)


def test_broadcasting_aligns_from_the_right(check, mesh):
    assert check(*MUL, mesh, (randn(4, 4), Shard(0)), (randn(4), R))[1] == [(1, 4), (4,)]
    assert check(*MUL, mesh, (randn(4, 4), Shard(1)), (randn(4), Shard(0)))[1] == [(4, 1), (1,)]
    assert check(*MUL, mesh, (randn(4, 4), Shard(0)), (randn(1, 4), R))[1] == [(1, 4), (1, 4)]


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=str)
def test_ids_are_relative_to_the_global_table(check, make_mesh, shape):
    def lookup(table, ids, first):
        own = (ids >= first) & (ids < first + len(table))
        return table[(ids - first) * own] * own[:, None]

    schema = "lookup(Tensor table, Tensor ids, int first) -> Tensor"
    rule = "table[v d], ids[n] -> sum[n d]; first += offset(v)"
    table = randn(10, 3), *[Shard(0)] * len(shape)
    ids = torch.tensor([11, 2, 5, 7, 7, 8]), *[R] * len(shape)
    check(schema, lookup, rule, make_mesh(shape), table, ids, 2)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("with_collective", [False, True])
def test_a_mutated_statistic_is_the_global_one(mesh, wrapped, with_collective):
    def cast(x, amax):
        amax.copy_(torch.maximum(amax, x.abs().max()))
        return x.round()

    def over_ranks(shard, x, amax):
        result = cast(x, amax)
        amax.copy_(shard.all_reduce(amax, "m", op="max"))
        return result

    rule = "x[m _], amax[] -> [m _]" + "; collective m" * with_collective
    collective = over_ranks if with_collective else None
    op = Kernel("cast(Tensor x, Tensor(a!) amax) -> Tensor", cast).op
    dr.register(op, rule, collective=collective)
    op = dr.wrap(cast, rule, collective=collective, mutates="amax") if wrapped else op
    x = randn(8, 3)
    for _ in range(2):
        dx, amax = spread(x, mesh, Shard(0)), spread(x[0, 0] * 0, mesh, R)
        with collectives("all_reduce" if with_collective else "all_gather"):
            result = op(dx, amax)
        assert_same((result, amax), (x.round(), x.abs().max()))


@pytest.mark.distributed(world_size=4, mesh_shape=(2, 2))
def test_a_collective_function_reaches_ranks_in_order(check, mesh):
    def scan(shard, x):
        totals = shard.all_gather(x.sum(), "m")
        offsets = shard.all_gather(x.new_tensor(shard.offset("m")), "m")
        assert (shard.size("m"), offsets.tolist()) == (7, [0, 2, 4, 6])
        return x.cumsum(0) + (totals * (offsets < shard.offset("m"))).sum()

    cumsum = ("scan(Tensor x) -> Tensor", lambda x: x.cumsum(0), "x[m] -> [m]; collective m")
    x = randn(7), Shard(0), Shard(0)
    check(*cumsum, mesh, x, moves=["all_gather"] * 4, collective=scan)


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64],
    ids=str,
)
def test_tensors_of_any_dtype_move(mesh, dtype):
    flip = dr.wrap(lambda x: x.to(torch.complex64).flip(0), "x[_ n] -> [_ n]")
    x = (randn(7, 4) * 2).round().to(dtype)
    assert_same(flip(spread(x, mesh, Shard(0))), x.to(torch.complex64).flip(0))


def test_results_keep_the_order_of_their_strides(mesh):
    transposed = dr.wrap(lambda x: (x * 2).t(), "x[m n] -> [n m]")
    x = randn(8, 3)
    result = transposed(spread(x, mesh, Shard(0)))
    assert result.stride() == x.t().stride()
    assert_same(result.contiguous(), (x * 2).t())


def test_a_shard_of_the_wrong_size_is_refused(mesh):
    local = torch.ones(3, device=mesh.device_type)
    x = DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size([8]), stride=(1,))
    with (
        collectives(),
        pytest.raises(dr.ShardingError, match=r"should be \(2,\), but it is \(3,\)"),
    ):
        dr.wrap(lambda x: x.flip(0), "x[_] -> [_]")(x)


def test_the_strategy_agrees_with_the_plan(mesh):
    kernel = Kernel(*LINEAR[:2])
    dr.register(kernel.op, LINEAR[2])
    x, w, bias = randn(4, 8), randn(12, 8), randn(12)
    for placements in [(Shard(0), R, R), (R, Shard(0), Shard(0)), (Shard(1), Shard(1), Partial())]:
        tensors = [spread(t, mesh, p) for t, p in zip((x, w, bias), placements, strict=True)]
        with collectives():
            result = DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding_non_cached(
                DTensor._op_dispatcher.unwrap_to_op_info(kernel.op, tuple(tensors), {}).schema
            )
        assert not result.needs_redistribute
        assert result.output_spec.placements == kernel.op(*tensors).placements


@pytest.mark.distributed(mesh_shape=(2, 2))
@pytest.mark.parametrize("form", ["eager", "fullgraph"])
@pytest.mark.parametrize("placements", [(Shard(1), Shard(1)), (Shard(1), Shard(0))])
def test_torch_gathers_a_merged_dim_that_two_mesh_dims_split(mesh, placements, form):
    flatten = dr.wrap(lambda x: x.reshape(-1), "x[n k] -> [(n k)]")
    with collectives():
        flatten(spread(randn(4, 8), mesh, *placements))
    result = in_form(lambda x: flatten(x), form)(spread(randn(4, 8), mesh, *placements))
    assert_same(result, randn(4, 8).view(-1))
