"""Trains a tiny Qwen3-Next of transformers with its sequence split, beside one process.

    torchrun --nproc-per-node 2 examples/train_qwen3_next.py

The sharding is in hf_qwen/sequence.py. The model's own code is as transformers ships it.
"""

import argparse
import copy
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from transformers import Qwen3NextConfig, Qwen3NextForCausalLM

from common import job
from hf_qwen.sequence import parallelize

_VOCABULARY = 32
_TOLERANCE = 1e-3


def tiny_model() -> Any:
    sizes = dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 16)
    sizes |= dict.fromkeys(["hidden_size", "intermediate_size"], 32)
    sizes |= dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16)
    config: Any = Qwen3NextConfig
    torch.manual_seed(0)
    return Qwen3NextForCausalLM(
        config(
            vocab_size=_VOCABULARY,
            layer_types=["linear_attention", "full_attention"],
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            linear_num_key_heads=1,
            linear_num_value_heads=2,
            num_experts=4,
            num_experts_per_tok=2,
            **sizes,
        )
    )


def _train(model: Any, batches: torch.Tensor, positions: torch.Tensor) -> list[float]:
    """Each step's term of the mean loss, for these positions of the sequence."""
    optimizer, terms = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for batch in batches:
        logits = model(batch[:, positions], position_ids=positions.expand(len(batch), -1)).logits
        total = F.cross_entropy(logits.transpose(1, 2), batch[:, positions + 1], reduction="sum")
        loss = total / batch[:, 1:].numel()
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        terms.append(loss.item())
    return terms


def main(device: torch.device, steps: int, length: int) -> None:
    ranks = dist.get_world_size()
    if steps < 1 or length < 2 * ranks:
        raise job.UsageError(f"--steps must be at least 1, and --seq-len at least {2 * ranks}")
    model = tiny_model().to(device)
    # Each row counts on by a stride of its own, which the model can learn from earlier tokens.
    first, stride = torch.randint(_VOCABULARY, (steps, 4, 1)), torch.randint(1, 4, (steps, 4, 1))
    batches = ((first + stride * torch.arange(length + 1)) % _VOCABULARY).to(device)
    positions = torch.arange(length, device=device)
    expected = _train(copy.deepcopy(model), batches, positions)

    parallelize(model, init_device_mesh(device.type, (ranks,)))
    terms = _train(model, batches, positions.tensor_split(ranks)[dist.get_rank()])
    losses = list(map(sum, zip(*job.gather(terms), strict=True)))
    for step, (loss, due) in enumerate(zip(losses, expected, strict=True), 1):
        if dist.get_rank() == 0:
            print(f"step {step:3}  loss {loss:.5f}  one process {due:.5f}")
        if not abs(loss - due) <= _TOLERANCE * due:
            raise job.UsageError(f"the loss of step {step} differs from that of one process")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seq-len", type=int, default=129)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    options = parser.parse_args()
    job.run(lambda device: main(device, options.steps, options.seq_len), options.device)
