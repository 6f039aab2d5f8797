"""The arguments of one call, with its tensors listed."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtensor_rules._compat.simulation import outside_modes
from dtensor_rules._compat.tracing import tree_leaves
from dtensor_rules._errors import ShardingError
from dtensor_rules.sharding import internals
from dtensor_rules.sharding.internals import NOT_IN_LIST, Args, Kwargs, Parameter, Signature

_BIT_PATTERNS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
MAX_ELEMENTS = 1 << 23


class Sample:
    """Nothing ever writes to its tensors. `origin` says where their values come from.

    The arguments in `scratch` are passed as copies, since nobody reads them after a call.
    """

    def __init__(
        self,
        signature: Signature,
        args: Args,
        kwargs: Kwargs,
        origin: str = "the sample",
        scratch: Collection[str] = (),
    ) -> None:
        self.scratch = scratch
        self.signature = signature
        self.args, self.kwargs = list(args), dict(kwargs)
        self.origin = origin
        found = list(internals.find(args, kwargs, torch.Tensor))
        self.positions = [position for position, _, _ in found]
        self.list_lengths = [length for _, length, _ in found]
        self.tensors: list[torch.Tensor] = [tensor for _, _, tensor in found]
        self.names = [signature.name_of(key) for key, _ in self.positions]
        self.labels = [
            name if index == NOT_IN_LIST else f"{name}[{index}]"
            for name, (_, index) in zip(self.names, self.positions, strict=True)
        ]

    @property
    def device(self) -> torch.device:
        """That of the mesh, if there is one. A scalar or an index may lie on the CPU beside it."""
        return max(
            self.tensors, key=lambda t: (isinstance(t, DTensor), t.device.type != "cpu")
        ).device

    def arguments(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        return internals.replace(self.positions, tensors, self.args, self.kwargs)

    def with_tensors(self, tensors: Sequence[torch.Tensor], origin: str = "") -> "Sample":
        return Sample(self.signature, *self.arguments(tensors), origin or self.origin, self.scratch)

    def with_value(self, parameter: Parameter, value: Any) -> "Sample":
        args, kwargs = list(self.args), dict(self.kwargs)
        self.signature.assign(parameter, value, args, kwargs)
        return Sample(self.signature, args, kwargs, self.origin, self.scratch)

    def values(self) -> Iterator[tuple[Parameter, Any]]:
        """Every argument, with the defaults of those that are left out."""
        given = map(self.signature.name_of, (*range(len(self.args)), *self.kwargs))
        for name in dict.fromkeys((*self.signature.parameters, *given)):
            if (parameter := self.signature.find(name)) is not None:
                yield parameter, Signature.value(parameter, self.args, self.kwargs)

    def integers(self) -> list[tuple[Parameter, int]]:
        return [
            (parameter, value)
            for parameter, value in self.values()
            if type(value) is int and parameter.kind in ("int", "unknown")
        ]


def as_arguments(args: Any) -> Args:
    return args if isinstance(args, list | tuple) else (args,)


def take_sample(signature: Signature, args: Any, kwargs: Kwargs | None) -> Sample:
    """Checks what a user has passed."""
    name = signature.name
    if not isinstance(kwargs, Mapping | None):
        raise ShardingError(f"{name}: kwargs is a {type(kwargs).__name__}. Pass a dict, or None.")
    sample = Sample(signature, as_arguments(args), signature.with_held(kwargs))
    leaves = tree_leaves((sample.args, sample.kwargs))
    if not sample.tensors or len(sample.tensors) < sum(torch.is_tensor(leaf) for leaf in leaves):
        raise ShardingError(
            f"{name}: the sample must hold tensors, as arguments or in flat lists. "
            "Pass the arguments of a call as a tuple, such as (x, weight)."
        )
    for label, tensor in zip(sample.labels, sample.tensors, strict=True):
        if not is_ordinary(tensor):
            plain = type(tensor) in _PLAIN_TYPES
            kind = "is sparse, nested, quantized or on the meta device"
            raise ShardingError(
                f"{name}: {label} {kind if plain else f'is a {type(tensor).__name__}'}. "
                "Pass a plain, dense tensor that has values, such as a DTensor's full_tensor()."
            )
    return sample


def require_small(name: str, what: str, elements: int, limit: int) -> None:
    """A check copies each tensor hundreds of times, and compares in float64."""
    if type(limit) is not int or limit < 1:
        raise ShardingError(f"{name}: max_elements is {limit!r}. Pass a positive int.")
    if elements > limit:
        raise ShardingError(
            f"{name}: the sample is too large: its {what} have {elements:,} elements, and the "
            f"limit is {limit:,}. A dozen along each dim are enough. If the kernel needs more, "
            "raise max_elements (--max-elements on the command line)."
        )


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Plain, dense, and with values."""
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) in _PLAIN_TYPES and dense and not tensor.is_meta


def generator(*key: object) -> torch.Generator:
    """The same numbers in every run and on every rank, and no use of the global generator."""
    return torch.Generator("cpu").manual_seed(zlib.crc32(repr(key).encode()))


def uniform(like: torch.Tensor, source: torch.Generator) -> torch.Tensor:
    drawn = torch.rand(like.shape, generator=source, dtype=torch.float64, device="cpu")
    return drawn.to(like.device)


def normal(like: torch.Tensor, source: torch.Generator) -> torch.Tensor:
    dtype = torch.complex128 if like.is_complex() else torch.float64
    return torch.randn(like.shape, generator=source, dtype=dtype, device="cpu").to(like.device)


def is_inexact(tensor: torch.Tensor) -> bool:
    """Floating or complex, with one number to an element."""
    packed = str(tensor.dtype).endswith("_x2")
    return (tensor.is_floating_point() or tensor.is_complex()) and not packed


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """The values in a dtype that has arithmetic and loses nothing."""
    if is_inexact(tensor):
        return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    if tensor.is_floating_point() or "bits" in str(tensor.dtype):
        tensor = tensor.view(_BIT_PATTERNS[tensor.element_size()])
    return tensor.to(torch.int64)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """For tensors of one shape and dtype."""
    if a.is_complex():
        return torch.equal(a, b)
    pattern = _BIT_PATTERNS[a.element_size()]
    return torch.equal(a.resolve_neg().view(pattern), b.resolve_neg().view(pattern))


def checksum(tensors: Iterable[torch.Tensor], start: int = 0) -> int:
    with outside_modes():
        for tensor in tensors:
            flat = tensor.detach().resolve_conj().resolve_neg().flatten()
            dense = flat if flat.stride() == (1,) else flat.new_empty(len(flat)).copy_(flat)
            start = zlib.crc32(dense.view(torch.uint8).numpy(force=True).data, start)
    return start


def same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if same_bits(a, b):
        return True
    a, b = wide(a), wide(b)
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def dense_like(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with its dims in the same memory order, and with no gaps or overlaps."""
    return tensor if tensor.is_contiguous() else torch.empty_like(tensor)


def copy_with_room(part: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """A copy of `part` with its dims in the memory order of those of `whole`.

    A kernel that wrongly runs over the length of `whole` finds NaN or zeros there, and no crash.
    """
    order = list(range(whole.ndim))
    if not whole.is_contiguous():
        given = dense_like(whole).stride()
        order.sort(key=lambda dim: -given[dim])
    strides, step = [0] * whole.ndim, 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(part.shape[dim], 1)
    room = part.new_full((whole.numel(),), torch.nan if is_inexact(part) else 0)
    return room.set_(room.untyped_storage(), 0, part.shape, strides).copy_(part)


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "()"


def as_names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names))
