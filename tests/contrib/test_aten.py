"""contrib.aten against one process. `python -m benchmarks.gaps` does so on all of OpInfo."""

import copy
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

import dtensor_rules as dr
from dtensor_rules._compat import operators
from dtensor_rules._compat.strategies import has_strategy
from tests.contrib.aten_support import (
    PACKAGE,
    S0,
    S1,
    S2,
    R,
    aten,
    compare,
    imported,
    on_two_ranks,
)
from tests.distributed.support import (
    assert_same,
    assert_same_on_all_ranks,
    collectives,
    in_form,
    randn,
    spread,
)


def test_it_leaves_torchs_strategies_and_earlier_rules_alone():
    ops = [
        getattr(packet, overload)
        for name in {
            name[6:].partition(".")[0] for name in operators.op_names() if name[:6] == "aten::"
        }
        for packet in [getattr(aten, name, None)]
        if isinstance(packet, operators.OpOverloadPacket)
        for overload in packet.overloads()
    ]
    served = set(filter(has_strategy, ops))
    assert {aten.mm.default, aten.convolution.default, aten._grouped_mm.default} <= served
    with imported() as entries:
        dr.register(aten.im2col.default, "self[b _ _ _] -> [b _ _]")
        importlib.import_module(PACKAGE)
        assert not served & set(entries)
        assert str(dr.rules()["aten::im2col"]) == "self[b _ _ _] -> [b _ _]"
        assert has_strategy(aten.col2im.default) and has_strategy(aten.col2im.out)
    assert set(filter(has_strategy, ops)) == served


def test_the_command_on_a_sample_of_opinfo():
    names = ["unfold", "nn.functional.avg_pool2d", "searchsorted", "block_diag", "resize_"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gaps", *names, "--samples=1", "--calls=1"],
        cwd=Path(__file__).resolve().parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    before, after = done.stdout.split("With contrib.aten")
    assert "5  stop" in before
    assert "1  stop" in after and "resize_: " in after and "0  differ" in after
    assert "of which 0 fail" in after


def ids(end, *shape):
    return torch.randint(end, shape, generator=torch.Generator().manual_seed(end))


IMAGES, VOLUMES, ROWS = randn(5, 4, 6, 6), randn(5, 2, 4, 4, 4), randn(5, 6)
OTHER_ROWS, TABLE, OFFSETS = randn(5, 6, seed=1), randn(7, 5), torch.tensor([0, 2, 2, 6])
# Five samples lie unevenly on two ranks.
BY_BATCH = {
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 2, 1), IMAGES),
    "max_pool3d": (lambda x: F.max_pool3d(x, 2), VOLUMES),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, 4), IMAGES),
    "activations": (lambda x: F.hardswish(F.relu6(x)) + F.logsigmoid(x), ROWS),
    "reflection": (lambda x: F.pad(x, (1, 2, 2, 0), "reflect"), IMAGES),
    "replication": (lambda x: F.pad(x, (1, -1, 0, 0, 1, 1), "replicate"), VOLUMES),
    "unfold": (lambda x: x.unfold(-1, 3, 2) * 2, IMAGES),
    "im2col": (lambda x: F.fold(F.unfold(x, 2).sin(), 6, 2), IMAGES),
    "affine_grid": (lambda x: F.affine_grid(x, [5, 1, 3, 3], True), randn(5, 2, 3)),
    "cdist": (torch.cdist, randn(5, 3, 2), randn(5, 4, 2)),
    "searchsorted": (torch.searchsorted, ROWS.sort().values, OTHER_ROWS),
    "scatter_reduce": (
        lambda x, index, src: x.scatter_reduce(1, index, src, "sum"),
        *(ROWS, ids(6, 5, 6), OTHER_ROWS),
    ),
    "attention": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
        *(IMAGES, randn(5, 2, 6, 6), randn(5, 2, 6, 6, seed=1)),
    ),
    "margin": (lambda x, y: F.multi_margin_loss(x, y, reduction="sum"), ROWS, ids(6, 5)),
}
GROUPS = torch.tensor([3, 3, 9, 11], dtype=torch.int32)


def floats(*shape):
    return randn(*shape, dtype=torch.float32)


