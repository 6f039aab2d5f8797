"""The header for extension authors, and the example project that uses it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import dtensor_rules as dr
from build_support.cuda import choose_toolkit
from build_support.target import require_torch
from tests.doctor.building import COMPILER, INCLUDE, ROOT, TORCH_HEADERS, build

MISTAKES = """
#include <dtensor_rules/library.h>
at::Tensor kernel(const at::Tensor& x);
DTENSOR_RULES_LIBRARY(mistakes, m) {
  m.def("f(const Tensor &x) -> Tensor");
  m.def("g(Tensor x, int64_t dim) -> Tensor");
  m.def("h", &kernel);
}
DTENSOR_RULES_IMPL(mistakes, CompositeImplicitAutograd, m) { m.impl("f", &kernel); }
"""


def complaints(source, *flags):
    command = [*COMPILER, *flags, "-fsyntax-only", "-x", "c++", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True, check=False).stderr


def test_mistakes_do_not_compile():
    assert dr.get_include() == str(INCLUDE)
    text = complaints(MISTAKES, *TORCH_HEADERS)
    assert "write Tensor x, not const Tensor& x" in text
    assert "write int, which the kernel takes as int64_t" in text
    assert "def takes a rule, not a kernel" in text
    assert "a catch-all kernel runs before DTensor sees the op" in text


def test_torchs_own_schemas_pass_the_check():
    names = set(sorted(torch._C._dispatch_get_all_op_names())[::7])
    schemas = {str(s) for s in torch._C._jit_get_all_schemas() if s.name in names}
    lines = [
        f"static_assert((dtensor_rules::detail::check_schema({json.dumps(text)}), true));"
        for text in sorted(schemas)
        if text.startswith("aten::") and torch._C._dispatch_has_kernel(text.partition("(")[0])
    ]
    assert len(lines) > 100
    assert complaints("\n".join(["#include <dtensor_rules/detail/schema_check.h>", *lines])) == ""


def test_rules_arrive_with_the_library():
    with pytest.warns(RuntimeWarning, match=r"(?s)there is no argument y.*declared.cpp:\d+"):
        torch.ops.load_library(build("declared"))
    assert str(dr.rules()["declared::right.overload"]) == "x[...] -> [...]"
    assert "declared::without" not in dr.rules()
    assert dr.diagnose("declared::wrong")[0].code == "bad-rule"


def test_example_project(tmp_path):
    project = shutil.copytree(ROOT / "examples" / "custom_op", tmp_path / "project")
    path = os.pathsep.join([str(tmp_path / "site"), str(ROOT)])
    environment = {**os.environ, "PYTHONPATH": path, "TORCH_CUDA_ARCH_LIST": "8.0"}
    if dr._C.with_cuda:
        # Torch looks for the toolkit beside nvcc, which fails where that is a wrapper script.
        environment |= {"FORCE_CUDA": "1", "CUDA_HOME": choose_toolkit(require_torch()).home}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CFLAGS": "-O0", "CXXFLAGS": "-O0"}

    def python(*words):
        subprocess.run([sys.executable, *words], cwd=tmp_path, env=environment, check=True)

    python("-m", "pip", "install", "--no-build-isolation", "--no-deps", "--target", "site", project)
    # Its tests import it before dtensor_rules, the other order from that above.
    python("-m", "pytest", "-q", "-p", "dtensor_rules.testing", project / "tests")
