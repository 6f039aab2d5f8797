import json

import pytest
import torch

from dtensor_rules.cli import main
from tests.checking import ops

LINEAR = ops.linear.name()
SAMPLE = ["x=3x4", "w=2x4", "bias=2"]
NAIVE = "x[m k], w[n k], bias[n] -> sum[m n]"


def test_verify_passes_an_ops_own_rule(capsys):
    words = ["logits=3x5:bfloat16", "target=3:int64:0..4", "reduction=sum", "--no-gradients"]
    assert main(["verify", "dtensor_rules::cross_entropy", *words, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] and report["op"] == "dtensor_rules::cross_entropy"
    assert {"mesh": [2], "choices": ["v"], "even": False} in report["trials"]


def test_a_violation_exits_with_1(capsys):
    assert main(["verify", LINEAR, *SAMPLE, "--rule", NAIVE]) == 1
    assert "add `once bias`" in capsys.readouterr().err
    assert main(["verify", LINEAR, "--json", *SAMPLE, "--rule", NAIVE]) == 1
    report = json.loads(capsys.readouterr().out)
    assert not report["ok"] and report["mesh"] == [2]
    assert report["tensors"]["x"] == {"shape": "3x4 float32", "placements": "Shard(1)"}


def test_infer_takes_a_function_in_a_file_and_a_saved_sample(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_kernels.py").write_text("def total(x, dim):\n    return x.exp().sum(dim)\n")
    torch.save({"x": torch.ones(3, 4)}, tmp_path / "sample.pt")
    words = [f"{tmp_path}/my_kernels.py:total", "dim=0", "--sample", f"{tmp_path}/sample.pt"]
    assert main(["infer", *words, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rule"] == "x[... m@dim ...] -> sum[... ...]"


def test_json_is_all_that_stdout_holds(tmp_path, capfd, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "noisy.py").write_text(
        "import ctypes\nprint('loaded')\n"
        "def double(x):\n    ctypes.CDLL(None).puts(b'called')\n    return x * 2\n"
    )
    assert main(["verify", "noisy:double", "x=3:", "--rule", "x[m] -> [m]", "--json"]) == 0
    printed = capfd.readouterr()
    assert json.loads(printed.out)["ok"] and {"loaded", "called"} <= set(printed.err.split())
    assert main(["verify", "noisy:double", "x=3:", "--json"]) == 2
    report = json.loads(capfd.readouterr().out)
    assert not report["ok"] and "has no rule" in report["message"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([LINEAR, "x=3x4", "w=2x4"], "needs the argument bias"),
        ([LINEAR, *SAMPLE, "bais=2"], "Did you mean bias?"),
        ([LINEAR, "x=3x4:S0", *SAMPLE[1:]], "x has placements"),
        ([LINEAR, "x=3x5", *SAMPLE[1:]], "fails on the sample itself"),
        ([LINEAR, "x=3x4:2..1", *SAMPLE[1:]], "is empty"),
        ([LINEAR, "x=999999x999999", *SAMPLE[1:]], "too large"),
        ([LINEAR, *SAMPLE, "--max-elements", "21"], "22 elements, and the limit is 21"),
        ([LINEAR, *SAMPLE, "--device", "abacus"], "device abacus"),
        ([LINEAR, "--sample", "missing.pt"], "cannot read missing.pt"),
        ([LINEAR, "--sample", __file__], "not a file of plain tensors"),
        (["json:lods", "x=3:"], "Did you mean loads?"),
    ],
)
def test_bad_input_exits_with_2(words, message, capsys):
    assert main(["infer", *words]) == 2
    assert message in capsys.readouterr().err
