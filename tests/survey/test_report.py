"""What a survey meets in one process, and what it says of each kernel."""

import copy
import json
import os
import runpy
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import dtensor_rules as dr
from tests.doctor.building import load_broken
from tests.survey.support import by_name, function_of, op_of, rule_for, surveyed


def test_a_model_of_ordinary_ops_needs_nothing_and_computes_the_same():
    def step():
        torch.manual_seed(0)
        list(torch.utils.data.DataLoader(copy.deepcopy(torch.ones(3, 2)), shuffle=True))
        model = torch.nn.Sequential(
            torch.nn.Conv1d(3, 4, 3), torch.nn.Softplus(), torch.nn.Dropout()
        )
        optimizer = torch.optim.AdamW(model.parameters())
        (model(torch.randn(4, 3, 8)) * torch.tensor([2.0])).sum().backward()
        optimizer.step()
        return model.state_dict(), torch.get_rng_state()

    with dr.survey() as found:
        seen = step()
    after = torch.get_rng_state()
    torch.testing.assert_close(seen, step(), rtol=0, atol=0)
    assert torch.equal(after, seen[1])
    assert [it.name for it in found.kernels if "softplus" not in it.name] == []
    assert "backward pass" not in str(found)


def test_it_leaves_classes_and_the_registry_as_they_were():
    base = function_of(torch.sin)
    before, ruled = dict(vars(base)), set(dr.rules())
    with dr.survey() as found:
        derived = type("Derived", (base,), {"__module__": __name__})
        derived.apply(torch.randn(4))
        base.forward(torch.autograd.function.FunctionCtx(), torch.randn(4))
    assert dict(vars(base)) == before and "forward" not in vars(derived)
    assert set(dr.rules()) == ruled
    assert [it.name for it in found.new] == [f"{__name__}.Derived"]
    assert "No backward pass ran" in str(found)


def test_kernels_inside_a_function_are_covered_by_its_rule_and_those_in_a_checkpoint_are_not():
    inner, outer, unwrapped = (op_of(lambda x: x + 1) for _ in range(3))
    covering = function_of(lambda x: inner(x.detach()) * x)
    wrapped = dr.wrap(lambda x: x * unwrapped(x.detach()), "x[...] -> [...]")

    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, run, x):
            return run(x)

    x = torch.randn(4, requires_grad=True)
    with dr.survey() as found:
        checkpoint(covering.apply, wrapped(x), use_reentrant=True).sum().backward()
        Recompute.apply(outer, x)
    statuses = {it.name.rpartition(".")[2]: it.status for it in found.kernels}
    assert statuses == {covering.__name__: "split", "Recompute": "open", outer.name(): "split"}


def test_a_crash_costs_only_its_own_kernel():
    pid = os.getpid()
    crashes = op_of(lambda x: x + 1 if os.getpid() == pid else os.kill(os.getpid(), signal.SIGSEGV))
    fragile = op_of(lambda x: x + 1 if x.shape[1] == 4 else os.kill(os.getpid(), signal.SIGSEGV))
    found = surveyed(lambda: fragile(crashes(torch.randn(6, 4))))
    assert by_name(found, crashes).status == "unchecked"
    assert by_name(found, crashes).rule.default == "x[...] -> [...]; whole"
    assert rule_for(by_name(found, fragile)) == "x[m _] -> [m _]"
    assert not found.ok


def test_a_kernel_with_a_generator_of_its_own_is_flagged():
    source = torch.Generator().manual_seed(0)
    noisy = op_of(lambda x: x + torch.rand(x.shape, generator=source))
    (kernel,) = surveyed(lambda: noisy(torch.randn(6, 4))).kernels
    assert kernel.status == "unchecked" and "two equal calls" in str(kernel)


def test_a_random_kernel_is_split_and_says_random():
    dropping = op_of(lambda x: x * (torch.rand_like(x) < 0.5))
    (kernel,) = surveyed(lambda: dropping(torch.randn(6, 4))).kernels
    assert (kernel.status, rule_for(kernel).rpartition("; ")[2]) == ("split", "random")


