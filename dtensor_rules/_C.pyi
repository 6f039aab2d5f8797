import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch.distributed.device_mesh import DeviceMesh

with_cuda: bool

class Role(enum.Enum):
    operand = 0
    tensor = 1
    size = 2
    integer = 3
    flag = 4
    factor = 5
    settled_factor = 6

class Mention:
    clause: str
    role: Role
    name: str
    element: int | None
    label: str
    at: int
    factor: str
    of: str  # the operand whose part of the factor is meant

# The name or the word in front, its position in the text, and the dims. A dim is its parts, and the
# argument after its @ with that one's position.
_Pattern: TypeAlias = tuple[str, int, list[tuple[tuple[str | int, ...], str, int]]]

class Rule:
    length: int
    mentions: list[Mention]
    operands: list[_Pattern]
    results: list[_Pattern]
    clauses: dict[str, str]  # the text of each kind, by its word
    def __init__(self, text: bytes | str) -> None: ...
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
    def describe(self, mesh: Sequence[int], /) -> str: ...

def local_shape(
    shape: Sequence[int], layout: Layout, mesh: Sequence[int], coordinate: Sequence[int], /
) -> list[int]: ...
def in_mesh_order(cuts: Sequence[Cut], mesh: Sequence[int], /) -> list[Cut] | None: ...

class ResultKind(enum.Enum):
    tensor = 0
    list = 1
    unknown = 2

class ResultPlace:
    shape: list[int]
    layout: Layout
    destination: Layout
    finished: bool  # it is reduced at once, though no clause asks for that
    scaled: bool
    def kernel_shape(self, mesh: Sequence[int], coordinate: Sequence[int], /) -> list[int]: ...

class FactorShare:
    name: str
    size: int
    offset: int
    length: int
    mesh_dims: list[int]

class Local:
    def __init__(
        self,
        mesh_names: Sequence[str],
        splits: Sequence[str | int | None],  # by mesh dim
        summed: int | None,
        shapes: Sequence[Sequence[Sequence[int]]],
        /,
    ) -> None: ...

class Plan:
    result_count: int
    problem_count: int
    cost: float
    wants_states: bool  # the caller asks for the results that are marked `last`
    omits_states: bool  # it does not, and they are left out in place of being None
    def __init__(
        self,
        rule: Rule,
        meshes: Sequence[Sequence[int]],
        tensors: Sequence[tuple[Any, ...]],
        integers: dict[str, int],
        numbers: set[str],
        results: Sequence[ResultKind],
        whole_because: str,
        is_op: bool,
        declares_writes: bool,
        local: Local | None,
        unstated: Mapping[int, int],
        /,
    ) -> None:
        """csrc/python/programs.cpp lists the facts of a tensor."""
    def choices(self, problem: int, /) -> list[str]: ...
    def possible_choices(self, problem: int, /) -> list[str]: ...
    def force(self, choices: Sequence[str], /) -> bool: ...
    def leaves_a_rank_idle(self, problem: int, /) -> bool: ...
    def arrival(self, tensor: int, /) -> tuple[list[int], Layout, int]:
        """Its global shape, its layout, and the mesh dims along which its gradient is a term."""
    def operand(self, tensor: int, /) -> Layout: ...
    def result(
        self,
        index: int,
        element: int,
        local_shape: Sequence[int] | None,
        coordinate: Sequence[int],
        /,
        floating: bool | None = None,
    ) -> ResultPlace: ...
    def mesh_index(self, element: int, /) -> int: ...
    def kernel_shape(self, tensor: int, coordinate: Sequence[int], /) -> list[int]: ...
    def shares(self, coordinate: Sequence[int], /, of: str = "") -> list[FactorShare]: ...

class MoveReport:
    tensor: str
    kind: str
    mesh: int
    mesh_dim: int
    bytes: float
    communicates: bool
    why: str

class SetInt:
    argument: Mention
    adds: bool
    value: int

class Program:
    communicates: bool
    communicates_after_kernel: bool
    carries: bool
    divided: bool
    exchanges: bool  # halos or states
    kernel_calls: int
    rebases: bool  # bounds or indices
    reseeds: bool
    runs_collective: bool
    set_ints: list[SetInt]
    writable: list[int]  # the operands that the kernel may write to
    def __init__(self, plan: Plan, coordinate: Sequence[int], /) -> None: ...
    def result_elements(self) -> list[int]: ...
    def report_moves(self) -> list[MoveReport]: ...
    def report_steps(self) -> list[str]: ...

class LocalMesh:
    device_mesh: DeviceMesh
    shape: list[int]
    coordinate: list[int]
    names: list[str]
    inside: bool
    def __init__(
        self,
        device_mesh: DeviceMesh | None,
        shape: Sequence[int],
        coordinate: Sequence[int] | None,
        names: Sequence[str],
        groups: Sequence[str],
        rising: bool,
        /,
    ) -> None: ...

class Distribution:
    mesh: LocalMesh
    layout: Layout
    def __init__(
        self, mesh: LocalMesh, layout: Layout, spec: object, stated_by_placements: bool, /
    ) -> None: ...

class Peers:
    def __init__(self, mesh: LocalMesh, /) -> None:
        """Its collectives have no gradient."""
    def all_reduce(self, tensor: torch.Tensor, op: Pending, mesh_dim: int, /) -> torch.Tensor: ...
    def all_gather(self, tensor: torch.Tensor, mesh_dim: int, /) -> torch.Tensor: ...
    def exchange(
        self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int], mesh_dim: int, /
    ) -> torch.Tensor: ...

