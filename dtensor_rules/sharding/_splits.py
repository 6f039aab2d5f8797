"""What `local` is told of a mesh, and what it finds out about the ranks' parts."""

import functools
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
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
_WORDS = 32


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

    @property
    def measures(self) -> bool:
        """Whether a call asks the other ranks for their lengths."""
        return not self.even and bool(self.mesh_dims)

    def for_engine(self) -> _C.Local:
        return _C.Local(self.mesh.names, self.targets, self.summed, self.shapes)

    def gather_shapes(
        self, name: str, tensors: Sequence[torch.Tensor], label: Callable[[int], str]
    ) -> Shapes:
        """One all-gather along each mesh dim that splits. On a GPU the host waits for it.

        `name` and `label`, which names a tensor by its index, are for errors.
        """
        if not self.mesh_dims:
            return ()
        plain = [() if isinstance(t, DTensor) else t.shape for t in tensors]
        records = torch.is_grad_enabled()
        kinds = [_kind(t.dtype, t.ndim, records and t.requires_grad) for t in tensors]
        own = [*kinds, 0, *(size for shape in plain for size in shape)]
        own += [0] * (message_words(plain) - len(own))
        rows = torch.tensor([own], dtype=torch.int64, device=self.mesh.device_mesh.device_type)
        for mesh_dim in reversed(self.mesh_dims):
            rows = _C.Peers(self.mesh).all_gather(rows, mesh_dim).flatten(0, 1)
        ranks = rows.tolist()
        if all(words == own for words in ranks):
            return ()
        for index, found in zip(range(len(kinds) + 1), zip(*ranks, strict=True), strict=False):
            if len(set(found)) > 1:
                raise _unlike(name, label(index) if index < len(kinds) else "an argument", found)
        rests = [iter(words[len(kinds) + 1 :]) for words in ranks]
        return tuple(
            tuple(tuple(next(rest) for _ in shape) for rest in rests) if shape else ()
            for shape in plain
        )


def message_words(shapes: Sequence[Sequence[int]]) -> int:
    """It is rounded up, so that ranks which pass different tensors can still tell each other."""
    return -(-(1 + sum(1 + len(shape) for shape in shapes)) // _WORDS) * _WORDS


@functools.cache
def _kind(dtype: torch.dtype, ndim: int, needs_gradient: bool) -> int:
    return zlib.crc32(f"{dtype} {ndim}".encode()) << 2 | 2 | needs_gradient


def _unlike(name: str, label: str, kinds: Sequence[int]) -> ShardingError:
    if len({kind >> 1 for kind in kinds}) == 1:
        return ShardingError(
            f"{name}: {label} needs a gradient on some ranks only, so the others would be missing "
            "from its backward. Give it the same requires_grad on all, also where it is empty."
        )
    return ShardingError(
        f"{name}: {label} has another dtype or number of dims on some rank, or is no tensor "
        "there. Pass the same tensors on all ranks, and an empty one for an empty part."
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


@functools.lru_cache(64)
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


def shared_dim(splits: Splits, other: _C.LocalMesh, other_dims: Iterable[int]) -> str | None:
    """A mesh dim that splits, and has several of the ranks along one of `other_dims`."""
    for line in (set(_lines(other)[i]) for i in other_dims):
        for mesh_dim in splits.mesh_dims:
            if len(line.intersection(_lines(splits.mesh)[mesh_dim])) > 1:
                return splits.mesh.names[mesh_dim]
    return None
