"""A catch-all kernel: how it fails under subclasses and tracing, and that `repair` cures it."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import dtensor_rules as dr
from dtensor_rules._compat import dispatcher
from dtensor_rules.doctor._isolation import run_isolated

ELEMENTWISE = "_0[...], _1[...] -> [...]"


def like_first(a, *_):
    return a.new_empty(a.shape)


def pair(grad=False):
    torch.manual_seed(0)
    return [torch.randn(5, 4, requires_grad=grad) for _ in range(2)]


def targets(graph):
    return [node.target for node in graph.graph.nodes if node.op == "call_function"]


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **options)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def test_subclass_fails_until_repaired(ops):
    a, b = pair()
    twos = TwoTensor(a, 2 * a), TwoTensor(b, b)
    with pytest.raises(RuntimeError, match="its data is not allocated yet"):
        ops.myadd(*twos)
    assert run_isolated(lambda: ops.first(twos[0])).death == "was killed by SIGSEGV"
    with dr.repair(ops.myadd), dr.repair(ops.first):
        assert_close(ops.myadd(*twos).b, 2 * a + b)
        assert_close(ops.first(twos[0]).a, a[0, 0])
        with torch.inference_mode():
            assert_close(ops.myadd(*twos).a, a + b)


def test_make_fx_records_only_empty_until_repaired(ops):
    assert targets(make_fx(ops.myadd)(*pair())) == [torch.ops.aten.empty.memory_format]
    with dr.repair(ops.myadd):
        assert targets(make_fx(ops.myadd)(*pair())) == [ops.myadd.default]


@pytest.mark.parametrize("name", ["myadd", "mul_beside", "add_into"])
def test_removal_restores_the_table_and_the_schema(ops, name):
    op = getattr(ops, name).default

    def state():
        dumps = torch._C._dispatch_dump(op.name()), dispatcher.computed_table(op.name())
        return *dumps, str(op._schema), dict(op.py_kernels), dispatcher.has_effect(op)

    before = state()
    first = dr.repair(op)
    with dr.repair(op, fake=like_first, mutates=[1]):
        first.remove()  # it was replaced, so this must not undo the second
        assert state() != before
    assert state() == before


@pytest.mark.parametrize(("name", "reference"), [("myadd", torch.add), ("mul_beside", torch.mul)])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_fails_until_repaired(ops, name, reference, backend):
    op = getattr(ops, name).default
    with pytest.raises(RuntimeError, match="CompositeImplicitAutograd"):
        torch.library.register_fake(op, like_first, allow_override=False)
    with pytest.raises(RuntimeError, match="data"):
        compiled(lambda a, b: op(a, b), backend)(*pair())
    with dr.repair(op, fake=like_first):
        assert_close(compiled(lambda a, b: op(a, b), backend)(*pair()), reference(*pair()))


def test_export_keeps_the_name(ops):
    with dr.repair(ops.myadd, fake=like_first):
        program = torch.export.export(Calling(ops.myadd), tuple(pair()))
        for exported in (program, program.run_decompositions()):
            assert targets(exported) == [ops.myadd.default]
            assert_close(exported.module()(*pair()), torch.add(*pair()))


def test_tracing_without_a_fake_kernel_says_so(ops):
    with dr.repair(ops.myadd):
        with FakeTensorMode(), pytest.raises(NotImplementedError, match="fake=fn"):
            ops.myadd(*pair())
        with pytest.raises(NotImplementedError, match="fake=fn"):
            ops.myadd(*(t.to("meta") for t in pair()))


@pytest.mark.parametrize("name", ["mul_inside", "mul_beside"])
@pytest.mark.parametrize("how", ["plain", "subclass", "compiled", "dynamic"])
def test_gradients(ops, name, how):
    op, (a, b) = getattr(ops, name), pair(grad=True)
    with dr.repair(op, fake=like_first):
        if how == "subclass":
            x = TwoTensor(a.detach(), a.detach().clone()).requires_grad_()
            op(x, x).sum().backward()
            assert_close(x.grad.b, 2 * a)
            return
        run = op if how == "plain" else compiled(lambda a, b: op(a, b), dynamic=how == "dynamic")
        run(a, b).sum().backward()
    assert_close((a.grad, b.grad), (b, a))


def test_a_lost_gradient_raises(ops):
    a, b = pair(grad=True)
    ops.cloned_double(a).sum().backward()
    assert_close(a.grad, torch.ones_like(a))  # and not 2
    assert not ops.myadd(a, b).requires_grad
    with dr.repair(ops.cloned_double), dr.repair(ops.myadd, fake=like_first):
        runs = [lambda a, _: ops.cloned_double(a), ops.myadd, compiled(lambda *t: ops.myadd(*t))]
        for run in runs * 2:
            with pytest.raises(RuntimeError, match="has no gradient"):
                (run(a, b) + a).sum().backward()


def test_a_formula_can_follow_the_repair(ops):
    a, b = pair(grad=True)
    with (
        dr.repair(ops.myadd, fake=like_first),
        torch.library._scoped_library("broken", "FRAGMENT") as lib,
    ):
        torch.library.register_autograd("broken::myadd", lambda _, g: (g, 3 * g), lib=lib)
        ops.myadd(a, b).sum().backward()
        compiled(lambda a, b: ops.myadd(a, b))(a, b).sum().backward()
    assert_close((a.grad, b.grad), (torch.full_like(a, 2), torch.full_like(a, 6)))


def test_indices_through_pointers_keep_their_gradient(library):
    def largest(x):
        return x.flatten()[torch.tensor([x.detach().numpy().argmax()])]

    library.define("largest(Tensor x) -> Tensor")
    library.impl("largest", largest, "CompositeImplicitAutograd")
    x = torch.tensor([1.0, 5.0, 2.0], requires_grad=True)
    with dr.repair(f"{library.ns}::largest") as handle:
        handle.op(x).sum().backward()
    assert x.grad.tolist() == [0, 1, 0]


def test_an_honest_composite_is_no_worse(ops):
    a, b = pair(grad=True)
    before = targets(make_fx(ops.honest)(a, b))
    with dr.repair(ops.honest):
        assert targets(make_fx(ops.honest)(a, b)) == before
        compiled(lambda a, b: ops.honest(a, b))(a, b).sum().backward()
        assert_close(a.grad, a.cos() * b)
        assert torch.autograd.gradgradcheck(ops.honest, (a.double(), b.double()))
        assert_close(torch.vmap(ops.honest)(a, b), a.sin() * b)
        assert_close(torch.func.grad(lambda a: ops.honest(a, b).sum())(a), a.cos() * b)
        nested = torch.nested.as_nested_tensor([a.detach(), a.detach()[:2]])
        assert_close(ops.honest(nested, nested)[0], a.sin() * a)
        exported = torch.export.export(Calling(ops.honest), (a, b)).run_decompositions()
        assert_close(exported.module()(a, b), a.sin() * b)


@pytest.mark.parametrize("name", ["add_into", "add_and_return"])
def test_mutation(ops, name):
    op = getattr(ops, name)
    fake = like_first if name == "add_and_return" else None

    def run(x, total):
        op(x, total)
        return total + 1

    x, total = pair()
    expected = x + total
    with dr.repair(op, fake=fake, mutates=["_1"]):
        assert_close(compiled(run)(x, total), expected + 1)
    assert_close(total, expected)
    with dr.repair(op, fake=fake), pytest.raises(RuntimeError, match=r"mutates=\['_1'\]"):
        op(TwoTensor(x, x), TwoTensor(total, total.clone()))


@pytest.mark.parametrize("turned_on", [{"on": True}, {"mode": 2}, {"rate": 0.5}, {}])
def test_a_hidden_write_that_starts_late_is_found(library, turned_on):
    calls = []

    def step(x, on=False, mode=1, rate=0.0):
        x.numpy()[...] += on or mode == 2 or rate or len(calls) >= 7
        calls.append(x)

    library.define("step(Tensor x, bool on=False, int mode=1, float rate=0) -> ()")
    library.impl("step", step, "CompositeImplicitAutograd")
    x = torch.zeros(2)
    with dr.repair(f"{library.ns}::step") as handle:
        handle.op(TwoTensor(x, x.clone()))
        while len(calls) < (5 if turned_on else 7):
            handle.op(x)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="wrote to x"):
                handle.op(x, **turned_on)


def test_infer_and_verify_take_a_repaired_op(ops):
    with dr.repair(ops.mul_inside):
        rule = dr.infer(ops.mul_inside, pair(), quiet=True)
        assert dr.verify(ops.mul_inside, pair(grad=True), rule=rule).gradients == ["_0", "_1"]
        with pytest.raises(dr.RuleViolation):
            dr.verify(ops.mul_inside, pair(), rule=f"{ELEMENTWISE}; linear _0+_1")


def test_lists_keywords_and_optional_tensors(library):
    def total(xs, bias=None, *, outs, scale=2.0):
        for out in outs:
            out.numpy()[...] += scale * sum(x.numpy() for x in xs)

    library.define("total.o(Tensor[] xs, Tensor? bias=None, *, Tensor[] outs, float scale=2) -> ()")
    library.impl("total.o", total, "CompositeImplicitAutograd")
    x, out = torch.ones(2), torch.zeros(2)
    with dr.repair(f"{library.ns}::total.o", mutates="outs") as handle:
        op = handle.op
        compiled(lambda x, out: op([x, x], outs=[out]))(x, out)
    assert out.tolist() == [4, 4]


def test_bad_requests(ops):
    with pytest.raises(ValueError, match="no catch-all"):
        dr.repair(ops.mul_sound)
    with pytest.raises(ValueError, match="intercept"):
        dr.repair("aten::selu")
    with pytest.raises(ValueError, match="no such argument"):
        dr.repair(ops.add_into, mutates=["out"])
    with pytest.raises(ValueError, match="no tensor"):
        dr.repair(ops.log_catch_all, mutates=[1])
    with pytest.raises(TypeError, match="must be a function"):
        dr.repair(ops.myadd, fake=torch.empty(3))
    with pytest.raises(TypeError, match=r"fake= takes \(a\), so it cannot be called as .*myadd"):
        dr.repair(ops.myadd, fake=lambda a: a)


@pytest.mark.distributed(world_size=2, backend="gloo")  # the kernels are host code
class TestWithDTensor:
    @staticmethod
    def sharded(mesh, tensors, placements=None):
        pairs = zip(tensors, placements or [Shard(0)] * 2, strict=True)
        return [
            distribute_tensor(t.detach(), mesh, [p]).requires_grad_(t.requires_grad)
            for t, p in pairs
        ]

    def test_fails_until_repaired(self, ops, mesh):
        a, b = self.sharded(mesh, pair())
        with pytest.raises(RuntimeError, match="its data is not allocated yet"):
            ops.myadd(a, b)
        with pytest.raises(dr.RuleError, match="repair"):
            dr.register(ops.myadd, ELEMENTWISE)
        with dr.repair(ops.myadd):
            with pytest.raises(dr.ShardingError, match="has no sharding rule"):
                ops.myadd(a, b)
            dr.register(ops.myadd, ELEMENTWISE)
            with CommDebugMode() as collectives:
                result = ops.myadd(a, b)
            assert collectives.get_total_counts() == 0
            assert_close(result.full_tensor(), torch.add(*pair()))
            with pytest.raises(RuntimeError, match="has no gradient"):
                ops.myadd(a.requires_grad_(), b).sum().backward()

    @pytest.mark.parametrize("name", ["mul_inside", "mul_beside"])
    @pytest.mark.parametrize("compile_it", [False, True])
    def test_gradients(self, ops, mesh, name, compile_it):
        op, whole = getattr(ops, name), pair(grad=True)
        a, b = self.sharded(mesh, whole, (Shard(0), Replicate()))
        with dr.repair(op, fake=like_first):
            dr.register(op, ELEMENTWISE)
            run = compiled(lambda a, b: op(a, b)) if compile_it else op
            run(a, b).sum().backward()
        assert_close([b.grad.full_tensor(), a.grad.full_tensor()], whole)

    def test_an_honest_composite_needs_no_rule(self, ops, mesh):
        whole = pair(grad=True)
        a, b = self.sharded(mesh, whole)
        with dr.repair(ops.honest, fake=like_first):
            ops.honest(a, b).sum().backward()
            with torch.inference_mode():
                result = ops.honest(*self.sharded(mesh, pair()))
                assert_close(result.full_tensor(), whole[0].sin() * whole[1])
        assert_close(b.grad.full_tensor(), whole[0].sin())

    def test_a_moved_argument_is_written_back(self, ops, mesh):
        x, total = self.sharded(mesh, pair(), (Shard(0), Shard(1)))
        with dr.repair(ops.add_into, mutates=["_1"]):
            dr.register(ops.add_into, "_0[m _], _1[m _] ->")
            ops.add_into(x, total)
        assert total.placements == (Shard(1),)
        assert_close(total.full_tensor(), torch.add(*pair()))
