"""`like`, `whole`, `random`, `const`, `scratch`, and sizes and offsets in lists."""

import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor._utils import ExplicitRedistributionContext
from torch.utils.checkpoint import checkpoint

import dtensor_rules as dr
from tests.distributed.support import (
    Kernel,
    assert_same,
    assert_same_on_all_ranks,
    collectives,
    randn,
    spread,
    strided,
)

pytestmark = pytest.mark.distributed(world_size=4)
R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)
MLP = "x[... _], gate[f _], up[f _], down[_ f] -> sum[... _]; keep gate, up, down; like x"


def mlp(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("tokens", [8, 7, 2])
def test_like_makes_an_mlp_sequence_parallel(mesh, tokens):
    shapes = (2, tokens, 6), (8, 6), (8, 6), (6, 8)
    wholes = [randn(*shape, seed=i).requires_grad_() for i, shape in enumerate(shapes)]
    shards = [spread(t, mesh, p, grad=True) for t, p in zip(wholes, (S1, S0, S0, S1), strict=True)]
    wrapped, seed = dr.wrap(mlp, MLP), randn(2, tokens, 6, seed=9)
    steps = dr.explain(wrapped, shards).collectives
    assert [(s.tensor, s.kind) for s in steps] == [
        ("x", "all_gather"),
        ("result 0", "reduce_scatter"),
    ]
    assert steps[0].bytes == steps[1].bytes
    for _ in range(2):
        with collectives(*["all_gather", "reduce_scatter"] * 2):
            result = wrapped(*shards)
            found = torch.autograd.grad(result, shards, spread(seed, mesh, S1))
        assert [t.placements for t in (result, *found)] == [
            t.placements for t in (shards[0], *shards)
        ]
        expected = mlp(*wholes)
        assert_same((result, found), (expected, torch.autograd.grad(expected, wholes, seed)))
    assert wrapped(spread(wholes[0], mesh, R), *shards[1:]).placements == (Partial(),)


@pytest.mark.parametrize("registered", [False, True])
def test_whole_and_like_trade_the_sequence_for_heads_and_back(mesh, registered):
    def attend(q, k, v):
        heads = (t.transpose(1, 2) for t in (q, k, v))
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).contiguous()

    rule = "q[b s h _], k[b s h _], v[b s h _] -> [b s h _]; whole s; like q"
    op = Kernel("attend(Tensor q, Tensor k, Tensor v) -> Tensor", attend).op
    dr.register(op, rule)
    op = op if registered else dr.wrap(attend, rule)
    wholes = [randn(1, 10, 4, 3, seed=seed) for seed in range(3)]
    shards = [spread(t, mesh, S1) for t in wholes]
    assert "the rule keeps it whole" in str(dr.explain(op, shards))
    with collectives(*["all_to_all"] * 4):
        result = op(*shards)
    for found in (result, compiled(lambda *shards: op(*shards))(*shards)):
        assert found.placements == (S1,)
        assert_same(found, attend(*wholes))


def test_like_follows_a_factor_into_packed_pieces_and_undoes_a_new_split(mesh):
    x, w = randn(3, 8), randn(3, 8, seed=1)
    both = dr.wrap(lambda x: torch.cat([x.flip(1), x], 1), "x[m f] -> [m (2 f)]; whole f; like x")
    result = both(spread(x, mesh, S1))
    assert result.placements == (strided(1, 2),)
    scaled = dr.wrap(torch.mul, "_0[m f], _1[m f] -> [m f]; like _0")(
        spread(x, mesh, R), spread(w, mesh, S1)
    )
    assert scaled.placements == (R,)
    assert_same([result, scaled], [torch.cat([x.flip(1), x], 1), x * w])


def drop(x, p=0.5):
    return F.dropout(x, p) * 1


