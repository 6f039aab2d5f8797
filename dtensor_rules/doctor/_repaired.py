"""The kernels that `repair` puts around a catch-all.

Plain tensors go to the catch-all as before. A subclass or a tracer gets the op whole, unless the
catch-all only calls other ops and nobody has asked for that.
"""

import functools
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtensor_rules._compat import dispatcher, tracing
from dtensor_rules._compat.dispatcher import CATCH_ALL, Kernel, KeySet, OpOverload
from dtensor_rules._errors import ShardingError
from dtensor_rules.doctor import _rules
from dtensor_rules.doctor._backward_op import BackwardOp
from dtensor_rules.doctor._calls import (
    Call,
    holds_tensors,
    is_differentiable,
    tensors_in,
    unshared,
    written_by,
)
from dtensor_rules.doctor._gradients import (
    loses_gradients,
    refusing_backward,
    same_bits,
    with_backward,
)
from dtensor_rules.doctor._guard import Examiner, Verdict

# A write of zeros shows nothing, so more than one call is checked. Each check copies the arguments,
# so after these only the 8th, 16th, ... are.
_CHECKED_CALLS = 4
_LARGEST_MODE = 16  # a larger int is taken for a size or a count
_MOST_KINDS = 256


class Repaired:
    def __init__(self, op: OpOverload, fake: Kernel | None) -> None:
        self._op, self._fake = op, fake
        self.catch_all = functools.partial(dispatcher.call_kernel, op, CATCH_ALL)
        self._examiner = Examiner(op)
        self._came_with_autograd = dispatcher.has_kernel(op, "Autograd")
        self._loses_gradients: dict[str, bool] = {}
        # Once a subclass or a graph relies on the schema, the kernel is held to it.
        self._is_relied_on = False
        self._calls: dict[tuple[object, ...], int] = {}  # by flags

    def on_autograd(self, keys: KeySet, *args: Any, **kwargs: Any) -> Any:
        plain = dispatcher.holds_data(keys)
        if plain and not self._is_relied_on and not torch.is_grad_enabled():
            return self.catch_all(*args, **kwargs)
        call = Call.of(self._op, args, kwargs)
        if plain and call.needs_grad:
            return self.differentiable(*args, **kwargs)
        if plain:
            self._count_writes(call)
            return self.on_backend(*args, **kwargs)
        if self._decomposes(call):
            return self.catch_all(*args, **kwargs)
        below = functools.partial(dispatcher.call_below_autograd, self._op, keys)
        if call.needs_grad:
            return self._differentiable_whole(call, below)
        self._count_writes(call)
        return call.run(below)

    def on_backend(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_relied_on:
            return self.catch_all(*args, **kwargs)
        call = Call.of(self._op, args, kwargs)
        flags = tuple(map(_as_flag, call.values))
        count = self._calls.get(flags, 0) + 1
        if count > _CHECKED_CALLS and count.bit_count() > 1:
            results = call.run(self.catch_all)
        elif call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            results, count = call.run(self.catch_all), count - 1
        else:
            results = self._checked(call)
        if len(self._calls) > _MOST_KINDS:
            self._calls.clear()
        self._calls[flags] = count
        if any(result.alias_info is not None for result in call.schema.returns):
            return results
        return unshared(results, call.tensors)

    def decompose(self, *args: Any, **kwargs: Any) -> Any:
        if self._decomposes(Call.of(self._op, args, kwargs)):
            return self.catch_all(*args, **kwargs)
        return NotImplemented

    def on_fake(self, *args: Any, **kwargs: Any) -> Any:
        self._is_relied_on = True
        dispatcher.keep_whole_in_inductor(self._op)
        if self._fake is not None:
            tracing.keep_trace_out_of_cache()
            return self._fake(*args, **kwargs)
        call = Call.of(self._op, args, kwargs)
        if not call.schema.returns:
            return None
        if self._examiner.verdict(call) is Verdict.COMPOSITE:
            return call.run(self.catch_all)
        raise NotImplementedError(
            f"{self._op.name()} has no fake kernel, and tracing needs the sizes of its results. "
            f'Call dtensor_rules.repair("{self._op.name()}", fake=fn), where fn takes the '
            "op's arguments and returns empty tensors like its results."
        )

    def differentiable(self, *args: Any, **kwargs: Any) -> Any:
        """The op on plain tensors that need gradients. Backward raises if they would be wrong."""
        call = Call.of(self._op, args, kwargs)
        if dispatcher.has_kernel(self._op, "Autograd") and not (
            self._came_with_autograd and self._examiner.verdict(call) is Verdict.COMPOSITE
        ):
            return dispatcher.call_kernel(self._op, "Autograd", *args, **kwargs)
        kind = _kind_of(call)
        lost = self._loses_gradients.get(kind)
        if lost is not None or dispatcher.is_transformed():
            results = call.run(self.catch_all)
        elif self._examiner.verdict(call) is Verdict.COMPOSITE:
            results, lost = call.run(self.catch_all), False
        else:
            results, lost = loses_gradients(self.catch_all, call)
        if lost is not None and all(tensor.numel() for tensor in call.tensors):
            if len(self._loses_gradients) >= _MOST_KINDS:
                self._loses_gradients.clear()
            self._loses_gradients[kind] = lost
        if not lost:
            return results
        message = (
            f"{self._op.name()} has no gradient: its kernel computes through data pointers, which "
            "autograd cannot follow. Give it a formula with torch.library.register_autograd, "
            "after repair, or detach its arguments."
        )
        return refusing_backward(results, call, message)

    def _decomposes(self, call: Call) -> bool:
        sharded = any(isinstance(tensor, DTensor) for tensor in call.tensors)
        has_rule = sharded and _rules.takes_dtensors(self._op)
        wanted_whole = has_rule or self._fake is not None or dispatcher.has_effect(self._op)
        # Only the decomposition can give a written argument its history, or shard without a rule.
        needed = (sharded and not has_rule) or (call.needs_grad and written_by(call.schema))
        if (needed or not wanted_whole) and self._examiner.verdict(call) is Verdict.COMPOSITE:
            return True
        # A mode may bring a rule of its own, as those of `verify` and `infer` do.
        if sharded and not has_rule and not dispatcher.active_modes():
            raise ShardingError(
                f"{self._op.name()} is repaired, but has no sharding rule. Give it one with "
                f'dtensor_rules.register("{self._op.name()}", rule).'
            )
        self._is_relied_on = True
        return False

    def _differentiable_whole(self, call: Call, below: Kernel) -> Any:
        written = written_by(call.schema)
        targets = tensors_in([call.values[i] for i in written])
        if any(target.requires_grad for target in targets):
            raise self._cannot_differentiate_write()
        if any(isinstance(t, DTensor) for t in call.tensors) and _rules.rule_of(self._op):
            # Autograd then runs on the shards, so the op's backward needs no rule.
            results = call.run(_rules.on_shards(self._op))
        elif dispatcher.has_kernel(self._op, "Autograd") and not self._came_with_autograd:
            return call.run(functools.partial(dispatcher.call_kernel, self._op, "Autograd"))
        else:
            # Backward runs the kernel again, from the values that it started with.
            started_with = call.map(torch.clone, written)
            self._count_writes(call)
            results = with_backward(started_with, lambda _: call.run(below), _backward_op(self._op))
        for target in filter(is_differentiable, targets):
            if any((r.shape, r.dtype) == (target.shape, target.dtype) for r in tensors_in(results)):
                raise self._cannot_differentiate_write()
        return results

    def _cannot_differentiate_write(self) -> RuntimeError:
        return RuntimeError(
            f"{self._op.name()} writes to an argument, and gradients cannot follow that write for "
            "DTensors, other subclasses or traced graphs. Leave the output argument out, or call "
            "the op under torch.no_grad()."
        )

    @staticmethod
    def _count_writes(call: Call) -> None:
        """Lets autograd notice when a tensor that it saved has changed."""
        if written := written_by(call.schema):
            torch.autograd.graph.increment_version(tensors_in([call.values[i] for i in written]))

    def _checked(self, call: Call) -> Any:
        written = written_by(call.schema)
        targets = tensors_in([call.values[i] for i in written])
        copies = [
            (argument.name, tensor, tensor.detach().clone())
            for argument, value in zip(call.schema.arguments, call.values, strict=True)
            if holds_tensors(argument)
            for tensor in tensors_in(value)
            if not any(dispatcher.shares_memory(tensor, target) for target in targets)
        ]
        results = call.run(self.catch_all)
        if changed := [name for name, now, before in copies if not same_bits(now, before)]:
            names = [*(call.schema.arguments[i].name for i in written), *dict.fromkeys(changed)]
            raise RuntimeError(
                f"{self._op.name()} wrote to {changed[0]}, which its schema does not declare, so "
                "DTensor and torch.compile may lose the write. "
                f'Call dtensor_rules.repair("{self._op.name()}", mutates={names}).'
            )
        return results


def _as_flag(value: object) -> object:
    """What of an argument may turn a write on."""
    if isinstance(value, str) or (isinstance(value, int) and abs(value) <= _LARGEST_MODE):
        return value
    if isinstance(value, torch.Tensor):
        return "tensor", value.numel() == 0
    return type(value), isinstance(value, float | list) and not value


def _kind_of(call: Call) -> str:
    """What decides the path that a kernel takes, short of sizes and values."""

    def stable(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):
            return leaf.dtype, leaf.device.type, leaf.ndim, leaf.requires_grad
        return leaf if isinstance(leaf, int | str) else type(leaf)

    return repr([stable(leaf) for leaf in dispatcher.pytree.tree_leaves(call.values)])


current: dict[OpOverload, Repaired] = {}


@functools.cache
def _backward_op(op: OpOverload) -> BackwardOp:
    """It outlives the repair, as the graphs and autograd nodes that hold it do."""
    fallback = current[op]
    return BackwardOp(op, lambda *a, **k: current.get(op, fallback).differentiable(*a, **k))


def define_backward_op(op: OpOverload) -> None:
    """A cached graph may name it before any backward pass has been traced in this process."""
    schema = dispatcher.schema_of(op)
    if any(map(holds_tensors, schema.arguments)):
        _backward_op(op)
