"""Cures faults of torch, most of them gone in 2.13, so that it can use our results and functions.

Each makes a call work that would raise, hang or be wrong, and changes no other's values.
"""

import contextlib
import functools
from typing import Any

import torch
from torch.distributed.tensor import Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.torch_version import TorchVersion

_NEEDED = TorchVersion(torch.__version__) < "2.13"


def _move_packed_shards() -> None:
    """`redistribute` refuses a _StridedShard that stands for no order of plain shards. From 2.13 it
    takes a simpler route, which mixes up the elements if two mesh dims split such a dim."""
    normalize = DTensorSpec._normalize_placements_into_shard_order

    def either_reading(
        placements: Any, mesh: Any, use_strided_shard_as_shard_order: bool = True
    ) -> Any:
        dims = [placement.dim for placement in placements if hasattr(placement, "dim")]
        as_order = use_strided_shard_as_shard_order and (
            (not _NEEDED and len(set(dims)) == len(dims))
            or DTensorSpec._maybe_convert_StridedShard_to_shard_order(placements, mesh) is not None
        )
        return normalize(placements, mesh, as_order)

    setattr(DTensorSpec, normalize.__name__, staticmethod(either_reading))


def _gather_contiguously() -> None:
    """A gather of uneven shards leaves its padding as gaps, and the next `view` fails."""
    unpad = Shard._maybe_unpad_tensor

    def without_gaps(*args: Any, **kwargs: Any) -> torch.Tensor:
        return unpad(*args, **kwargs).contiguous()

    setattr(Shard, unpad.__name__, without_gaps)


def _order_of(placement: Placement | None) -> tuple[bool, bool, str]:
    """Shards come first and replicas last, as they mostly do in a set."""
    if placement is None:
        return False, False, ""
    return placement.is_replicate(), placement.is_partial(), repr(placement)


def _break_ties_alike() -> None:
    """DTensor lists strategies in the order of a set of placements, and takes the first of the
    cheapest. A Partial's hash is that of a string, which differs from one process to the next."""
    from torch.distributed.tensor import _decompositions
    from torch.distributed.tensor._ops import single_dim_strategy

    derived: Any = _decompositions.DecompShardingStrategy
    candidates = derived._get_candidate_placements
    fill = single_dim_strategy._fill_single_dim_strategy_placeholders

    def sorted_candidates(*args: Any, **kwargs: Any) -> Any:
        return sorted(candidates(*args, **kwargs), key=lambda it: list(map(_order_of, it)))

    def fill_in_order(placements: Any, *args: Any, **kwargs: Any) -> Any:
        in_order: Any = sorted(placements, key=_order_of)
        return fill(in_order, *args, **kwargs)

    setattr(derived, candidates.__name__, staticmethod(sorted_candidates))
    setattr(single_dim_strategy, fill.__name__, fill_in_order)


@functools.cache
def let_instances_hold(descriptor: type) -> None:
    """Dynamo looks for any attribute that has a `__get__` in the class, even an instance's own."""
    if not _NEEDED:
        return
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables import UserDefinedObjectVariable, VariableTracker

    variable: Any = UserDefinedObjectVariable
    look_up = variable.var_getattr

    def own_first(self: Any, tracer: Any, name: str) -> Any:
        own = vars(self.value).get(name) if type(self.value).__dictoffset__ else None
        changed = tracer.output.side_effects.has_pending_mutation_of_attr
        if isinstance(own, descriptor) and self.source and not changed(self, name):
            return VariableTracker.build(tracer, own, AttrSource(self.source, name))
        return look_up(self, tracer, name)

    variable.var_getattr = own_first


def apply() -> None:
    _move_packed_shards()
    with contextlib.suppress(ImportError, AttributeError):  # a later torch may list them otherwise
        _break_ties_alike()
    if _NEEDED:
        _gather_contiguously()
