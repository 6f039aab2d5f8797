"""A byte-level hybrid model, written for one device. parallelize.py shards it without changing it.

Blocks take turns: gated delta rule after a convolution, sliding-window attention, full attention.
Each ends in routed experts. Activations are [tokens, dim], with all documents end to end.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dtensor_rules as dr
from dtensor_rules.nn import RMSNorm
from tiny_hybrid import kernels

VOCABULARY = 256
TOP_K = 2
_CONV_WIDTH = 4


@dataclass(frozen=True)
class Config:
    dim: int
    layers: int
    heads: int
    experts: int
    window: int


@dataclass
class Kernels:
    """What the layers of one model call."""

    conv: Callable[..., Tensor] = kernels.causal_conv
    delta: Callable[..., tuple[Tensor, Tensor | None]] = kernels.chunk_gated_delta_rule
    attention: Callable[..., Tensor] = kernels.varlen_attention
    route: Callable[..., tuple[Tensor, Tensor]] = kernels.route
    experts: Callable[..., Tensor] = kernels.routed_experts


def document_bounds(rows: Tensor) -> Tensor:
    """cu_seqlens of the rows laid end to end. A document begins each row and after blank lines."""
    newline = rows == ord("\n")
    begins = torch.zeros_like(newline)
    begins[:, 0] = True
    begins[:, 2:] = newline[:, :-2] & newline[:, 1:-1] & ~newline[:, 2:]
    return F.pad(begins.flatten().nonzero()[:, 0], (0, 1), value=rows.numel()).int()


def _weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * shape[-1] ** -0.5)


def _split_heads(qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
    return torch.unflatten(qkv, 1, (3 * heads, -1)).chunk(3, 1)


class GatedDelta(nn.Module):
    def __init__(self, config: Config, kernels: Kernels) -> None:
        super().__init__()
        self.kernels, self.heads = kernels, config.heads
        self.qkv = _weight(3 * config.dim, config.dim)
        self.conv = _weight(3 * config.dim, _CONV_WIDTH)
        self.gates = _weight(2 * config.heads, config.dim)
        # At first the heads remember for about 10 to 1,000 tokens.
        self.log_rate = nn.Parameter(torch.linspace(-2, -7, config.heads))
        self.norm = RMSNorm(config.dim // config.heads)
        self.out = _weight(config.dim, config.dim)

    def forward(self, x: Tensor, cu_seqlens: Tensor) -> Tensor:
        qkv = self.kernels.conv(F.linear(x, self.qkv), self.conv, cu_seqlens)
        forget, beta = F.linear(x, self.gates).sigmoid().chunk(2, 1)
        g = -self.log_rate.exp() * forget
        out, _ = self.kernels.delta(*_split_heads(qkv, self.heads), g, beta, cu_seqlens=cu_seqlens)
        return F.linear(self.norm(out).flatten(1), self.out)


class Attention(nn.Module):
    """It has no position encoding: the convolution and the recurrence before it tell the order."""

    def __init__(self, config: Config, kernels: Kernels, window: int | None) -> None:
        super().__init__()
        self.kernels, self.heads, self.window = kernels, config.heads, window
        self.qkv = _weight(3 * config.dim, config.dim)
        self.out = _weight(config.dim, config.dim)

    def forward(self, x: Tensor, cu_seqlens: Tensor) -> Tensor:
        q, k, v = _split_heads(F.linear(x, self.qkv), self.heads)
        out = self.kernels.attention(q, k, v, cu_seqlens, cu_seqlens, self.window)
        return F.linear(out.flatten(1), self.out)


class Experts(nn.Module):
    def __init__(self, config: Config, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.router = _weight(config.experts, config.dim)
        self.up = _weight(config.experts, 2 * config.dim, config.dim)
        self.down = _weight(config.experts, config.dim, config.dim)

    def forward(self, x: Tensor) -> Tensor:
        ids, weights = self.kernels.route(F.linear(x, self.router), TOP_K)
        return self.kernels.experts(x, ids, weights, self.up, self.down)


class Block(nn.Module):
    def __init__(self, config: Config, kernels: Kernels, index: int) -> None:
        super().__init__()
        window = config.window if index % 3 == 1 else None
        self.mixer_norm = RMSNorm(config.dim)
        self.mixer = (
            Attention(config, kernels, window) if index % 3 else GatedDelta(config, kernels)
        )
        self.experts_norm = RMSNorm(config.dim)
        self.experts = Experts(config, kernels)

    def forward(self, x: Tensor, cu_seqlens: Tensor) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x), cu_seqlens)
        out: Tensor = x + self.experts(self.experts_norm(x))
        return out


class Hybrid(nn.Module):
    """Maps bytes [rows, length] to logits [rows * length, 256], or to the targets' summed loss."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.kernels = Kernels()
        self.embedding = nn.Embedding(VOCABULARY, config.dim)
        self.blocks = nn.ModuleList(Block(config, self.kernels, i) for i in range(config.layers))
        self.norm = RMSNorm(config.dim)
        self.output = _weight(VOCABULARY, config.dim)

    def forward(self, rows: Tensor, targets: Tensor | None = None) -> Tensor:
        x, cu_seqlens = self.embedding(rows.flatten()), document_bounds(rows)
        for block in self.blocks:
            x = block(x, cu_seqlens)
        x = self.norm(x)
        if targets is None:
            return F.linear(x, self.output)
        return dr.ops.linear_cross_entropy(x, self.output, targets.flatten(), reduction="sum")

    def next_logits(self, tokens: Tensor) -> Tensor:
        """The logits of the byte that follows `tokens`."""
        logits: Tensor = self(tokens[None])
        return logits[-1]
