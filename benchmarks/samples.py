"""OpInfo's samples: the aten calls that they make, and how they fare on two simulated ranks."""

import contextlib
import functools
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils._pytree import tree_leaves, tree_map_only

from dtensor_rules._compat import simulation
from dtensor_rules._compat.strategies import has_strategy
from dtensor_rules._schema import resolve_op
from dtensor_rules.checking.simulator._ranks import RankFailed, Simulator, WouldHang

# Where a result's size depends on the data, DTensor fails before it finds that it has no strategy.
_NO_STRATEGY = re.compile(r"Operator (\S+) does not have a|propagation failed for (\w+\.\w+\.\w+)")


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return _tensors_in((self.args, self.kwargs))

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Call":
        args, kwargs = tree_map_only(torch.Tensor, change, (self.args, self.kwargs))
        return Call(self.function, args, kwargs)

    def run(self) -> list[torch.Tensor]:
        """The results, and then the gradients of the arguments that require them."""
        results = _tensors_in(self.function(*self.args, **self.kwargs))
        ends = [result for result in results if result.requires_grad]
        leaves = [tensor for tensor in self.tensors if tensor.requires_grad]
        if not ends or not leaves:
            return results
        seeds = [_gradient_for(end) if end.layout == torch.strided else end for end in ends]
        return results + _tensors_in(torch.autograd.grad(ends, leaves, seeds, allow_unused=True))


def _gradient_for(result: torch.Tensor) -> torch.Tensor:
    """It does not depend on the result's values, whose rounding differs between the two sides."""
    pattern = torch.arange(result.numel(), dtype=torch.float32).view(result.shape).cos()
    return torch.ones_like(result.detach()) * pattern.to(result.dtype)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def float32_infos() -> list[Any]:
    # It takes seconds to import.
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if torch.float32 in info.supported_dtypes("cpu")]


def samples_of(info: Any) -> Iterator[Call]:
    torch.manual_seed(0)
    random.seed(0)
    trains = info.supports_autograd and torch.float32 in info.supported_backward_dtypes("cpu")
    for sample in info.sample_inputs_func(info, "cpu", torch.float32, trains):
        yield Call(info.op, (sample.input, *sample.args), sample.kwargs)


class _Recorder(simulation.ThreadMode):
    def __init__(self, wanted: Callable[[Any], bool]) -> None:
        super().__init__()
        self._wanted = wanted
        self.calls: list[Call] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(op, args, kwargs or {})
        if self._wanted(op) and call.tensors:
            self.calls.append(call.map(lambda tensor: tensor.detach().clone()))
        return op(*call.args, **call.kwargs)


def aten_calls(sample: Call, wanted: Callable[[Any], bool]) -> list[Call]:
    """The calls of wanted ops, forward and backward. There are none if the sample raises."""
    recorder, copy = _Recorder(wanted), sample.map(_copy)
    try:
        with recorder.active():
            copy.run()
    except (RuntimeError, TypeError, ValueError, AssertionError, IndexError):
        return []
    return recorder.calls


@dataclass(frozen=True)
class Fault:
    kind: str  # "stops" for want of a strategy, "raises" something else, or "differs"
    detail: str


def _on_one_rank(
    sample: Call, dim: int | None, mesh: simulation.SimulatedMesh, gather: simulation.Gather
) -> list[torch.Tensor]:
    def spread(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided:
            return _copy(tensor)
        splits = dim is not None and dim < tensor.ndim and tensor.shape[dim] > 1
        placement = Shard(dim) if splits else Replicate()
        return distribute_tensor(_copy(tensor), mesh, [placement], src_data_rank=None)

    with simulation.CollectiveMode(mesh, gather).active():
        values = [value.detach() for value in sample.map(spread).run()]
        return [(it.full_tensor() if isinstance(it, DTensor) else it).clone() for it in values]


@contextlib.contextmanager
def two_ranks() -> Iterator[Callable[[Call, int | None], Fault | None]]:
    """Gives a function that runs a sample with all tensors split along a dim, where they have it.

    Plain tensors that torch makes on the way count as replicas, so that they hide no later stop.
    """

    def attempt(sample: Call, dim: int | None) -> Fault | None:
        def work(mesh: simulation.SimulatedMesh, gather: simulation.Gather) -> list[torch.Tensor]:
            with implicit_replication():
                return _on_one_rank(sample, dim, mesh, gather)

        try:
            found = simulator.run((2,), work)[0]
        except (RankFailed, WouldHang) as error:
            for match in _NO_STRATEGY.finditer(str(error)):
                name = match[1] or match[2]
                if not has_strategy(resolve_op(name)):
                    return Fault("stops", name)
            return Fault("raises", _first_line(error))
        close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-3, equal_nan=True)
        try:
            close(found, [value.detach() for value in sample.map(_copy).run()])
        except AssertionError as error:
            return Fault("differs", _first_line(error))
        return None

    with contextlib.closing(Simulator(torch.device("cpu"))) as simulator:
        yield attempt


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:160]
