"""Rules under torch.compile: the whole notation, dynamic shapes, and Inductor's disk cache."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import dtensor_rules as dr
from tests.distributed.pointers import Scale, copy_by_pointer
from tests.distributed.support import Kernel, assert_same, randn, spread, strided

pytestmark = pytest.mark.distributed(world_size=2, timeout=400)
R = Replicate()


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def ramp(x, start=0):
    return x * (torch.arange(x.shape[0], device=x.device) + start)[:, None]


def softmax_over_ranks(shard, x):
    exp = (x - shard.all_reduce(x.detach().amax(0), "m", op="max")).exp()
    return exp / shard.all_reduce(exp.sum(0), "m")


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


# Name: the schema's arguments, function, rule, and for `n` rows the arguments with placements.
CASES = {
    "offset": (
        "Tensor x, SymInt start=0",
        ramp,
        "x[m _] -> [m _]; start += offset(m)",
        lambda n: [(randn(n, 3), Shard(0))],
    ),
    "size": (
        "Tensor x, int groups",
        lambda x, groups: x * (x.shape[1] // groups),
        "x[m (g _)] -> [m (g _)]; groups = size(g)",
        lambda n: [(randn(n, 12), Shard(1)), 4],
    ),
    "once": (
        "Tensor x, Tensor w, Tensor bias",
        lambda x, w, bias: F.linear(x, w, bias),
        "x[... k], w[n k], bias[n] -> sum[... n]; linear x, w; once bias",
        lambda n: [(randn(n, 6), Shard(1)), (randn(3, 6), Shard(1)), (randn(3), R)],
    ),
    "mean": (
        "Tensor x, Tensor w",
        lambda x, w: (x * w).mean(0),
        "x[m _], w[_] -> mean[_]",
        lambda n: [(randn(n, 3), Shard(0)), (randn(3), Partial())],
    ),
    "packed": (
        "Tensor x",
        swiglu,
        "x[... (2 f)] -> [... f]",
        lambda n: [(randn(n, 8), strided(1, 2))],
    ),
    "blocks": (
        "Tensor x, SymInt block",
        lambda x, block: x.unflatten(1, (-1, block)).sum(2),
        lambda block: f"x[m (n {block})] -> [m n]",
        lambda n: [(randn(n, 12), Shard(1)), 3],
    ),
    "moved": (
        "Tensor x",
        lambda x: x.cumsum(0),
        lambda x: "x[_ n] -> [_ n]" if x.ndim == 2 else "x[_] -> [_]",
        lambda n: [(randn(n, 3), Shard(0))],
    ),
    "collective": (
        "Tensor x",
        lambda x: x.softmax(0),
        "x[m n] -> [m n]; collective m",
        lambda n: [(randn(n, 3), Shard(0))],
    ),
}


def make(case, wrapped):
    arguments, function, rule, _ = CASES[case]
    collective = softmax_over_ranks if case == "collective" else None
    if wrapped:
        return dr.wrap(function, rule, collective=collective)
    op = Kernel(f"{case}({arguments}) -> Tensor", function).op
    dr.register(op, rule, collective=collective)
    return op


def arguments_of(case, rows, mesh, grad):
    given = CASES[case][3](rows)
    wholes = [a[0].requires_grad_(grad) if isinstance(a, tuple) else a for a in given]
    shards = [spread(a[0], mesh, a[1], grad=grad) if isinstance(a, tuple) else a for a in given]
    return wholes, shards


def tensors_in(values):
    return [value for value in values if isinstance(value, torch.Tensor)]


@pytest.mark.parametrize("wrapped", [False, True], ids=["op", "wrap"])
@pytest.mark.parametrize("case", CASES)
def test_dynamic_shapes(mesh, case, wrapped):
    op = make(case, wrapped)
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *args: op(*args), backend=backend, fullgraph=True, dynamic=True)
    for rows in (11, 15, 14):
        wholes, shards = arguments_of(case, rows, mesh, grad=wrapped)
        result, expected = compiled(*shards), CASES[case][1](*wholes)
        assert_same(result, expected)
        if wrapped:
            seed = randn(*expected.shape)
            dseed = spread(seed, mesh, R if result.placements == (Partial(),) else Shard(1))
            dseed = dseed.redistribute(
                mesh, [R if p == Partial() else p for p in result.placements]
            )
            found = torch.autograd.grad(result, tensors_in(shards), dseed)
            assert_same(found, torch.autograd.grad(expected, tensors_in(wholes), seed))
    assert backend.frame_count <= 2


def test_inductor(mesh):
    # Each fused kernel costs a run of the C++ compiler, so most cases are ops, which stay opaque.
    ops = {case: make(case, wrapped=case == "offset") for case in CASES if case != "collective"}
    compiled = torch.compile(
        lambda given: [op(*given[case]) for case, op in ops.items()], fullgraph=True, dynamic=True
    )
    for rows in (11, 15):
        given = {case: arguments_of(case, rows, mesh, grad=False) for case in ops}
        results = compiled({case: shards for case, (_, shards) in given.items()})
        assert_same(results, [CASES[case][1](*wholes) for case, (wholes, _) in given.items()])


@pytest.mark.parametrize("wrapped", [False, True], ids=["op", "wrap"])
@pytest.mark.parametrize("placement", [Shard(0), Shard(1)], ids=str)
def test_mutated_arguments_are_written_back(mesh, wrapped, placement):
    def scan_into(xs, outs):
        for x, out in zip(xs, outs, strict=True):
            out.add_(x.cumsum(1))

    rule = "xs[m _], outs[m _] ->; zip"
    op = Kernel("scan_into(Tensor[] xs, Tensor(a!)[] outs) -> ()", scan_into).op
    dr.register(op, rule)
    op = dr.wrap(scan_into, rule) if wrapped else op

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(xs, outs):
        op(xs, outs)
        return outs[0] * 2

    xs = [randn(7, 4), randn(4, 6)]
    outs = [spread(x, mesh, placement) for x in xs]
    doubled = step([spread(x, mesh, Shard(0)) for x in xs], outs)
    assert [out.placements for out in outs] == [(placement,)] * 2
    expected = [x + x.cumsum(1) for x in xs]
    assert_same((outs, doubled), (expected, expected[0] * 2))


def test_an_autograd_function_and_plain_tensors(mesh):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x * w

        @staticmethod
        def backward(ctx, gradient):
            x, w = ctx.saved_tensors
            return gradient * w, (gradient * x).sum(0)

    scale = dr.wrap(Scale.apply, "x[m n], w[n] -> [m n]")
    compiled = torch.compile(scale, backend="aot_eager", fullgraph=True)
    x, w = randn(7, 3).requires_grad_(), randn(3).requires_grad_()
    dx, dw = spread(x, mesh, Shard(0), grad=True), spread(w, mesh, R, grad=True)
    compiled(x, w).sum().backward()
    compiled(dx, dw).sum().backward()
    assert_same([dx.grad, dw.grad], [x.grad, w.grad])


@pytest.mark.parametrize("fullgraph", [True, False])
def test_kernels_that_take_pointers(mesh, fullgraph):
    def scan_into(x, out):
        copy_by_pointer(x.cumsum(1), out)

    scale = dr.wrap(Scale.apply, "x[m _], weight[_] -> [m _]")
    scan = dr.wrap(scan_into, "x[m _], out[m _] ->")

    def step(x, w, out):
        y = scale(x * 2, w)
        scan(y.detach(), out)
        return y

    compiled = torch.compile(step, backend="aot_eager", fullgraph=fullgraph)
    for rows in (7, 9)[: 1 + fullgraph]:
        x, w = randn(rows, 4).requires_grad_(), randn(4).requires_grad_()
        dx, dw = spread(x, mesh, Shard(0), grad=True), spread(w, mesh, R, grad=True)
        out, seed, expected = spread(x * 0, mesh, Shard(1)), randn(rows, 4, seed=1), x * 2 * w
        result = compiled(dx, dw, out)
        found = torch.autograd.grad(result, (dx, dw), spread(seed, mesh, Shard(0)))
        due = torch.autograd.grad(expected, (x, w), seed)
        assert_same((result, out, found), (expected, expected.cumsum(1), due))


def test_a_missing_fake_kernel_is_named(mesh):
    op = Kernel("positive(Tensor x) -> Tensor", lambda x: x[x > 0], fake=False).op
    dr.register(op, "x[_] -> [_]")
    x = randn(8)
    dx = spread(x, mesh, Shard(0))
    with pytest.raises(Exception, match=r"(?s)fake.*positive|positive.*fake"):
        torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True)(dx)
    assert_same(torch.compile(lambda x: op(x), backend="aot_eager")(dx), x[x > 0])


@pytest.fixture
def shared_cache(mesh, tmp_path, monkeypatch):
    folder = [str(tmp_path)]
    dist.broadcast_object_list(folder)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", folder[0])
    with torch.compiler.config.patch(cache_key_tag="the user's own"):
        yield
    dist.barrier()


def test_the_disk_cache_tells_ranks_and_rules_apart(mesh, shared_cache):
    # With no pointwise op in the graph, Inductor needs no C++ compiler.
    op = Kernel("ramp(Tensor x, int start=0) -> Tensor", ramp).op
    x = randn(8, 3)
    dx = spread(x, mesh, Shard(0))

    def run_afresh():
        torch.compiler.reset()
        counters.clear()
        return torch.compile(lambda x: op(x), fullgraph=True)(dx)

    dr.register(op, "x[m _] -> [m _]; start += offset(m)")
    for turn in range(2):
        if mesh.get_rank() == turn:
            run_afresh()
        dist.barrier()
    assert_same(run_afresh(), ramp(x))
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1

    compiled = torch.compile(lambda x: op(x), fullgraph=True)
    assert compiled(dx).placements == (Shard(0),)
    dr.register(op, "x[_ _] -> [_ _]")
    for result in (compiled(dx), run_afresh()):
        assert result.placements == (R,)
        assert_same(result, ramp(x))
    assert torch.compiler.config.cache_key_tag.startswith("the user's own")


@pytest.mark.parametrize("form", ["eager", "checkpointed", "compiled"])
def test_compiled_autograd(mesh, form):
    def kernel(x, w, first):
        """Only the first two rows count, so the second rank is idle."""
        rows = torch.arange(len(x), device=x.device)[:, None] + first
        total = ((x @ w).sin() * (rows < 2)).sum(0) if first < 2 else w.new_zeros(w.shape[1])
        return total, total * 2

    rule = "x[m _], w[_ _] -> sum[_], sum[_]; first += offset(m)"
    step = wrapped = dr.wrap(kernel, rule)
    torch.compiler.reset()
    if form == "checkpointed":
        step = functools.partial(checkpoint, wrapped, use_reentrant=False)
    elif form == "compiled":
        step = torch.compile(lambda *args: wrapped(*args), backend="aot_eager", fullgraph=True)
    for seed in range(3):
        wholes = randn(8, 3, seed=seed).requires_grad_(), randn(3, 4, seed=seed).requires_grad_()
        shards = [spread(t, mesh, Shard(0), grad=True) for t in wholes]
        upstream = randn(4, seed=seed)
        torch.autograd.backward(kernel(*wholes, 0), [upstream] * 2)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            torch.autograd.backward(step(*shards, 0), [spread(upstream, mesh, R)] * 2)
        assert_same([t.grad for t in shards], [t.grad for t in wholes])


@pytest.mark.parametrize("wrapped", [False, True], ids=["register", "wrap"])
def test_a_graph_is_not_reused_where_only_other_ranks_shards_change(mesh, wrapped):
    def kernel(x, start):
        return ramp(x, start).mean(0)

    rule = "x[m n] -> mean[n]; start += offset(m)"
    op = Kernel("f(Tensor x, SymInt start) -> Tensor", kernel).op
    dr.register(op, rule)
    function = dr.wrap(kernel, rule) if wrapped else op
    compiled = torch.compile(lambda x: function(x, 1), backend="aot_eager", fullgraph=True)
    for rows in (5, 6, 7, 6):
        x = randn(rows, 2)
        assert_same(compiled(spread(x, mesh, Shard(0))), kernel(x, 1))


@pytest.mark.parametrize("changed", ["forward", "backward"])
def test_the_disk_cache_follows_what_a_collective_function_traces_to(mesh, shared_cache, changed):
    settings = {"op": "sum"}

    def reduce(shard, x):
        return shard.all_reduce(x, "m", op=settings["op"])

    rule = "x[m] -> [m]"
    outer, inner = (Kernel(f"{name}(Tensor x) -> Tensor", torch.clone).op for name in ("f", "g"))
    torch.library.register_autograd(outer, lambda ctx, gradient: inner(gradient))
    for op in (outer, inner):
        if (op is outer) == (changed == "forward"):
            dr.register(op, f"{rule}; collective m", collective=reduce)
        else:
            dr.register(op, rule)
    x = torch.tensor([1.0, 2.0])
    for settings["op"], expected in (("sum", 3.0), ("max", 2.0)):
        torch.compiler.reset()
        dx = spread(x, mesh, Shard(0), grad=True)
        result = torch.compile(lambda x: outer(x), fullgraph=True)(dx)
        result.backward(dx.detach())
        assert_same(result if changed == "forward" else dx.grad, torch.full((2,), expected))


def collectives_in_forward(function, *args):
    """The results, and how many collectives are left in the graph that computes them."""
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=keep, partition_fn=min_cut_rematerialization_partition)
    results = torch.compile(function, backend=backend, fullgraph=True)(*args)
    return results, sum("functional.all_" in str(node.target) for node in graphs[0].graph.nodes)


def test_collectives_that_look_alike_on_one_rank_are_not_merged(mesh):
    """torch merges no views of a result, but it does merge the copies that one rank pads."""
    kernel = Kernel("running(Tensor x, int power) -> Tensor", lambda x, power: (x**power).cumsum(0))
    dr.register(kernel.op, "x[_ n] -> [_ n]")

    def both(x, weight):
        x = x * 2
        return kernel.op(x, 2) * weight, kernel.op(x, 3) * weight, x

    x, weight = randn(7, 6), randn(1)
    parts = spread(x, mesh, Shard(0)), spread(weight, mesh, R, grad=True)
    found, count = collectives_in_forward(both, *parts)
    assert count == 2
    assert_same(found, both(x, weight))

    def without_a_rule(x):
        return x.full_tensor() * x.full_tensor()

    x = spread(randn(4, 3), mesh, Shard(0), grad=True)
    assert collectives_in_forward(without_a_rule, x)[1] == 1