def weight_norm_backward():
    v, g = randn(4, 3, 2), randn(4, 1, 1)
    return randn(4, 3, 2, seed=1), v, g, aten._weight_norm_interface(v, g)[1], 0


def attention_weights(width):
    return randn(3 * width, width), randn(3 * width), randn(width, width), randn(width)


def encoder_layer():
    norms = [randn(4, seed=i) for i in range(4)]
    mlp = randn(6, 4), randn(6), randn(4, 6), randn(4)
    mask = torch.ones(3, 3, dtype=torch.bool).triu(1)
    return randn(3, 3, 4), 4, 2, *attention_weights(4), True, False, 1e-5, *norms, *mlp, mask, 0


def bags_backward():
    indices = ids(7, 9)
    _, *saved = aten._embedding_bag(TABLE, indices, OFFSETS, False, 1, False, None, False, 2)
    return randn(4, 5), indices, *saved, 7, True, 1, None, 2


def grouped_attention_backward():
    qkv = randn(2, 4, 3, 2), randn(2, 2, 3, 2), randn(2, 2, 3, 2, seed=1)
    saved = aten._scaled_dot_product_flash_attention_for_cpu(*qkv)
    return randn(2, 4, 3, 2, seed=1), *qkv, *saved, 0.0, False


BEYOND_OPINFO = {
    "_weight_norm_interface_backward": weight_norm_backward,
    "embedding_renorm_": lambda: (randn(5, 3), torch.tensor([4, 0, 4, -3]), 1.0, 2.0),
    "histogram.bin_ct": lambda: (randn(4, 3), 5),
    "take": lambda: (randn(1), torch.tensor([0])),
    "scatter_reduce.two": lambda: (randn(1), 0, torch.tensor([0]), randn(1, seed=1), "sum"),
    "bincount": lambda: (ids(5, 6), randn(6)),
    "_dirichlet_grad": lambda: (torch.rand(3), torch.rand(3), torch.rand(3) + 1),
    "_native_multi_head_attention": lambda: (
        *(randn(3, 2, 4, seed=i) for i in range(3)),
        4,
        2,
        *attention_weights(4),
        torch.tensor([[False, True], [False, False], [True, False]]),
        True,
        False,
        1,
    ),
    "_embedding_bag_forward_only": lambda: (TABLE, ids(7, 9), OFFSETS, False, 2),
    "_embedding_bag_dense_backward": bags_backward,
    "_transformer_encoder_layer_fwd": encoder_layer,
    "_scaled_dot_product_flash_attention_for_cpu_backward": grouped_attention_backward,
    "_standard_gamma": lambda: (torch.rand(6) + 1,),
    "_standard_gamma_grad": lambda: (torch.rand(3) + 1, torch.rand(3)),
    "_sample_dirichlet": lambda: (torch.rand(6, 3) + 1,),
    "poisson": lambda: (torch.rand(12) + 50,),
    "binomial": lambda: (torch.full((12,), 500.0), torch.rand(12)),
    "normal.float_Tensor": lambda: (0.0, torch.rand(6) + 1),
    "unique_dim_consecutive": lambda: (ids(2, 6, 2), 0, True, True),
}


