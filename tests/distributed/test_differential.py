"""Random rules, shapes, placements and meshes against one process: values, gradients and
strides, over several calls, for ops and functions, in eager mode, checkpointed and compiled.

DIFFERENTIAL_CASES, DIFFERENTIAL_SEED and DIFFERENTIAL_RANKS set the size of a longer run.
"""

import collections
import functools
import math
import os
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import dtensor_rules as dr
from dtensor_rules.sharding.internals import observe
from tests.distributed.random_rules import Case
from tests.distributed.random_sequences import SequenceCase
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
    8: [(8,), (2, 4), (4, 2), (2, 2, 2), (2, 2, 1, 2)],
}[RANKS]
# Compiling a case takes as long as running fifty.
COMPILED_EVERY = int(os.environ.get("DIFFERENTIAL_COMPILED_EVERY", "20"))
NUMBERS = "int groups, int start, int[] ints, bool flag"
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


def copy_of(tensor):
    """Left to keep the format, DTensor's clone gives false strides to a Partial tensor in torch
    2.13, and under compile to an empty shard with gaps."""
    partial = isinstance(tensor, DTensor) and any(p.is_partial() for p in tensor.placements)
    keeps = tensor.stride()[:1] == (1,) and not partial
    return tensor.clone(memory_format=torch.preserve_format if keeps else torch.contiguous_format)


def gathered(tensor):
    """DTensor's own gather can take seconds to plan."""
    return dr.wrap(torch.clone, f"_0[{'_ ' * tensor.ndim}] -> [{'_ ' * tensor.ndim}]")(
        tensor
    ).to_local()


@functools.cache
def op_for(results, writes_a, zipped, shares_b):
    needed, optional = ("[]", "[]") if zipped else ("", "?")
    tensors = [f"Tensor{'(a!)' if writes_a else ''}{needed} a"]
    tensors += ["Tensor b" if shares_b else f"Tensor{optional} b"]
    tensors += [f"Tensor{optional} {name}" for name in ("c", "bias")]
    tensors += [f"Tensor(o!){optional} out"]
    schema = f"f({', '.join(tensors)}, {NUMBERS}) -> ({', '.join(['Tensor' + needed] * results)})"
    op = Kernel(schema, None, fake=lambda *args: op.function(*args))
    return op


