"""Rule text: what parses, how it prints, and what is refused with which words."""

import pickle
import random
import re

import pytest

import dtensor_rules as dr
from tests.distributed.random_rules import Case
from tests.distributed.random_sequences import SequenceCase

KINDS = Case, SequenceCase
CANONICAL = [
    "a[...], b[...] -> [...]; linear a+b",
    "x[... v@dim ...] -> [... v ...]; collective v",
    "grad[... _], x[... _], weight[_] -> [... _], sum[_]",
    "x[... k], w[n k], bias[n] -> sum[... n]; linear x, w; once bias",
    "x[... (2 f)] -> [... f]",
    "q[b _ (h _) _], k[b _ h _], v[b _ h _] -> [b _ (h _) _]",
    "x[b s h _] -> [b s h _]; start += offset(s)",
    "x[b (g _)] -> mean[], max[b], min[g], same[]; groups = size(g)",
    "x[m k], out[m k] ->",
    "params[...], lr[] ->; plain lr; keep params; zip",
    "_0[_ _], _1[_] -> [_]",
    "q[b s h _], k[b s h _] -> [b s h _], [b h]; whole s; const table; scratch k; like q; random",
    "x[m n] -> [m n]; shape[0] = size(m); shape[-1] = size(n); random[1] += offset(n)",
    "x[m] -> []; collective m; backward term",
    "x[h w] -> [h w], same[]; n = size(h of x); halo h(0, 2); halo w(all, 1)",
    "q[s], k[s], v[s] -> sum[]; halo s(all, 0) of k; halo s(1, 1) of v; a = bounds(s of k)",
    "x[s], h[_], c[] -> [s], last[_], last[]; carry h, c along s last if flag else nothing",
    "x[s], last[_ _] -> last[_ _]; carry last along s per cu; cu = bounds(s)",
    "w[e] -> sum[]; ids = index(e) else size; others = index(e) else -100",
]


@pytest.mark.parametrize("text", CANONICAL)
def test_canonical_text_prints_as_it_is(text):
    rule = dr.Rule(text)
    assert str(rule) == text
    assert pickle.loads(pickle.dumps(rule)) == dr.Rule(rule) == rule


def as_people_type(text, pick):
    def dims(match):
        return re.sub(r" ", lambda _: pick.choice([" ", ",", " , "]), match[0])

    text = re.sub(r"\[.*?\]", dims, text)
    text = re.sub(r"\.\.\.", lambda _: pick.choice(["...", "…"]), text)
    text = text.replace("->", pick.choice(["->", "→"]))
    spaces = ["", "", " ", "  ", "\n    ", "\t", "\r\n", "\u00a0"]
    text = re.sub(r"[][(),;@]", lambda m: pick.choice(spaces) + m[0] + pick.choice(spaces), text)
    return pick.choice(spaces) + text + pick.choice(["", ";", " ;\n"])


def test_random_rules_round_trip_in_any_spelling():
    pick = random.Random(0)
    for text in CANONICAL * 20 + [kind(seed).rule for seed in range(1000) for kind in KINDS]:
        rule = dr.Rule(text)
        assert str(dr.Rule(str(rule))) == str(rule)
        assert dr.Rule(as_people_type(text, pick)) == rule


def test_the_order_of_clauses_does_not_matter():
    head = "x[m k], b[m] -> sum[m]"
    assert dr.Rule(f"{head}; once b; linear x") == dr.Rule(f"{head}; linear x; once b")