class TestWithRules:
    @pytest.fixture(scope="class", autouse=True)
    def rules(self):
        with imported(PACKAGE, f"{PACKAGE}.grouped_mm"):
            yield

    @on_two_ranks
    @pytest.mark.parametrize("name", BY_BATCH)
    def test_a_batch_split_sends_nothing(self, mesh, name):
        function, *tensors = BY_BATCH[name]
        compare(mesh, function, [(tensor, S0) for tensor in tensors])

    @on_two_ranks
    def test_several_layers_compiled(self, mesh):
        def layers(x):
            x = F.avg_pool2d(F.hardswish(F.pad(x, (1, 1, 1, 1), "reflect")), 2)
            return F.logsigmoid(F.unfold(x, 2).unfold(2, 3, 2))

        assert compare(mesh, layers, [(IMAGES, S0)], form="fullgraph").placements == (S0,)

    @on_two_ranks
    def test_other_dims_split_where_the_arguments_allow(self, mesh):
        compare(mesh, lambda x: F.unfold(x, 2), [(IMAGES, S1)])
        compare(mesh, lambda x: F.pad(x, (1, 2, 0, 0), "reflect"), [(IMAGES, S2)])
        compare(mesh, lambda x: x.unfold(1, 2, 2) * 2, [(IMAGES, S1)])
        with pytest.raises(dr.ShardingError), dr.strict():
            spread(IMAGES, mesh, S1).unfold(1, 2, 1)

    @on_two_ranks
    @pytest.mark.parametrize("form", ["eager", "fullgraph"])
    def test_log_sigmoid_where_the_buffer_is_empty(self, mesh, monkeypatch, form):
        monkeypatch.setattr(sys.modules[f"{PACKAGE}._elementwise"], "_FILLS_BUFFER", ())
        with torch.no_grad():
            found = in_form(lambda x: aten.log_sigmoid_forward(x), form)(spread(ROWS, mesh, S1))
        assert found[0].placements == (S1,)
        assert_same(found, [F.logsigmoid(ROWS), ROWS.new_empty(0)])

    @on_two_ranks
    def test_unfold_is_a_view(self, mesh):
        found, expected = spread(ROWS, mesh, S0), ROWS.clone()
        for it in (found, expected):
            it.unfold(1, 2, 3).mul_(2)
        assert_same(found, expected)

    @on_two_ranks
    def test_unfolds_compiled_where_one_rank_pads_its_shard(self, mesh):
        def windows(x):
            return x.unfold(1, 2, 2), x.unfold(2, 3, 3), x.unfold(1, 3, 1)

        x = randn(5, 7, 6)
        assert_same(in_form(windows, "fullgraph")(spread(x, mesh, S1, grad=True)), windows(x))

    @on_two_ranks
    def test_a_derived_strategy_does_not_depend_on_a_ranks_hashes(self, mesh, monkeypatch):
        def weight_norm(v, g):
            return aten._weight_norm_interface(v, g)[0]

        v, g = randn(4, 7, 6), randn(4, 1, 1)
        with monkeypatch.context() as patch:
            # In a set, one rank has a Partial before a Replicate and the other after it.
            patch.setattr(Partial, "__hash__", lambda _: 7 * mesh.get_local_rank())
            _clear_sharding_prop_cache()
            found = weight_norm(spread(v, mesh, Partial()), spread(g, mesh, R))
        _clear_sharding_prop_cache()
        assert_same_on_all_ranks(str(found.placements))
        assert_same(found, weight_norm(v, g))

    @on_two_ranks
    def test_an_index_of_size_one_does_not_broadcast(self, mesh):
        index, src = ids(6, 1, 6), OTHER_ROWS[:1]
        parts = [spread(ROWS, mesh, S0), 1, spread(index, mesh, R), spread(src, mesh, R)]
        assert_same(torch.scatter_reduce(*parts, "sum"), ROWS.scatter_reduce(1, index, src, "sum"))

    @on_two_ranks
    @pytest.mark.parametrize("form", ["eager", "fullgraph"])
    def test_the_gradient_of_a_shorter_source(self, mesh, form):
        def scatter(x, index, src):
            return x.scatter_reduce(1, index, src, "amax")

        placed = [(randn(8, 6), S0), (ids(6, 4, 3), S0), (randn(4, 3), S0)]
        compare(mesh, scatter, placed, *["all_gather"] * 3, form=form)

    @on_two_ranks
    def test_edges_split_into_a_partial_sum(self, mesh):
        index = ids(5, 5, 6)
        parts = [spread(ROWS, mesh, R), 0, spread(index, mesh, S0), spread(OTHER_ROWS, mesh, S0)]
        with collectives():
            found = torch.scatter_reduce(*parts, "sum")
        assert found.placements == (Partial(),)
        assert_same(found, ROWS.scatter_reduce(0, index, OTHER_ROWS, "sum"))

    @on_two_ranks
    @pytest.mark.parametrize("loss", [F.mse_loss, F.huber_loss, F.smooth_l1_loss])
    def test_a_mean_counts_all_ranks_elements(self, mesh, loss):
        compare(mesh, loss, [(ROWS, S0), (OTHER_ROWS, S0)], "all_reduce")

    @on_two_ranks
    def test_ctc_loss_splits_the_batch(self, mesh):
        def loss(log_probs, targets):
            return torch._ctc_loss(log_probs, targets, [7, 6, 7, 5, 7], [3, 1, 2, 1, 2])[0]

        for targets, at in ((ids(3, 5, 3) + 1, S0), (ids(3, 9) + 1, R)):
            compare(mesh, loss, [(randn(7, 5, 4).log_softmax(2), S1), (targets, at)])

    @on_two_ranks
    def test_group_norm_splits_the_batch(self, mesh):
        placed = [(IMAGES, S0), (randn(4), R), (randn(4, seed=1), R)]
        compare(mesh, lambda x, w, b: F.group_norm(x, 2, w, b), placed)

    @on_two_ranks
    def test_group_norm_in_channels_last_with_a_gradient_that_moves(self, mesh):
        x, grad = randn(4, 3, 3, 4), randn(4, 3, 3, 4, seed=1)
        found = []
        for leaf, seed in ((spread(x, mesh, S0), spread(grad, mesh, R)), (x, grad)):
            y = F.group_norm(leaf.requires_grad_().permute(0, 3, 1, 2), 2)
            found += torch.autograd.grad(y, leaf, seed.permute(0, 3, 1, 2))
        assert_same(*found)

    @on_two_ranks
    @pytest.mark.parametrize("mode", ["sum", "mean", "max"])
    def test_embedding_bag_by_columns(self, mesh, mode):
        def bags(table, indices):
            return F.embedding_bag(indices, table, mode=mode, padding_idx=2)

        compare(mesh, bags, [(TABLE, S1), (ids(7, 4, 3), R)])

    @on_two_ranks
    @pytest.mark.parametrize("form", ["eager", "fullgraph"])
    def test_embedding_bag_by_rows_moves_no_table(self, mesh, form):
        def bags(table, indices, weights):
            return F.embedding_bag(indices, table, OFFSETS, mode="sum", per_sample_weights=weights)

        placed = [(TABLE, S0), (ids(7, 9), R), (randn(9), R)]
        compare(mesh, bags, placed, "all_reduce", "all_reduce", form=form)

    @on_two_ranks
    def test_embedding_bag_refuses_an_index_that_no_rank_has(self, mesh):
        with pytest.raises(RuntimeError, match="outside the embedding table"):
            F.embedding_bag(spread(torch.tensor([[1, 7]]), mesh, R), spread(TABLE, mesh, S0))

    @on_two_ranks
    def test_writing_along_the_split_dim_keeps_the_placement(self, mesh):
        index, found = ids(5, 5, 6), spread(ROWS, mesh, S0)
        found.scatter_reduce_(0, spread(index, mesh, S0), spread(OTHER_ROWS, mesh, S0), "sum")
        assert found.placements == (S0,)
        assert_same(found, ROWS.scatter_add(0, index, OTHER_ROWS))

    @on_two_ranks
    @pytest.mark.parametrize("form", ["eager", "fullgraph"])
    def test_views_in_place(self, mesh, form):
        compare(mesh, lambda x: (x * 2).unsqueeze_(0).sin(), [(ROWS, S0)], form=form)

    @on_two_ranks
    def test_out_is_filled_and_never_resized(self, mesh):
        x, expected = spread(IMAGES, mesh, S0), F.pad(IMAGES, (1, 1, 1, 1), "reflect")
        out = spread(torch.zeros_like(expected), mesh, S1)
        assert aten.reflection_pad2d.out(x, [1, 1, 1, 1], out=out) is out
        assert_same(out, expected)
        with pytest.raises(dr.ShardingError, match="cannot be resized"):
            aten.reflection_pad2d.out(x, [2, 2, 2, 2], out=out)

    @on_two_ranks
    def test_sizes_that_depend_on_the_data(self, mesh):
        x = ids(4, 5, 6)
        found = spread(x, mesh, S0)
        assert_same(found.nonzero(), x.nonzero())
        assert_same(found.unique(return_counts=True), x.unique(return_counts=True))
        a, b = randn(6, 3), randn(6, 2)
        solved = torch.linalg.lstsq(spread(a, mesh, S0), spread(b, mesh, S0), driver="gels")
        assert_same(solved[:2], torch.linalg.lstsq(a, b, driver="gels")[:2])

    @on_two_ranks
    @pytest.mark.parametrize(
        "optimizer, options",
        [
            (torch.optim.SGD, {}),
            (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
            (torch.optim.SGD, {"momentum": 0.9, "lr": torch.tensor(0.1)}),
            (torch.optim.Adagrad, {"lr_decay": 0.1}),
        ],
    )
    @pytest.mark.parametrize("scaled", [False, True])
    def test_fused_optimizers_send_nothing(self, mesh, make_mesh, optimizer, options, scaled):
        """With uneven and empty shards, on two meshes. An overflow skips the second step."""
        grid = make_mesh((1, 2))
        places = [(mesh, S0), (mesh, S0), (mesh, R), (grid, S0, S1)]
        wholes = [floats(5, 3), floats(1, 3), floats(), floats(4, 5)]
        parts = [spread(whole, *at) for whole, at in zip(wholes, places, strict=True)]
        both = [optimizer(it, **{"lr": 0.1, **options}, fused=True) for it in (wholes, parts)]
        for step in range(3):
            for whole, part, at in zip(wholes, parts, places, strict=True):
                whole.grad = (whole + step).sin()
                part.grad = spread(whole.grad, *at)
            with collectives():
                for each in both:
                    if scaled:
                        each.grad_scale = torch.tensor(4.0)
                        each.found_inf = torch.tensor(float(step == 1))
                    each.step()
            assert_same(parts, wholes)
            assert_same([it.grad for it in parts], [it.grad for it in wholes])

    @on_two_ranks
    def test_fused_sgd_under_fsdp2(self, mesh):
        whole = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1))
        models = whole, fully_shard(copy.deepcopy(whole), mesh=mesh)
        for model in models:
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=True)
            for _ in range(3):
                optimizer.zero_grad()
                model(floats(4, 3)).square().mean().backward()
                optimizer.step()
        assert_same(list(models[1].parameters()), list(whole.parameters()))

    @on_two_ranks
    def test_fused_sgd_reduces_a_partial_gradient_in_the_parameters_strides(self, mesh):
        whole = floats(5, 3).T
        part, whole.grad = spread(whole.T, mesh, R).T, floats(5, 3).sin().T
        part.grad = spread(whole.grad.T, mesh, Partial()).T
        with collectives("all_reduce"):
            for it in (whole, part):
                torch.optim.SGD([it], lr=0.1, fused=True).step()
        assert_same(part, whole)

    @on_two_ranks
    @pytest.mark.parametrize(
        "a, b, offs, sent",
        [
            ((floats(11, 8), S0), (floats(4, 8, 4), R), (GROUPS, None), []),
            ((floats(11, 8), R), (floats(4, 8, 4), S0), (GROUPS, R), ["all_reduce"] * 2),
            ((floats(11, 8), S1), (floats(4, 8, 4), S1), (GROUPS, R), []),
            ((floats(11, 8), R), (floats(4, 8, 4), S2), (GROUPS, R), []),
            ((floats(4, 4, 8), S0), (floats(8, 12), R), (GROUPS + 1, R), ["all_reduce"] * 2),
            ((floats(4, 4, 8), R), (floats(8, 12), S1), (GROUPS + 1, R), []),
            ((floats(4, 16), S1), (floats(16, 8), S0), (GROUPS + 5, R), []),
            ((floats(4, 16), R), (floats(16, 8), R), (GROUPS + 5, S0), ["all_to_all"]),
        ],
    )
    def test_grouped_mm(self, mesh, a, b, offs, sent):
        compare(mesh, torch._grouped_mm, [a, b, offs], *sent)

    @on_two_ranks
    @pytest.mark.parametrize("tokens, experts", [(S0, R), (R, S0)])
    def test_grouped_mm_compiled(self, mesh, tokens, experts):
        """torch compiles it only in bfloat16, where sums of small integers are exact."""

        def product(a, b, offs):
            return torch._grouped_mm(a, b, offs)

        a, b = floats(11, 8).round().bfloat16(), floats(4, 8, 8).round().bfloat16()
        compare(mesh, product, [(a, tokens), (b, experts), (GROUPS, R)], form="fullgraph")

    @pytest.mark.parametrize("name", BEYOND_OPINFO)
    def test_rules_that_opinfo_does_not_reach(self, name):
        dr.verify(f"aten::{name}", BEYOND_OPINFO[name](), gradients=False)