class Check:
    """Tensors go by their argument's name and their place in its list, which is 0 without zip."""

    def __init__(self, seed, meshes):
        self.seed = seed
        self.case = case = Case(seed)
        self.pick = pick = case.random
        # Chance alone would seldom split the dims that are hardest to split.
        a = case.operands["a"]
        aimed = (case.pair or a.short) and pick.random() < 0.7
        self.mesh = mesh = meshes[0] if aimed and pick.random() < 0.6 else pick.choice(meshes)
        self.meshes = [mesh] * len(case.elements)  # by element
        if case.two_meshes:
            self.meshes[-1] = pick.choice([other for other in meshes if other != mesh])
        self.twin = list(case.operands)[-1] if case.twins else None
        self.wholes = {
            (name, i): randn(
                *element.shape(pattern), seed=seed + j + 7 * i, device=mesh.device_type
            )
            for i, element in enumerate(case.elements)
            for j, (name, pattern) in enumerate(case.tensors.items())
            if name != self.twin and not (name == "b" and case.shares_b and i > 0)
        }
        self.placements = {
            key: [Replicate()] * self.meshes[key[1]].ndim
            if key[0] == case.plain
            else random_placements(pick, t.shape, self.meshes[key[1]])
            for key, t in self.wholes.items()
        }
        if aimed:
            dim = a.dims.index(case.pair or a.short[0])
            for (name, i), placements in self.placements.items():
                placements[:] = [Shard(dim) if name == "a" else Replicate()] * self.meshes[i].ndim
        self.collective = case.collective_kernel if case.collective else None
        self.compiled = seed % COMPILED_EVERY == COMPILED_EVERY - 1
        # What a step returns for each element: the results, the extra one, and `out` afterwards.
        self.width = len(case.results) + bool(case.extra) + bool(case.out)
        self.strides = []
        self.draws = set()
        self.features = set()

    def __str__(self):
        sizes = [element.sizes for element in self.case.elements]
        where = f"on {[mesh.shape for mesh in self.meshes]}: {self.placements}"
        return f"seed {self.seed}: {self.case.rule} with {sizes} {where}"

    def run(self, function, tensors, needs_grad, flag, mode):
        """What the step returns, and then the gradients."""
        with torch.enable_grad():
            leaves = [tensors[key].requires_grad_() for key in needs_grad]
        with mode():
            results = function(flag, *tensors.values())
        if not leaves or mode is not torch.enable_grad:
            return results
        ends = [i for i in range(len(results)) if not self.is_noise(i)]
        seeds = {
            i: randn(*results[i].shape, seed=self.seed, device=results[i].device) for i in ends
        }
        if isinstance(results[0], DTensor):
            for i, seed in seeds.items():
                mesh = results[i].device_mesh
                assert mesh == self.meshes[i // self.width]
                placements = random_placements(self.pick, seed.shape, mesh, ["sum"])
                # A compiled backward pass expects gradients that lie as the results do.
                if self.compiled:
                    placements = [
                        Replicate() if p.is_partial() else p for p in results[i].placements
                    ]
                seeds[i] = spread(seed, mesh, *placements)
        live = [i for i in ends if results[i].requires_grad]
        outputs, seeds = [results[i] for i in live], [seeds[i] for i in live]
        return results + list(torch.autograd.grad(outputs, leaves, seeds))

    def is_noise(self, index):
        return self.case.extra == "random" and index % self.width == len(self.case.results)

    def step(self, kernel, copies):
        """`copies` are those that it must not write to, as leaves or for a second pass."""
        case, keys = self.case, list(self.wholes)
        copied = ("out", "a" if case.access == "scratch" else "out") if copies else ()

        def step(flag, *tensors):
            lists = {name: [] for name in TENSORS}
            for (name, _), tensor in zip(keys, tensors, strict=True):
                lists[name].append(copy_of(tensor) if name in copied else tensor)
            if self.twin:
                lists[self.twin] = lists["a"]
            args = [t if case.zipped else t[0] if t else None for t in lists.values()]
            args[1] = args[1][0] if case.shares_b else args[1]
            columns = as_list(kernel(*args, *case.numbers, flag))
            columns = columns if case.zipped else [[result] for result in columns]
            # A compiled graph needs a gradient for each DTensor that it returns with a history.
            if self.compiled and case.extra == "random":
                columns[-1] = [noise.detach() for noise in columns[-1]]
            columns += [lists["out"]] if case.out else []
            return [tensor for row in zip(*columns, strict=True) for tensor in row]

        return step

    def make_tensor(self, key):
        if key[0] == self.case.plain:
            return self.wholes[key].clone()
        order = self.pick.choice(("dense", "dense", "dense", "transposed", "sliced"))
        mesh = self.meshes[key[1]]
        return in_memory(spread(self.wholes[key], mesh, *self.placements[key]), order)

    def call(self, kernel, needs_grad, mode, form):
        case, flag = self.case, self.pick.random() < 0.5
        with torch.inference_mode(mode is torch.inference_mode and not needs_grad):
            tensors = {key: self.make_tensor(key) for key in self.wholes}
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
        for i, key in enumerate(needs_grad, self.width * len(case.elements)):
            if key[0] == case.plain and i < len(found):
                assert type(found[i]) is torch.Tensor
                whole = found[i].clone(memory_format=torch.contiguous_format)
                found[i] = spread(whole, self.meshes[key[1]], *self.placements[key])

        for i, element in enumerate(case.elements if case.extra == "random" else ()):
            with torch.no_grad():
                element.noise = gathered(found[i * self.width + len(case.results)])
            self.check_draws(element.noise)
        wholes = {key: whole.clone() for key, whole in self.wholes.items()}
        expected = self.run(self.step(case.kernel, copies), wholes, needs_grad, flag, mode)
        for element in case.elements:
            element.noise = None
        # DTensor takes seconds to plan a gather of strided shards on a larger mesh.
        flat = all(mesh.ndim == 1 for mesh in self.meshes)
        assert_same(found, expected, gather=flat and self.seed % 4 == 0)
        for key, tensor in tensors.items():
            if key[0] == "out" and not copies:
                assert list(tensor.placements) == self.placements[key]
            if key[0] == "a" and case.access != "scratch" and self.seed % 4 == 1:
                assert_same(tensor, self.wholes[key], gather=False)
        for tensor in found:
            assert_true_strides(tensor)
            self.strides.append((tensor.stride(), tensor.placements, tensor.requires_grad))
        if case.like and not (copies and case.access == "scratch"):
            for i in range(len(case.elements)):
                self.check_like(found[i * self.width :], i)

    def check_draws(self, noise):
        """No shard or call repeats another's numbers. The values show that replicas agree."""
        numbers = set(noise.flatten().tolist())
        assert len(numbers) == noise.numel() and not numbers & self.draws
        self.draws |= numbers

    def check_like(self, results, element):
        case = self.case
        model = case.operands[case.like]
        name = "a" if case.like == self.twin else case.like
        placements = self.placements[name, 0 if name == "b" and case.shares_b else element]
        for result, pattern in zip(results, case.results, strict=False):
            for i, (arrived, ended) in enumerate(zip(placements, result.placements, strict=True)):
                # Over a single rank, a strided shard is another spelling of the plain one.
                if self.meshes[element].size(i) == 1 and hasattr(ended, "split_factor"):
                    ended = Shard(ended.dim)
                dim = model.dims[arrived.dim + model.dropped] if type(arrived) is Shard else None
                plain = all(type(p) in (Shard, Replicate, Partial) for p in placements)
                if plain and dim in pattern.dims and len(dim) == 1 and dim[0] in case.sizes:
                    assert dim[0] in model.broadcast or ended == Shard(pattern.dims.index(dim))

    def note_features(self, plan):
        short, text = self.case.operands["a"].short, str(plan)
        found = {
            "an idle rank": "For an empty shard" in text,
            "a short block": short and f"splits {short[0][0]}" in text,
            "two factors at once": "splits (" in text,
            "two meshes": self.case.two_meshes,
        }
        self.features |= {feature for feature in found if found[feature]}

    def check_op(self):
        """Returns whether it has compiled the op."""
        case, pick = self.case, self.pick
        op = op_for(
            len(case.results) + bool(case.extra), bool(case.access), case.zipped, case.shares_b
        )
        op.function = case.kernel
        op.calls.clear()
        dr.register(op.op, case.rule, collective=self.collective)
        # Under compile, an op may not return a view of an argument unless its schema says so, nor
        # a list if it may write.
        compiled = (
            self.compiled and case.extra != "view" and not case.zipped and pick.random() < 0.4
        )
        with observe(self.note_features):
            self.call(op.op, [], pick.choice(GRAD_MODES), "eager")
        self.call(op.op, [], pick.choice(GRAD_MODES), "compiled" if compiled else "eager")
        for shapes, name in zip(next(iter(op.calls), ()), TENSORS, strict=False):
            shapes = shapes if isinstance(shapes, list) else [shapes]
            for element, shape in zip(case.elements, shapes, strict=False):
                assert shape is None or (0 in shape) == (0 in element.shape(case.tensors[name]))
        return compiled

    def check_function(self, compiles):
        case, pick = self.case, self.pick
        mutates = ["out"] if case.out else pick.choice((None, ()))
        wrapped = dr.wrap(case.kernel, case.rule, collective=self.collective, mutates=mutates)
        inputs = [key for key in self.wholes if key[0] != "out"]
        needs_grad = pick.sample(inputs, pick.randint(0, len(inputs)))
        if needs_grad and case.out and (case.first_used or pick.random() < 0.5):
            needs_grad += [key for key in self.wholes if key[0] == "out"]
        last = "compiled" if compiles else pick.choice(("eager", "checkpointed"))
        self.call(wrapped, needs_grad, pick.choice(GRAD_MODES), "eager")
        self.call(wrapped, needs_grad, torch.enable_grad, last)

    def all(self):
        compiled = self.check_op()
        self.check_function(compiles=self.compiled and not compiled)
        digest = zlib.crc32(repr(self.strides).encode())
        ends = torch.tensor([digest, -digest], device=self.mesh.device_type)
        dist.all_reduce(ends, dist.ReduceOp.MAX)
        assert ends[0] == -ends[1], (
            f"ranks differ in strides, placements or gradients: {self.strides}"
        )


def run_cases(make_check, meshes, torch_seed=None):
    """Counts the features that the cases have met. `torch_seed` maps a case's seed to torch's."""
    met = collections.Counter()
    for seed in range(FIRST_SEED, FIRST_SEED + CASES):
        if torch_seed:
            torch.manual_seed(torch_seed(seed))
        check = make_check(seed, meshes)
        try:
            check.all()
        except Exception as error:
            raise AssertionError(str(check)) from error
        met.update(check.features)
    print(met)
    return met


@pytest.mark.distributed(world_size=RANKS, timeout=240 + CASES)
def test_random_cases_match_one_process(make_mesh):
    meshes = [make_mesh(shape) for shape in MESHES]
    met = run_cases(Check, meshes, lambda seed: seed * RANKS + dist.get_rank() * (seed % 2))
    assert len(met) == 4 or CASES < 120 or RANKS < 4, met


def test_the_quick_run_draws_every_clause():
    rules = (kind(seed).rule for seed in range(120) for kind in (Case, SequenceCase))
    words = {word for rule in rules for word in dr._C.Rule(rule).clauses}
    files = Path(__file__).parents[2].glob("csrc/clauses/*.cpp")
    assert words == {file.stem for file in files} - {"forms", "table"}
