"""Rules held against schemas and signatures. None of this needs a process group."""

import inspect
import re

import pytest
import torch

import dtensor_rules as dr
from tests.distributed.support import Kernel


@pytest.fixture
def op():
    schema = "f(Tensor x, Tensor? weight, int groups, float eps) -> (Tensor, Tensor)"
    return Kernel(schema, None, fake=False).op


def test_every_spelling_names_the_op(op):
    namespace = op.namespace
    spellings = [f"{namespace}::f", f"{namespace}.f", f"{namespace}::f.default", op.overloadpacket]
    for i, spelling in enumerate([op, *spellings]):
        rule = dr.Rule(f"x[m{i}] -> [m{i}], [m{i}]")
        dr.register(spelling, rule)
        assert all(dr.rules()[key] == rule for key in (op, *spellings))
    assert f"{namespace}::f" in list(dr.rules())
    assert "no::such_op" not in dr.rules()
    with pytest.raises(TypeError):
        dr.rules()[op] = rule


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("x[m], wieght[m] -> [m], [m]", "no argument wieght.*Did you mean weight"),
        ("x[m] -> [m]", "returns 2 results, but the rule has 1"),
        ("x[m] -> [m], [m], [m]", "returns 2 results, but the rule has 3"),
        ("x[m] -> [m], [m]; eps = size(m)", "eps is of type float, but size needs an int"),
        ("x[m] -> [m], [m]; groups[0] = size(m)", r"\[0\] needs a list of ints"),
        ("x[m] -> [m], [m]; const eps", "eps is of type float, not a tensor"),
        ("x[m@eps] -> [m], [m]", "@ needs an int"),
        ("x[m], groups[] -> [m], [m]", "groups is of type int, not a tensor"),
        ("x[m], _0[m] -> [m], [m]", "are the same argument"),
        ("x[(g _)] -> [g], [g]", "nothing tells the size of g"),
        ("x[m] -> [m], [m]; collective m", "no function is given for when m is split"),
        (lambda group: "", "takes group, but there is no such argument.*Did you mean groups"),
        (lambda *args: "", "Name just the arguments"),
        (None, "a rule is text"),
    ],
)
def test_a_rule_at_odds_with_the_schema_is_refused_and_the_old_one_stays(op, rule, message):
    dr.register(op, "x[_] -> [_], [_]")
    with pytest.raises(dr.RuleError, match=f"(?s){op.name()}.*{message}"):
        dr.register(op, rule)
    assert str(dr.rules()[op]) == "x[_] -> [_], [_]"


def test_a_collective_needs_its_clause(op):
    with pytest.raises(dr.RuleError, match="the rule never calls for it"):
        dr.register(op, "x[m] -> [m], [m]", collective=print)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("dtensor_rules::softmx", "Did you mean dtensor_rules::softmax?"),
        ("softmax", "Write namespace::name"),
        (torch.ops.aten.add, "several overloads"),
        (print, "use dtensor_rules.wrap"),
    ],
)
def test_an_unknown_op_is_refused(target, message):
    with pytest.raises(dr.RuleError, match=re.escape(message)):
        dr.register(target, "x[m] -> [m]")


def test_a_catch_all_op_is_refused():
    with torch.library._scoped_library("test_catch_all", "DEF") as library:
        library.define("f(Tensor x) -> Tensor")
        library.impl("f", torch.clone, "CompositeImplicitAutograd")
        library.impl("f", torch.clone, "MPS")  # of no use on this machine
        with pytest.raises(dr.RuleError, match=r"catch-all.*dtensor_rules\.repair"):
            dr.register("test_catch_all::f", "x[m] -> [m]")


@pytest.mark.parametrize("give", [dr.register, dr.wrap])
def test_a_random_op_is_refused(give):
    tags = (torch.Tag.nondeterministic_seeded,)
    op = Kernel("noise(Tensor x) -> Tensor", torch.rand_like, tags=tags).op
    with pytest.raises(dr.RuleError, match=r"random op.*equal seeds"):
        give(op, "x[m] -> [m]")
    give(op, "x[m] -> [m]; random")


def test_wrap_checks_the_signature_and_keeps_it():
    def norm(x, weight, eps: float = 1e-6):
        """Normalises."""

    wrapped = dr.wrap(norm, "x[m], _1[m] -> [m]")
    assert (wrapped.__name__, wrapped.__doc__) == ("norm", "Normalises.")
    assert inspect.signature(wrapped) == inspect.signature(norm)
    with pytest.raises(dr.RuleError, match=r"(?s)norm.*no argument y"):
        dr.wrap(norm, "y[m] -> [m]")
    with pytest.raises(dr.RuleError, match="size needs an int"):
        dr.wrap(norm, "x[m] -> [m]; eps = size(m)")
    with pytest.raises(dr.RuleError, match=r"mutates names 'wait'.*Did you mean weight"):
        dr.wrap(norm, "x[m] ->", mutates=["wait"])


def test_explain_needs_a_rule_and_dtensors(op):
    with pytest.raises(dr.RuleError, match="has no rule"):
        dr.explain(op, ())
    with pytest.raises(dr.ShardingError, match="no argument is a DTensor"):
        dr.explain(dr.wrap(abs, "_0[m] -> [m]"), (torch.ones(3),))
