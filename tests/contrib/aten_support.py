"""Imports contrib.aten for a while, and compares a call on DTensors with one process."""

import contextlib
import importlib
import sys

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from dtensor_rules import _C
from dtensor_rules._compat import operators, strategies
from dtensor_rules.sharding import _compile_cache, _registry
from tests.distributed.support import (
    assert_same,
    collectives,
    in_form,
    randn,
    spread,
)

PACKAGE = "dtensor_rules.contrib.aten"
aten = torch.ops.aten
on_two_ranks = pytest.mark.distributed(world_size=2, backend="gloo")
R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)
propagator = DTensor._op_dispatcher.sharding_propagator


@contextlib.contextmanager
def imported(*modules):
    """Takes the rules back afterwards, as other tests in this process need ops without any."""
    tables = [propagator.op_strategy_funcs, propagator.op_to_schema_info]
    tables += [_registry._callees, _compile_cache._registered]
    saved, set_entry, entries = list(map(dict, tables)), operators.set_dtensor_entry, []
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(strategies, "_published", set(strategies._published))
            patch.setattr(
                operators,
                "set_dtensor_entry",
                lambda op, it: entries.append(op) or set_entry(op, it),
            )
            for module in modules:
                importlib.import_module(module)
            yield entries
    finally:
        for op in set(entries):
            holder = torch._library.simple_registry.singleton.find(op.__qualname__)
            del holder.torch_dispatch_rules._data[DTensor]
            if op.name() in _registry._callees:
                _C.hook_op(op.name(), None)
        for table, before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)
        for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
            del sys.modules[name]
        _clear_sharding_prop_cache()
        torch.compiler.reset()


def leaves(tensors):
    return [it.clone().requires_grad_(it.is_floating_point()) for it in tensors]


def compare(mesh, function, placed, *sent, form="eager"):
    """Forward and backward, which together run exactly the collectives `sent` in eager mode."""
    wholes = leaves(tensor for tensor, _ in placed)
    parts = [
        tensor if at is None else spread(tensor, mesh, at, grad=tensor.is_floating_point())
        for tensor, at in placed
    ]
    expected = function(*wholes)
    trained = [[it for it in each if it.requires_grad] for each in (parts, wholes)]
    seed = (4 * randn(*expected.shape, dtype=expected.dtype)).round() / 4
    with collectives(*sent) if form == "eager" else contextlib.nullcontext():
        found = in_form(function, form)(*parts)
        if found.requires_grad:
            (at,) = found.placements
            gradients = torch.autograd.grad(
                found, trained[0], spread(seed, mesh, R if at.is_partial() else at)
            )
    assert_same(found, expected)
    if expected.requires_grad:
        assert_same(gradients, torch.autograd.grad(expected, trained[1], seed))
    return found
