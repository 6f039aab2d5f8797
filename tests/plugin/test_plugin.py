"""Runs the suites beside this file through pytest, as a user of the plugin would."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

import _dtensor_rules_pytest
from dtensor_rules.testing._marker import Marker, MarkerError, read_marker

PYTEST = [sys.executable, "-m", "pytest", "-p", "dtensor_rules.testing"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": str(Path(_dtensor_rules_pytest.__file__).parent),
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
}


def copy_suite(name, folder):
    shutil.copy(Path(__file__).with_name("suites") / f"{name}.py", folder / "test_suite.py")
    return folder


def run(command, folder):
    return subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=900
    )


def results(folder):
    """Maps each test to its outcome and its text."""
    found = {}
    for case in ElementTree.parse(folder / "report.xml").iter("testcase"):
        verdicts = [child for child in case if child.tag in ("failure", "error", "skipped")]
        outcome = verdicts[0].tag if verdicts else "passed"
        if verdicts and verdicts[0].get("type") == "pytest.xfail":
            outcome = "xfailed"
        found[case.get("name")] = outcome, "".join(case.itertext())
    return found


def survivors(folder):
    pids = (folder / "pids").read_text().split()
    assert pids
    return [pid for pid in pids if Path("/proc", pid).exists()]


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def run_suite(name, selection, folder):
    report = ["--junitxml=report.xml", "-o", "junit_logging=all"]
    process = run([*PYTEST, *report, "-k", selection], copy_suite(name, folder))
    assert process.returncode == 1, process.stdout + process.stderr
    return results(folder), folder


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return run_suite("healthy", "not deselected", tmp_path_factory.mktemp("healthy"))


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return run_suite("faulty", "not stopped", tmp_path_factory.mktemp("faulty"))


def test_each_test_is_reported_by_name(healthy):
    assert {name: outcome for name, (outcome, _) in healthy[0].items()} == {
        "test_sum[1]": "passed",
        "test_sum[5]": "passed",
        "test_other_size": "passed",
        "test_mesh_shape": "passed",
        "test_asks_for_gloo": "passed",
        "test_asks_for_missing_gpus": "skipped",
        "test_folders_and_seeds": "passed",
        "test_fails_everywhere": "failure",
        "test_destroys_the_group": "passed",
        "test_skips_itself": "skipped",
        "test_skipped_by_marker": "skipped",
        "test_expected_failure": "xfailed",
        "test_unexpected_pass": "failure",
        "test_setup_error": "error",
        "test_bad_marker": "error",
        "test_fails_on_one_rank": "failure",
    }


def test_tests_share_a_launch_and_fixtures_run_only_on_ranks(healthy):
    assert sorted((healthy[1] / "module_teardowns").read_text().split()) == ["1", "2", "2"]


@pytest.mark.parametrize(
    ("suite", "name", "expected"),
    [
        ("healthy", "test_fails_everywhere", ["ranks 0, 1", "said by 0", "said by 1", "2 != 3"]),
        ("healthy", "test_fails_on_one_rank", ["Failed on rank 1 of 2", "only here"]),
        ("healthy", "test_setup_error", ["no such fixture today"]),
        ("healthy", "test_bad_marker", ["mesh_shape (3,) holds 3 ranks, not 4"]),
        (
            "faulty",
            "test_fails_while_the_other_waits",
            ["bad shard", "before failing", "Stopped rank 0", "in barrier"],
        ),
        ("faulty", "test_a_kernel_faults_later", ["ranks 0, 1", "device-side assert"]),
        ("faulty", "test_crashes", ["rank 1 crashed (signal 11", "before crashing"]),
        (
            "faulty",
            "test_hangs",
            ["rank 1 did not finish within 3 s", "before hanging", "in test_hangs"],
        ),
    ],
)
def test_failure_names_the_rank_and_shows_its_output(request, suite, name, expected):
    outcome, text = request.getfixturevalue(suite)[0][name]
    assert outcome in ("failure", "error")
    for words in expected:
        assert words in text


def test_run_goes_on_after_faults_and_leaves_no_process(faulty):
    assert faulty[0]["test_runs_after_faults"][0] == "passed"
    assert survivors(faulty[1]) == []


def test_killing_pytest_leaves_no_process(tmp_path):
    command = [*PYTEST, "-k", "stopped"]
    folder = copy_suite("faulty", tmp_path)
    environment = {**ENVIRONMENT, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=folder, env=environment) as process:
        try:
            wait_until(lambda: (folder / "waiting").exists() or process.poll() is not None)
            assert len(survivors(folder)) == 6
        finally:
            process.send_signal(signal.SIGKILL)
    wait_until(lambda: not survivors(folder))


def test_under_torchrun_every_rank_reports_every_test(tmp_path):
    selection = ["-k", "test_sum or other_size or one_rank"]
    command = [*TORCHRUN, "--local-addr=127.0.0.1", *PYTEST[1:], *selection]
    process = run(command, copy_suite("healthy", tmp_path))
    assert process.returncode != 0
    assert "1 failed, 3 passed" in process.stdout
    assert "Failed on rank 1 of 2" in process.stdout
    assert "world_size=2: gloo, on the CPU" in process.stdout


def test_under_torchrun_a_lost_gpu_ends_the_run(tmp_path):
    command = [*TORCHRUN, "--local-addr=127.0.0.1", *PYTEST[1:], "-k", "faults"]
    folder = copy_suite("faulty", tmp_path)
    process = run(command, folder)
    for daemon in (folder / "pids").read_text().split()[2::3]:  # no launch is there to end them
        os.kill(int(daemon), signal.SIGKILL)
    assert "CUDA no longer works on ranks 0, 1" in process.stdout
    assert "1 failed, 4 deselected" in process.stdout


def test_unused_plugin_imports_nothing_and_leaves_foreign_markers_alone(tmp_path):
    (tmp_path / "test_plain.py").write_text(
        "import sys, pytest\n"
        "@pytest.mark.distributed\n"
        "def test_plain():\n"
        "    assert not {'torch', 'dtensor_rules'} & sys.modules.keys()\n"
        "def test_unmarked(mesh): pass\n"
    )
    process = run([*PYTEST[:-1], "_dtensor_rules_pytest", "--strict-markers"], tmp_path)
    assert "1 passed, 1 error" in process.stdout
    assert "need the marker" in process.stdout


def marked(request, *marks):
    for mark in marks:
        request.node.add_marker(mark, append=False)
    return read_marker(request.node)


def test_closer_marker_keeps_the_backend(request):
    marks = pytest.mark.distributed(backend="gloo"), pytest.mark.distributed(3)
    assert marked(request, *marks).backend == "gloo"


def test_closer_marker_overrides_the_mesh_and_keeps_the_timeout(request):
    outer = pytest.mark.distributed(mesh_shape=(2, 2), mesh_dim_names=("a", "b"), timeout=7)
    assert marked(request, outer) == Marker(4, (2, 2), ("a", "b"), 7)
    assert marked(request, pytest.mark.distributed(3)) == Marker(3, (3,), None, 7)


@pytest.mark.parametrize(
    "arguments",
    [
        {"world_size": 0},
        {"world_size": "4"},
        {"world_size": True},
        {"worldsize": 4},
        {"mesh_shape": 4},
        {"mesh_shape": (2, 2), "mesh_dim_names": "tp"},
        {"timeout": 0},
        {"backend": "mpi"},
    ],
)
def test_bad_marker_names_the_argument(request, arguments):
    with pytest.raises(MarkerError, match=list(arguments)[-1]):
        marked(request, pytest.mark.distributed(**arguments))
