import os
import subprocess
import sys

import pytest

from build_support.units import ROOT

FILES = {
    "conftest.py": "import os\nfrom tests.skips import ExpectedSkips\n"
    "def pytest_configure(config):\n"
    "    config.pluginmanager.register(ExpectedSkips(os.environ['EXPECTED_SKIPS']))\n",
    "test_module.py": "import pytest\npytest.importorskip('no_such_module')\n",
    "test_single.py": "import pytest\ndef test_skips(): pytest.skip('needs a GPU')\n"
    "def test_is_no_skip(): pytest.xfail()\n",
}


@pytest.mark.parametrize(
    ("expected", "named"),
    [("GPU|no_such", []), ("GPU", ["test_module"]), ("", ["test_module", "test_single"])],
)
def test_an_unexpected_skip_fails_the_run(tmp_path, expected, named):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    variables = {"EXPECTED_SKIPS": expected, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment = os.environ | variables | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == bool(named)
    assert [line.partition(".py")[0] for line in done.stdout.splitlines() if ".py" in line] == named
