import pytest
import torch
import torch.nn.functional as F

import dtensor_rules as dr
from tests.checking import ops
from tests.checking.ops import integers, op, randn


def _step(params, grads, rate):
    for param, grad in zip(params, grads, strict=True):
        param.sub_(grad.sign() * rate)


def _copy(x, *, out):
    out.copy_(x.exp())


def _heads(qkv, heads):
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).unbind(-3)
    return (v * (q * k).softmax(-1)).flatten(-2)


def _by_counts(x, counts):
    return torch.cat([part.softmax(0) for part in x.split(counts.tolist())])


def _by_offsets(x, ends):
    pairs = zip(ends.tolist(), ends[1:].tolist(), strict=False)
    return torch.cat([x[start:end].softmax(0) for start, end in pairs])


CASES = {
    "linear": (
        ops.linear,
        (randn(4, 4), randn(4, 4, seed=1), randn(4)),
        "x[... n], w[k n], bias[k] -> sum[... k]; linear x, w; once bias",
    ),
    "all zeros": (lambda x: x.cumsum(0), (torch.zeros(4, 4),), "x[_ m] -> [_ m]; linear x"),
    "integer zeros": (
        lambda x: x.cumsum(1),
        (torch.zeros(4, 4, dtype=torch.int64),),
        "x[m _] -> [m _]",
    ),
    "equal sizes": (
        lambda x, w: (x * w.view(-1, 1)).tanh(),
        (randn(4, 4), randn(4)),
        "x[m n], w[m] -> [m n]",
    ),
    "broadcasting": (
        lambda a, b: a + b,
        (randn(3, 1, 5), randn(4, 1)),
        "a[...], b[...] -> [...]; linear a+b",
    ),
    "reductions": (
        lambda x: (x.mean(1), x.amax(1), x.amin(1), x.square().sum(1)),
        (randn(2, 5),),
        "x[m n] -> mean[m], max[m], min[m], sum[m]",
    ),
    "a test": (lambda x: x.isinf().any(), (randn(5),), "x[...] -> max[]"),
    "dim argument": (ops.softmax, (randn(2, 4, 3), 1), "x[... _@dim ...] -> [... _ ...]"),
    "a dim argument of any name": (
        lambda x, along: x.cumsum(along).exp(),
        (randn(2, 3), 1),
        "x[... _@along ...] -> [... _ ...]",
    ),
    "an argument that is named dim, and is none": (
        lambda x, dim: x.exp() / dim,
        (randn(2, 3), 1),
        "x[...] -> [...]",
    ),
    "an offset that equals a size by chance": (
        lambda x, seen: x + torch.arange(seen, seen + len(x)).sin(),
        (randn(4), 4),
        "x[m] -> [m]; seen += offset(m)",
    ),
    "packed": (ops.packed, (randn(3, 8),), "x[... (2 n)] -> [... n]"),
    "blocks": (ops.quantize, (randn(3, 24),), "x[... (n 4)] -> [... (n 4)], [... n]"),
    "size argument": (
        ops.group_norm,
        (randn(2, 6, 4), 3),
        "x[m (n _) _] -> [m (n _) _]; groups = size(n)",
    ),
    "packed heads": (
        _heads,
        (randn(2, 36), 4),
        "qkv[... (3 n _)] -> [... (n _)]; heads = size(n)",
    ),
    "an argument that equals a size by chance": (
        lambda x, tile: x.sin(),
        (randn(4), 4),
        "x[...] -> [...]",
    ),
    "grouped heads": (
        ops.attend,
        (randn(2, 4, 2, 2), randn(2, 2, 2, 2), randn(2, 2, 2, 2, seed=1)),
        "q[m (n g) k _], k[m n _ _], v[m n _ p] -> [m (n g) k p]; linear v",
    ),
    "a short last block": (
        lambda w, s: w * s.repeat_interleave(4, 0)[: len(w)],
        (randn(14, 3), randn(4, 3)),
        "w[(m 4) n], s[m n] -> [(m 4) n]; linear w, s",
    ),
    "offset": (
        ops.positions,
        (randn(2, 5, 3), 7),
        "x[m n k] -> [m n k]; start += offset(n)",
    ),
    "indices": (
        F.embedding,
        (integers(5, 4), randn(5, 3)),
        "input[...], weight[_ n] -> [... n]; linear weight",
    ),
    "zip": (
        _step,
        ([randn(3, 2), randn(5)], [randn(3, 2, seed=1), randn(5, seed=1)], 0.1),
        "params[...], grads[...] ->; zip",
    ),
    "a list": (
        lambda xs: torch.cat(xs, 1),
        ([randn(3, 2), randn(3, 4)],),
        "xs[m _] -> [m _]; linear xs",
    ),
    "a mutated statistic": (ops.observe, (randn(4), randn()), "x[_], amax[] -> [_]"),
    "ignored targets": (ops.loss, (randn(6, 4), integers(4, 6)), "logits[_ _], target[_] -> []"),
    "unlike results in a list": (
        lambda x: [x.exp(), x.sum(0)],
        (randn(3, 2),),
        "x[m n] -> [m n], sum[n]",
    ),
    "indices that happen not to collide": (
        lambda x, at: x.new_zeros(8).scatter(0, at.flatten(), x.flatten()),
        (randn(4, 1), torch.tensor([[5], [0], [7], [2]])),
        "x[_ _], at[_ _] -> [_]; linear x",
    ),
    "segments of equal counts": (
        _by_counts,
        (randn(8, 3), torch.tensor([2, 2, 2, 2])),
        "x[_ m], counts[_] -> [_ m]",
    ),
    "evenly spaced segments": (
        _by_offsets,
        (randn(16, 3), torch.arange(0, 17, 4)),
        "x[_ m], ends[_] -> [_ m]",
    ),
    "indices in order": (
        lambda x, at: x.new_zeros(6, x.shape[1]).index_copy(0, at, x).sum(0),
        (randn(6, 3), torch.arange(6)),
        "x[_ m], at[_] -> [m]; linear x",
    ),
    "balanced routing": (
        lambda x, expert: x * (F.one_hot(expert, 4).cumsum(0).gather(1, expert[:, None]) <= 6),
        (randn(12, 2), torch.arange(12) % 4),
        "x[_ m], expert[_] -> [_ m]; linear x",
    ),
    "a flag as a float": (lambda x: x.isinf().any().double(), (randn(5),), "x[...] -> max[]"),
    "a number": (ops.count, (randn(4),), "x[_] -> [_], []"),
    "a size that depends on data": (lambda x: x[x != 0], (randn(6),), "x[_] -> [_]"),
}


