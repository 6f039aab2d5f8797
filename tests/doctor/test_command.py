"""`dtensor-rules doctor`."""

import json

import pytest

from dtensor_rules.cli import main
from tests.doctor.building import build


def run(capsys, *words):
    status = main(["doctor", *map(str, words)])
    output = capsys.readouterr()
    return status, output.out + output.err


def codes(text):
    return {finding["code"] for op in json.loads(text) for finding in op["findings"]}


def test_table(ops, capsys):
    status, text = run(capsys, "broken::mul_beside")
    rows = [line.split()[:2] for line in text.splitlines()[2:]]
    assert status == 0 and "suspected-catch-all" in text and "extensions/broken.cpp:" in text
    assert rows[:2] == [["AutogradCPU", "catch-all"], ["AutogradCUDA", "kernel"]]
    assert ["CPU", "catch-all"] in rows and ["CUDA", "kernel"] in rows


def test_samples_settle_it(capsys):
    library = "--library", build("broken")
    status, text = run(capsys, *library, "broken.myadd", "_0=4x3", "--json", "_1=4x3")
    assert status == 1 and "catch-all" in codes(text)
    assert run(capsys, *library, "broken::honest", "_0=4x3", "_1=4x3")[0] == 0


def test_namespace(ops, capsys):
    status, text = run(capsys, "broken", "--json")
    assert status == 1 and {"kernel-without-schema", "droppable-effect"} <= codes(text)
    assert run(capsys, "dtensor_rules")[0] == 0


def test_all_that_a_module_defines(capsys, tmp_path):
    module = tmp_path / "doctors_patient.py"
    module.write_text("import torch\ntorch.library.define('patient::f', '(Tensor x) -> Tensor')")
    status, text = run(capsys, "--import", module, "--json")
    assert (status, [op["op"] for op in json.loads(text)]) == (0, ["patient::f"])


def test_a_library_that_aborts(capsys, tmp_path):
    module = tmp_path / "aborting_patient.py"
    module.write_text(f"import torch\ntorch.ops.load_library({str(build('bad_schema'))!r})")
    for words in (("--library", build("bad_schema")), ("--import", module)):
        status, text = run(capsys, *words, "--json")
        assert (status, codes(text)) == (1, {"bad-schema"})
        assert "f(Tensor x, int dim) -> Tensor" in text


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ([], "name an op"),
        (["borken"], "Did you mean broken"),
        (["broken::myad"], "Did you mean broken::myadd"),
        (["broken", "x=3x3"], "for one op"),
        (["broken::myadd", "_0=3x3"], "_1 of"),
        (["--library", "absent.so"], "does not exist"),
    ],
)
def test_bad_input(ops, capsys, words, advice):
    status, text = run(capsys, *words)
    assert status == 2 and advice in text


def test_torchvision(capsys):
    pytest.importorskip("torchvision")
    status, text = run(capsys, "torchvision::roi_align", "--json")
    assert status == 0 and codes(text) <= {"missing-rule"}
