"""What a DTensor is made of."""

import copy
import functools
from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec as Spec
from torch.distributed.tensor._dtensor_spec import TensorMeta
from torch.distributed.tensor._utils import ExplicitRedistributionContext
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

__all__ = ["AsyncCollectiveTensor", "Spec", "StridedShard"]


# Gives this thread's ExplicitRedistributionContext, or None.
explicit_context = functools.partial(getattr, ExplicitRedistributionContext._local, "_active", None)


def explicit_settings(context: ExplicitRedistributionContext) -> tuple[bool, bool, bool]:
    """Whether it is enabled, objects to moves that send nothing too, and raises or only logs."""
    return context._enable, context._strict, context._raise_on_redistribution


def local_of(tensor: DTensor) -> torch.Tensor:
    """The shard, with its data in place: a raw kernel cannot wait for a collective."""
    return settled(tensor._local_tensor)


def shard_of(tensor: torch.Tensor) -> torch.Tensor:
    return local_of(tensor) if isinstance(tensor, DTensor) else settled(tensor)


def raw_local_of(tensor: DTensor) -> torch.Tensor:
    return tensor._local_tensor


def settled(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def real_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """A traced DTensor may hold a stand-in for its mesh."""
    return getattr(mesh, "real_obj", mesh)


def spec_of(tensor: DTensor) -> Spec:
    return tensor._spec


def make_dtensor(local: torch.Tensor, spec: Spec) -> DTensor:
    return DTensor.__new__(DTensor, local, spec, requires_grad=False)


def become(tensor: DTensor, view: DTensor) -> None:
    """Gives a DTensor the shard, the placements, the sizes and the strides of a view of it."""
    tensor._local_tensor, tensor._spec = view._local_tensor, view._spec
    # The wrapper has no data, so only the meta kernel may restride it.
    with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        torch.ops.aten.as_strided_(tensor, view.shape, view.stride())


def bare_spec(mesh: DeviceMesh, placements: tuple[Placement, ...]) -> Spec:
    return Spec(mesh, placements)


def without_meta(spec: Spec) -> Spec:
    bare = copy.copy(spec)
    bare.tensor_meta = None
    return bare


def with_meta(bare: Spec, shape: Any, stride: Any, dtype: torch.dtype) -> Spec:
    # Spec's constructor costs more than planning does.
    spec = object.__new__(Spec)
    meta = TensorMeta(torch.Size(shape), tuple(stride), dtype)
    spec.__dict__.update(bare.__dict__, tensor_meta=meta, _hash=None)
    return spec


def shard_order(spec: Spec) -> Any:
    """Pairs of a tensor dim and its mesh dims, outermost first, if the spec states them."""
    return spec.shard_order


def strides_mean_order(spec: Spec) -> bool:
    """Whether a _StridedShard may stand for an order of plain shards."""
    return getattr(spec, "use_strided_shard_as_shard_order", True) is not False


def is_told_by_placements(spec: Spec) -> bool:
    """Whether a spec made from the mesh and the placements alone would mean the same."""
    plain = Spec(spec.mesh, spec.placements)
    return shard_order(plain) == shard_order(spec) and (
        strides_mean_order(plain) == strides_mean_order(spec)
    )


def allows_plain_tensors() -> bool:
    return torch._C._get_dtensor_allow_implicit_replication()


def reduce_foreign(spec: Spec, local: torch.Tensor, mesh_dim: int) -> torch.Tensor:
    """Reduces a Partial that is more than a reduce op, such as an embedding's masked one."""
    placement: Any = spec.placements[mesh_dim]
    return settled(placement._reduce_value(local, spec.mesh, mesh_dim))


def group_names(mesh: DeviceMesh) -> list[str]:
    """By mesh dim. A rank outside the mesh has none."""
    return list(getattr(mesh, "_dim_group_names", ()))


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
