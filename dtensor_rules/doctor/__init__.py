"""Finds, explains and repairs the registrations that keep an op from __torch_dispatch__."""

from pathlib import Path

from dtensor_rules.doctor import _rules
from dtensor_rules.doctor._diagnose import diagnose
from dtensor_rules.doctor._effects import register_effect
from dtensor_rules.doctor._finding import Finding
from dtensor_rules.doctor._handle import Handle
from dtensor_rules.doctor._intercept import intercept
from dtensor_rules.doctor._libraries import load_library
from dtensor_rules.doctor._repair import repair
from dtensor_rules.doctor._trace import Event, Trace, trace

__all__ = [
    "Event",
    "Finding",
    "Handle",
    "Trace",
    "diagnose",
    "get_include",
    "intercept",
    "load_library",
    "register_effect",
    "repair",
    "trace",
]


def get_include() -> str:
    """The folder to give the compiler for `#include <dtensor_rules/library.h>`."""
    return str(Path(__file__).resolve().parents[1] / "include")


_rules.watch_declared()
