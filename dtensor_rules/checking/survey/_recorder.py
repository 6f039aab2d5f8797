"""Watches a run for the kernels that DTensors would meet, and changes nothing that it computes."""

import contextlib
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from dtensor_rules import _C
from dtensor_rules._compat import autograd, dispatcher, functions, operators, simulation, strategies
from dtensor_rules._compat.operators import OpOverload
from dtensor_rules._compat.tracing import tree_leaves
from dtensor_rules._errors import RuleError, ShardingError
from dtensor_rules._schema import resolve_op
from dtensor_rules.checking.survey._calls import Owners, RecordedCall, RecordedKernel, Subject
from dtensor_rules.checking.survey._strategies import StrategyProbe
from dtensor_rules.doctor._repair import is_repaired
from dtensor_rules.sharding.internals import (
    Args,
    Kwargs,
    ModuleKernel,
    Wrapped,
    callee_of,
    has_rule_for,
    is_registered_on_shards,
    rules,
)

# Their ops and classes are machinery, which DTensors pass through or never reach.
_TORCH_NAMESPACES = (
    *("prim", "profiler", "c10d", "c10d_functional", "_c10d_functional", "_dtensor"),
    *("_c10d_functional_autograd", "inductor", "fsdp", "symm_mem"),
)
# These build plain tensors, as in torch.tensor, torch.load and copy.deepcopy.
_CONSTRUCTORS = re.compile(
    r"aten::(lift_fresh|detach_$|set_\.|resize_|_sparse_\w+_tensor|_to_sparse|_nested_)"
)
_OWN_PACKAGES = ("torch", "dtensor_rules")
_one_at_a_time = threading.Lock()


def _is_machinery(module: object) -> bool:
    return str(module).partition(".")[0] in _OWN_PACKAGES