@pytest.mark.distributed(mesh_shape=(2, 2))
@pytest.mark.parametrize("form", ["wrap", "register", "checkpoint", "compiled wrap", "compiled op"])
@pytest.mark.parametrize("equal_seeds", [True, False])
def test_random_gives_shards_their_own_numbers_and_replicas_the_same(mesh, form, equal_seeds):
    op = Kernel(
        "drop(Tensor x, float p=0.5) -> Tensor", drop, tags=[torch.Tag.nondeterministic_seeded]
    ).op
    dr.register(op, "x[...] -> [...]; random")
    wrapped = dr.wrap(drop, "x[...] -> [...]; random")
    function = {
        "wrap": wrapped,
        "register": op,
        "checkpoint": lambda x: checkpoint(wrapped, x, use_reentrant=False),
        "compiled wrap": compiled(lambda x: wrapped(x)),
        "compiled op": compiled(lambda x: op(x)),
    }[form]
    grad = form not in ("register", "compiled op")
    x = spread(torch.ones(2, 200), mesh, S0, R, grad=grad)
    masks = []
    for seeded in (True, False, True):
        if seeded:
            torch.manual_seed(0 if equal_seeds else mesh.get_rank())
        result = function(x)
        masks.append(mask := result.full_tensor().detach())
        assert_same_on_all_ranks(mask.tolist())
        assert not torch.equal(*mask) and 150 < mask.count_nonzero() < 250
        if grad:
            assert_same(torch.autograd.grad(result, x, x.detach())[0], mask)
    assert not torch.equal(masks[0], masks[1]) and torch.equal(masks[0], masks[2])


def test_random_sends_a_seed_only_among_replicas(mesh):
    wrapped = dr.wrap(drop, "x[...] -> [...]; random")
    split, whole = (spread(torch.ones(8), mesh, placement) for placement in (S0, R))
    assert [step.tensor for step in dr.explain(wrapped, (whole,)).collectives] == ["the seed"]
    with dr.strict(), collectives("all_reduce"):
        wrapped(split), wrapped(whole)


@pytest.mark.parametrize("module", [random, numpy.random], ids=["Python", "numpy"])
def test_random_seeds_the_generators_that_kernels_take_seeds_from(mesh, module):
    draw = dr.wrap(lambda x: x + module.random(), "x[...] -> [...]; random")
    module.seed(0)
    split = [draw(spread(torch.zeros(4), mesh, S0)).full_tensor() for _ in range(2)]
    assert torch.cat(split).unique().numel() == 8
    first = module.random()
    module.seed(0)
    assert module.random() == first
    module.seed(mesh.get_local_rank())
    assert_same_on_all_ranks(draw(spread(torch.zeros(2), mesh, R)).to_local().tolist())


def test_random_admits_an_op_that_takes_a_generator(mesh):
    def noise(x, p, gen=None):
        return x + p * torch.rand(x.shape, generator=gen, device=x.device)

    op = Kernel("noise(Tensor x, float p, Generator? gen=None) -> Tensor", noise, fake=False).op
    dr.register(op, "x[...] -> [...]; random")
    x = spread(torch.zeros(16), mesh, S0)
    assert_same(op(x, 0.0), torch.zeros(16))
    gen, state = torch.Generator(mesh.device_type), torch.get_rng_state()
    first, second, again = (
        op(x, 1.0, g).full_tensor()
        for g in (gen.manual_seed(1), gen, gen.clone_state().manual_seed(1))
    )
    assert torch.cat([first, second]).unique().numel() == 32 and torch.equal(first, again)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("registered", [False, True])
def test_const_frees_a_table_that_the_schema_says_is_written(mesh, registered):
    op = Kernel("lookup(Tensor ids, Tensor(a!) table) -> Tensor", lambda ids, table: table[ids]).op
    ids, table = torch.arange(8) % 3, randn(3)
    shards = spread(ids, mesh, S0), spread(table, mesh, R)
    for clause, sent in (("", ["all_gather"]), ("; const table", [])):
        dr.register(op, "ids[...], table[_] -> [...]" + clause)
        with collectives(*sent):
            result = (op if registered else dr.wrap(op, dr.rules()[op]))(*shards)
        assert_same(result, table[ids])


