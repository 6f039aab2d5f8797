"""Random rules, shapes, placements and meshes against one process: values and gradients.

DIFFERENTIAL_CASES, DIFFERENTIAL_SEED and DIFFERENTIAL_RANKS set the size of a longer run.
"""

import math
import os

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard

import dtensor_rules as dr
from tests.distributed.random_rules import Case
from tests.distributed.support import Kernel, assert_same, randn, spread, strided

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
ARGUMENTS = "Tensor a, Tensor? b, Tensor? c, Tensor? bias, Tensor(a!)? out, int groups, int start"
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


def check(seed, meshes, ops):
    case = Case(seed)
    pick = case.random
    mesh = pick.choice(meshes)
    wholes = {
        name: randn(*case.shape(pattern), seed=seed + i)
        for i, (name, pattern) in enumerate(case.tensors.items())
    }
    placements = {name: random_placements(pick, t.shape, mesh) for name, t in wholes.items()}
    numbers = (case.sizes.get(case.sized, 0), 3)
    collective = case.collective_kernel if case.collective else None
    described = f"seed {seed}: {case.rule} with {case.sizes} on {mesh.shape}: {placements}"

    def run(function, needs_grad, distributed):
        tensors = {
            name: spread(t, mesh, *placements[name]) if distributed else t.clone()
            for name, t in wholes.items()
        }
        leaves = [tensors[name].requires_grad_() for name in needs_grad]
        results = as_list(function(*map(tensors.get, TENSORS), *numbers))
        if "out" in tensors:
            results.append(tensors["out"])
            assert not distributed or list(tensors["out"].placements) == placements["out"]
        if not leaves:
            return results
        seeds = [randn(*r.shape, seed=seed) for r in results]
        if distributed:
            seeds = [
                spread(s, mesh, *random_placements(pick, s.shape, mesh, ["sum"])) for s in seeds
            ]
        pairs = [(r, s) for r, s in zip(results, seeds, strict=True) if r.requires_grad]
        outputs, seeds = zip(*pairs, strict=True)
        return results + list(torch.autograd.grad(outputs, leaves, seeds))

    # DTensor takes seconds to plan a gather of strided shards on a larger mesh.
    gather = mesh.ndim == 1 and seed % 4 == 0
    try:
        op = ops[len(case.results)]
        op.function = case.kernel
        op.calls.clear()
        dr.register(op.op, case.rule, collective=collective)
        expected = run(case.kernel, (), False)
        for warm in (False, True):
            assert_same(run(op.op, (), True), expected, gather and not warm)
        for shape, name in zip(next(iter(op.calls), ()), TENSORS, strict=False):
            assert shape is None or (0 in shape) == (wholes[name].numel() == 0)

        inputs = [name for name in wholes if name != "out"]
        needs_grad = pick.sample(inputs, pick.randint(0, len(inputs)))
        wrapped = dr.wrap(case.kernel, case.rule, collective=collective)
        assert_same(run(wrapped, needs_grad, True), run(case.kernel, needs_grad, False), gather)
    except Exception as error:
        error.args = (f"{described}\n{error}",)
        raise


@pytest.mark.distributed(world_size=RANKS, timeout=120 + CASES)
def test_random_cases_match_one_process(make_mesh):
    meshes = [make_mesh(shape) for shape in MESHES]
    ops = {
        1: Kernel(f"one({ARGUMENTS}) -> Tensor", None, fake=False),
        2: Kernel(f"two({ARGUMENTS}) -> (Tensor, Tensor)", None, fake=False),
    }
    for seed in range(FIRST_SEED, FIRST_SEED + CASES):
        check(seed, meshes, ops)
