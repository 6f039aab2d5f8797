"""Checks what `zip` promises: each element of the lists is a problem of its own.

Each gets a plan of its own, so a statistic over all the elements, such as a global norm, would mix
shards with replicas.
"""

import itertools
import re
from collections.abc import Sequence

from dtensor_rules.checking.oracle._comparison import Found
from dtensor_rules.checking.oracle._reference import AFTERWARDS, Reference
from dtensor_rules.checking.oracle._sample import Sample
from dtensor_rules.checking.oracle._variants import most_telling
from dtensor_rules.sharding.internals import NOT_IN_LIST


def _labels_of(reference: Reference, element: int) -> list[str]:
    sample = reference.sample
    pairs = zip(sample.labels, sample.positions, strict=True)
    own = [label + AFTERWARDS for label, (_, index) in pairs if index == element]
    return own + [it for it in reference.outcome if re.fullmatch(rf"result \d+\[{element}\]", it)]


def _with_others_from(sample: Sample, element: int, source: Sample) -> Sample:
    rows = zip(sample.positions, sample.tensors, source.tensors, strict=True)
    return sample.with_tensors(
        [own if index in (NOT_IN_LIST, element) else other for (_, index), own, other in rows]
    )


def dependence(references: Sequence[Reference]) -> str:
    """A sentence on how one element depends on the values of the others, or nothing."""
    last = max(references[0].sample.list_lengths) - 1
    pairs = itertools.product(dict.fromkeys((references[0], most_telling(references))), references)
    for (base, other), element in itertools.product(pairs, (0, last) if last > 0 else ()):
        if base is other:
            continue
        try:
            mixed = base.of(_with_others_from(base.sample, element, other.sample))
        except Exception:  # the op may need values that fit each other
            continue
        for label in _labels_of(base, element):
            if text := base.difference(label, Found(mixed.outcome.get(label))):
                return f"With {other.sample.origin} in the other elements alone, {text}"
    return ""