class Submesh:
    mesh_dims: list[int]
    def __init__(self, mesh: LocalMesh, mesh_dims: Sequence[int], /) -> None: ...
    def extended(self, layout: Layout, /) -> Layout: ...

class Prepared:
    bridged: bool  # the owner's `execute` runs the call
    program: Program
    def __init__(
        self,
        plan: Plan,
        name: str,
        distributions: Sequence[Sequence[Distribution]],  # by mesh
        traced: bool,
        positional_count: int,
        keywords: tuple[str, ...],
        returns: Sequence[tuple[int, bool]],
        submeshes: Mapping[int, Submesh],  # by operand
        /,
    ) -> None: ...
    def to_dtensor(self, operand: int, tensor: torch.Tensor, /) -> torch.Tensor: ...
    def to_part(self, result: torch.Tensor, index: int, element: int, /) -> torch.Tensor: ...
    def departure(self, index: int, element: int, /) -> tuple[list[int], Layout] | None:
        """The global shape and the layout that a result had in the latest call."""
    def rearrange(
        self,
        defaults: Sequence[object],
        order: Sequence[int],
        keywords: tuple[str, ...],
        rewritten: dict[str, int],
        /,
    ) -> None: ...
    def map_results(
        self, results: object, visit: Callable[[Any, int, int], object], /, as_called: bool = False
    ) -> Any:
        """`visit` takes a value, the rule's result that it belongs to, and its index in a list.

        `as_called` says that the results are for the caller's own flag, not that of a carry.
        """

class Invocation:
    seed: torch.Tensor | None
    def run_to_kernel(self, results: object = None) -> bool: ...
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]: ...
    def finish(self, results: object, /) -> Any: ...

class Calls:
    def __init__(self, above_autograd: bool, takes_parts: bool, /) -> None: ...
    def __len__(self) -> int: ...
    def key_by(self, positions: Sequence[int], names: frozenset[str], /) -> None: ...
    def entry(
        self, owner: object, kernel: Callable[..., Any], op: object | None, /
    ) -> Callable[..., Any]:
        """A function of `args, kwargs`; or for an op, its entry for `__torch_dispatch__`."""
    def execute(
        self,
        owner: object,
        kernel: Callable[..., Any],
        planned: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        /,
    ) -> Any: ...
    def start(
        self, prepared: Prepared, args: tuple[Any, ...], kwargs: dict[str, Any], /
    ) -> Invocation: ...
    def clear(self) -> None: ...

class Snapshot:
    def __init__(self, tensor: torch.Tensor, /) -> None: ...
    def differs(self) -> bool: ...

def use_dtensor(helpers: object, /) -> None: ...
def distribution(dtensor: torch.Tensor, /) -> Distribution: ...
def running_calls() -> list[Any]: ...
def hides_dtensor(value: object, /) -> bool: ...
def hook_op(op: str, owner: object | None, /) -> None:
    """Keeps plain operands' gradients plain. An `owner` may take calls that need gradients."""

def set_observed(observed: bool, /) -> None: ...
def set_strict(strict: bool, /) -> None: ...
def is_strict() -> bool: ...
def forbid(what: str, /) -> NoReturn: ...
def gather(
    local: torch.Tensor, shape: Sequence[int], distribution: Distribution, /
) -> torch.Tensor: ...
def take_part(whole: torch.Tensor, cut: Cut, ranks: int, rank: int, /) -> torch.Tensor: ...
def pad_part(part: torch.Tensor, length: int, cut: Cut, ranks: int, /) -> torch.Tensor: ...
def join_parts(stacked: torch.Tensor, length: int, cut: Cut, ranks: int, /) -> torch.Tensor: ...
def generator_mark(device: torch.device, /) -> int: ...
def refuse_captured(
    name: str, results: list[torch.Tensor], shards: list[torch.Tensor], /
) -> None: ...
def call_audited(name: str, function: Callable[[], Any], /) -> Any: ...
def call_seeded(seed: int, device: torch.device, function: Callable[[], Any], /) -> Any: ...
def release_gloo_groups(
    groups: list[torch.distributed.ProcessGroup], seconds: float, /
) -> None: ...
def recompute_table(name: str, overload: str, /) -> None: ...
def replace_schema(text: str, /) -> None: ...
def refuse_data_pointer(storage: int, message: str, /) -> None: ...
def observe_custom_calls(
    observer: Callable[[str, tuple[Any, ...], dict[str, Any]], Callable[[], object] | None], /
) -> int:
    """For this thread and its backward passes. What `observer` returns is called as the op ends."""

def stop_observing_custom_calls(handle: int, /) -> None: ...
def start_trace(name_handlers: Callable[[list[torch.Tensor]], str], /) -> None: ...
def note_in_trace(kind: str, name: str, detail: str, /) -> None: ...
def stop_trace() -> list[tuple[str, str, bytes, int]]:
    """Each event's kind, name and detail, and the index of its parent."""

def watch_declared_rules(callback: Callable[[], None], /) -> None: ...
def take_declared_rules() -> list[tuple[str, bytes, bytes]]:
    """The op, the rule, and where it was written."""
