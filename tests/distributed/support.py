"""What the distributed tests share: making DTensors, counting collectives, comparing results."""

import contextlib
import itertools

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import TorchDispatchMode

_KINDS = ("all_gather", "all_reduce", "reduce_scatter", "all_to_all", "broadcast")
_SPELLINGS = {"allgather": "all_gather", "allreduce": "all_reduce", "alltoall": "all_to_all"}
FORMS = ["eager", "compiled", "fullgraph"]
_namespaces = itertools.count()


def strided(dim, pieces):
    return _StridedShard(dim, split_factor=pieces)


def randn(*shape, seed=0, dtype=torch.float64, device=None):
    """The same on every rank."""
    generator = torch.Generator().manual_seed(seed + 1000 * len(shape) + sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(device, dtype)


def _term(local, op, rank, ranks):
    """Lopsided terms of mixed sign, so that no rank alone looks like the whole."""
    noise = torch.arange(local.numel(), device=local.device).view(local.shape)
    if op in ("max", "min"):
        loses = noise % ranks != rank
        return local + loses * (-3 if op == "max" else 3)
    noise = (noise % 5 - 2).to(local.dtype)
    term = local - noise * (ranks * (ranks - 1) // 2) if rank == 0 else noise * rank
    return term * ranks if op == "avg" else term


def _chunk(tensor, count, index, dim):
    chunks = tensor.chunk(count, dim)
    return chunks[index] if index < len(chunks) else tensor.narrow(dim, 0, 0)


def shard_of(whole, mesh, placements):
    """What placements mean, applied from the first mesh dim to the last."""
    for mesh_dim, placement in enumerate(placements):
        if isinstance(placement, Shard | _StridedShard):
            count, rank, dim = mesh.size(mesh_dim), mesh.get_coordinate()[mesh_dim], placement.dim
            pieces = whole.chunk(getattr(placement, "split_factor", 1), dim)
            whole = torch.cat([_chunk(piece, count, rank, dim) for piece in pieces], dim)
    return whole


def spread(tensor, mesh, *placements, grad=False):
    """A DTensor with the value of `tensor`, made without communication."""
    tensor = tensor.detach().to(mesh.device_type, copy=True).contiguous()
    local = shard_of(tensor, mesh, placements)
    for dim, placement in reversed(list(enumerate(placements))):
        if isinstance(placement, Partial):
            local = _term(local, placement.reduce_op, mesh.get_coordinate()[dim], mesh.size(dim))
    made = DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())
    return made.requires_grad_(grad)


def _reduced_shard(tensor):
    local, mesh = tensor.to_local().clone(), tensor.device_mesh
    for dim, placement in enumerate(tensor.placements):
        if isinstance(placement, Partial) and local.numel():
            local = local.contiguous()
            op = getattr(dist.ReduceOp, placement.reduce_op.replace("avg", "sum").upper())
            dist.all_reduce(local, op, mesh.get_group(dim))
            local = local / mesh.size(dim) if placement.reduce_op == "avg" else local
    return local


@torch.no_grad()
def assert_same(found, expected, gather=True, **tolerances):
    """`found` holds DTensors where `expected` holds the tensors of one process.

    Each rank checks its own shard. With `gather`, DTensor must put the shards together rightly too.
    """
    if isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, gather, **tolerances)
    elif isinstance(expected, torch.Tensor):
        assert isinstance(found, DTensor)
        assert found.shape == expected.shape
        expected = expected.detach().to(found.device)
        shard = _reduced_shard(found)
        whole = found.full_tensor() if gather else expected
        due = shard_of(expected, found.device_mesh, found.placements)
        torch.testing.assert_close((shard, whole), (due, expected), **tolerances)
    else:
        assert found == expected


def assert_true_strides(tensor):
    """The global strides order the dims, and leave gaps, as the shard's do."""
    local = tensor.to_local()
    assert local.is_contiguous() or not tensor.is_contiguous()
    dims = [dim for dim, size in enumerate(local.shape) if size > 1 and local.numel()]
    assert sorted(dims, key=local.stride) == sorted(dims, key=tensor.stride)


def assert_same_on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    assert values == [value] * len(values)


class Traffic(TorchDispatchMode):
    """Records the collectives that run: their kinds, and the elements that this rank puts in."""

    def __init__(self):
        super().__init__()
        self.kinds = []
        self.sizes = []
        self.bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        if op.namespace in ("_c10d_functional", "c10d", "_dtensor"):
            name = op.name()
            for spelling, kind in _SPELLINGS.items():
                name = name.replace(spelling, kind)
            for kind in _KINDS:
                if kind in name:
                    sent = args[0][0] if isinstance(args[0], list) else args[0]
                    self.kinds.append(kind)
                    self.sizes.append(sent.numel())
                    self.bytes += sent.nbytes
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def collectives(*kinds):
    """Asserts that exactly these collectives run, in any order."""
    with Traffic() as traffic:
        yield traffic
    assert sorted(traffic.kinds) == sorted(kinds)


class Kernel:
    """A new op with a CPU and CUDA kernel that takes only plain tensors, and notes its calls."""

    def __init__(self, schema, function, fake=True, tags=()):
        name = schema.partition("(")[0]
        namespace = f"test_{next(_namespaces)}"
        self.function = function
        self.calls = []
        self.library = torch.library.Library(namespace, "DEF")
        self.library.define(schema, tags=tags)
        for key in ("CPU", "CUDA"):
            self.library.impl(name, self.run, key)
        self.op = getattr(getattr(torch.ops, namespace), name).default
        if fake:
            fake = function if fake is True else fake
            torch.library.register_fake(self.op, fake, lib=self.library)
        _keep.append(self.library)

    def run(self, *args, **kwargs):
        self.calls.append([_facts(value) for value in (*args, *kwargs.values())])
        return self.function(*args, **kwargs)


_keep = []


def give_autograd(kernel):
    """Returns the op. Its backward formula takes only plain tensors, and has no rule."""

    def setup(ctx, inputs, output):
        ctx.values = [torch.Tensor if torch.is_tensor(value) else value for value in inputs]
        ctx.save_for_backward(*filter(torch.is_tensor, inputs))

    def backward(ctx, *gradients):
        saved = iter(ctx.saved_tensors)
        inputs = [next(saved) if value is torch.Tensor else value for value in ctx.values]
        assert not any(isinstance(value, DTensor) for value in (*inputs, *gradients))
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad) if needed]
        with torch.enable_grad():
            for i in wanted:
                inputs[i] = inputs[i].detach().requires_grad_()
            results = kernel.function(*inputs)
        pairs = zip(results if isinstance(results, tuple) else [results], gradients, strict=True)
        ends, seeds = zip(
            *(p for p in pairs if p[0] is not None and p[0].requires_grad), strict=True
        )
        found = torch.autograd.grad(ends, [inputs[i] for i in wanted], seeds, allow_unused=True)
        return tuple(
            map(dict(zip(wanted, found, strict=True)).get, range(len(ctx.needs_input_grad)))
        )

    torch.library.register_autograd(kernel.op, backward, setup_context=setup)
    return kernel.op


def _facts(value):
    if isinstance(value, list):
        return [_facts(item) for item in value]
    if isinstance(value, torch.Tensor):
        assert type(value) is torch.Tensor
        return tuple(value.shape)
    return value


def in_form(function, form):
    if form == "eager":
        return function
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=form == "fullgraph")
