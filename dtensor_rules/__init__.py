"""One-line DTensor sharding rules for custom PyTorch ops."""

from dtensor_rules import _C, nn, ops  # noqa: F401  (_C defines the ops)
from dtensor_rules._compat import backports as _backports
from dtensor_rules._compat import shutdown as _shutdown
from dtensor_rules._errors import LoadError, RuleError, RuleViolation, ShardingError
from dtensor_rules.checking.infer._infer import infer
from dtensor_rules.checking.job import _job
from dtensor_rules.checking.survey._origins import defined_in
from dtensor_rules.checking.survey._report import SurveyedKernel
from dtensor_rules.checking.survey._survey import Survey, survey
from dtensor_rules.checking.verify._coverage import Coverage
from dtensor_rules.checking.verify._verify import verify
from dtensor_rules.doctor import (
    Finding,
    diagnose,
    get_include,
    intercept,
    load_library,
    register_effect,
    repair,
    trace,
)
from dtensor_rules.sharding import (
    Explanation,
    Rule,
    ShardContext,
    explain,
    local,
    register,
    rules,
    strict,
    wrap,
)

__all__ = [
    "Coverage",
    "Explanation",
    "Finding",
    "LoadError",
    "Rule",
    "RuleError",
    "RuleViolation",
    "ShardContext",
    "ShardingError",
    "Survey",
    "SurveyedKernel",
    "defined_in",
    "diagnose",
    "explain",
    "get_include",
    "infer",
    "intercept",
    "load_library",
    "local",
    "nn",
    "ops",
    "register",
    "register_effect",
    "repair",
    "rules",
    "strict",
    "survey",
    "trace",
    "verify",
    "wrap",
]

_backports.apply()
_shutdown.install()
_job.install()