def test_an_error_points_at_its_place():
    with pytest.raises(dr.RuleError) as error:
        dr.Rule("a[m k], b[k n] → [m n]")
    assert str(error.value).splitlines() == [
        "result 0 lacks the factor k, so it must say how ranks combine it",
        "    a[m k], b[k n] → [m n]",
        "                     ^",
        "Write sum[m n] (or mean, max, min, same), or keep k whole by writing _ for it.",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected the name of an argument"),
        ("x[m]", "expected '->'"),
        ("x[m -> [m]", "expected a dim or ']'"),
        ("x[m] w[m] -> [m]", "Put a comma between operands"),
        ("x[m] -> avg[]", "Write mean"),
        ("x[m] -> y[m]", "A result has no name"),
        ("x[m] -> [m], linear x", "Put a semicolon before a clause"),
        ("x[m] -> [m], n = size(m)", "Put a semicolon before a clause"),
        ("x[m] -> [m], zip", "Put a semicolon before a clause"),
        ("x[m] -> [m] [m]", "expected a comma"),
        ("x[m], x[m] -> [m]", "x already has a meaning"),
        ("x[m] -> [m n]", "has the factor n, but no operand does"),
        ("x[...] -> []", "lacks ..., so it must say"),
        ("x[m] -> [... m]", "no operand has ..."),
        ("x[... m ...] -> [... m ...]", "unclear which dims"),
        ("x[a@i b@j] -> [a b]", "room for one @"),
        ("x[.. m] -> [m]", "exactly three dots"),
        ("x[2f] -> [f]", "Put a space between"),
        ("x[4] -> [_]", "a number is not a dim"),
        ("x[(0 f)] -> [f]", "out of range"),
        ("x[(99999999999999999999 f)] -> [f]", "out of range"),
        ("x[m] -> [m]; linaer x", "unknown clause linaer"),
        ("x[m] -> [m]; linear y", "y, which is not an operand"),
        ("x[m] -> [m]; n = size(k)", "k is not a factor"),
        ("x[m] -> [m]; n = offset(m)", "Write n = size"),
        ("x[m] -> [m], random", "Put a semicolon before a clause"),
        ("x[m] -> [m]; like y", "like names y, which is not an operand"),
        ("x[m], y[m] -> [m]; like x; like y", "like only one operand"),
        ("x[m] -> [m]; whole k", "k is not a factor"),
        ("x[m] -> [m]; const x; scratch x", "both const and scratch"),
        ("x[m] -> [m]; s[a] = size(m)", "expected an index"),
        ("x[m] -> [m]; s[0] = size(m); s[0] += offset(m)", "s[0] already has a meaning"),
        ("x[m] -> [m]; s = size(m); s[0] += offset(m)", "s already has a meaning"),
        ("x[m] -> [m]; backward whole", "the rule has none"),
        ("x[m] -> []; collective m; backward", "expected whole or term"),
        ("x[s] -> [s]; halo s(3)", "Write halo s(3, 0)"),
        ("x[s] -> [s]; halo s(-1, 0)", "Numbers are positive"),
        ("x[s] -> [s]; halo s(9999999999, 0)", "out of range"),
        ("x[s] -> [s]; halo t(1, 0)", "t is not a factor"),
        ("x[s] -> sum[]; halo s(1, 0)", "the halo cannot be trimmed off it"),
        ("x[s], w[_] -> [s]; halo s(1, 0) of w", "w lacks the factor s"),
        ("x[s] -> [s]; halo s(1, 0); halo s(2, 0) of x", "two halos along s"),
        ("x[s] -> [s]; halo s(1, 0); collective s", "both halo and collective"),
        ("x[s] -> last[]", "the last value of no state"),
        ("x[s], h[_] -> [s]; carry h along s", "Write last[_] for that result"),
        ("x[s], h[_] -> [s], last[]; carry h along s", "no result is the last value of h"),
        ("x[s], h[s] -> last[s]; carry h along s", "the state h has the factor s"),
        ("x[s], h[] -> last[]; carry h along s; halo s(1, 0)", "name them after `of`"),
        ("x[s t], h[], c[] -> last[], last[]; carry h along s; carry c along t", "one factor"),
        ("x[s], h[_] -> last[_]; carry h along s per cu", "Add cu = bounds(s)"),
        ("x[s], h[] -> last[]; carry h along s per c; c = bounds(s)", "first dim of h is not _"),
        ("x[s], h[] -> last[]; carry h along s last if x", "x already has a meaning"),
        ("x[s], h[] -> last[]; carry h along s; collective s", "not both"),
        ("x[s] -> [s]; cu = bounds(s of k)", "k, which is not an operand"),
        ("x[s] -> [s]; cu = bounds(s); cu = index(s)", "cu already has a meaning"),
        ("x[s] -> [s]; ids = index(s) else none", "expected size or an integer"),
        ("x[µ] -> [µ]", "ASCII letters"),
        ("x[m\0] -> [m]", "unexpected character"),
        ("x[\ud800] ->", "unexpected character"),
        ("__import__('os') ->", "unexpected character"),
        ("x[m] -> [m]" + " " * 20_000, "the limit is 16384"),
        (f"x[{'_ ' * 65}] ->", "more than 64 dims"),
        (", ".join(f"x{i}[]" for i in range(257)) + " ->", "more than 256 operands"),
        (", ".join(f"x{i}[a{i} b{i}]" for i in range(129)) + " ->", "more than 256 factors"),
        (b"x[m] -> [m]", "a rule is text"),
    ],
    ids=lambda value: ascii(value)[1:30],
)
def test_bad_text_is_refused(text, message):
    with pytest.raises(dr.RuleError, match=re.escape(message)):
        dr.Rule(text)
