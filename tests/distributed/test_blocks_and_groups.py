"""A short last block, and more ranks than groups."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard

import dtensor_rules as dr
from tests.distributed.support import assert_same, collectives, in_form, randn, spread

pytestmark = pytest.mark.distributed(world_size=4)
R = Replicate()


def dequantize(w, s):
    assert len(s) == -(-len(w) // 4)
    return w * s.repeat_interleave(4, 0)[: len(w)]


DEQUANTIZE = "f(Tensor w, Tensor s) -> Tensor", dequantize, "w[(m 4) _], s[m _] -> [(m 4) _]"


@pytest.mark.parametrize(
    ("shape", "rows", "gathers"),
    [((4,), 14, 0), ((4,), 13, 0), ((4,), 30, 0), ((4,), 11, 2), ((2, 2), 15, 0), ((2, 2), 14, 4)],
    ids=str,
)
def test_a_short_last_block_stays_where_the_shards_end_with_blocks(
    check, make_mesh, shape, rows, gathers
):
    mesh, shards = make_mesh(shape), [Shard(0)] * len(shape)
    w, s = randn(rows, 3), randn(-(-rows // 4), 3)
    check(*DEQUANTIZE, mesh, (w, *shards), (s, *shards), moves=["all_gather"] * gathers)


@pytest.mark.parametrize("rows", [1, 3, 14])
def test_a_short_last_block_when_replicated(check, mesh, rows):
    check(*DEQUANTIZE, mesh, (randn(rows, 3), R), (randn(-(-rows // 4), 3), R))


def test_scales_that_fit_no_number_of_blocks_are_refused(mesh):
    function = dr.wrap(dequantize, DEQUANTIZE[2])
    for blocks in (3, 5):
        with pytest.raises(dr.ShardingError, match="dim 0 is 14"):
            function(spread(randn(14, 3), mesh, R), spread(randn(blocks, 3), mesh, R))


@pytest.mark.parametrize("length", [29, 30, 31])
def test_a_packed_result_is_short_in_proportion(check, mesh, length):
    def pack(x, block):
        return F.pad(x, (0, len(x) % 2)).view(-1, 2).sum(1)

    schema, x = "f(Tensor x, int block) -> Tensor", (randn(length), Shard(0))
    check(schema, pack, "x[(n 8)] -> [(n 4)]", mesh, x, 8)
    check(schema, lambda x, block: x * 2, "x[(n b)] -> [(n b)]; block = size(b)", mesh, x, 8)


def test_a_kernel_may_pad_a_block_that_all_ranks_see(check, mesh):
    padded = "f(Tensor x) -> Tensor", lambda x: F.pad(x, (0, -len(x) % 4))
    check(
        *padded, "x[(n 4)] -> [(n 4)]; whole n", mesh, (randn(14), Shard(0)), moves=["all_gather"]
    )


def test_a_mean_over_a_short_block_counts_its_elements(check, mesh):
    mean = "f(Tensor x) -> Tensor", torch.mean, "x[(n 4)] -> mean[]"
    check(*mean, mesh, (randn(14), Shard(0)), moves=["all_gather"])


def attend(q, k, v):
    heads_first = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, enable_gqa=True).transpose(1, 2)


GROUPED = "q[b _ (h g) _], k[b _ h _], v[b _ h _] -> [b _ (h g) _]"
ATTEND = "attend(Tensor q, Tensor k, Tensor v) -> Tensor", attend, GROUPED


def heads(queries, keys, of_queries, of_keys):
    return [
        (randn(1, 3, count, 2, seed=i), *(of_keys if i else of_queries))
        for i, count in enumerate((queries, keys, keys))
    ]


@pytest.mark.parametrize(
    ("queries", "keys", "placement", "local"),
    [(8, 2, R, 2), (8, 1, R, 2), (4, 2, R, 1), (24, 2, R, 6), (8, 4, Shard(2), 2)],
    ids=str,
)
def test_each_rank_takes_its_own_key_head(check, mesh, queries, keys, placement, local):
    result, seen = check(*ATTEND, mesh, *heads(queries, keys, [Shard(2)], [placement]))
    assert (result.placements, [shape[2] for shape in seen]) == ((Shard(2),), [local, 1, 1])


def test_equally_many_heads_may_be_uneven(check, mesh):
    check(*ATTEND, mesh, *heads(30, 30, [Shard(2)], [Shard(2)]))


@pytest.mark.parametrize(("queries", "keys"), [(6, 2), (12, 3)])
def test_a_shard_that_spans_two_groups_moves(mesh, queries, keys):
    function = dr.wrap(attend, GROUPED)
    wholes = heads(queries, keys, [Shard(2)], [R])
    result = function(*(spread(whole, mesh, placement) for whole, placement in wholes))
    assert_same(result, attend(*(whole for whole, _ in wholes)))


@pytest.mark.distributed(world_size=4, mesh_shape=(2, 2))
def test_two_mesh_dims_split_the_heads(check, mesh):
    check(*ATTEND, mesh, *heads(8, 2, [Shard(2), Shard(2)], [Shard(2), R]))
    check(*ATTEND, mesh, *heads(8, 2, [Shard(2), Shard(2)], [R, R]))


def test_the_backward_op_returns_a_term_of_the_key_heads(check, mesh):
    def key_gradient(q, k, first):
        weights = torch.arange(first, first + k.shape[2], device=k.device)[:, None]
        return q.unflatten(2, (k.shape[2], -1)).sum(3) * k * weights

    schema = "f(Tensor q, Tensor k, int first) -> Tensor"
    rule = "q[b _ (h g) _], k[b _ h _] -> sum[b _ h _]; first += offset(h)"
    result, _ = check(schema, key_gradient, rule, mesh, *heads(8, 2, [Shard(2)], [R])[:2], 1)
    assert result.placements == (Partial(),)


def test_grouped_attention_compiles_and_sends_nothing_in_backward(mesh):
    wholes = [whole.to(mesh.device_type).requires_grad_() for whole, _ in heads(8, 2, [R], [R])]
    expected = torch.autograd.grad(attend(*wholes).square().sum(), wholes)
    function = dr.wrap(attend, GROUPED)
    for form in ("eager", "fullgraph"):
        qkv = [spread(t, mesh, R if i else Shard(2), grad=True) for i, t in enumerate(wholes)]
        result = in_form(lambda *qkv: function(*qkv), form)(*qkv)
        with collectives():
            found = torch.autograd.grad(result, qkv, 2 * result.detach())
        assert_same(found, expected)
    assert [step.kind for step in dr.explain(function, qkv).steps] == ["select"] * 2
