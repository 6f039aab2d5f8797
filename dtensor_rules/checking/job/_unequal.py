"""Finds arguments that a call takes to be equal on all ranks, and that are not."""

import numbers
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtensor_rules._compat.tracing import tree_leaves
from dtensor_rules.checking.job._agreement import Meshes, agree
from dtensor_rules.checking.oracle._sample import Sample, checksum, is_ordinary


def _digest(value: Any) -> int:
    """Of the numbers, text and tensors in a value. Other objects may be a rank's own."""
    digest = 0
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            digest = checksum([leaf], digest) if is_ordinary(leaf) else digest
        elif isinstance(leaf, numbers.Number | str | None):
            digest = zlib.crc32(repr(leaf).encode(errors="replace"), digest)
    return digest


def differing(values: Mapping[str, Any], meshes: Meshes) -> list[str]:
    """The names of the values that are not the same on all ranks."""
    digests = list(map(_digest, values.values()))
    if len(set(map(abs, agree([len(digests), -len(digests)], meshes)))) > 1 or not digests:
        return []
    bounds = agree([*digests, *(-digest for digest in digests)], meshes)
    pairs = zip(values, bounds, bounds[len(digests) :], strict=False)
    return [name for name, largest, negated in pairs if largest != -negated]


def unequal_arguments(given: Sample, gathered: Sample, meshes: Meshes) -> str:
    """The cause and its cure, on every rank, or nothing."""
    values = {p.name: value for p, value in gathered.values() if p.name not in given.scratch}
    tensors = dict(zip(given.names, given.tensors, strict=True))
    sentences = []
    for name in differing(values, meshes):
        if isinstance(tensors.get(name), DTensor):
            sentences.append(f"The replicas of {name} differ among the ranks.")
        elif name in tensors:
            sentences.append(f"The plain tensor {name} differs among the ranks.")
        else:
            sentences.append(f"{name} differs among the ranks: here it is {values[name]!r:.60}.")
    if not sentences:
        return ""
    return (
        f"{' '.join(sentences)} All ranks must pass the same value. If it comes from a DTensor, "
        "take it from full_tensor(): item() and to_local() give this rank's part alone."
    )
