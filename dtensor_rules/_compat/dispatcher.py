"""Reading the dispatcher's tables, and calling and adding kernels past torch.library's checks."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._library.simple_registry import singleton as _registry
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from dtensor_rules import _C
from dtensor_rules._compat.operators import schema_of
from dtensor_rules._compat.tracing import hidden_from_dynamo

__all__ = ["OpOverload", "TorchDispatchMode", "pytree", "schema_of"]

CATCH_ALL = "CompositeImplicitAutograd"
ALL_BACKENDS = "CompositeExplicitAutograd"

Schema = torch.FunctionSchema
KeySet = torch.DispatchKeySet
Kernel = Callable[..., Any]

_Key = torch.DispatchKey
_NEED_NO_DATA = (_Key.Python, _Key.Functionalize, _Key.Meta)


def op_names() -> list[str]:
    """Of every op that has a schema."""
    return sorted(set(torch._C._dispatch_get_all_op_names()) - set(names_without_schema()))


def names_without_schema() -> list[str]:
    dumps = torch._C._dispatch_find_dangling_impls()
    return sorted(dump.split("\n", 1)[0].removeprefix("name: ") for dump in dumps)


def has_kernel(op: OpOverload, key: str) -> bool:
    """Whether a kernel was registered for this very key, which may be an alias key."""
    name = op.name()
    return torch._C._dispatch_has_kernel_for_dispatch_key(
        name, key
    ) and not torch._C._dispatch_kernel_for_dispatch_key_is_fallthrough(name, key)


# `register` puts a kernel there, which says nothing of the op's own.
_OURS = "PythonTLSSnapshot"


def _place(text: str) -> str:
    return re.sub(r"^[Rr]egistered (at )?", "", text.strip())


def registrations(name: str) -> dict[str, str]:
    """Where the schema ("debug") and the kernel in force for each key were registered."""
    lines = re.findall(r"^(\w+)(?:\[alias\])?: (.*)$", torch._C._dispatch_dump(name), re.MULTILINE)
    return {
        key: _place(text.split(" :: ")[0])
        for key, text in lines
        if (key == "debug" or " :: " in text) and key != _OURS
    }


def computed_table(name: str) -> dict[str, tuple[str, str]]:
    """For each runtime key that does something: the registration that serves it, and its place."""
    kinds = {
        "math kernel": CATCH_ALL,
        "default backend kernel": ALL_BACKENDS,
        "autograd kernel": "Autograd",
        "backend fallback": "fallback",
    }
    rows = re.findall(r"^(\w+): (.*) \[(.*)\]$", torch._C._dispatch_dump_table(name), re.MULTILINE)
    return {
        key: (key if kind == "kernel" else kinds.get(kind, kind), _place(place))
        for key, place, kind in rows
        if not place.startswith("fallthrough")
    }


def backend_key(device_type: str) -> str:
    return torch._C._dispatch_key_for_device(device_type)


def is_key(name: str) -> bool:
    """Whether kernels can be registered under this name. The tables list a few more."""
    return torch._C._parse_dispatch_key(name) is not None


def call_kernel(op: OpOverload, key: str, *args: Any, **kwargs: Any) -> Any:
    """Runs the kernel that was registered for `key`, whatever the table now prefers."""
    return op._op_dk(torch._C._dispatch_key_parse(key), *args, **kwargs)


below_autograd: Any = torch._C._AutoDispatchBelowAutograd


def call_below_autograd(op: OpOverload, keys: KeySet, *args: Any, **kwargs: Any) -> Any:
    with below_autograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)


def holds_data(keys: KeySet) -> bool:
    """Whether a call with these keys has ordinary tensors, and no mode that watches it."""
    return not any(keys.has(key) for key in _NEED_NO_DATA)


def active_modes() -> list[TorchDispatchMode]:
    return _get_current_dispatch_mode_stack()


def handles_dispatch(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class has a __torch_dispatch__."""
    return torch._C._dispatch_keys(tensor).has(_Key.Python)


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


