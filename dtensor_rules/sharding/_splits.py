"""What `local` is told of a mesh, and what it finds out about the ranks' parts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from dtensor_rules import _C
from dtensor_rules._compat import simulation, tracing
from dtensor_rules._errors import ShardingError
from dtensor_rules._schema import suggest
from dtensor_rules.sharding._layouts import local_mesh

# By tensor, then by rank along the mesh dims that split. A DTensor has none.
Shapes = tuple[tuple[tuple[int, ...], ...], ...]

_MAX_DIM = 64


@dataclass(frozen=True)
class Splits:
    mesh: _C.LocalMesh
    targets: tuple[str | int | None, ...]  # by mesh dim
    summed: int | None  # a bit for each mesh dim of `sum_gradients`
    even: bool
    shapes: Shapes = ()  # empty if all ranks have the same

    @property
    def mesh_dims(self) -> list[int]:
        """Those whose ranks hold different parts."""
        shape = self.mesh.shape
        return [i for i, target in enumerate(self.targets) if target is not None and shape[i] > 1]

    def for_engine(self) -> _C.Local:
        return _C.Local(self.mesh.names, self.targets, self.summed, self.shapes)

    def gather_shapes(self, tensors: Sequence[torch.Tensor]) -> Shapes:
        """One all-gather along each mesh dim that splits. On a GPU the host waits for it."""
        plain = [() if isinstance(t, DTensor) else t.shape for t in tensors]
        own = [size for shape in plain for size in shape]
        if not own or not self.mesh_dims:
            return ()
        rows = torch.tensor([own], dtype=torch.int64, device=self.mesh.device_mesh.device_type)
        for mesh_dim in reversed(self.mesh_dims):
            rows = _C.Peers(self.mesh).all_gather(rows, mesh_dim).flatten(0, 1)
        ranks = rows.tolist()
        if all(sizes == own for sizes in ranks):
            return ()
        rests = list(map(iter, ranks))
        return tuple(
            tuple(tuple(next(rest) for _ in shape) for rest in rests) if shape else ()
            for shape in plain
        )


def _mesh_dim(name: str, what: str, key: Any, mesh: _C.LocalMesh) -> int:
    if type(key) is int and -len(mesh.names) <= key < len(mesh.names):
        return key % len(mesh.names)
    if key not in mesh.names:
        raise ShardingError(
            f"{name}: {what} names the mesh dim {key!r}, but the mesh has no such dim. "
            f"{suggest(str(key), mesh.names)}Its dims are {', '.join(mesh.names)}."
        )
    return mesh.names.index(key)


def read_splits(
    name: str,
    device_mesh: DeviceMesh,
    splits: Mapping[Any, str | int],
    sum_gradients: str | Iterable[str | int] | None,
    even: bool,
) -> Splits:
    """Refuses bad input."""
    if not isinstance(device_mesh, DeviceMesh | simulation.SimulatedMesh):
        raise ShardingError(
            f"{name}: mesh is a {type(device_mesh).__name__}. Pass a DeviceMesh. "
            "For a process group, make one with DeviceMesh.from_group."
        )
    mesh = local_mesh(device_mesh)
    if not mesh.inside:
        raise ShardingError(f"{name}: this rank is not in the mesh. Call local on those that are.")
    if not isinstance(splits, Mapping):
        raise ShardingError(
            f"{name}: splits is a {type(splits).__name__}. "
            "Pass a dict from mesh dims to factors, such as {'cp': 's'}."
        )
    targets: list[str | int | None] = [None] * len(mesh.names)
    for key, target in splits.items():
        if not (isinstance(target, str) or (type(target) is int and abs(target) <= _MAX_DIM)):
            raise ShardingError(
                f"{name}: splits[{key!r}] is {target!r}. "
                "Give a factor of the rule, or the index of a dim of its first operand."
            )
        targets[_mesh_dim(name, "splits", key, mesh)] = target
    if not isinstance(sum_gradients, Iterable | None):
        raise ShardingError(
            f"{name}: sum_gradients is {sum_gradients!r}. Pass a list of mesh dims, or []."
        )
    keys = [sum_gradients] if isinstance(sum_gradients, str) else sum_gradients
    bits = {1 << _mesh_dim(name, "sum_gradients", key, mesh) for key in keys or ()}
    return Splits(mesh, tuple(targets), None if keys is None else sum(bits), bool(even))


def _lines(mesh: _C.LocalMesh) -> list[list[int]]:
    """For each mesh dim, the ranks along it that this rank is among."""
    with tracing.outside_the_trace():
        grid: Any = mesh.device_mesh.mesh
        at = mesh.coordinate
        return [grid[(*at[:i], slice(None), *at[i + 1 :])].tolist() for i in range(len(at))]


def submesh_of(part: _C.LocalMesh, whole: _C.LocalMesh) -> _C.Submesh | None:
    """None unless `whole` has each dim of `part`, by whatever name."""
    free, mesh_dims = dict(enumerate(_lines(whole))), []
    for line in _lines(part):
        found = next((i for i, ranks in free.items() if ranks == line), None)
        if found is None or not part.inside:
            return None
        del free[found]
        mesh_dims.append(found)
    return _C.Submesh(part, mesh_dims)
