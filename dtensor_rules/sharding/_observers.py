"""Who hears of a plan: the log, strict mode, and `observe`."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from dtensor_rules import _C
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding._explanation import Explanation
from dtensor_rules.sharding._route import Route

_log = logging.getLogger("dtensor_rules")
_callbacks: list[Callable[[Explanation], object]] = []


class strict:
    """Makes a redistribution that would communicate a ``ShardingError``.

    Call it to set the mode for the process, or use it in ``with`` to set it for a block.
    ``DTENSOR_RULES_STRICT=1`` turns it on from the start.
    """

    # Not per thread, as backward passes run on threads of their own.
    _enabled = os.environ.get("DTENSOR_RULES_STRICT", "").lower() not in ("", "0", "false", "off")

    def __init__(self, enabled: bool = True) -> None:
        self._before = strict._enabled
        strict._enabled = enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: Any) -> None:
        strict._enabled = self._before


def is_strict() -> bool:
    return strict._enabled


def forbid(what: str) -> NoReturn:
    raise ShardingError(
        f"{what}. Strict mode forbids this. Redistribute it yourself, or leave strict mode."
    )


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


def announce_plan(route: Route) -> None:
    if route.communicates and _log.isEnabledFor(logging.INFO):
        _log.info("%s", route.explain().summary())


def announce_call(route: Route) -> None:
    if route.communicates and strict._enabled:
        forbid(route.explain().summary())
    for callback in _callbacks:
        callback(route.explain())
