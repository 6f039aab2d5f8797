"""Experiments on an op with sample arguments. Each runs in a fork, as any of them may crash."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from dtensor_rules._compat import dispatcher
from dtensor_rules._compat.dispatcher import CATCH_ALL, Kernel, OpOverload, pytree
from dtensor_rules.doctor._calls import Call, is_differentiable, tensors_in, written_by
from dtensor_rules.doctor._gradients import loses_gradients, own_nodes, same_bits
from dtensor_rules.doctor._guard import Arrived, Guarded, GuardMode
from dtensor_rules.doctor._isolation import Outcome, run_isolated


@dataclass(frozen=True)
class Layout:
    """Of a tensor result. None stands for a number that depends on the data."""

    dtype: str
    device: str
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        def known(numbers: Any) -> tuple[int | None, ...]:
            return tuple(n if isinstance(n, int) else None for n in numbers)

        strides = tensor.stride() if tensor.layout == torch.strided else (None,) * tensor.ndim
        return cls(str(tensor.dtype), tensor.device.type, known(tensor.shape), known(strides))


@dataclass(frozen=True)
class Behaviour:
    """What the op did with plain tensors."""

    results: list[Layout | None]
    written: list[int]  # the positions of the arguments that changed
    aliases: list[tuple[int, int | None]]  # a result, and the argument that it shares memory with
    is_differentiable: bool


def _layouts(results: Any) -> list[Layout | None]:
    leaves = pytree.tree_leaves(results)
    return [Layout.of(leaf) if isinstance(leaf, torch.Tensor) else None for leaf in leaves]


def _aliases(call: Call, results: Any) -> list[tuple[int, int | None]]:
    """None in place of an argument means another result."""
    returns = call.schema.returns
    each = [results] if len(returns) == 1 else list(results or ())
    found: list[tuple[int, int | None]] = []
    earlier: list[torch.Tensor] = []
    for index, (declared, result) in enumerate(zip(returns, each, strict=True)):
        for tensor in tensors_in(result) if declared.alias_info is None else ():
            shares = functools.partial(dispatcher.shares_memory, tensor)
            sources = [i for i, v in enumerate(call.values) if any(map(shares, tensors_in(v)))]
            if sources or any(map(shares, earlier)):
                found.append((index, sources[0] if sources else None))
            earlier.append(tensor)
    return list(dict.fromkeys(found))


class Probes:
    def __init__(self, op: OpOverload, call: Call) -> None:
        dispatcher.import_what_probes_need()
        self._op = op
        self._catch_all = functools.partial(dispatcher.call_kernel, op, CATCH_ALL)
        # A fork cannot use an accelerator.
        self.was_moved = any(tensor.device.type != "cpu" for tensor in call.tensors)
        self._call = call.map(lambda tensor: tensor.detach().cpu())

    @functools.cached_property
    def plain(self) -> Outcome[Behaviour]:
        def probe() -> Behaviour:
            call = self._call.map(torch.clone)
            results = call.run(self._op)
            pairs = zip(call.values, self._call.values, strict=True)
            written = [
                i
                for i, (now, before) in enumerate(pairs)
                if not all(map(same_bits, tensors_in(now), tensors_in(before)))
            ]
            floats = [any(map(is_differentiable, tensors_in(v))) for v in (call.values, results)]
            return Behaviour(_layouts(results), written, _aliases(call, results), all(floats))

        return run_isolated(probe)

    @functools.cached_property
    def fake(self) -> Outcome[list[Layout | None]]:
        def probe() -> list[Layout | None]:
            call, mode = self._call.map(torch.clone), dispatcher.fake_mode(symbolic=True)
            with mode, dispatcher.below_autograd():
                return _layouts(call.map(mode.from_tensor).run(self._op))

        return run_isolated(probe)

    def _guarded(self, kernel: Kernel) -> Outcome[bool]:
        def probe() -> bool:
            call = self._call.map(torch.clone).map(Guarded)
            try:
                with GuardMode(stop_at=self._op):
                    call.run(kernel)
            except Arrived:
                return True
            return False

        return run_isolated(probe)

    @functools.cached_property
    def catch_all(self) -> Outcome[bool]:
        """The catch-all on a wrapper subclass. The value says whether it calls the op again."""
        return self._guarded(self._catch_all)

    def _needing_gradients(self, call: Call) -> Call:
        written = {*written_by(call.schema), *getattr(self.plain.value, "written", ())}
        read = [i for i in range(len(call.values)) if i not in written]
        return call.map(lambda tensor: tensor.requires_grad_(is_differentiable(tensor)), read)

    def _autograd(self, *, backward: bool) -> list[str]:
        call = self._needing_gradients(self._call.map(torch.clone).map(Guarded))
        with GuardMode():
            results = call.run(self._op)
        with GuardMode() as mode:
            for node in own_nodes(results) if backward else ():
                dispatcher.run_node(node)
        return list(dict.fromkeys(op.name() for op in mode.seen))

    @functools.cached_property
    def forward(self) -> Outcome[list[str]]:
        """The op on a wrapper subclass that needs gradients."""
        return run_isolated(functools.partial(self._autograd, backward=False))

    @functools.cached_property
    def backward(self) -> Outcome[list[str]]:
        """The same, and then its backward. The value names the ops which that calls."""
        return run_isolated(functools.partial(self._autograd, backward=True))

    @functools.cached_property
    def catch_all_loses_gradients(self) -> bool:
        def probe() -> bool:
            call = self._needing_gradients(self._call.map(torch.clone))
            return loses_gradients(self._catch_all, call)[1]

        return bool(run_isolated(probe).value)
