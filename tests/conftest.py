import os

import pytest
import torch

import _dtensor_rules_pytest
from tests.skips import ExpectedSkips

# The first need a package index and build the extension four times, and the others Triton's
# interpreter. `make test-install` and `make test-libraries` run them.
collect_ignore = ["install", "libraries"]


def pytest_addoption(parser, pluginmanager):
    parser.addoption("--first-only", action="store_true", help="run one test of each file")
    # A checkout that is built in place but not installed has no entry point.
    if not pluginmanager.has_plugin("dtensor_rules.testing"):
        pluginmanager.register(_dtensor_rules_pytest, "dtensor_rules.testing")


def pytest_configure(config):
    if "EXPECTED_SKIPS" in os.environ:
        config.pluginmanager.register(ExpectedSkips(os.environ["EXPECTED_SKIPS"]))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    # A rank must know every test that it may be told to run.
    if config.getoption("first_only") and not config.pluginmanager.has_plugin(
        "dtensor_rules.runner"
    ):
        first = {item.path: item for item in reversed(items)}
        items[:] = reversed(first.values())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A kernel's error shows only when the GPU is waited for, and belongs to this test."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same inputs whichever tests ran before. TEST_SEED varies them."""
    torch.manual_seed(int(os.environ.get("TEST_SEED", "0")))
