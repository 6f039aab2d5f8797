"""A byte-level Llama, written for one device. parallelize.py shards it without changing it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tiny_llama.ops import Ops

VOCABULARY = 256
_EPS = 1e-6


@dataclass(frozen=True)
class Config:
    dim: int
    layers: int
    heads: int
    seq_len: int


class Norm(nn.Module):
    """Adds a layer's output to the residual stream, and returns that sum normed and as it is."""

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.weight = nn.Parameter(torch.ones(config.dim))

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        if residual is None:
            return self.ops.rms_norm(x, self.weight, _EPS), x
        return self.ops.add_rms_norm(x, residual, self.weight, _EPS)


def attention(
    ops: Ops,
    x: Tensor,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    wo: Tensor,
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
) -> Tensor:
    def heads(weight: Tensor) -> Tensor:
        # Heads lead, so a DTensor keeps them sharded when matmul folds them with the batch.
        return torch.unflatten(F.linear(x, weight), -1, (-1, 2 * cos.shape[-1])).permute(2, 0, 1, 3)

    q, k = ops.rope(heads(wq), cos, sin), ops.rope(heads(wk), cos, sin)
    weights = ops.softmax(ops.add(q @ k.transpose(-2, -1), mask), -1)
    return F.linear((weights @ heads(wv)).permute(1, 2, 0, 3).flatten(2), wo)


def feed_forward(ops: Ops, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(ops.swiglu(F.linear(x, gate), F.linear(x, up)), down)


class Attention(nn.Module):
    cos: Tensor
    sin: Tensor
    mask: Tensor

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__()
        self.function: Callable[..., Tensor] = partial(attention, ops)
        self.head_dim = config.dim // config.heads
        self.wq, self.wk, self.wv, self.wo = (
            nn.Linear(config.dim, config.dim, bias=False) for _ in range(4)
        )
        frequencies = 10_000.0 ** (-torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.outer(torch.arange(config.seq_len), frequencies)
        mask = torch.full((config.seq_len, config.seq_len), -torch.inf).triu(1)
        # Queries and keys each take half of the scores' scale from the tables.
        scale = self.head_dim**-0.25
        tables = {"cos": angles.cos() * scale, "sin": angles.sin() * scale, "mask": mask}
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        weights = self.wq.weight, self.wk.weight, self.wv.weight, self.wo.weight
        return self.function(x, *weights, self.cos, self.sin, self.mask)


class FeedForward(nn.Module):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__()
        self.function: Callable[..., Tensor] = partial(feed_forward, ops)
        self.gate = nn.Linear(config.dim, 3 * config.dim, bias=False)
        self.up = nn.Linear(config.dim, 3 * config.dim, bias=False)
        self.down = nn.Linear(3 * config.dim, config.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, self.gate.weight, self.up.weight, self.down.weight)


class Block(nn.Module):
    """Leaves its last addition to the norm that follows, which fuses the two."""

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__()
        self.attention_norm = Norm(config, ops)
        self.attention = Attention(config, ops)
        self.feed_forward_norm = Norm(config, ops)
        self.feed_forward = FeedForward(config, ops)

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        x, residual = self.attention_norm(x, residual)
        x, residual = self.feed_forward_norm(self.attention(x), residual)
        return self.feed_forward(x), residual


class Head(nn.Linear):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__(config.dim, VOCABULARY, bias=False)
        self.ops = ops

    def forward(self, input: Tensor, targets: Tensor | None = None) -> Tensor:
        if targets is None:
            return super().forward(input)
        return self.ops.linear_cross_entropy(input, self.weight, targets, reduction="sum")


class Llama(nn.Module):
    """Maps bytes [batch, seq_len] to logits for the next byte, or to the targets' summed loss."""

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(VOCABULARY, config.dim)
        self.blocks = nn.ModuleList(Block(config, ops) for _ in range(config.layers))
        self.norm = Norm(config, ops)
        self.output = Head(config, ops)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        x, residual = self.embedding(tokens), None
        for block in self.blocks:
            x, residual = block(x, residual)
        out: Tensor = self.output(self.norm(x, residual)[0], targets)
        return out

    def next_logits(self, tokens: Tensor) -> Tensor:
        """The logits of the byte that follows `tokens`, of which there are at most seq_len."""
        # Attention is causal, so the padding does not reach the last real position.
        logits: Tensor = self(F.pad(tokens, (0, self.config.seq_len - len(tokens)))[None])
        return logits[0, len(tokens) - 1]
