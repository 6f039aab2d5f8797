"""The commands explain and list."""

import json
import subprocess
import sys

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard

from dtensor_rules.cli import main
from dtensor_rules.cli._samples import TensorSample, parse_value
from tests.distributed.support import strided

MATMUL = "a[m k], b[k n] -> sum[m n]"


def explain(capsys, *words):
    assert main(["explain", *words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_explain_counts_bytes(capsys):
    words = MATMUL, "a=512x64:S0,S0", "--mesh", "dp=2,tp=4", "b=64x32:R,S1:bfloat16"
    report = explain(capsys, *words)
    assert report["choices"] == {"dp": "splits m", "tp": "splits m"}
    (step,) = report["steps"]
    assert (step["tensor"], step["kind"], step["mesh_dim"]) == ("b", "all_gather", "tp")
    assert step["bytes"] == report["bytes"] == 64 * 32 * 2 * 3 // 4
    assert "splitting n would send" in step["why"]


def test_a_count_is_a_tensor_of_one_dim_in_every_command(capsys):
    assert explain(capsys, "xs[n], w[n] -> [n]", "xs=[8,8]", "w=8", "--mesh", "2")["bytes"] == 0
    for command in ("doctor", "verify"):
        assert main([command, "dtensor_rules::rms_norm", "x=4x8", "weight=8"]) == 0


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["x[m _] -> [m _]", "x=5x2:S0"], "would leave a shard empty"),
        (["x[m] -> max[]", "x=5:S0"], "result 0 needs a value from every rank"),
        (["x[(n 4)] -> [n]", "x=40:S0"], "inside a block"),
        (["x[(2 f)] -> [f]", "x=16:S0"], "every packed piece"),
        (["x[m] -> [m]", "x=8:P(max)"], "does not say linear x"),
        (["x[m], s[] ->", "x=8:S0", "s=()", "--mutates", "s"], "s is mutated and lacks m"),
        (["xs[m _] -> [m _]; zip", "xs=[8x2:S0,5x2:S0]"], "m = 5 over 4 ranks"),
        (["x[... _@d ...] -> [... _ ...]", "x=8x8:S1", "d=-1"], "so it stays whole"),
    ],
)
def test_explain_says_why(capsys, words, why):
    assert why in explain(capsys, *words, "--mesh", "4")["steps"][0]["why"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a=8x8:S0", "--mesh", "4"], "b, which is not given"),
        (["a=8x8:S0", "b=8x8", "--mesh", "2,2"], "the mesh has 2 dims"),
        (["a=8x8:S2", "b=8x8", "--mesh", "2"], "a has 2 dims"),
        (["a=8x8:Q", "b=8x8", "--mesh", "2"], "neither a dtype nor a placement"),
        (["a=8xx8", "b=8x8", "--mesh", "2"], "is not a shape"),
        (["a=(8 8):S0", "b=8x8", "--mesh", "2"], "is not a shape"),
        (["a=(8,8", "b=8x8", "--mesh", "2"], "is not a shape"),
        (["a=8x8:fp17", "b=8x8", "--mesh", "2"], "neither a dtype nor a placement"),
        (["a=" + "[" * 5000 + "]" * 5000, "b=8x8", "--mesh", "2"], "lists do not nest"),
        (["a=8x8", "b=8x8", "--mesh", "2,,4"], "is not a mesh shape"),
        (["a=8x8", "b=4x8", "--mesh", "2"], "k is 8 by a"),
        (["a=8x8", "b=1.5", "--mesh", "2"], "is not a tensor"),
        (["a=8x8", "b=8x8", "--mesh", "0"], "is not a mesh shape"),
        (["a=8x8", "b=8x8", "c", "--mesh", "2"], "Write NAME=VALUE"),
        (["a=8x8", "b=8x8", "--mesh", "2", "--import", "no_such_module"], "cannot import"),
    ],
)
def test_bad_input_exits_with_2(capsys, words, message):
    assert main(["explain", MATMUL, *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(), (8,), (8, 16)])
