"""Random rules, shapes, placements and meshes against one process: values, gradients and
strides, over several calls, for ops and functions, in eager mode, checkpointed and compiled.

DIFFERENTIAL_CASES, DIFFERENTIAL_SEED and DIFFERENTIAL_RANKS set the size of a longer run.
"""

import functools
import math
import os
import zlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import dtensor_rules as dr
from tests.distributed.random_rules import Case
from tests.distributed.support import (
    Kernel,
    assert_same,
    assert_true_strides,
    randn,
    spread,
    strided,
)

CASES = int(os.environ.get("DIFFERENTIAL_CASES", "120"))
FIRST_SEED = int(os.environ.get("DIFFERENTIAL_SEED", "0"))
RANKS = int(os.environ.get("DIFFERENTIAL_RANKS", "4"))
MESHES = {
    2: [(2,), (2,), (1, 2)],
    3: [(3,), (1, 3)],
    4: [(4,), (2, 2), (2, 2), (1, 4), (2, 1, 2), (1, 2, 2, 1)],
    6: [(6,), (2, 3), (3, 2)],
    8: [(2, 4), (4, 2), (2, 2, 2), (2, 2, 1, 2)],
}[RANKS]
# Compiling a case takes as long as running fifty.
COMPILED_EVERY = int(os.environ.get("DIFFERENTIAL_COMPILED_EVERY", "20"))
ARGUMENTS = "Tensor? b, Tensor? c, Tensor? bias, Tensor(o!)? out, "
ARGUMENTS += "int groups, int start, int[] ints, bool flag"
GRAD_MODES = (torch.enable_grad, torch.enable_grad, torch.no_grad, torch.inference_mode)
TENSORS = ("a", "b", "c", "bias", "out")


def random_placements(pick, shape, mesh, ops=("sum", "sum", "sum", "avg", "max", "min")):
    op = pick.choice(ops)
    placements = []
    for _ in range(mesh.ndim):
        draw = pick.random()
        if draw < 0.55 and shape:
            placements.append(Shard(pick.randrange(len(shape))))
        else:
            placements.append(Partial(op) if draw > 0.8 else Replicate())
    for i, placement in enumerate(placements):
        if isinstance(placement, Shard) and pick.random() < 0.35:
            ranks = [mesh.size(j) for j, other in enumerate(placements) if other == placement]
            pieces = pick.choice((2, 2, 3, 4))
            if shape[placement.dim] and shape[placement.dim] % (pieces * math.prod(ranks)) == 0:
                placements[i] = strided(placement.dim, pieces)
                break
    return placements


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def in_memory(tensor, order):
    """The same DTensor, with its first and last dims exchanged in memory, or with gaps."""
    if order == "dense" or tensor.ndim == 0:
        return tensor

    def lay_out(t):
        if order == "transposed":
            return t.transpose(0, -1).contiguous().transpose(0, -1)
        return torch.stack([t, t], -1)[..., 1]

    strides = lay_out(torch.empty(tensor.shape, device="meta")).stride()
    local, mesh = lay_out(tensor.to_local()), tensor.device_mesh
    return DTensor.from_local(local, mesh, tensor.placements, shape=tensor.shape, stride=strides)


def gathered(tensor):
    """DTensor's own gather can take seconds to plan."""
    return dr.wrap(torch.clone, f"_0[{'_ ' * tensor.ndim}] -> [{'_ ' * tensor.ndim}]")(
        tensor
    ).to_local()


@functools.cache
def op_for(results, writes_a):
    first = "Tensor(a!) a" if writes_a else "Tensor a"
    schema = f"f({first}, {ARGUMENTS}) -> ({', '.join(['Tensor'] * results)})"
    op = Kernel(schema, None, fake=lambda *args: op.function(*args))
    return op


