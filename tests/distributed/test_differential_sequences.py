"""The differential test for halo, carry, bounds and index. It takes the same settings."""

import functools
import zlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint

import dtensor_rules as dr
from dtensor_rules.sharding.internals import callee_of, observe
from tests.distributed.random_sequences import TENSORS, SequenceCase
from tests.distributed.support import (
    Kernel,
    assert_same,
    assert_same_on_all_ranks,
    assert_true_strides,
    give_autograd,
    randn,
    spread,
)
from tests.distributed.test_differential import (
    CASES,
    COMPILED_EVERY,
    GRAD_MODES,
    MESHES,
    RANKS,
    as_list,
    copy_of,
    in_memory,
    random_placements,
    run_cases,
)

FEATURES = {
    "halo": " halo  ",
    "halo from a replica": " narrow  ",
    "in turn": "run in turn",
    "at once": "run at once",
    "bounds": "is clamped",
    "index": "local indices",
}


@functools.cache
def op_for(carries):
    tensors = ", ".join(f"Tensor{'?' * (name not in 'xy')} {name}" for name in TENSORS)
    returns = "(Tensor, Tensor?)" if carries else "Tensor"
    schema = f"f({tensors}, SymInt start, SymInt x_start, bool flag) -> {returns}"
    op = Kernel(schema, None, fake=lambda *args: op.function(*args))
    give_autograd(op)
    return op


class Check:
    def __init__(self, seed, meshes):
        self.seed = seed
        self.case = case = SequenceCase(seed)
        self.pick = pick = case.random
        self.mesh = mesh = pick.choice(meshes)
        made = case.tensors(lambda shape: randn(*shape, seed=pick.randrange(1000)))
        self.wholes = {name: tensor.to(mesh.device_type) for name, tensor in made.items()}
        # At these sizes the planner would often gather, so most cases tell it what to split.
        aims = [*"sss", *case.halos, case.indexed or "s", pick.choice("btd"), ""]
        self.choices = [pick.choice(aims) for _ in mesh.shape] if pick.random() < 0.8 else []
        self.placements = {name: self.place(name) for name in self.wholes}
        self.compiled = seed % (2 * COMPILED_EVERY) == 2 * COMPILED_EVERY - 1
        self.features, self.strides = set(), []

    def place(self, name):
        tensor, dims = self.wholes[name], self.case.dims.get(name, ())
        if not tensor.is_floating_point():
            return [self.pick.choice((Replicate(), Replicate(), Shard(0))) for _ in self.mesh.shape]
        if self.choices and self.pick.random() < 0.5:
            at = {dim.strip("(")[0]: Shard(i) for i, dim in enumerate(dims)}
            return [at.get(choice, Replicate()) for choice in self.choices]
        return random_placements(self.pick, tensor.shape, self.mesh)

    def __str__(self):
        where = f"on {self.mesh.shape} as {self.choices}: {self.placements}"
        return f"seed {self.seed}: {self.case.rule} with {self.case.sizes} {where}"

    def make_tensor(self, name):
        if name in self.case.plain:
            return self.wholes[name].clone()
        order = self.pick.choice(("dense", "dense", "dense", "transposed", "sliced"))
        return in_memory(spread(self.wholes[name], self.mesh, *self.placements[name]), order)

    def step(self, kernel, flag):
        def step(*given):
            tensors = dict(zip(self.wholes, given, strict=True))
            if self.case.out:
                tensors["out"] = copy_of(tensors["out"])
            results = as_list(kernel(*map(tensors.get, TENSORS), 3, 3, flag))
            return [*results, tensors.get("out")]

        return step

    def run(self, step, tensors, needs_grad, mode):
        with torch.enable_grad():
            leaves = [tensors[name].requires_grad_() for name in needs_grad]
        with mode():
            results = step(*tensors.values())
        if not leaves or mode is not torch.enable_grad:
            return results, []
        ends = [result for result in results if result is not None and result.requires_grad]
        seeds = [randn(*end.shape, seed=self.seed, device=end.device) for end in ends]
        if isinstance(results[0], dist.tensor.DTensor):
            for i, end in enumerate(ends):
                placements = random_placements(self.pick, end.shape, self.mesh, ["sum"])
                if self.compiled:  # a compiled backward pass expects them as the results lie
                    placements = [Replicate() if p.is_partial() else p for p in end.placements]
                seeds[i] = spread(seeds[i], self.mesh, *placements)
        return results, torch.autograd.grad(ends, leaves, seeds, materialize_grads=True)

    def call(self, kernel, needs_grad, mode, form):
        flag = self.pick.random() < 0.5
        with torch.inference_mode(mode is torch.inference_mode and not needs_grad):
            tensors = {name: self.make_tensor(name) for name in self.wholes}
        if "cu" in tensors and self.pick.random() < 0.5:
            plain = [name in self.case.plain for name in ("cu", "cu_x")]
            tensors["cu_x"] = tensors["cu"] if plain[0] == plain[1] else tensors["cu_x"]
        step = self.step(kernel, flag)
        if form == "checkpointed" and needs_grad:
            step = functools.partial(checkpoint, step, use_reentrant=False)
        elif form == "compiled":
            torch.compiler.reset()
            step = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=False)
        results, gradients = self.run(step, tensors, needs_grad, mode)
        wholes = {name: whole.clone() for name, whole in self.wholes.items()}
        expected, due = self.run(self.step(self.case.kernel, flag), wholes, needs_grad, mode)
        assert_same(results, expected, gather=False)
        for name, found, gradient in zip(needs_grad, gradients, due, strict=False):
            if name in self.case.plain:
                torch.testing.assert_close(found, gradient)
            else:
                assert_same(found, gradient, gather=False)
        for tensor in (*results, *gradients):
            if isinstance(tensor, dist.tensor.DTensor):
                assert_true_strides(tensor)
                self.strides.append((tensor.stride(), tensor.placements, tensor.requires_grad))

    def note_features(self, plan):
        text = str(plan).partition("\n")[2]
        self.features |= {feature for feature, words in FEATURES.items() if words in text}
        if self.features and [*plan.choices.values()].count("splits s") > 1:
            self.features.add("two mesh dims")

    def all(self):
        case, pick = self.case, self.pick
        floats = [name for name, tensor in self.wholes.items() if tensor.is_floating_point()]
        needs_grad = pick.sample(floats, pick.randint(0, len(floats)))
        if case.out and needs_grad:
            needs_grad = [*dict.fromkeys(["x", "out", *needs_grad])]
        last = "compiled" if self.compiled else pick.choice(("eager", "checkpointed"))
        if case.out or pick.random() < 0.6:
            kernel = dr.wrap(case.kernel, case.rule, mutates=["out"] * case.out)
            kernel.callee.forced_choices = self.choices
        else:
            op = op_for(bool(case.carry))
            op.function, kernel = case.kernel, op.op
            op.calls.clear()
            dr.register(kernel, case.rule)
            callee = callee_of(kernel)
            callee.forced_choices = callee.on_shards.forced_choices = self.choices
        with observe(self.note_features):
            self.call(kernel, needs_grad, pick.choice(GRAD_MODES), "eager")
        self.call(kernel, needs_grad, torch.enable_grad, last)
        assert_same_on_all_ranks(zlib.crc32(repr(self.strides).encode()))


@pytest.mark.distributed(world_size=RANKS, timeout=240 + CASES)
def test_random_sequences_match_one_process(make_mesh):
    meshes = [make_mesh(shape) for shape in MESHES]
    met = run_cases(Check, meshes)
    assert len(met) == len(FEATURES) + 1 or CASES < 120 or RANKS < 4, met