@pytest.mark.parametrize("registered", [False, True])
def test_scratch_is_neither_kept_whole_nor_written_back(mesh, registered):
    def scan(x, work):
        work.fill_(x.shape[0])
        return x.cumsum_(1) * 2

    op = Kernel("scan(Tensor(a!) x, Tensor(b!) work) -> Tensor", scan).op
    dr.register(op, "x[m _], work[_] -> [m _]; scratch x, work")
    op = op if registered else dr.wrap(scan, dr.rules()[op])
    x = randn(8, 8)
    for _ in range(2):
        with collectives("all_to_all"):
            result = op(spread(x, mesh, S1), spread(x[0], mesh, R))
        assert_same(result, x.cumsum(1) * 2)


def test_a_scratch_operand_may_come_back_as_a_result(mesh):
    rotate = dr.wrap(lambda q: q.cumsum_(1), "q[m _] -> [m _]; scratch q")
    x = randn(8, 8).requires_grad_()
    dx = spread(x, mesh, S1, grad=True)
    found, expected = rotate(dx * 2), rotate(x * 2)
    torch.autograd.backward([found.square().sum(), expected.square().sum()])
    assert_same((found, dx.grad), (expected, x.grad))


@pytest.mark.distributed(mesh_shape=(2, 2))
@pytest.mark.parametrize("registered", [False, True])
def test_sizes_and_offsets_in_lists(mesh, registered):
    def ramp(x, shape, starts=(1, 0)):
        assert tuple(shape) == x.shape
        rows, columns = (
            torch.arange(n, device=x.device) + s for n, s in zip(shape, starts, strict=True)
        )
        return x * rows[:, None] + columns

    rule = "x[m n] -> [m n]; shape[0] = size(m); shape[-1] = size(n); "
    rule += "starts[0] += offset(m); starts[1] += offset(n)"
    op = Kernel("ramp(Tensor x, int[] shape, int[] starts=[1, 0]) -> Tensor", ramp).op
    dr.register(op, rule)
    op = op if registered else dr.wrap(ramp, rule)
    x, shape = randn(5, 7), [5, 7]
    dx = spread(x, mesh, S0, S1)
    with collectives():
        results = [op(dx, shape), op(dx, x.shape, starts=[2, 3]), op(dx, shape)]
    results.append(compiled(lambda x: op(x, shape))(dx))
    assert shape == [5, 7]
    assert_same(results, [ramp(x, shape), ramp(x, shape, [2, 3]), *[ramp(x, shape)] * 2])
    with pytest.raises(dr.ShardingError, match=r"shape\[0\]"):
        op(dx, [6, 7])
    with pytest.raises(dr.ShardingError, match=r"names starts\[1\], but starts is \[1\]"):
        op(dx, shape, [1])


@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize("entry", ["op", "wrap"])
def test_torchs_context_for_explicit_redistribution_is_honoured(mesh, entry, caplog):
    function, rule = (
        Kernel("f(Tensor a, Tensor b) -> Tensor", torch.mul).op,
        "a[m _], b[m _] -> [m _]",
    )
    function = (
        dr.wrap(function, rule) if entry == "wrap" else dr.register(function, rule) or function
    )
    rows, columns, whole = (spread(randn(4, 4), mesh, p) for p in (Shard(0), Shard(1), Replicate()))
    for _ in range(2):  # the second time, the programs are known
        with ExplicitRedistributionContext():
            function(rows, whole)
            with collectives(), pytest.raises(dr.ShardingError, match=r"all_to_all of b.*Explicit"):
                function(rows, columns)
        with ExplicitRedistributionContext(strict=True):
            function(rows, rows)
            with pytest.raises(dr.ShardingError, match="slice of b"):
                function(rows, whole)
        with ExplicitRedistributionContext(mode="warn"):
            assert_same(function(rows, columns), randn(4, 4).square())
    assert caplog.text.count("ExplicitRedistributionContext forbids") == 2
