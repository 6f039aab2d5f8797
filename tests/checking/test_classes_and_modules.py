"""verify, infer, diagnose, rules() and the commands take Function classes and modules."""

import json
import textwrap

import pytest
import torch
from torch import nn

import dtensor_rules as dr
from dtensor_rules.cli import main

SOURCE = """
    import torch
    import dtensor_rules as dr

    class Scan(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.cumsum(1)

        @staticmethod
        def backward(ctx, grad):
            return grad.flip(1).cumsum(1).flip(1)

    dr.register(Scan, "x[m _] -> [m _]")
    mlp = torch.nn.Sequential(
        torch.nn.Linear(5, 12, bias=False), torch.nn.Tanh(), torch.nn.Linear(12, 7, bias=False)
    )
    dr.wrap(mlp, "input[m _], 0.weight[f _], 2.weight[n f] -> sum[m n]")
"""


@pytest.fixture
def theirs(tmp_path, monkeypatch, request):
    name = f"theirs_{request.node.name}"
    (tmp_path / f"{name}.py").write_text(textwrap.dedent(SOURCE))
    monkeypatch.syspath_prepend(tmp_path)
    return __import__(name)


def test_rules_lists_them(theirs):
    assert (
        dr.rules()[theirs.Scan]
        == dr.rules()[f"{theirs.__name__}.Scan"]
        == dr.Rule("x[m _] -> [m _]")
    )
    assert dr.rules()[theirs.mlp] in dr.rules().values()
    assert len(dr.rules()) == len(dict(dr.rules()))
    assert nn.Tanh() not in dr.rules()


def test_verify_checks_their_rules(theirs):
    x = torch.randn(6, 5, requires_grad=True)
    assert "m" in str(dr.verify(theirs.Scan, (x,)))
    with pytest.raises(dr.RuleViolation):
        dr.verify(theirs.Scan, (x,), rule="x[m n] -> [m n]")
    weight = theirs.mlp[0].weight
    assert dr.verify(theirs.mlp, (x.detach(),)).gradients == ["input", "0.weight", "2.weight"]
    with pytest.raises(dr.RuleViolation):
        dr.verify(theirs.mlp, (x,), rule="input[m k], 0.weight[_ k] -> sum[m _]")
    assert theirs.mlp[0].weight is weight and weight.grad is None


def test_infer_finds_them(theirs, capsys):
    assert dr.infer(theirs.Scan, (torch.randn(6, 5),)).__str__().startswith("x[")
    assert "dtensor_rules.register(Scan, " in capsys.readouterr().out
    rule = dr.infer(theirs.mlp, (torch.randn(6, 5),))
    assert "0.weight[" in str(rule) and "-> sum[" in str(rule)
    assert "dtensor_rules.wrap(module, " in capsys.readouterr().out


def test_diagnose_finds_breaches_of_the_contract(theirs):
    hidden = torch.ones(3, requires_grad=True)

    class Careless(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x.numpy()[:] += torch.rand(3).numpy()
            return x + 1

    def codes(*arguments):
        return {finding.code for finding in dr.diagnose(*arguments)}

    x = torch.zeros(3)
    assert codes(Careless) == {"missing-rule"}
    assert codes(Careless, (x,)) == {
        "missing-rule",
        "undeclared-mutation",
        "undeclared-random",
        "missing-fake",
    }
    dr.register(Careless, "x[m] -> [m]; random", mutates="x", fake=torch.empty_like)
    assert codes(Careless, (x,)) == set() and not x.any()
    assert codes(lambda x: x * hidden, (x,)) == {"missing-rule", "captured-tensor"}
    assert codes(theirs.mlp, (torch.randn(2, 5),)) == set()
    assert codes(theirs.mlp, (torch.randn(2, 3),)) == {"sample-failed"}
    assert codes(nn.BatchNorm1d(3), (torch.randn(4, 3),)) >= {"undeclared-mutation"}


def test_the_commands_take_them(theirs, capsys):
    scan, mlp = f"{theirs.__name__}:Scan", f"{theirs.__name__}:mlp"

    def run(*words):
        status = main([*words, "--json"])
        return status, json.loads(capsys.readouterr().out)

    assert run("list", theirs.__name__) == (0, {f"{theirs.__name__}.Scan": "x[m _] -> [m _]"})
    assert run("verify", scan, "x=6x5")[0] == run("verify", mlp, "input=6x5")[0] == 0
    assert run("verify", f"{theirs.__name__}.Scan", "x=6x5", "--rule", "x[m n] -> [m n]")[0] == 1
    assert run("infer", scan, "x=6x5")[1]["line"].startswith("dtensor_rules.register(Scan")
    plan = run("explain", mlp, "--mesh", "tp=2", "input=6x5", "0.weight=12x5:S0")[1]
    assert plan["choices"] == {"tp": "splits f"} and plan["bytes"] == 0
    assert run("doctor", scan, "x=6x5") == (
        0,
        [{"op": "Scan.apply", "schema": None, "table": [], "findings": []}],
    )
    assert run("doctor", mlp, "input=6x4")[0] == 1


def test_bad_input_names_the_cure(theirs):
    with pytest.raises(dr.RuleError, match=r"(?s)no argument 0.wieght.*Did you mean 0.weight"):
        dr.wrap(theirs.mlp, "input[m _], 0.wieght[f _] -> sum[m _]")
    with pytest.raises(dr.RuleError, match=r"is a module.*wrap"):
        dr.register(theirs.mlp, "input[m _] -> [m _]")
    with pytest.raises(dr.RuleError, match="mutates= and fake= are for"):
        dr.register("aten::sin", "self[...] -> [...]", mutates="self")
    with pytest.raises(dr.RuleError, match="a space between two dims"):
        dr.Rule("x[m.n] -> [m n]")
