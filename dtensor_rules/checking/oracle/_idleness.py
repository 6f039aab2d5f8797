"""Finds calls that do nothing, such as a step at a learning rate of 0. Any rule passes those."""

import torch

from dtensor_rules.checking.oracle._randomness import require_repeatable
from dtensor_rules.checking.oracle._reference import Reference
from dtensor_rules.checking.oracle._sample import same_values, wide
from dtensor_rules.sharding.internals import Parameter

NOT_ZERO = 0.5  # still 0 if a kernel reads it as an index


def idle_labels(reference: Reference) -> set[str]:
    """The results and arguments that end as zeros, or as one of the inputs began."""
    inputs = reference.sample.tensors
    return {
        label
        for label, value in reference.outcome.items()
        if torch.is_tensor(value)
        and (
            any(t.device == value.device and same_values(t, value) for t in inputs)
            or not wide(value).any()
        )
    }


def with_nonzero_scalar(given: Reference) -> tuple[Parameter, Reference] | None:
    """The first argument that leaves something idle by being 0.0, and the call without that.

    A dropout rate is none of these, as the call then no longer repeats.
    """
    for parameter, value in given.sample.values():
        if type(value) is not float or value != 0:
            continue
        if not (idle := idle_labels(given)):
            return None
        sample = given.sample.with_value(parameter, NOT_ZERO)
        sample.origin = f"values with {parameter.name}={NOT_ZERO}"
        try:
            made = given.of(sample)
            require_repeatable(made)
        except Exception:
            continue
        made.only = idle - idle_labels(made)
        if made.only:
            return parameter, made
    return None
