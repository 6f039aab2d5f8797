"""A byte-level Llama, written for one device. parallelize.py shards it without changing it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dtensor_rules as dr

VOCABULARY = 256
_EPS = 1e-6


@dataclass(frozen=True)
class Config:
    dim: int
    layers: int
    heads: int
    seq_len: int


@dataclass(frozen=True)
class Ops:
    """The ops in which the fused and the stock model differ."""

    add: Callable[[Tensor, Tensor], Tensor]
    softmax: Callable[[Tensor, int], Tensor]
    swiglu: Callable[[Tensor, Tensor], Tensor]
    norm: Callable[..., nn.Module]


FUSED = Ops(dr.ops.add, dr.ops.softmax, dr.ops.swiglu, dr.nn.RMSNorm)
STOCK = Ops(torch.add, torch.softmax, lambda gate, up: F.silu(gate) * up, nn.RMSNorm)


class Attention(nn.Module):
    cos: Tensor
    sin: Tensor
    mask: Tensor

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.head_dim = config.dim // config.heads
        self.wq, self.wk, self.wv, self.wo = (
            nn.Linear(config.dim, config.dim, bias=False) for _ in range(4)
        )
        frequencies = 10_000.0 ** (-torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.outer(torch.arange(config.seq_len), frequencies)
        mask = torch.full((config.seq_len, config.seq_len), -torch.inf).triu(1)
        for name, table in {"cos": angles.cos(), "sin": angles.sin(), "mask": mask}.items():
            self.register_buffer(name, table, persistent=False)

    def split_heads(self, x: Tensor) -> Tensor:
        # Heads lead, so they stay sharded when matmul folds them together with the batch.
        return torch.unflatten(x, -1, (-1, self.head_dim)).permute(2, 0, 1, 3)

    def rotate(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * self.cos - b * self.sin, a * self.sin + b * self.cos], dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        q = self.rotate(self.split_heads(self.wq(x))) * self.head_dim**-0.5
        k = self.rotate(self.split_heads(self.wk(x)))
        v = self.split_heads(self.wv(x))
        weights = self.ops.softmax(self.ops.add(q @ k.transpose(-2, -1), self.mask), -1)
        out: Tensor = self.wo((weights @ v).permute(1, 2, 0, 3).flatten(2))
        return out


class FeedForward(nn.Module):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.gate = nn.Linear(config.dim, 3 * config.dim, bias=False)
        self.up = nn.Linear(config.dim, 3 * config.dim, bias=False)
        self.down = nn.Linear(3 * config.dim, config.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(self.ops.swiglu(self.gate(x), self.up(x)))
        return out


class Block(nn.Module):
    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.attention_norm = ops.norm(config.dim, eps=_EPS)
        self.attention = Attention(config, ops)
        self.feed_forward_norm = ops.norm(config.dim, eps=_EPS)
        self.feed_forward = FeedForward(config, ops)

    def forward(self, x: Tensor) -> Tensor:
        x = self.ops.add(x, self.attention(self.attention_norm(x)))
        return self.ops.add(x, self.feed_forward(self.feed_forward_norm(x)))


class Llama(nn.Module):
    """Maps bytes [batch, seq_len] to logits for the next byte, or with targets to their loss."""

    def __init__(self, config: Config, ops: Ops) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(VOCABULARY, config.dim)
        self.blocks = nn.ModuleList(Block(config, ops) for _ in range(config.layers))
        self.norm = ops.norm(config.dim, eps=_EPS)
        self.output = nn.Linear(config.dim, VOCABULARY, bias=False)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.output(self.norm(x))
        if targets is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")

    @torch.no_grad()
    def generate(self, prompt: bytes, count: int, temperature: float = 0.7) -> bytes:
        text = bytearray(prompt)
        for _ in range(count):
            window = text[-self.config.seq_len :]
            # Attention is causal, so the padding does not reach the last real position.
            tokens = torch.tensor([list(window.ljust(self.config.seq_len))])
            logits = self(tokens.to(self.output.weight.device))[0, len(window) - 1]
            text.append(int(torch.multinomial(torch.softmax(logits / temperature, -1), 1)))
        return bytes(text)