@contextlib.contextmanager
def autograd_on() -> Iterator[None]:
    """Records gradients even inside a backend kernel, where autograd's keys are switched off."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(_Key, name))
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        yield


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def demangle(symbol: str) -> str:
    return torch._C._demangle(symbol)


def parse_schema(text: str) -> Schema:
    return torch._C.parse_schema(text)


def fake_kernel_source(op: OpOverload) -> str | None:
    """Where the op's Python fake kernel was registered."""
    definition = torch._library.custom_ops._maybe_get_opdef(op.name())
    if definition is not None:
        function = definition._abstract_fn
        return None if function is None else source_of(function)
    kernel = _registry.find(op.name()).fake_impl.kernel
    return None if kernel is None else str(kernel.source)


def custom_op_source(op: OpOverload, key: str) -> str | None:
    """Where the user's function is. The dispatcher knows only a line of torch.library's own."""
    definition = torch._library.custom_ops._maybe_get_opdef(op.name())
    if definition is None:
        return None
    if key.startswith("Autograd"):
        return definition._backward_fn and source_of(definition._backward_fn)
    return source_of(definition._init_fn) if key in ("debug", ALL_BACKENDS) else None


def has_fake_kernel(op: OpOverload) -> bool:
    """In Python or for the Meta key. A custom_op has a Meta kernel that may only raise."""
    if torch._library.custom_ops._maybe_get_opdef(op.name()) is not None:
        return fake_kernel_source(op) is not None
    return has_kernel(op, "Meta") or fake_kernel_source(op) is not None


def source_of(function: Kernel) -> str:
    code = getattr(function, "__code__", None)
    return repr(function) if code is None else f"{code.co_filename}:{code.co_firstlineno}"


def needs_no_fake_kernel(op: OpOverload) -> bool:
    return bool(torch._library.utils.can_generate_trivial_fake_impl(op))


def lacks_backward_formula(op: OpOverload) -> bool:
    """A custom_op always has an autograd kernel, which without a formula only raises."""
    definition = torch._library.custom_ops._maybe_get_opdef(op.name())
    return definition is not None and definition._backward_fn is None


def has_effect(op: OpOverload) -> bool:
    return _registry.find(op.name()).effect.effect is not None


def keep_whole_in_inductor(op: OpOverload) -> None:
    """On import, Inductor lists every catch-all that is loaded among its decompositions."""
    inductor = sys.modules.get("torch._inductor.decomposition")
    if inductor is not None and inductor.decompositions.pop(op, None) is not None:
        inductor.fast_random_decomps.cache_clear()


def _forget_answers_about_schemas() -> None:
    functional = sys.modules.get("torch._subclasses.functional_tensor")
    with contextlib.suppress(AttributeError):  # older releases keep none
        functional._can_decompose_fast.cache_clear()  # type: ignore[union-attr]


