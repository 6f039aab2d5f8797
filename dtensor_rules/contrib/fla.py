"""Importing this makes flash-linear-attention's convolution and chunked scans take DTensors.

Every rule names the batch `b` and the sequence `s`, and the heads `h` or the channels `c`.
`causal_conv1d`, `chunk_gated_delta_rule` and `chunk_gla` are fla's functions, wrapped with the same
rules, for use with `local`.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

from dtensor_rules._errors import ShardingError
from dtensor_rules.contrib._signatures import Library
from dtensor_rules.sharding import wrap
from dtensor_rules.sharding.internals import Wrapped, register_class

__all__ = ["causal_conv1d", "chunk_gated_delta_rule", "chunk_gla"]

Function = Callable[..., Any]

_find = Library("fla-core", "0.6.2").find
_CONV = "fla.modules.causal_conv1d"
_DELTA = "fla.ops.gated_delta_rule.chunk"
_GLA = "fla.ops.gla.chunk"
_STATE = "initial_state output_final_state"
_PACKED = "cu_seqlens cu_seqlens_cpu"


def _bounds(of: str = "") -> str:
    names = _PACKED.split()
    return "; ".join(f"{name} = bounds(s{of}); plain {name}" for name in names)


def _refuse_cp_context() -> NoReturn:
    raise ShardingError(
        "fla got DTensors and a cp_context, which describes one rank's plain shards. Leave "
        "cp_context out, split the sequence with Shard(1), and pass the global cu_seqlens."
    )


def _refuse_backend(backend: str) -> NoReturn:
    raise ShardingError(
        f"causal_conv1d has no rule for backend={backend!r}. Pass backend='triton' with DTensors, "
        "to ShortConvolution too, and leave FLA_CONV_BACKEND unset."
    )


def _conv_rule(
    x: Any,
    weight: Any,
    residual: Any,
    output_final_state: bool,
    cu_seqlens: Any,
    backend: str = "triton",
    cp_context: Any = None,
) -> str:
    if cp_context is not None:
        _refuse_cp_context()
    if backend != "triton":
        _refuse_backend(backend)
    # fla flattens the dims from the third on, so only the first of them can be split.
    channels = "c" if x.ndim == 3 else "(c _)"
    dims = "b s c" + " _" * (x.ndim - 3)
    added = dims if residual is None or residual.ndim == x.ndim else f"b s {channels}"
    state = f"[{'b' if cu_seqlens is None else '_'} {channels} _]"
    if output_final_state:
        ending = f", {state}; whole s; {_bounds()}"
    else:  # of a document that began earlier, only trimmed positions read the initial state
        of = "" if residual is None else " of x"
        ending = f"; halo s({weight.shape[1] - 1}, 0){of}; {_bounds(of)}"
    return (
        f"x[{dims}], weight[{channels} _], bias[{channels}], residual[{added}], "
        f"initial_state{state} -> [{dims}]{ending}; plain chunk_indices"
        + ("" if cu_seqlens is None else "; whole b")
    )


def _step_rule(x: Any) -> str:
    # Packed, the sequences lie along the second dim.
    dims = "[b c]" if x.ndim == 2 else "[_ b c]" if x.shape[0] == 1 else "[b _ c]"
    return f"x{dims}, cache[b c _], residual{dims}, weight[c _], bias[c] -> {dims}, [b c _]"


def _scan_rule(operands: str, heads: str, packed: bool, v_first: bool, per_chunk: bool) -> str:
    matrix = f"{heads} {'d _' if v_first else '_ d'}"
    state = f"[{'_' if packed else 'b'} {matrix}]"
    if per_chunk:  # a shard's chunks are not those of the whole sequence
        ending = f"{state}, [b _ {matrix}]; whole s"
    else:
        ending = (
            f"last{state}; linear v+initial_state; carry initial_state along s "
            f"{'per cu_seqlens' if packed else ''} last if output_final_state"
        )
    return (
        f"q[b s h _], k[b s h _], v[b s {heads} d], {operands}, initial_state{state} "
        f"-> [b s {heads} d], {ending}; {_bounds()}{'; whole b' if packed else ''}"
    )


def _delta_rule(
    cu_seqlens: Any,
    state_v_first: bool,
    return_intermediate_states: bool,
    cp_context: Any,
    transpose_state_layout: bool = False,
) -> str:
    if cp_context is not None:
        _refuse_cp_context()
    operands = "g[b s (h r)], beta[b s (h r)], A_log[(h r)], dt_bias[(h r)]"
    v_first = state_v_first or transpose_state_layout
    rule = _scan_rule(
        operands, "(h r)", cu_seqlens is not None, v_first, return_intermediate_states
    )
    return f"{rule}; plain chunk_indices"


def _gla_rule(cu_seqlens: Any, state_v_first: bool, return_intermediate_states: bool) -> str:
    packed = cu_seqlens is not None
    return _scan_rule("g[b s h _]", "h", packed, state_v_first, return_intermediate_states)


def _adapt_conv(conv: Function) -> Function:
    def run(
        x: Any, weight: Any = None, bias: Any = None, residual: Any = None, *args: Any, **kw: Any
    ) -> Any:
        # No position reads another's residual, so no halo is sent for it.
        halo = 0 if residual is None else x.shape[1] - residual.shape[1]
        if residual is not None:
            residual = F.pad(residual.flatten(2), (0, 0, halo, 0)) if halo else residual.flatten(2)
        # fla takes a shard with one head for flat already, and fails on it.
        y, state = conv(x.flatten(2), weight, bias, residual, *args, **kw)
        y = y if x.ndim == 3 else y.view(x.shape)
        return y[:, halo:] if halo else y, state

    return run


def _on_shards(name: str, kernel: Function, signature: inspect.Signature, rule: Function) -> Any:
    """`chunk_indices` list the whole sequence's chunks. Without them, fla lists a shard's."""
    names = list(signature.parameters)
    at = names.index("chunk_indices") if "chunk_indices" in names else len(names)

    def run(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("chunk_indices", None)
        return kernel(*[None if i == at else value for i, value in enumerate(args)], **kwargs)

    run.__name__ = run.__qualname__ = name
    run.__signature__ = signature  # type: ignore[attr-defined]
    return Wrapped(run, rule, None, (), None)


def _cover(cls: Any, public: Function, rule: Function, adapt: Function = lambda f: f) -> Function:
    """Gives `rule` to the Function class, and returns fla's public function with it."""
    forward = inspect.signature(cls.forward)
    forward = forward.replace(parameters=list(forward.parameters.values())[1:])
    register_class(cls, _on_shards(cls.__name__, adapt(cls.apply), forward, rule))
    wrapped: Function = _on_shards(public.__name__, adapt(public), inspect.signature(public), rule)
    return wrapped


