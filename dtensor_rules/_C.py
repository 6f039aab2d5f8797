"""Replaces itself with the compiled module, whose interface is in _C.pyi."""

import sys

from dtensor_rules._extension import load

# The compiled module must be new to sys.modules, or pybind11 takes this one for it.
del sys.modules[__name__]
sys.modules[__name__] = load(__name__)
