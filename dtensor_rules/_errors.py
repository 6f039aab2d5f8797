"""The exceptions of the package."""


class RuleError(ValueError):
    """A rule is malformed, ambiguous, or at odds with the op that it is for."""


class ShardingError(RuntimeError):
    """A call cannot run. Its arguments contradict the rule, or strict mode forbids its plan."""


class RuleViolation(AssertionError):
    """A rule gave another result on shards than the op gives on whole tensors.

    ``details`` holds the parts of the message, as JSON can state them.
    """

    def __init__(self, message: str = "", **details: object) -> None:
        super().__init__(message)
        self.details = details


class LoadError(OSError):
    """A library of ops cannot be loaded."""


for _error in (RuleError, ShardingError, RuleViolation, LoadError):
    _error.__module__ = "dtensor_rules"
