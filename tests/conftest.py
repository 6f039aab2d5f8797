import os

import pytest
import torch

import _dtensor_rules_pytest

# These need a package index and build the extension four times: `make test-install` runs them.
collect_ignore = ["install"]


def pytest_addoption(pluginmanager):
    # A checkout that is built in place but not installed has no entry point.
    if not pluginmanager.has_plugin("dtensor_rules.testing"):
        pluginmanager.register(_dtensor_rules_pytest, "dtensor_rules.testing")


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same inputs whichever tests ran before. TEST_SEED varies them."""
    torch.manual_seed(int(os.environ.get("TEST_SEED", "0")))
