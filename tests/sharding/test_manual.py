"""The code in the pages on rules runs, and prints what the pages say."""

import os
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import Shard

import dtensor_rules as dr
from dtensor_rules.cli import main
from tests.distributed import parts
from tests.distributed.support import assert_same, collectives, randn, spread

ROOT = Path(__file__).resolve().parents[2]
SEQUENCES = "docs/long-sequences.md"


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run_page(page, folder):
    script = folder / "page.py"
    script.write_text("\n".join(blocks(page, "python")))
    return runpy.run_path(str(script))


def test_the_example_rules_are_canonical():
    lines = "".join(blocks("docs/notation.md", "rule") + blocks(SEQUENCES, "rule")).splitlines()
    rules = [line for line in lines if line and not line.startswith("#")]
    assert len(rules) > 10
    for text in rules:
        assert str(dr.Rule(text)) == text


@pytest.mark.parametrize("page", ["docs/index.md", "docs/concepts.md"])
def test_the_first_examples_pass_their_own_checks(tmp_path, page):
    run_page(page, tmp_path)


def test_the_survey_of_the_page_finds_a_rule(tmp_path):
    (kernel,) = run_page("docs/survey.md", tmp_path)["found"].new
    assert str(kernel.rule) == "x[...], limit[...] -> [...]"


def test_verify_and_infer_print_what_their_page_shows(tmp_path, capsys):
    run_page("docs/checking.md", tmp_path)
    shown, printed = "".join(blocks("docs/checking.md", "text")), capsys.readouterr().out
    floats = re.compile(r"-?\d+\.\d+")  # their last digits depend on the machine
    assert floats.sub("", printed) == floats.sub("", shown)


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs/api").glob("*.md"))
    contrib = [it.name for it in pkgutil.iter_modules([str(ROOT / "dtensor_rules/contrib")])]
    names = [*dr.__all__, "testing", *(f"contrib.{it}" for it in contrib if it[0] != "_")]
    assert set(names) <= set(re.findall(r"^::: dtensor_rules\.(.*)", text, re.MULTILINE))


@pytest.mark.parametrize(
    "page", ["docs/concepts.md", "docs/explain.md", "docs/architecture.md", SEQUENCES]
)
def test_the_explain_command_prints_what_the_page_shows(capsys, page):
    command, shown = blocks(page, "console")[0].split("\n", 1)
    assert main(shlex.split(command)[2:]) == 0
    assert capsys.readouterr().out == shown


@pytest.mark.distributed(world_size=2)
def test_the_functions_of_the_pages_match_one_process(mesh, tmp_path):
    defined = {}
    for page in ("notation", "collectives", "rules", "wrap"):
        defined |= run_page(f"docs/{page}.md", tmp_path)
    x, weight = randn(5, 7), randn(7)
    dx, dweight = spread(x, mesh, Shard(1)), spread(weight, mesh, Shard(0))
    with collectives("all_reduce", "all_reduce"):
        results = [defined["softmax"](dx, 1), defined["row_sums"](dx, keepdim=True)]
        results += [defined[name](dx, dweight) for name in ("scale", "scale_rows")]
    assert_same(results, [x.softmax(1), x.sum(1, keepdim=True), *[torch.mul(x, weight)] * 2])


def test_the_wrong_rules_of_the_page_fail_and_the_right_ones_pass(tmp_path):
    defined = run_page(SEQUENCES, tmp_path)
    x, w = randn(1, 2, 10), randn(2, 3)
    samples = {
        "conv": (x, w),
        "gated": (randn(10, 2), randn(2)),
        "packed_conv": (x, w, torch.tensor([0, 3, 10])),
        "experts": (randn(3, 2), torch.arange(6).view(3, 2) % 4, randn(3, 2), randn(4, 2, 5)),
    }
    for block in blocks(SEQUENCES, "diff"):
        title, *wrong, right = block.splitlines()
        name = title[2:].partition(":")[0]
        sample = samples.pop(name)
        dr.verify(defined[name], sample, rule=right.removeprefix("+ "))
        for line in wrong:
            with pytest.raises(dr.RuleViolation, match=r"`.*(halo|linear|carry|bounds|index).*`"):
                dr.verify(defined[name], sample, rule=line.removeprefix("- "))
    assert not samples
    dr.verify(defined["sharded_conv"], (x, w))
    assert defined["conv_rule"](w).endswith("halo s(2, 0)")
    dr.verify(defined["sharded_scan"], [randn(2, 10, 3, seed=i) for i in range(3)])


def test_the_class_and_the_module_of_their_page_pass_its_commands(tmp_path, monkeypatch):
    page = "docs/classes-and-modules.md"
    (tmp_path / "my_model.py").write_text("\n".join(blocks(page, "python")))
    monkeypatch.syspath_prepend(tmp_path)
    for command in blocks(page, "sh")[0].splitlines():
        assert main(shlex.split(command)[1:]) == 0


@pytest.mark.distributed(mesh_shape=(2,), mesh_dim_names=("cp",))
def test_the_convolution_on_plain_shards_matches_one_process(mesh, tmp_path):
    defined = run_page("docs/local.md", tmp_path)
    sharded, arguments = defined["context_parallel_conv"](mesh), [(randn(1, 2, 9), 2), randn(2, 3)]
    parts.compare(sharded, defined["causal_conv"], mesh, (3, 6), arguments, [2])


def test_the_clause_on_the_page_is_the_real_one():
    source = (ROOT / "csrc/clauses/size.cpp").read_text()
    assert blocks("docs/adding-a-clause.md", "cpp")[0] in source.replace("}  // namespace\n\n", "")


@pytest.mark.parametrize("page", ["docs/tutorial.md", "docs/tutorial-python.md"])
def test_the_tutorial(tmp_path, page):
    for source in blocks(page, "(?:cpp|python)"):
        (tmp_path / source.split()[1]).write_text(source)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(Path(dr.__file__).parents[1]),
        "TORCH_EXTENSIONS_DIR": str(tmp_path / "build"),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    for command in blocks(page, "sh"):
        done = subprocess.run(
            shlex.split(command), cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
    assert blocks(page, "text")[0] in done.stdout