@pytest.mark.parametrize("case", CASES)
def test_it_finds(case):
    subject, args, expected = CASES[case]
    assert dr.infer(subject, args, quiet=True) == dr.Rule(expected)


def test_the_printed_line_registers_the_rule(capsys):
    subject = op("copy(Tensor x, *, Tensor(a!) out) -> ()", _copy, fake=False)
    rule = dr.infer(subject, (randn(3, 2),), {"out": torch.zeros(3, 2, dtype=torch.float64)})
    assert rule == dr.Rule("x[...], out[...] ->")
    assert capsys.readouterr().out == f'dtensor_rules.register("{subject.name()}", "{rule}")\n'
    assert subject not in dr.rules()


def test_it_says_what_the_rule_rests_on(capsys):
    def total(x, weight=None, keepdim=False):
        return x.sum(1, keepdim)

    dr.infer(total, (randn(1, 3),))
    assert capsys.readouterr().out.splitlines() == [
        "# Tried only with weight=None, keepdim=False. Other values may need another rule.",
        "# Dims of size 1 or 0 in x were too small to split.",
        'dtensor_rules.wrap(total, "x[_ m] -> sum[_]; linear x")',
    ]


def test_it_says_that_a_block_size_comes_from_the_sample(capsys):
    dr.infer(ops.quantize, (randn(8),))
    assert "# The block sizes in (m 4) may hold" in capsys.readouterr().out


def test_it_refuses_a_random_function():
    with pytest.raises(dr.RuleViolation, match="draws random numbers"):
        dr.infer(F.dropout, (randn(4, 4),))
