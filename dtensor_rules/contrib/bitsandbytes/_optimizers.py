"""The optimizers. For a plain parameter, each patch calls the original and does nothing else."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtensor_rules._compat.dtensor import local_of, make_dtensor, spec_of
from dtensor_rules._errors import ShardingError
from dtensor_rules.contrib.bitsandbytes import _state
from dtensor_rules.contrib.bitsandbytes._library import BNB
from dtensor_rules.sharding import register

_MODULE = "bitsandbytes.optim.optimizer"
_SETTINGS = "optimizer_name params lr betas eps weight_decay optim_bits args min_8bit_size"
_SETTINGS += " max_unorm skip_zeros is_paged"
_Base = BNB.find(f"{_MODULE}:Optimizer8bit", "params defaults optim_bits is_paged")
_OneState = BNB.find(f"{_MODULE}:Optimizer1State", _SETTINGS)
_TwoStates = BNB.find(f"{_MODULE}:Optimizer2State", f"{_SETTINGS} alpha t_alpha t_beta3")
_AdEMAMix = BNB.find(
    "bitsandbytes.optim.ademamix:AdEMAMix",
    "params lr betas alpha t_alpha t_beta3 eps weight_decay optim_bits min_8bit_size is_paged",
)
_update_32bit = BNB.find(
    "bitsandbytes::optimizer_update_32bit",
    "optimizer_name g p state1 state2 unorm_vec max_unorm param_norm beta1 beta2 beta3 alpha eps "
    "weight_decay step lr gnorm_scale skip_zeros",
)
_SCALES = {"scales1", "scales2"}

Method = Callable[..., Any]


def _require_elementwise(who: str, optimizer_name: str, max_unorm: float) -> None:
    if max_unorm > 0:
        raise ShardingError(
            f"{who}: max_unorm is {max_unorm}, which needs norms over all of a DTensor parameter, "
            "but the kernel takes them of one shard. Use an optimizer without it, such as AdamW."
        )
    if optimizer_name == "ademamix":
        raise ShardingError(
            f"{who}: AdEMAMix stacks two moments in state1, which is not supported for a DTensor "
            "parameter. Use another optimizer, such as AdamW."
        )


def _update_32bit_rule(optimizer_name: str, max_unorm: float) -> str:
    _require_elementwise("bitsandbytes::optimizer_update_32bit", optimizer_name, max_unorm)
    return "g[...], p[...], state1[...], state2[...] ->; const g"


register(_update_32bit, _update_32bit_rule)


def _check(optimizer: Any, group: Any, p: DTensor, gindex: int, pindex: int) -> None:
    who = type(optimizer).__name__
    max_unorm = optimizer.get_config(gindex, pindex, group)["max_unorm"]
    _require_elementwise(who, optimizer.optimizer_name, max_unorm)
    if not p.is_contiguous() or any(it.is_partial() for it in p.placements):
        raise ShardingError(
            f"{who}: parameter {pindex} of group {gindex} has strides {p.stride()} and placements "
            f"{p.placements}. The kernels need it contiguous, and sharded or replicated."
        )


def _init_state(original: Method, self: Any, group: Any, p: Any, gindex: int, pindex: int) -> None:
    if not isinstance(p, DTensor):
        original(self, group, p, gindex, pindex)
        return
    _check(self, group, p, gindex, pindex)
    original(self, group, p, gindex, pindex)
    self.non_castable_tensor_keys |= _SCALES
    state = self.state[p]
    for i in _state.moments(state):
        state[f"absmax{i}"], state[f"scales{i}"] = _state.MARK, _state.zero_scales(p)


def _update_shard(update: Callable[[torch.Tensor], None], states: Any, p: Any, grad: Any) -> None:
    """An 8-bit step. It is no rule, since a shard that moved would be cut into other blocks."""
    state = states[p]
    shard = local_of(p).detach().contiguous()
    if shard.numel():
        shard.grad = grad
        local = {key: local_of(it) if isinstance(it, DTensor) else it for key, it in state.items()}
        for i in _state.moments(state):
            local[f"absmax{i}"] = _state.absmax_of(state[f"scales{i}"], p)
        states[shard] = local
        try:
            update(shard)
        finally:
            del states[shard]
        for i in _state.moments(state):
            _state.store_absmax(state[f"scales{i}"], p, local[f"absmax{i}"])
        local_of(p).copy_(shard)
    state["step"] += 1


@torch.no_grad()
def _update_step(original: Method, self: Any, group: Any, p: Any, gindex: int, pindex: int) -> None:
    if not isinstance(p, DTensor):
        original(self, group, p, gindex, pindex)
        return
    _check(self, group, p, gindex, pindex)
    given: Any = p.grad
    moved = given if given.placements == p.placements else given.redistribute(None, p.placements)
    # The kernels take pointers, and a DTensor's strides need not be its shard's.
    grad = local_of(moved).contiguous()
    if _state.moments(self.state[p]):
        _update_shard(lambda it: original(self, group, it, gindex, pindex), self.state, p, grad)
        return
    p.grad = make_dtensor(grad, spec_of(p))
    try:
        original(self, group, p, gindex, pindex)
    finally:
        p.grad = given


for _class in (_OneState, _TwoStates, _AdEMAMix):
    BNB.patch(_class, "init_state", "self group p gindex pindex")(_init_state)
    BNB.patch(_class, "update_step", "self group p gindex pindex")(_update_step)


@BNB.patch(_Base, "get_state_buffer", "self p dtype")
def _get_state_buffer(
    original: Method, self: Any, p: Any, dtype: torch.dtype = torch.float32
) -> Any:
    if not isinstance(p, DTensor):
        return original(self, p, dtype)
    if self.is_paged:
        message = f"{type(self).__name__} does not page the state of a DTensor parameter."
        warnings.warn(message, stacklevel=1)
    return torch.zeros_like(p, dtype=dtype)


@BNB.patch(_Base, "load_state_dict", "self state_dict move_to_device")
def _load_state_dict(
    original: Method, self: Any, state_dict: Any, move_to_device: bool = True
) -> None:
    def without_marks(state: Any) -> Any:
        if not isinstance(state, dict):
            return state
        return {
            key: without_marks(value)
            for key, value in state.items()
            if not (isinstance(value, str) and value == _state.MARK)
        }

    self.non_castable_tensor_keys |= _SCALES  # or they are cast to the parameter's dtype
    earlier = self.state, self.param_groups
    original(self, {**state_dict, "state": without_marks(state_dict["state"])}, move_to_device)
    try:
        for p, state in self.state.items():
            if not isinstance(p, torch.Tensor):
                continue
            lacks_absmax = any(f"absmax{i}" not in state for i in _state.moments(state))
            if lacks_absmax or any(isinstance(it, DTensor) for it in (p, *state.values())):
                _state.adopt(state, p)
    except ShardingError:
        self.state, self.param_groups = earlier  # a caller that goes on must not step with it
        raise
