"""Which parts of the source may use which."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def imports():
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "dtensor_rules").rglob("*.py")
    }
    found = {}
    for module, path in files.items():
        nodes = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
        names = [(node.module, f"{node.module}.{it.name}") for node in nodes for it in node.names]
        found[module] = {inner if inner in files else outer for outer, inner in names} & {*files}
    return found


def test_no_module_imports_itself_through_others():
    assert list(graphlib.TopologicalSorter(imports()).static_order())


def test_the_checkers_and_the_doctor_reach_sharding_through_one_module():
    used = {
        name
        for module, names in imports().items()
        if module.startswith(("dtensor_rules.checking", "dtensor_rules.doctor"))
        for name in names
        if name.startswith("dtensor_rules.sharding")
    }
    assert used == {"dtensor_rules.sharding.internals"}


def test_each_folder_of_the_engine_includes_only_those_before_it():
    folders = ["notation", "plan", "program", "clauses", "runtime"]
    for i, folder in enumerate(folders):
        text = "".join(path.read_text() for path in (ROOT / "csrc" / folder).iterdir())
        assert set(re.findall(r'#include "(\w+)/', text)) <= set(folders[: i + 1])
        assert folder == "runtime" or not re.search(r"#include <(ATen|c10|torch)/", text)
        assert "pybind11" not in text
