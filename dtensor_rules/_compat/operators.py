"""Schemas and the dispatcher's tables."""

from collections.abc import Callable
from typing import Any

import torch
from torch._library import simple_registry
from torch._ops import OpOverload, OpOverloadPacket
from torch.distributed.tensor import DTensor

__all__ = ["OpOverload", "OpOverloadPacket"]

_BACKENDS = ("CPU", "CUDA", "PrivateUse1")
_OTHER_ACCELERATORS = {"xpu": ("XPU",), "mps": ("MPS",), "mtia": ("MTIA",)}
_EXPLICIT = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# A schema gives defaults of these types as the numbers of C++ enums.
_ENUMS: dict[str, tuple[object, ...]] = {
    "ScalarType": (
        *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.float32, torch.float64),
        *(torch.complex32, torch.complex64, torch.complex128, torch.bool),
        *(torch.qint8, torch.quint8, torch.qint32, torch.bfloat16),
    ),
    "Layout": (torch.strided, torch.sparse_coo, torch.sparse_csr),
    "MemoryFormat": (
        *(torch.contiguous_format, torch.preserve_format),
        *(torch.channels_last, torch.channels_last_3d),
    ),
}


def op_names() -> list[str]:
    return torch._C._dispatch_get_all_op_names()


def overload_of(op: torch.library.CustomOpDef) -> OpOverload:
    return op._opoverload


def schema_of(op: OpOverload) -> Any:
    return op._schema


def default_of(argument: Any) -> object:
    """The default of a schema's argument, as a kernel written in Python receives it."""
    value = argument.default_value
    name = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
    members = _ENUMS.get(name, ())
    return members[value] if isinstance(value, int) and 0 <= value < len(members) else value


def bare_call(op: OpOverload) -> Callable[..., Any]:
    """Calls the op without the Python frame of `OpOverload.__call__`."""
    return op._op if type(op).__call__ is OpOverload.__call__ else op


def has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def runs_before_subclasses(op: OpOverload) -> bool:
    """Whether a catch-all kernel serves the op, so that it never reaches __torch_dispatch__."""
    accelerator = getattr(torch.accelerator.current_accelerator(), "type", "")
    own = (*_BACKENDS, *_OTHER_ACCELERATORS.get(accelerator, ()), *_EXPLICIT, "Autograd")
    return has_kernel(op, "CompositeImplicitAutograd") and not any(has_kernel(op, k) for k in own)


def set_dtensor_entry(op: OpOverload, entry: Callable[..., Any]) -> None:
    """`torch.library.register_torch_dispatch` for DTensor, which may replace an earlier entry."""
    simple_registry.singleton.find(op.__qualname__).torch_dispatch_rules._data[DTensor] = entry


def has_dtensor_entry(op: OpOverload) -> bool:
    return DTensor in simple_registry.singleton.find(op.__qualname__).torch_dispatch_rules._data