def test_catch_alls_are_repaired_and_sound_composites_left_alone():
    ops = load_broken()
    a, b = torch.rand(6, 4, requires_grad=True), torch.rand(6, 4)
    with dr.survey() as found:
        ops.mul_inside(ops.honest(a, b), b).sum().backward()
        ops.add_into(b, torch.zeros(6, 4))
        ops.mul_raw_forward(a, b)
    kernels = {it.name.removeprefix("broken::"): it for it in found.kernels}
    assert {name: it.status for name, it in kernels.items()} == {
        "honest": "open",
        "mul_inside": "split",
        "add_into": "split",
        "mul_raw_forward": "none",
    }
    assert kernels["mul_inside"].repairs and kernels["add_into"].mutates == ["_1"]
    assert "catch-all" in [it.code for it in kernels["mul_inside"].findings]
    assert "autograd-no-redispatch" in str(kernels["mul_raw_forward"])


def test_a_backward_that_reads_memory_runs_on_the_shards_and_is_then_known(tmp_path):
    op = op_of(torch.neg)
    torch.library.register_autograd(op, lambda ctx, grad: torch.from_numpy(-grad.numpy().copy()))
    x = torch.randn(6, 4, requires_grad=True)
    first = surveyed(lambda: op(x).backward(torch.ones(6, 4)))
    assert first.kernels[0].on_shards and not first.kernels[0].needs_attention
    first.write(tmp_path / "rules.py")
    runpy.run_path(str(tmp_path / "rules.py"))
    assert dr.verify(op, (x,), gradients=True).gradients == ["x"]
    assert surveyed(lambda: op(x).backward(torch.ones(6, 4))).ok


def test_an_existing_rule_is_checked():
    right, wrong = (op_of(lambda x: x.softmax(1)) for _ in range(2))
    dr.register(right, "x[m _] -> [m _]")
    dr.register(wrong, "x[m n] -> [m n]")
    found = surveyed(lambda: wrong(right(dr.ops.softmax(torch.randn(6, 4)))))
    assert [it.status for it in found.kernels] == ["known", "known", "wrong"]
    assert "wrong when n is split" in str(found) and not found.ok and not found.new
    assert json.loads(json.dumps(found.as_dict()))["kernels"][2]["status"] == "wrong"


def test_a_strategy_that_fails_is_replaced_for_those_calls_alone():
    x = torch.randn(6, 4)
    with dr.survey() as found, torch.inference_mode():
        F.linear(x[x[:, 0] > 0], x)[torch.tensor([0])]
    (kernel,) = found.kernels
    assert (kernel.name, kernel.status) == ("aten::index.Tensor", "whole")
    assert "!= torch.bool" in kernel.unless and "strategy-fails" in str(kernel)


def test_an_op_that_addresses_memory_gets_no_rule():
    (kernel,) = surveyed(lambda: torch.randn(6, 4).as_strided_((4, 6), (1, 4))).kernels
    assert kernel.status == "none"


def test_a_compiled_function_and_another_thread_are_met():
    first, second = function_of(torch.sin), function_of(torch.cos)
    compiled = torch.compile(lambda x: first.apply(x), fullgraph=True)
    with dr.survey() as found, ThreadPoolExecutor(1) as pool:
        pool.submit(second.apply, compiled(torch.randn(4))).result()
    assert [it.status for it in found.kernels] == ["split", "split"]


def test_misuse_is_refused_and_the_next_survey_works():
    with pytest.raises(dr.ShardingError, match="another survey"), dr.survey(), dr.survey():
        pass
    with pytest.raises(dr.ShardingError, match="below the with statement"), dr.survey() as found:
        found.write("never.py")
    with dr.survey() as found:
        pass
    assert found.ok and not found.kernels
