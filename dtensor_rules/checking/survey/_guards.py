"""Picks what a call must have in common with the surveyed ones, for their rule to serve it."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dtensor_rules._compat.tracing import tree_leaves
from dtensor_rules.checking.infer._draft import ELLIPSIS, WHOLE, Draft, factors_in
from dtensor_rules.checking.oracle._sample import Sample
from dtensor_rules.checking.survey._calls import is_plain_data
from dtensor_rules.checking.survey._conditions import Test
from dtensor_rules.checking.survey._dependence import Dependence, dims_of_size
from dtensor_rules.checking.survey._resizing import LONG
from dtensor_rules.sharding.internals import Parameter, Rule, Signature

# No rule depends on these.
_NEUTRAL = (torch.Tensor, torch.Generator, torch.device, torch.layout, torch.memory_format)


def unknown_objects(sample: Sample) -> list[str]:
    """The arguments that may select any computation, and cannot be told from other values."""
    return [
        parameter.name
        for parameter, value in sample.values()
        if not all(isinstance(it, _NEUTRAL) or is_plain_data(it) for it in tree_leaves(value))
    ]


def _is_opaque(value: Any) -> bool:
    """Whether other values may select another computation, and none can be made up."""
    if type(value) in (list, tuple, torch.Size):
        return not value or any(map(_is_opaque, value))
    return is_plain_data(value) and type(value) not in (bool, int, float, type(None))


def whole_dims(rule: str, sample: Sample) -> list[tuple[str, int]]:
    """The dims for which the rule says `_`, counted from the end."""
    draft, found = Draft.of(Rule(rule)), []
    for name, tensor in zip(sample.names, sample.tensors, strict=True):
        dims = draft.operands.get(name, ())
        if dims.count(ELLIPSIS) < 2 and sample.names.count(name) == 1:
            split = dims.index(ELLIPSIS) if ELLIPSIS in dims else 0
            places = (i - (tensor.ndim if i < split else len(dims)) for i in range(len(dims)))
            found += [(name, at) for at, dim in zip(places, dims, strict=True) if dim == WHOLE]
    return found


def _value(parameter: Parameter, sample: Sample) -> Any:
    return Signature.value(parameter, sample.args, sample.kwargs)


def _as_size(
    parameter: Parameter, found_on: Sample, samples: Sequence[Sample], depends: Dependence
) -> Test | None:
    """For an int that is the size of one dim in every call, and may grow with it."""
    value = _value(parameter, found_on)
    if type(value) is not int or value not in depends.free_sizes:
        return None
    places = dims_of_size(found_on, value)
    for sample in samples:
        own = dims_of_size(sample, _value(parameter, sample))
        places = [it for it in places if it in own and sample.names.count(it[0]) == 1]
    if len({dim for _, dim in places}) != 1:
        return None
    return Test(parameter, "extent", places[0][1], found_on.signature.find(places[0][0]))


def _limits(rule: str, samples: Sequence[Sample], threshold: Parameter) -> Iterator[Test]:
    """An int beyond the lengths that were tried may be one from which the kernel acts otherwise."""
    first, values = samples[0], [_value(threshold, it) for it in samples]
    if not all(type(it) is int and abs(it) >= LONG // 2 for it in values):
        return
    limit = min(map(abs, values))
    name, tensor = max(zip(first.names, first.tensors, strict=True), key=lambda it: it[1].numel())
    parameter, whole = first.signature.find(name), whole_dims(rule, first)
    shapes = [getattr(_value(parameter, it), "shape", ()) for it in samples] if parameter else ()
    for dim in range(-tensor.ndim, 0):
        within = all(len(shape) >= -dim and shape[dim] <= limit for shape in shapes)
        if parameter and within and (name, dim) not in whole:
            yield Test(parameter, "limit", dim, limit=limit)


def guards(
    rule: str, found_on: Sample, samples: Sequence[Sample], depends: Dependence
) -> list[Test]:
    draft, found = Draft.of(Rule(rule)), []
    # A halo may be as wide as a filter, and a block may hold so many elements of the other dims.
    halos = set(re.findall(r"halo (\w+)\([^)]*[1-9]", rule))
    measured = {
        name
        for name, dims in draft.operands.items()
        if halos - factors_in(dims) or any(dim.block_factor for dim in dims)
    }
    fixed = {*depends.sizes, *(it for it in whole_dims(rule, found_on) if it[0] in measured)}
    for parameter, value in samples[0].values():
        name, values = parameter.name, [_value(parameter, it) for it in samples]
        absent = [it is None for it in values]
        both_flags = len({it for it in values if isinstance(it, bool)}) == 2
        matters = name in depends.values and not both_flags
        if matters and (size := _as_size(parameter, found_on, samples, depends)):
            found.append(size)
        elif matters or any(map(_is_opaque, values)):
            found += [Test(parameter, "value"), *_limits(rule, samples, parameter)]
        elif all(absent) or (name in depends.absence and not any(absent)):
            found.append(Test(parameter, "absence"))
        # The place of a tensor in its list may have a meaning, as among indices.
        is_list = name in samples[0].names and isinstance(value, list | tuple)
        found += [Test(parameter, "ndim")] * (is_list and "zip" not in draft.clauses)
        found += [Test(parameter, "size", dim) for own, dim in sorted(fixed) if own == name]
    return list(dict.fromkeys(found))
