"""Checks rules by experiment: in one process, and inside a real job."""

from dtensor_rules.checking import _job
from dtensor_rules.checking._coverage import Coverage
from dtensor_rules.checking._infer import infer
from dtensor_rules.checking._verify import verify
from dtensor_rules.sharding._callee import set_first_use

__all__ = ["Coverage", "infer", "verify"]

set_first_use(_job.first_use)