class Additions:
    """What was added to the ops of one namespace. It stays until `remove`, held or not."""

    _kept: "set[Additions]" = set()  # noqa: RUF012

    def __init__(self, namespace: str) -> None:
        self._library = torch.library.Library(namespace, "FRAGMENT")
        self._undo = contextlib.ExitStack()
        self._kept.add(self)

    def define(self, schema: str) -> None:
        self._library.define(schema)

    def kernel(self, op: OpOverload, key: str, kernel: Kernel, *, with_keys: bool = False) -> None:
        # Library.impl refuses a Meta kernel beside a catch-all.
        assert self._library.m is not None
        self._library.m.impl(op.name(), key, hidden_from_dynamo(kernel), with_keys)
        op._dispatch_cache.clear()
        self._undo.callback(op._dispatch_cache.clear)

    def fake(self, op: OpOverload, kernel: Kernel, source: str) -> None:
        """Serves fake tensors and the Meta key."""
        additions = self
        if (definition := torch._library.custom_ops._maybe_get_opdef(op.name())) is not None:
            definition.register_fake(kernel)
            return

        class MetaRegistrar:
            def impl(self, _name: str, meta: Kernel, key: str, **_: object) -> None:
                additions.kernel(op, key, meta)

        holder = _registry.find(op.name()).fake_impl
        handle = holder.register(kernel, source, MetaRegistrar(), allow_override=True)
        self._undo.callback(handle.destroy)

    def traced_kernel(self, op: OpOverload, key: str, kernel: Kernel) -> None:
        """A kernel that only tracing sees. For CATCH_ALL it answers `op.decompose`."""
        kernels, parsed = op.py_kernels, torch._C._dispatch_key_parse(key)
        if parsed in kernels:
            self._undo.callback(kernels.__setitem__, parsed, kernels[parsed])
        else:
            self._undo.callback(kernels.pop, parsed, None)
        kernels[parsed] = kernel
        op._dispatch_cache.clear()
        self._undo.callback(op._dispatch_cache.clear)

    def keep_backends_in_export(self, op: OpOverload) -> None:
        """Export points these keys at the traced catch-all, unless they have traced kernels."""

        def run(key: str, *args: Any, **kwargs: Any) -> Any:
            return call_kernel(op, key if has_kernel(op, key) else ALL_BACKENDS, *args, **kwargs)

        for key in ("CPU", "CUDA", "Meta"):
            self.traced_kernel(op, key, functools.partial(run, key))

    def keep_in_graphs(self, op: OpOverload) -> None:
        """Shields calls from fx's dead-code elimination, also those made through the packet."""
        kept = torch.fx.node._side_effectful_functions
        for target in {op, op.overloadpacket} - kept:
            kept.add(target)
            self._undo.callback(kept.discard, target)

    def order_in_graphs(self, op: OpOverload) -> None:
        ordered = torch._library.effects.EffectType.ORDERED
        self._undo.callback(_registry.find(op.name()).effect.register(ordered).destroy)

    def recompute_table(self, op: OpOverload) -> None:
        """Now and on removal. An alias kernel changes more entries than torch updates."""
        names = schema_of(op).name, schema_of(op).overload_name
        _C.recompute_table(*names)
        self._undo.callback(_C.recompute_table, *names)

    def replace_schema(self, op: OpOverload, text: str) -> None:
        def replace(text: str, schema: Schema) -> None:
            _C.replace_schema(text)
            op._schema = schema
            _forget_answers_about_schemas()

        old = schema_of(op)
        replace(text, parse_schema(text))
        self._undo.callback(replace, str(old), old)

    def on_remove(self, undo: Callable[[], object]) -> None:
        self._undo.callback(undo)

    def remove(self) -> None:
        self._library._destroy()
        self._undo.close()
        self._kept.discard(self)


def without_data(cls: type[torch.Tensor], like: torch.Tensor, message: str) -> Any:
    """A wrapper subclass instance whose data pointer raises `message`, and is never just null."""
    wrapper = torch.Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=like.device
    )
    _C.refuse_data_pointer(wrapper.untyped_storage()._cdata, message)
    return wrapper


no_torch_function: Any = torch._C._disabled_torch_function_impl


def fake_mode(*, symbolic: bool = False) -> Any:
    """With `symbolic`, results may have data-dependent sizes."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(
        allow_non_fake_inputs=True,
        allow_fallback_kernels=False,
        shape_env=ShapeEnv() if symbolic else None,
        static_shapes=True,
    )


def allow_fake_modes_on_threads() -> None:
    """Call on a thread that lasts.

    Without a GPU, the first fake mode installs a stand-in for CUDA's device guard. In torch 2.11
    that dies with its thread, and the next fake mode crashes.
    """
    if not torch.cuda.is_available():
        torch._C._ensureCUDADeviceGuardSet()


def example_value(value: Any) -> Any:
    """A symbolic number's value in the call being traced, without adding a guard."""
    if not isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return value
    return value.node.pytype(2 if value.node.hint is None else value.node.hint)


def run_node(node: Any) -> None:
    """Runs one autograd node on gradients of ones. The engine's threads do not survive a fork."""
    gradients = [torch.ones(tuple(r.shape), dtype=r.dtype) for r in node._input_metadata]
    with torch.no_grad():
        (node if callable(node) else node.apply)(*gradients)


def type_variables(schema: Schema) -> list[str]:
    """The words in a schema's types that the parser did not know. TORCH_LIBRARY allows none."""

    def inside(kind: Any) -> list[str]:
        if kind.kind() == "VarType":
            return [str(kind)]
        return [name for inner in kind.containedTypes() for name in inside(inner)]

    return [name for value in (*schema.arguments, *schema.returns) for name in inside(value.type)]


def import_what_probes_need() -> None:
    """Seconds of imports, which each forked probe would otherwise repeat."""
    import torch._dynamo  # noqa: F401
