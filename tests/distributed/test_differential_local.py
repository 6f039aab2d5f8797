"""The differential test for `local`: the same random rules, on plain parts of random lengths,
beside DTensors on the mesh and on its sub-meshes. It takes the same settings."""

import functools
import math
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import dtensor_rules as dr
from dtensor_rules.sharding.internals import observe
from tests.distributed import random_sequences
from tests.distributed.parts import summed
from tests.distributed.random_rules import Case, Pattern
from tests.distributed.support import randn, spread
from tests.distributed.test_differential import (
    CASES,
    COMPILED_EVERY,
    MESHES,
    RANKS,
    TENSORS,
    as_list,
    gathered,
    random_placements,
    run_cases,
)

FEATURES = {"unequal parts": "+", "halo": " halo  ", "carry": "the carry", "idle": "For an empty"}


class Rules:
    """A `Case`. A dim is a list of factors and numbers, and tensors go by name and element."""

    def __init__(self, seed):
        self.case = case = Case(seed)
        self.rule, self.kernel = case.rule, case.kernel
        self.collective = case.collective_kernel if case.collective else None
        self.sizes = [element.sizes for element in case.elements]
        self.twin = list(case.operands)[-1] if case.twins else None
        self.targets = {f: f if f in case.named else case.ellipsis.index(f) for f in case.factors}
        self.wholes, self.dims = {}, {}
        for i, element in enumerate(case.elements):
            for j, (name, pattern) in enumerate(case.tensors.items()):
                if name != self.twin and not (name == "b" and case.shares_b and i > 0):
                    self.wholes[name, i] = randn(*element.shape(pattern), seed=seed + j + 7 * i)
                    dims = [[1] if dim[0] in pattern.broadcast else dim for dim in pattern.dims]
                    self.dims[name, i] = dims[pattern.dropped :]
        extra = {"random": Pattern([[f] for f in case.factors]), "view": case.operands["a"]}
        patterns = [*case.results, extra.get(case.extra), case.out]
        self.result_dims = [pattern.dims for pattern in patterns if pattern]
        self.noise = len(case.results) if case.extra == "random" else None
        self.mutates, self.copied = ["out"] * bool(case.out), {"out", "a"}
        self.broadcast = {f for pattern in case.tensors.values() for f in pattern.broadcast}
        if case.shares_b:  # its parts would have to suit all the elements
            self.targets = {
                f: t for f, t in self.targets.items() if f not in case.operands["b"].parts
            }

    def step(self, kernel, flag, tensors):
        case, lists = self.case, {name: [] for name in TENSORS}
        for (name, _), tensor in tensors.items():
            lists[name].append(tensor)
        if self.twin:
            lists[self.twin] = lists["a"]
        args = [t if case.zipped else t[0] if t else None for t in lists.values()]
        args[1] = args[1][0] if case.shares_b else args[1]
        columns = as_list(kernel(*args, *case.numbers, flag))
        columns = columns if case.zipped else [[result] for result in columns]
        return [list(row) for row in zip(*columns, *[lists["out"]] * bool(case.out), strict=True)]

    def set_noise(self, noises):
        for element, noise in zip(self.case.elements, noises, strict=True):
            element.noise = noise


class Sequences:
    """A `SequenceCase`, in the same form."""

    def __init__(self, seed):
        self.case = case = random_sequences.SequenceCase(seed)
        self.rule, self.kernel, self.collective, self.noise = case.rule, case.kernel, None, None
        self.sizes = [case.sizes]
        made = case.tensors(lambda shape: randn(*shape, seed=case.random.randrange(1000)))
        self.wholes = {(name, 0): tensor for name, tensor in made.items()}

        def parsed(words):
            return [["s", case.block] if "(" in word else [word] for word in words]

        self.dims = {(name, 0): parsed(case.dims.get(name, "_")) for name in made}
        self.targets = {"s": "s"} if case.random.random() < 0.6 else {f: f for f in "sbtde"}
        self.result_dims = [parsed(f for f in case.orders["result"] if f not in case.reduced)]
        self.result_dims += [parsed(case.dims[name]) for name in ("h", "out") if name in case.dims]
        self.mutates, self.copied, self.broadcast = ["out"] * case.out, {"out"}, set()

    def step(self, kernel, flag, tensors):
        args = [tensors.get((name, 0)) for name in random_sequences.TENSORS]
        return [[*as_list(kernel(*args, 3, 3, flag)), *[tensors.get(("out", 0))] * self.case.out]]


