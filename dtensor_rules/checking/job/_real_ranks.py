"""Compares an op on the real ranks of a test with one process."""

import functools
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from dtensor_rules import _C
from dtensor_rules._compat.simulation import keeping_masks
from dtensor_rules._errors import ShardingError
from dtensor_rules.checking.job._agreement import SomeRaised, together
from dtensor_rules.checking.job._wholes import copy_of, whole_argument
from dtensor_rules.checking.oracle._randomness import leaving_no_trace, require_repeatable
from dtensor_rules.checking.oracle._reference import Outcome, Reference, perform
from dtensor_rules.checking.oracle._sample import Sample, as_arguments, take_sample
from dtensor_rules.checking.oracle._state import State
from dtensor_rules.checking.oracle._variants import first_reference, require_options
from dtensor_rules.checking.simulator import _placing
from dtensor_rules.checking.simulator._experiment import TrialShards, judge, placed_upstream
from dtensor_rules.checking.simulator._target import Target, ruled_target, target_of
from dtensor_rules.checking.simulator._trials import Options, Trial
from dtensor_rules.checking.simulator._violation import placed, worded
from dtensor_rules.sharding.internals import REPLICATED, Kwargs, callee_of_wrapped, local_mesh

# Runs a call on this rank's part of a trial.
_Run = Callable[[Callable[..., Any]], Outcome]


def _from_all(value: Any, mesh: DeviceMesh) -> list[Any]:
    """Every rank's value, in the order of the mesh."""
    saved = io.BytesIO()
    torch.save(value, saved)  # plain pickling loses the newer dtypes, such as float8
    values = [saved.getvalue()]
    for mesh_dim in reversed(range(mesh.ndim)):
        rows: list[Any] = [None] * mesh.size(mesh_dim)
        dist.all_gather_object(rows, values, group=mesh.get_group(mesh_dim))
        values = [item for row in rows for item in row]
    return [torch.load(io.BytesIO(data), weights_only=False) for data in values]


def _on_host(outcome: Outcome) -> Outcome:
    return {
        label: replace(held, local=held.local.cpu()) if isinstance(held, _placing.Held) else held
        for label, held in outcome.items()
    }


def _as_given(given: Sample, reference: Reference, mesh: DeviceMesh) -> tuple[Trial, _Run]:
    def run(call: Callable[..., Any]) -> Outcome:
        tensors = list(map(copy_of, given.tensors))
        wanted, mutated = reference.wanted, reference.mutated
        # The call and the comparison may each reduce an argument.
        masks_kept = functools.partial(keeping_masks, tensors)
        with masks_kept():
            return perform(
                masks_kept()(call),
                given,
                tensors,
                wanted,
                mutated,
                _placing.hold,
                placed_upstream,
                reference.state,
            )

    layouts = tuple(
        _C.distribution(t).layout if isinstance(t, DTensor) else REPLICATED for t in given.tensors
    )
    return Trial(tuple(mesh.shape), (), layouts), run


def _all_allowed(
    target: Target, reference: Reference, mesh: DeviceMesh
) -> Iterator[tuple[Trial, _Run]]:
    rank = _placing.coordinates(mesh.shape).index(tuple(local_mesh(mesh).coordinate))
    options = Options(target.model, reference.sample, reference.wanted)
    for trial in options.on(tuple(mesh.shape)):
        yield (
            trial,
            functools.partial(TrialShards(target, trial, reference).perform, mesh=mesh, rank=rank),
        )


def _on_all_ranks(op: Any, target: Target) -> Callable[..., Any]:
    """The call. Only where it has a rule is it known whether ranks can share an error."""
    call: Callable[..., Any] = callee_of_wrapped(op) or target.call
    if target.rule is None:
        return call
    callee = callee_of_wrapped(op) or target.model

    def run(*args: Any, **kwargs: Any) -> Any:
        planned = callee.plan(args, kwargs)
        return together(planned, functools.partial(call, *args, **kwargs))

    return run