def _calling_module() -> str:
    frame: Any = sys._getframe()
    while frame is not None and _is_machinery(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return "__main__" if frame is None else str(frame.f_globals.get("__name__"))


def _has_plain_tensors(args: Args, kwargs: Kwargs) -> bool:
    """Whether there are tensors, and each has values that a DTensor could hold."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    return bool(tensors) and not any(
        dispatcher.handles_dispatch(tensor)
        or autograd.untransformed(tensor) is not tensor
        or tensor.layout != torch.strided
        or tensor.is_nested
        or tensor.is_quantized
        or tensor.is_meta
        for tensor in tensors
    )


def _listed_results(results: Any) -> int:
    """A rule that keeps everything whole takes a tuple of tensors for one result."""
    items = results if isinstance(results, list | tuple) else (results,)
    listed = sum(item is None or any(map(torch.is_tensor, tree_leaves(item))) for item in items)
    return 1 if all(item is None or torch.is_tensor(item) for item in items) else listed


class _Thread(threading.local):
    def __init__(self) -> None:
        self.owners: Owners = ()
        self.hidden = 0  # how many calls are running that get shards, and never DTensors


class _Mode(dispatcher.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        lacks_strategy = not strategies.has_strategy(op)
        if lacks_strategy and op.namespace == "aten" and _is_left_composite(op):
            with self:
                return dispatcher.call_kernel(op, dispatcher.CATCH_ALL, *args, **kwargs)
        if lacks_strategy or op.namespace != "aten" or has_rule_for(op, args, kwargs):
            self._recorder.note_dispatched(op, args, kwargs)
        else:
            self._recorder.note_if_refused(op, args, kwargs)
        with self._recorder.hiding():
            return op(*args, **kwargs)


class Recorder:
    def __init__(self) -> None:
        self.kernels: dict[Subject, RecordedKernel] = {}
        self.saw_backward = False
        self._thread, self._probe = _Thread(), StrategyProbe()
        # By number, the autograd nodes made inside a kernel, whose rule covers their backward.
        self._nodes: dict[int, Owners | None] = {}

    def _owners(self) -> Owners | None:
        """None inside something that has a rule already."""
        if self._thread.hidden:
            return None
        node = autograd.current_node()
        if node is None:
            return self._thread.owners
        around = self._nodes.get(autograd.number_of(node), ())
        cls = functions.class_of_node(node)
        own = (cls,) if cls in self.kernels else ()
        return None if around is None else (*dict.fromkeys((*around, *own, *self._thread.owners)),)

    def _kernel(self, subject: Subject) -> RecordedKernel:
        if subject not in self.kernels:
            self.kernels[subject] = RecordedKernel(subject, _calling_module())
        return self.kernels[subject]

    def _note(self, subject: Subject, args: Args, kwargs: Kwargs) -> RecordedCall | None:
        owners = self._owners()
        if owners is None or subject in owners or not _has_plain_tensors(args, kwargs):
            return None
        return self._kernel(subject).add(args, kwargs, owners, simulation.in_backward())

    @contextlib.contextmanager
    def hiding(self) -> Iterator[None]:
        self.saw_backward = self.saw_backward or simulation.in_backward()
        self._thread.hidden += 1
        try:
            yield
        finally:
            self._thread.hidden -= 1

    @contextlib.contextmanager
    def _owning_nodes(self, owners: Owners | None) -> Iterator[None]:
        first = autograd.next_node_number()
        try:
            yield
        finally:
            for number in range(first, autograd.next_node_number()):
                self._nodes.setdefault(number, None if self._thread.hidden else owners)

    @contextlib.contextmanager
    def _inside(self, subject: Subject) -> Iterator[None]:
        """What runs meanwhile belongs to `subject`, and so does its backward pass."""
        thread, before = self._thread, self._thread.owners
        thread.owners = (*before, subject)
        try:
            with self._owning_nodes(thread.owners):
                yield
        finally:
            thread.owners = before

    def note_dispatched(self, op: OpOverload, args: Args, kwargs: Kwargs) -> None:
        machinery = op.namespace in _TORCH_NAMESPACES or _CONSTRUCTORS.match(op.name())
        draws_a_seed = op.name() == "aten::random_" and args[0].ndim == 0
        if machinery or draws_a_seed or self._owners() is None or _runs_catch_all(op):
            return
        self._kernel(op).reach()
        self._note(op, args, kwargs)

    def note_if_refused(self, op: OpOverload, args: Args, kwargs: Kwargs) -> None:
        if self._owners() is None or not _has_plain_tensors(args, kwargs):
            return
        with self.hiding():
            refusal = self._probe.refusal(op, args, kwargs)
        if refusal:
            kernel = self._kernel(op)
            kernel.refusal, kernel.accepted = refusal, self._probe.accepted.setdefault(op, [])
            self.note_dispatched(op, args, kwargs)

    def _begin_custom_op(self, name: str, args: Args, kwargs: Kwargs) -> Callable[[], Any] | None:
        if self._thread.hidden or name.partition("::")[0] in _TORCH_NAMESPACES:
            return None
        op = resolve_op(name)
        catch_all = _runs_catch_all(op)
        if catch_all or not self._kernel(op).reached:
            self._note(op, args, kwargs)
        stack = contextlib.ExitStack()
        if catch_all:
            stack.enter_context(self._inside(op))
        elif _differentiates_on_shards(op, args, kwargs):
            stack.enter_context(self._owning_nodes(None))
        return stack.close

    def _run_function(
        self, cls: Any, args: Args, kwargs: Kwargs, forward: Callable[[], Any]
    ) -> Any:
        if _is_machinery(cls.__module__):
            return forward()
        call = self._note(cls, args, kwargs)
        with self._inside(cls):
            results = forward()
        if call is not None:
            call.results = _listed_results(results)
        return results

    def _hiding_calls(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def hidden(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._owning_nodes(None), self.hiding():
                return method(owner, *args, **kwargs)

        return hidden

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        if not _one_at_a_time.acquire(blocking=False):
            raise ShardingError("survey: another survey is open in this process. End that first.")
        with contextlib.ExitStack() as stack:
            stack.callback(_one_at_a_time.release)
            # A compiled graph would hide its Function classes, and the rules serve both forms.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for owner, name in ((Wrapped, "__call__"), (ModuleKernel, "call_forward")):
                hidden = self._hiding_calls(getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, hidden))
            stack.enter_context(functions.around_every_forward(self._run_function))
            handle = _C.observe_custom_calls(self._begin_custom_op)
            stack.callback(_C.stop_observing_custom_calls, handle)
            stack.enter_context(_Mode(self))
            yield


def _is_left_composite(op: OpOverload) -> bool:
    """Without autograd's keys a composite gets as far as DTensor, which then decomposes it."""
    if torch.is_inference_mode_enabled():
        return dispatcher.has_kernel(op, dispatcher.CATCH_ALL)
    return operators.runs_before_subclasses(op)


def _runs_catch_all(op: OpOverload) -> bool:
    return operators.runs_before_subclasses(op) or is_repaired(op)


def _differentiates_on_shards(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    """The ops that its backward calls then need no rule."""
    if is_registered_on_shards(op):
        return True
    try:
        return op.name() in rules() and callee_of(op).source.for_call(args, kwargs).is_positional
    except RuleError:  # verify reports it
        return False
