"""Libraries that abort the process, and the `LoadError` that `load_library` gives for them."""

import shutil

import pytest
import torch

import dtensor_rules as dr
from dtensor_rules.doctor._isolation import run_isolated
from dtensor_rules.doctor._schema_text import corrected, declaring_writes
from tests.doctor.building import build


def test_cpp_types_in_a_schema():
    path = build("bad_schema")
    assert run_isolated(lambda: torch.ops.load_library(path)).death == "was killed by SIGABRT"
    with pytest.raises(dr.LoadError) as error:
        dr.load_library(path)
    assert '"f(const Tensor &x, const int64_t dim) -> Tensor"' in str(error.value)
    assert '"f(Tensor x, int dim) -> Tensor"' in str(error.value)
    assert '"g(Tensor(a!) out, float scale) -> ()"' in str(error.value)
    assert not hasattr(torch.ops.bad_schema, "fine")


def test_duplicate_namespace(ops, tmp_path):
    dr.load_library(build("broken"))  # the same file again is harmless
    copy = shutil.copy(build("broken"), tmp_path / "a copy.so")
    with pytest.raises(dr.LoadError, match=r"(?s)broken.cpp:\d+.*TORCH_LIBRARY_FRAGMENT\(broken"):
        dr.load_library(copy)


def test_another_torch():
    with pytest.raises(dr.LoadError, match=r"(?s)another torch.*c10::removed_in_this_release"):
        dr.load_library(build("other_torch"))


def test_not_a_library(tmp_path):
    (tmp_path / "empty.so").touch()
    for name, problem in {"empty.so": "too short", "absent.so": "not exist", "": "folder"}.items():
        with pytest.raises(dr.LoadError, match=problem):
            dr.load_library(tmp_path / name)


@pytest.mark.parametrize(
    ("written", "right"),
    [
        (
            "f(torch::Tensor x, double eps=1e-5) -> torch::Tensor",
            "f(Tensor x, float eps=1e-5) -> Tensor",
        ),
        (
            "f.o(const std::optional<at::Tensor>& b, *, bool k=true) -> void",
            "f.o(Tensor? b, *, bool k=True) -> ()",
        ),
        (
            "f(std::vector<Tensor> xs, IntArrayRef s) -> std::tuple<Tensor, int64_t>",
            "f(Tensor[] xs, int[] s) -> (Tensor, int)",
        ),
        ("at::Tensor f(const at::Tensor& x, std::string mode)", "f(Tensor x, str mode) -> Tensor"),
        ("f(Tensor x) -> Tensor", None),
        ("f(", None),
    ],
)
def test_corrections(written, right):
    assert corrected(written) == right


def test_declaring_writes():
    text = 'n::f.o(Tensor(a) x, Tensor[] ys, str s=") -> ,", *, Tensor? z=None) -> Tensor(a)'
    assert declaring_writes(torch._C.parse_schema(text), [1, 3]) == text.replace(
        "Tensor[]", "Tensor(b!)[]"
    ).replace("Tensor?", "Tensor(c!)?")
