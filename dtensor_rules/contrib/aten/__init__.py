"""Importing this gives rules to the aten ops that DTensor cannot run, forward and backward.

A strategy that torch has, and a rule that was registered before, stay as they are.
"""

from dtensor_rules.contrib.aten import (  # noqa: F401
    _along,
    _attention,
    _ctc,
    _elementwise,
    _embedding,
    _handlers,
    _indexing,
    _losses,
    _norms,
    _optimizers,
    _pooling,
    _products,
    _selection,
    _windows,
)