class Check:
    def __init__(self, seed, meshes):
        self.seed = seed
        self.case = case = Case(seed)
        self.pick = pick = case.random
        self.mesh = mesh = pick.choice(meshes)
        self.wholes = {
            name: randn(*case.shape(pattern), seed=seed + i, device=mesh.device_type)
            for i, (name, pattern) in enumerate(case.tensors.items())
        }
        self.twin = list(case.operands)[-1] if case.twins else None
        self.wholes.pop(self.twin, None)
        self.placements = {
            n: random_placements(pick, t.shape, mesh) for n, t in self.wholes.items()
        }
        self.collective = case.collective_kernel if case.collective else None
        self.compiled = seed % COMPILED_EVERY == COMPILED_EVERY - 1
        self.strides = []
        self.draws = set()

    def __str__(self):
        case = self.case
        where = f"on {self.mesh.shape}: {self.placements}"
        return f"seed {self.seed}: {case.rule} with {case.sizes} {where}"

    def run(self, function, tensors, needs_grad, flag, mode):
        """The results, `out` afterwards, and the gradients."""
        with torch.enable_grad():
            leaves = [tensors[name].requires_grad_() for name in needs_grad]
        with mode():
            results = function(*map(tensors.get, TENSORS), flag)
        if not leaves or mode is not torch.enable_grad:
            return results
        ends = [i for i in range(len(results)) if not self.is_noise(i)]
        seeds = {
            i: randn(*results[i].shape, seed=self.seed, device=results[i].device) for i in ends
        }
        if isinstance(results[0], DTensor):
            for i, seed in seeds.items():
                placements = random_placements(self.pick, seed.shape, self.mesh, ["sum"])
                # A compiled backward pass expects gradients that lie as the results do.
                if self.compiled:
                    placements = [
                        Replicate() if p.is_partial() else p for p in results[i].placements
                    ]
                seeds[i] = spread(seed, self.mesh, *placements)
        live = [i for i in ends if results[i].requires_grad]
        outputs, seeds = [results[i] for i in live], [seeds[i] for i in live]
        return results + list(torch.autograd.grad(outputs, leaves, seeds))

    def is_noise(self, index):
        return self.case.extra == "random" and index == len(self.case.results)

    def step(self, kernel, copies):
        """`copies` are those that it must not write to, as leaves or for a second pass."""

        def step(a, b, c, bias, out, flag):
            a = a.clone() if copies and self.case.access == "scratch" else a
            out = out.clone() if copies and out is not None else out
            b, c = (a if self.twin == "b" else b), (a if self.twin == "c" else c)
            results = as_list(kernel(a, b, c, bias, out, *self.case.numbers, flag))
            # A compiled graph needs a gradient for each DTensor that it returns with a history.
            if self.compiled and self.case.extra == "random":
                results[-1] = results[-1].detach()
            return results if out is None else [*results, out]

        return step

    def call(self, kernel, needs_grad, mode, form):
        case, pick, flag = self.case, self.pick, self.pick.random() < 0.5
        orders = ("dense", "dense", "dense", "transposed", "sliced")
        with torch.inference_mode(mode is torch.inference_mode and not needs_grad):
            tensors = {
                name: in_memory(
                    spread(whole, self.mesh, *self.placements[name]), pick.choice(orders)
                )
                for name, whole in self.wholes.items()
            }
        copies = bool(needs_grad)
        step = self.step(kernel, copies)
        if form == "checkpointed" and needs_grad:
            step = functools.partial(checkpoint, step, use_reentrant=False)
        elif form == "compiled":
            torch.compiler.reset()
            # Such a call cannot be part of a graph.
            whole_graph = not (case.collective and case.extra == "random")
            step = torch.compile(step, backend="aot_eager", fullgraph=whole_graph, dynamic=False)
        found = self.run(step, tensors, needs_grad, flag, mode)

        if case.extra == "random":
            with torch.no_grad():
                case.noise = gathered(found[len(case.results)])
            self.check_draws(case.noise)
        wholes = {name: whole.clone() for name, whole in self.wholes.items()}
        expected = self.run(self.step(case.kernel, copies), wholes, needs_grad, flag, mode)
        case.noise = None
        # DTensor takes seconds to plan a gather of strided shards on a larger mesh.
        assert_same(found, expected, gather=self.mesh.ndim == 1 and self.seed % 4 == 0)
        if "out" in tensors and not copies:
            assert list(tensors["out"].placements) == self.placements["out"]
        if case.access != "scratch" and self.seed % 4 == 1:
            assert_same(tensors["a"], self.wholes["a"], gather=False)
        for tensor in found:
            assert_true_strides(tensor)
            self.strides.append((tensor.stride(), tensor.placements, tensor.requires_grad))
        if case.like and not (copies and case.access == "scratch"):
            self.check_like(found)

    def check_draws(self, noise):
        """No shard or call repeats another's numbers. The values show that replicas agree."""
        numbers = set(noise.flatten().tolist())
        assert len(numbers) == noise.numel() and not numbers & self.draws
        self.draws |= numbers

    def check_like(self, results):
        case = self.case
        model = case.operands[case.like]
        placements = self.placements.get(case.like, self.placements["a"])
        for result, pattern in zip(results, case.results, strict=False):
            for i, (arrived, ended) in enumerate(zip(placements, result.placements, strict=True)):
                # Over a single rank, a strided shard is another spelling of the plain one.
                if self.mesh.size(i) == 1 and hasattr(ended, "split_factor"):
                    ended = Shard(ended.dim)
                dim = model.dims[arrived.dim + model.dropped] if type(arrived) is Shard else None
                plain = all(type(p) in (Shard, Replicate, Partial) for p in placements)
                if plain and dim in pattern.dims and len(dim) == 1 and dim[0] in case.sizes:
                    assert dim[0] in model.broadcast or ended == Shard(pattern.dims.index(dim))

    def all(self):
        case, pick = self.case, self.pick
        op = op_for(len(case.results) + bool(case.extra), bool(case.access))
        op.function = case.kernel
        op.calls.clear()
        dr.register(op.op, case.rule, collective=self.collective)
        # An op may not return a view of an argument under compile, unless its schema says so.
        compiled = self.compiled and case.extra != "view" and pick.random() < 0.4
        for form in ("eager", "compiled" if compiled else "eager"):
            self.call(op.op, [], pick.choice(GRAD_MODES), form)
        for shape, name in zip(next(iter(op.calls), ()), TENSORS, strict=False):
            assert shape is None or (0 in shape) == (0 in case.shape(case.tensors[name]))

        mutates = ["out"] if case.out else pick.choice((None, ()))
        wrapped = dr.wrap(case.kernel, case.rule, collective=self.collective, mutates=mutates)
        inputs = [name for name in self.wholes if name != "out"]
        needs_grad = pick.sample(inputs, pick.randint(0, len(inputs)))
        if needs_grad and case.out and (case.first_used or pick.random() < 0.5):
            needs_grad.append("out")
        last = (
            "compiled" if self.compiled and not compiled else pick.choice(("eager", "checkpointed"))
        )
        self.call(wrapped, needs_grad, pick.choice(GRAD_MODES), "eager")
        self.call(wrapped, needs_grad, torch.enable_grad, last)

        digest = zlib.crc32(repr(self.strides).encode())
        ends = torch.tensor([digest, -digest], device=self.mesh.device_type)
        dist.all_reduce(ends, dist.ReduceOp.MAX)
        assert ends[0] == -ends[1], (
            f"ranks differ in strides, placements or gradients: {self.strides}"
        )


@pytest.mark.distributed(world_size=RANKS, timeout=240 + CASES)
def test_random_cases_match_one_process(make_mesh):
    meshes = [make_mesh(shape) for shape in MESHES]
    for seed in range(FIRST_SEED, FIRST_SEED + CASES):
        torch.manual_seed(seed * RANKS + dist.get_rank() * (seed % 2))
        check = Check(seed, meshes)
        try:
            check.all()
        except Exception as error:
            raise AssertionError(str(check)) from error
