"""Who hears of a plan: the log, strict mode, and `observe`."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

from dtensor_rules import _C
from dtensor_rules.sharding._explanation import Explanation
from dtensor_rules.sharding._planned import PlannedCall

_log = logging.getLogger("dtensor_rules")
_callbacks: list[Callable[[Explanation], object]] = []


class strict:
    """Makes a redistribution that would communicate a ``ShardingError``.

    Call it to set the mode for the process, or use it in ``with`` to set it for a block.
    ``DTENSOR_RULES_STRICT=1`` turns it on from the start.
    """

    def __init__(self, enabled: bool = True) -> None:
        self._before = _C.is_strict()
        _C.set_strict(bool(enabled))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: Any) -> None:
        _C.set_strict(self._before)


strict(os.environ.get("DTENSOR_RULES_STRICT", "").lower() not in ("", "0", "false", "off"))


@contextlib.contextmanager
def observe(callback: Callable[[Explanation], object]) -> Iterator[None]:
    """Passes the plan of each call with DTensors to `callback`, before the call runs."""
    _callbacks.append(callback)
    _C.set_observed(True)
    try:
        yield
    finally:
        _callbacks.remove(callback)
        _C.set_observed(bool(_callbacks))


def announce(planned: PlannedCall) -> None:
    if _C.is_strict() and planned.program.communicates:
        _C.forbid(planned.explain().summary())
    for callback in _callbacks:
        callback(planned.explain())


def announce_new(planned: PlannedCall) -> None:
    if _log.isEnabledFor(logging.INFO) and planned.program.communicates:
        _log.info("%s", planned.explain().summary())
    announce(planned)