def _divert(path: str, parameters: str, replacement: Callable[[Function], Function]) -> None:
    """For functions that reach no Function class, and that fla looks up for each call."""
    module, _, name = path.partition(":")
    setattr(importlib.import_module(module), name, replacement(_find(path, parameters)))


def _has_dtensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(value, DTensor) for value in (*args, *kwargs.values()))


def _refusing(refuse: Callable[[], NoReturn]) -> Callable[[Function], Function]:
    def guard(function: Function) -> Function:
        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if _has_dtensors(args, kwargs):
                refuse()
            return function(*args, **kwargs)

        return guarded

    return guard


_CONV_START = f"x weight bias residual {_STATE} activation"
causal_conv1d = _cover(
    _find(f"{_CONV}:CausalConv1dFunction", f"{_CONV_START} {_PACKED} chunk_indices chunk_size"),
    _find(f"{_CONV}:causal_conv1d", f"{_CONV_START} backend {_PACKED} chunk_indices cp_context"),
    _conv_rule,
    _adapt_conv,
)
_divert(
    f"{_CONV}.ops:causal_conv1d_update",
    "x cache residual weight bias activation",
    lambda step: wrap(step, _step_rule, mutates="cache"),
)
_divert(
    f"{_CONV}.cp:causal_conv1d_cp",
    "x weight bias activation chunk_indices cp_context chunk_size backend residual",
    _refusing(_refuse_cp_context),
)
_divert(
    f"{_CONV}.backends.cuda:causal_conv1d_cuda",
    f"{_CONV_START} {_PACKED}",
    _refusing(lambda: _refuse_backend("cuda")),
)
_divert(
    f"{_CONV}.backends.cuda:fast_causal_conv1d_fn",
    f"{_CONV_START} {_PACKED} chunk_indices seq_idx",
    _refusing(lambda: _refuse_backend("mix")),
)

_dispatching = _find(
    f"{_DELTA}:chunk_gated_delta_rule",
    f"q k v g beta scale {_STATE} use_qk_l2norm_in_kernel use_beta_sigmoid_in_kernel "
    f"allow_neg_eigval state_v_first {_PACKED} chunk_indices cp_context "
    "return_intermediate_states disable_recompute use_graph max_num_seqs",
)
_on_triton = torch.compiler.disable(inspect.unwrap(_dispatching))
chunk_gated_delta_rule = _cover(
    _find(
        f"{_DELTA}:ChunkGatedDeltaRuleFunction",
        f"q k v g beta scale {_STATE} state_v_first {_PACKED} chunk_indices "
        "use_qk_l2norm_in_kernel use_gate_in_kernel A_log dt_bias use_beta_sigmoid_in_kernel "
        "allow_neg_eigval cp_context chunk_size return_intermediate_states disable_recompute "
        "use_graph",
    ),
    _on_triton,
    _delta_rule,
)
# A backend such as FlashQLA would get the DTensors ahead of the class, so this one comes first.
_find("fla.backends:register", "entry_point backend verifier env_var default_enable priority")(
    _dispatching, verifier=lambda *args, **kw: (_has_dtensors(args, kw), "no DTensors"), priority=-1
)(_on_triton)

_GLA_PARAMETERS = f"q k v g scale {_STATE} state_v_first {_PACKED} return_intermediate_states"
chunk_gla = _cover(
    _find(f"{_GLA}:ChunkGLAFunction", _GLA_PARAMETERS),
    _find(f"{_GLA}:chunk_gla", _GLA_PARAMETERS),
    _gla_rule,
)