def _problem(
    target: Target, trial: Trial, reference: Reference, outcome: Outcome, mesh: DeviceMesh
) -> str | None:
    failure = judge(trial, reference, _from_all(_on_host(outcome), mesh), target.op is not None)
    return next(filter(None, _from_all(failure and failure.text, mesh)), None)


def _default_mesh(sample: Sample) -> DeviceMesh:
    if not dist.is_initialized():
        raise ShardingError(
            f"{sample.signature.name}: there is no process group. Mark the test with "
            "pytest.mark.distributed, or use dtensor_rules.verify, which needs none."
        )
    # NCCL alone takes no CPU tensor.
    served = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    kind = sample.device.type if sample.device.type in served else served[0]
    return init_device_mesh(kind, (dist.get_world_size(),))


def _is_local(op: Any) -> bool:
    callee = callee_of_wrapped(op)
    return callee is not None and callee.takes_parts


def assert_matches_one_process(
    op: Any,
    args: Sequence[Any],
    kwargs: Kwargs | None = None,
    *,
    mesh: DeviceMesh | None = None,
    rtol: float | None = None,
) -> None:
    """Calls ``op`` on real ranks, and compares with one process. Every rank must call this.

    DTensors are passed as they lie. Plain tensors are taken from the first rank, and placed in each
    way that the rule allows on ``mesh``, by default one dim over all ranks. Results and mutated
    arguments are compared, and the gradients of the tensors that require them. ``rtol`` replaces
    the tolerance that follows from the dtypes.

    Raises:
        RuleViolation: On every rank, if there is a mismatch.
    """
    __tracebackhide__ = True
    if _is_local(op):
        raise ShardingError(
            f"{op!r} takes plain parts. Pass what you gave to local, or check its calls with "
            "DTENSOR_RULES_CHECK=1."
        )
    target = target_of(op)
    given = Sample(target.signature, as_arguments(args), target.signature.with_held(kwargs))
    meshes = [tensor.device_mesh for tensor in given.tensors if isinstance(tensor, DTensor)]
    if not meshes:
        take_sample(target.signature, args, kwargs)
        target = ruled_target(op, None, None)
    if any(other != meshes[0] for other in meshes):
        raise ShardingError(
            f"{target.name}: assert_matches_one_process takes the tensors of one mesh. Call it "
            "once for each, or check the whole call with DTENSOR_RULES_CHECK=1."
        )
    mesh = meshes[0] if meshes else mesh or _default_mesh(given)
    if not local_mesh(mesh).inside:
        return
    wanted = [i for i, tensor in enumerate(given.tensors) if tensor.requires_grad]
    require_options(given, (), rtol)
    device = torch.empty(0, device=mesh.device_type).device
    with leaving_no_trace(device), State(target.call).kept() as state:
        if meshes:
            wholes = list(map(whole_argument, given.tensors))
        else:
            first = _from_all([tensor.detach().cpu() for tensor in given.tensors], mesh)[0]
            wholes = [tensor.to(mesh.device_type) for tensor in first]
        if target.rule is not None:
            given.scratch = target.model.source.for_call(given.args, given.kwargs).named("scratch")
        sample = given.with_tensors(wholes)
        reference = first_reference(target.call, sample, rtol, state)
        require_repeatable(reference)
        reference = reference.with_gradients(wanted) if wanted else reference
        runs = (
            [_as_given(given, reference, mesh)] if meshes else _all_allowed(target, reference, mesh)
        )
        call = _on_all_ranks(op, target)
        for trial, run in runs:
            try:
                text, cause = _problem(target, trial, reference, run(call), mesh), None
            except SomeRaised as raised:
                text, cause = str(raised), raised.__cause__
            if text:
                raise worded(
                    target.name,
                    f"differs from one process when {trial}",
                    target.rule and target.model.source.for_call(sample.args, sample.kwargs).rule,
                    trial.mesh,
                    placed(sample, trial.layouts, trial.mesh),
                    text,
                    "dtensor_rules.verify, on the same sample, names the likely cure.",
                ) from cause