class Check:
    def __init__(self, seed, meshes):
        self.seed, self.pick = seed, random.Random(-seed)
        self.case = case = (Sequences if seed % 2 else Rules)(seed // 2)
        self.mesh = mesh = self.pick.choice(meshes)
        self.compiled = seed % (2 * COMPILED_EVERY) >= 2 * COMPILED_EVERY - 2
        self.features = set()
        self.homes = {key: self.pick_home(key) for key in case.wholes}
        plain = [key for key, home in self.homes.items() if home is None]
        told = [
            {factor for key in plain if key[1] == i for dim in case.dims[key] for factor in dim}
            for i in range(len(case.sizes))
        ]
        factors = [factor for factor in case.targets if all(factor in it for it in told)]
        self.splits, self.parts = {}, {}
        for _ in range(20):
            picked = [self.pick.choice([*factors, *factors, None]) for _ in mesh.shape]
            splits = {dim: factor for dim, factor in enumerate(picked) if factor}
            if (parts := self.pick_parts(splits)) is not None:
                self.splits, self.parts = splits, parts
                break
        self.summed = [dim for dim in range(mesh.ndim) if self.pick.random() < 0.5]
        alike = all(len(set(lengths)) == 1 for lengths in self.parts.values())
        self.even = alike and self.pick.random() < 0.7

    def __str__(self):
        where = f"{self.splits} as {self.parts} on {self.mesh.shape}, summed {self.summed}"
        return f"seed {self.seed}: {self.case.rule} with {self.case.sizes}, {where}: {self.homes}"

    def pick_home(self, key):
        """None for a plain tensor, or the mesh dims and the placements of a DTensor."""
        whole = self.case.wholes[key]
        if key[0] in ("a", "x", "out") or not whole.is_floating_point() or self.pick.random() < 0.7:
            return None
        dims = self.pick.choice([range(self.mesh.ndim), [self.pick.randrange(self.mesh.ndim)]])
        return list(dims), random_placements(self.pick, whole.shape, self.submesh(dims), ["sum"])

    def submesh(self, dims):
        return self.mesh[tuple(self.mesh.mesh_dim_names[dim] for dim in dims)]

    def line(self, splits, factor):
        return [dim for dim, split in splits.items() if split == factor and self.mesh.size(dim) > 1]

    def pick_parts(self, splits):
        """The steps of each rank, by factor and element. None if `local` would refuse."""
        case, parts = self.case, {}
        dims = [dim for dims in (*case.dims.values(), *case.result_dims) for dim in dims]
        split = [factor for factor in dict.fromkeys(splits.values()) if self.line(splits, factor)]
        for factor in split:
            count = math.prod(self.mesh.size(dim) for dim in self.line(splits, factor))
            shared = [dim for dim in dims if factor in dim and len({*dim} & {*split}) > 1]
            for i, sizes in enumerate(case.sizes):
                size = sizes[factor]
                ends = sorted(self.pick.randint(0, size) for _ in range(count - 1))
                if size >= count and self.pick.random() < 0.6:
                    ends = sorted(self.pick.sample(range(1, size), count - 1))
                lengths = [b - a for a, b in zip([0, *ends], [*ends, size], strict=True)]
                if size % count == 0 and (shared or self.pick.random() < 0.4):
                    lengths = [size // count] * count
                # A size of 1 on all ranks could be a part or broadcast.
                if (shared and size % count) or (factor in case.broadcast and size <= count):
                    return None
                parts[factor, i] = lengths
        short = getattr(self.case.case, "short", None) or any(
            pattern.short for pattern in getattr(self.case.case, "operands", {}).values()
        )
        merged = any(len({*dim} & {*split}) > 1 for dim in dims)
        self.is_short = bool(short)
        return None if short and merged else parts

    def indices(self, shape, dims, element):
        """For each dim, the positions of this rank's part."""
        sizes, found = self.case.sizes[element], []
        for length, dim in zip(shape, dims, strict=True):
            extents = [sizes.get(part, length if part == "_" else part) for part in dim]
            grid = torch.arange(math.prod(extents)).view(extents)
            for axis, factor in enumerate(dim):
                if (factor, element) in self.parts:
                    index = 0
                    for mesh_dim in self.line(self.splits, factor):
                        index = index * self.mesh.size(mesh_dim) + self.mesh.get_local_rank(
                            mesh_dim
                        )
                    grid = grid.split(self.parts[factor, element], axis)[index]
            found.append(grid[grid < length])
        return found

    def cut(self, whole, dims, element):
        for dim, positions in enumerate(self.indices(whole.shape, dims, element)):
            whole = whole.index_select(dim, positions.to(whole.device))
        return whole.detach().to(self.mesh.device_type, copy=True)

    def make_tensor(self, key):
        if self.homes[key] is None:
            return self.cut(self.case.wholes[key], self.case.dims[key], key[1])
        dims, placements = self.homes[key]
        return spread(self.case.wholes[key], self.submesh(dims), *placements)

    def term_dims(self, key):
        """The mesh dims along which each rank has a term of a gradient."""
        spanned = {*self.splits}
        for dims, placements in filter(None, self.homes.values()):
            spanned |= {
                dim for dim, p in zip(dims, placements, strict=True) if not p.is_replicate()
            }
        own = [dim for dim, f in self.splits.items() if any(f in it for it in self.case.dims[key])]
        return sorted(spanned - {*self.summed, *(self.homes[key] or [own])[0]})

    def whole_noise(self, own, element):
        dims = self.case.result_dims[self.case.noise]
        whole = own.new_zeros([self.case.sizes[element][dim[0]] for dim in dims])
        where = torch.meshgrid(*self.indices(whole.shape, dims, element), indexing="ij")
        whole[where] = own.detach()
        if whole.numel():
            dist.all_reduce(whole, dist.ReduceOp.MAX)
        assert len(whole.unique()) == whole.numel()
        return whole

    def run(self, kernel, tensors, needs_grad, flag, form):
        def step(*given):
            copies = {
                key: tensor.clone() if key[0] in self.case.copied else tensor
                for key, tensor in zip(tensors, given, strict=True)
            }
            return self.case.step(kernel, flag, copies)

        if form == "checkpointed" and needs_grad:
            step = functools.partial(checkpoint, step, use_reentrant=False)
        elif form == "compiled":
            torch.compiler.reset()
            # These cannot be part of a graph.
            apart = self.case.collective and self.case.noise is not None
            apart = apart or (self.case.mutates and not self.even)
            # Nor can unequal parts of a factor whose global size some argument tells.
            told = {getattr(self.case.case, name, None) for name in ("sized", "whole")}
            told |= {
                f
                for key, home in self.homes.items()
                if home
                for dim in self.case.dims[key]
                for f in dim
            }
            apart = apart or any(f in told and len({*it}) > 1 for (f, _), it in self.parts.items())
            # Nor parts that would make no whole, or an empty one, if all were like this rank's.
            apart = apart or self.is_short or any(0 in lengths for lengths in self.parts.values())
            step = torch.compile(step, backend="aot_eager", fullgraph=not apart, dynamic=False)
        leaves = [tensors[key].requires_grad_() for key in needs_grad]
        return step(*tensors.values()), leaves

    def call(self, kernel, needs_grad, form):
        case, flag = self.case, self.pick.random() < 0.5
        tensors = {key: self.make_tensor(key) for key in case.wholes}
        rows, leaves = self.run(kernel, tensors, needs_grad, flag, form)
        if case.noise is not None:
            case.set_noise([self.whole_noise(row[case.noise], i) for i, row in enumerate(rows)])
        wholes = {key: t.to(self.mesh.device_type, copy=True) for key, t in case.wholes.items()}
        due_rows, due_leaves = self.run(case.kernel, wholes, needs_grad, flag, "eager")
        if case.noise is not None:
            case.set_noise([None] * len(rows))
        ends = []
        for i, (row, due_row) in enumerate(zip(rows, due_rows, strict=True)):
            for found, due, dims in zip(row, due_row, case.result_dims, strict=True):
                assert type(found) is type(due)
                if due is not None:
                    torch.testing.assert_close(found, self.cut(due, dims, i))
                    seed = randn(*due.shape, seed=self.seed).to(due)
                    ends += [(found, self.cut(seed, dims, i), due, seed)] * due.requires_grad
        if not ends:
            return
        found, seeds, due, due_seeds = zip(*ends, strict=True)
        gradients = torch.autograd.grad(found, leaves, seeds, materialize_grads=True)
        expected = torch.autograd.grad(due, due_leaves, due_seeds, materialize_grads=True)
        for key, gradient, whole in zip(needs_grad, gradients, expected, strict=True):
            if self.homes[key] is None:
                whole = self.cut(whole, case.dims[key], key[1])
            else:
                assert isinstance(gradient, DTensor)
                assert gradient.device_mesh == tensors[key].device_mesh
                gradient = gathered(gradient)
            torch.testing.assert_close(summed(gradient, self.mesh, self.term_dims(key)), whole)

    def note_features(self, plan):
        text = str(plan).partition("\n")[2]
        self.features |= {feature for feature, words in FEATURES.items() if words in text}

    def all(self):
        case, pick = self.case, self.pick
        floats = [key for key, tensor in case.wholes.items() if tensor.is_floating_point()]
        needs_grad = pick.sample(floats, pick.randint(0, len(floats)))
        if case.mutates and needs_grad:
            needs_grad = floats
        wrapped = dr.wrap(case.kernel, case.rule, collective=case.collective, mutates=case.mutates)
        splits = {dim: case.targets[factor] for dim, factor in self.splits.items()}
        even = self.even = self.even and not self.is_short
        kernel = dr.local(wrapped, self.mesh, splits, sum_gradients=self.summed, even=even)
        # At these sizes the planner would often gather.
        if isinstance(case, Sequences) and pick.random() < 0.7:
            kernel.callee.forced_choices = [self.splits.get(i, "") for i in range(self.mesh.ndim)]
        with observe(self.note_features):
            self.call(kernel, needs_grad, "eager")
        last = "compiled" if self.compiled else pick.choice(("eager", "checkpointed"))
        self.call(kernel, needs_grad, last)


@pytest.mark.distributed(world_size=RANKS, timeout=240 + CASES)
def test_random_rules_on_plain_parts_match_one_process(make_mesh):
    meshes = [make_mesh(shape, tuple("wxyz"[: len(shape)])) for shape in MESHES]
    met = run_cases(Check, meshes, lambda seed: seed * RANKS + dist.get_rank())
    assert len(met) == len(FEATURES) or CASES < 120 or RANKS < 4, met
