import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch

with_cuda: bool

class Rule:
    def __init__(self, text: bytes | str) -> None: ...
    @property
    def zip(self) -> bool: ...
    @property
    def length(self) -> int: ...
    @property
    def mentions(self) -> list[tuple[str, str, int, str]]:
        """Role, argument, position in the text, and the factor of a size or an offset."""
    @property
    def results(self) -> list[tuple[str, int]]:
        """How ranks combine each, and its position in the text."""
    @property
    def collective(self) -> list[tuple[str, int]]: ...
    def require_known_sizes(self) -> None: ...
    def point_at(self, at: int, problem: str, fix: str, /) -> str: ...

class Cut:
    dim: int
    mesh_dim: int
    pieces: int
    def __init__(self, dim: int, mesh_dim: int, pieces: int, /) -> None: ...

class Pending(enum.Enum):
    none = 0
    sum = 1
    avg = 2
    max = 3
    min = 4
    product = 5
    foreign = 6

class Layout:
    def __init__(self, cuts: Sequence[Cut], pending: Sequence[Pending], /) -> None: ...
    @property
    def cuts(self) -> list[Cut]: ...
    def pending(self, mesh_dim: int, /) -> Pending: ...

class MoveKind(enum.Enum):
    slice = 0
    to_partial = 1
    all_gather = 2
    all_reduce = 3
    reduce_scatter = 4
    all_to_all = 5

class Move:
    kind: MoveKind
    mesh_dim: int
    undone: Cut
    made: Cut
    pending: Pending
    joined_length: int
    bytes: float

def find_moves(
    shape: Sequence[int],
    item_bytes: int,
    source: Layout,
    target: Layout,
    mesh: Sequence[int],
    coordinate: Sequence[int],
    /,
) -> list[Move]: ...
def chunk_length(length: int, count: int, index: int, /) -> int: ...
def local_shape(
    shape: Sequence[int], layout: Layout, mesh: Sequence[int], coordinate: Sequence[int], /
) -> list[int]: ...
def in_mesh_order(cuts: Sequence[Cut], mesh: Sequence[int], /) -> list[Cut] | None: ...

class ResultKind(enum.Enum):
    tensor = 0
    list = 1
    unknown = 2

class Place:
    layout: Layout
    divided: int

class ResultPlace(Place):
    shape: list[int]
    weight: tuple[int, int] | None

class FactorShare:
    name: str
    size: int
    local_size: int
    offset: int
    mesh_dims: list[int]

class Plan:
    problem_count: int
    runs_collective: bool
    cost: float
    def __init__(
        self,
        rule: Rule,
        mesh: Sequence[int],
        tensors: Sequence[tuple[str, int, int, Sequence[int], int, Layout, bool, bool]],
        integers: dict[str, int],
        results: Sequence[ResultKind],
        whole_because: str,
        /,
    ) -> None:
        """A tensor is its name, index and list length, shape, item size and layout, whether it is
        mutated, and whether its gradient is derived from the plan."""
    def choices(self, problem: int, /) -> list[str]: ...
    def possible_choices(self, problem: int, /) -> list[str]: ...
    def force(self, choices: Sequence[str], /) -> bool: ...
    def operand(self, tensor: int, /) -> Place: ...
    def moves(self, coordinate: Sequence[int], /) -> dict[int, list[Move]]: ...
    def result(
        self,
        index: int,
        element: int,
        local_shape: Sequence[int] | None,
        coordinate: Sequence[int],
        /,
    ) -> ResultPlace: ...
    def shares(self, coordinate: Sequence[int], /) -> list[FactorShare]: ...
    def reason(self, tensor: int, mesh_dim: int, /) -> str: ...

class Calls:
    def __init__(self, above_autograd: bool, /) -> None: ...
    def __len__(self) -> int: ...
    def key_by(self, positions: Sequence[int], names: frozenset[str], /) -> None: ...
    def call(
        self,
        owner: object,
        kernel: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        /,
    ) -> Any: ...
    def dispatch(
        self, owner: object, kernel: Callable[..., Any], known: object, /, *entry_arguments: Any
    ) -> Any: ...
    def clear(self) -> None: ...

def use_dtensor(kind: type, identify: Callable[[Any], Any], /) -> None: ...
def distribution(dtensor: torch.Tensor, /) -> Any: ...
def set_observed(observed: bool, /) -> None: ...
def detach_as(tensor: torch.Tensor, twin: torch.Tensor, /) -> torch.Tensor: ...
def count_versions_with(tensor: torch.Tensor, twin: torch.Tensor, /) -> None: ...
def recompute_table(name: str, overload: str, /) -> None: ...
def replace_schema(text: str, /) -> None: ...
def refuse_data_pointer(storage: int, message: str, /) -> None: ...
def start_trace(name_handlers: Callable[[list[torch.Tensor]], str], /) -> None: ...
def note_in_trace(kind: str, name: str, detail: str, /) -> None: ...
def stop_trace() -> list[tuple[str, str, bytes, int]]:
    """Each event's kind, name and detail, and the index of its parent."""

def watch_declared_rules(callback: Callable[[], None], /) -> None: ...
def take_declared_rules() -> list[tuple[str, bytes, bytes]]:
    """The op, the rule, and where it was written."""
