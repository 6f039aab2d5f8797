import _dtensor_rules_pytest


def pytest_addoption(pluginmanager):
    # A checkout that is built in place but not installed has no entry point.
    if not pluginmanager.has_plugin("dtensor_rules.testing"):
        pluginmanager.register(_dtensor_rules_pytest, "dtensor_rules.testing")
