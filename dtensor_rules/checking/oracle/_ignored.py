"""Finds an int argument that names a value to leave out, as a loss's `ignore_index` does."""

import contextlib

import torch

from dtensor_rules.checking.child._experiments import guessed
from dtensor_rules.checking.oracle._comparison import Found
from dtensor_rules.checking.oracle._reference import AFTERWARDS, Reference
from dtensor_rules.checking.oracle._sample import is_inexact
from dtensor_rules.sharding.internals import Parameter


def _agree(a: Reference, b: Reference) -> bool:
    labels = (label for label in a.outcome if not label.endswith(AFTERWARDS))
    return not any(a.difference(label, Found(b.outcome.get(label))) for label in labels)


def _is_ignored(given: Reference, i: int, parameter: Parameter, value: int) -> bool:
    """Naming one of the targets must do what setting that target to the named value does."""
    sample = given.sample
    targets = sample.tensors[i]

    def call(other: int, named: int) -> Reference:
        marked = targets.masked_fill((targets == value) | (targets == other), named)
        tensors = [*sample.tensors[:i], marked, *sample.tensors[i + 1 :]]
        return given.of(sample.with_tensors(tensors).with_value(parameter, named))

    def run() -> bool:
        try:
            other = int(targets[targets != value][0])
            renamed = call(other, other)
            return not _agree(given, renamed) and _agree(renamed, call(other, value))
        except Exception:
            return False

    return guessed(run, False)


def find_ignored(given: Reference) -> dict[int, int]:
    """The value, by the position of the tensor that may hold it.

    It changes arguments whose meaning is unknown, so only a child process may call this.
    """
    sample, tensors = given.sample, given.sample.tensors
    floats = [i for i, tensor in enumerate(tensors) if is_inexact(tensor)]
    targets = [i for i, t in enumerate(tensors) if t.dtype in (torch.int32, torch.int64)]
    if not (floats and targets and sample.integers()):
        return {}
    # An embedding leaves its padding out of the gradient alone.
    with contextlib.suppress(Exception):
        given = given.with_gradients([i for i in floats if i not in given.mutated])
    for i in (i for i in targets if tensors[i].numel() > 1):
        for parameter, value in sample.integers():
            if _is_ignored(given, i, parameter, value):
                return {i: value}
    return {}