def test_shapes_as_python_prints_them(shape):
    for text in (f"{shape}", f"{torch.Size(shape)}", f"{list(shape)}:", f"{shape}: float32"):
        assert parse_value("x", text).shape == shape
    assert [it.shape for it in parse_value("xs", f"{[shape, torch.Size(shape)]}")] == [shape] * 2


def test_placements_as_python_prints_them():
    placements = Shard(1), Replicate(), Partial("max"), strided(0, 2), Partial()
    texts = [f"{placements}", f"{list(placements)}", "".join(map(str, placements))]
    texts += ["Shard(-1), Replicate(), Partial('max'), _StridedShard(0, split_factor=2), Partial()"]
    expected = TensorSample((8, 16), torch.bfloat16, placements)
    for text in texts:
        assert parse_value("x", f"(8, 16):{text}:torch.bfloat16") == expected
        assert parse_value("xs", f"[8x16:{text}:bf16, 8x16:bf16:{text}]") == [expected] * 2
    assert parse_value("x", f"8:{(Shard(0),)}").placements == (Shard(0),)


def test_short_names_of_dtypes():
    names = {"bf16": "bfloat16", "FP16": "float16", "f32": "float32", "fp64": "float64"}
    names |= {"i64": "int64", "u8": "uint8", "f8e4m3fn": "float8_e4m3fn", "half": "float16"}
    for short, name in names.items():
        assert parse_value("x", f"8:{short}").dtype == getattr(torch, name)
        assert parse_value("mode", short) == short


@pytest.mark.parametrize(
    "mesh",
    ["2, 4", "(2, 4)", "[2,4]", "2 x 4", "2 4", "torch.Size([2, 4])", "(dp=2, tp=4)", "dp=2 tp=4"],
)
def test_meshes_as_people_write_them(capsys, mesh):
    report = explain(capsys, "x[_] -> [_]", "x=(64,):(Replicate(), Shard(dim=0))", "--mesh", mesh)
    assert report["bytes"] == 64 * 4 * 3 // 4


def test_every_command_takes_pasted_tensors(capsys):
    words = "dtensor_rules::swiglu", "gate=(4, 8):fp32", "up=torch.Size([4, 8])"
    for command in (["doctor"], ["verify"], ["infer"], ["explain", "--mesh={'dp': 2, 'tp': 2}"]):
        assert main([*command, *words]) == 0, capsys.readouterr().err


def test_declared_types_tell_numbers_from_shapes_and_dtypes_from_text(capsys):
    words = "aten::sum.dim_IntList", "self=(4,8)", "dim=(0,1)", "dtype=bf16"
    assert main(["doctor", *words]) == 0, capsys.readouterr()
    capsys.readouterr()
    for sizes in ("(8, 4)", "(8,-1)", "torch.Size([8, 4])"):
        words = "x[m _] -> [m _]; shape[0] = size(m)", "x=(8,4):S0", f"shape={sizes}", "--mesh=2"
        assert explain(capsys, *words)["choices"] == {"0": "splits m"}


def test_list_loads_the_users_module(tmp_path):
    (tmp_path / "my_ops.py").write_text(
        "import torch, dtensor_rules\n"
        "torch.library.define('mine::f', '(Tensor x) -> Tensor')\n"
        "dtensor_rules.register('mine::f', 'x[m,n] -> [m,n]')\n"
    )
    command = ["-m", "dtensor_rules", "list", "mine", "--import", str(tmp_path / "my_ops.py")]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    assert done.stdout == "mine::f  x[m n] -> [m n]\n"


def test_a_count_for_a_tensor_is_its_one_dim(capsys):
    for length in ("6", "6:"):
        assert (
            main(["explain", "x[m n], w[n] -> [m n]", "x=4x6:S1", f"w={length}", "--mesh=2"]) == 0
        )
    out = capsys.readouterr().out
    assert out == 2 * out[: len(out) // 2]
