"""A pytest plugin that runs tests marked `distributed` on several ranks under torchrun.

Installing dtensor_rules enables it. Where pytest loads no plugins by itself, pass
`-p dtensor_rules.testing` or put `pytest_plugins = ["dtensor_rules.testing"]` in conftest.py.
"""

from dtensor_rules.checking.job._real_ranks import assert_matches_one_process

__all__ = ["assert_matches_one_process"]

pytest_plugins = ["_dtensor_rules_pytest"]
