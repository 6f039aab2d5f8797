"""Fine-tunes a pretrained Hugging Face Llama on the fused ops, with tensor parallelism or FSDP2.

torchrun --nproc-per-node 3 examples/finetune_llama.py          # TP: the model has 3 key heads
torchrun --nproc-per-node 2 examples/finetune_llama.py --tp 1   # FSDP2
"""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from common import job
from common.data import Batches, shared_text
from common.loop import banner, steps, tp_layout
from common.options import add_tp_flags, new_mesh, new_parser, settle_steps
from common.progress import printable, say
from common.trainer import Metrics, Trainer
from hf_llama import pretrained
from hf_llama.parallelize import parallelize


def parse(arguments: Sequence[str] | None = None) -> Namespace:
    parser = new_parser(
        __doc__, steps=30, batch_size=4, seq_len=128, lr=1e-4, print_every=5, sample_tokens=60
    )
    add_tp_flags(parser)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="NAME",
        help="a Llama on the Hugging Face hub, or its folder (default: %(default)s)")  # fmt: skip
    add("--output", type=Path, metavar="DIR", help="new folder for the tuned model")
    return settle_steps(parser.parse_args(arguments))


def finetune(options: Namespace, device: torch.device) -> list[Metrics]:
    """Runs the job on an existing process group, and returns each step's metrics."""
    text = shared_text(options.data, options.encoding).decode()
    if options.output:
        job.on_every_rank(lambda: pretrained.claim(options.output))
    config, tokenizer = job.on_every_rank(lambda: pretrained.describe(options.model))
    mesh = new_mesh(options, config.num_key_value_heads, device)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    batches = Batches(tokens, options.batch_size, options.seq_len, options.seed)

    torch.manual_seed(options.seed)
    model = job.on_every_rank(lambda: pretrained.load(options.model, fused=not options.stock))
    parallelize(model.to(device).train(), mesh, gather_logits=options.stock)

    def summed_loss(inputs: Tensor, targets: Tensor) -> Tensor:
        labels = targets.contiguous()
        loss: Tensor = model(
            inputs, labels=labels, shift_labels=labels, num_items_in_batch=1, use_cache=False
        ).loss
        return loss

    trainer = Trainer(model, summed_loss, options.lr, mesh["dp"])
    say(f"{options.model}: {banner(trainer, batches, tp_layout(options, trainer))}")
    history = [step.metrics for step in steps(options, trainer, batches)]
    trainer.optimizer.state.clear()

    weights = {name: job.whole(tensor).cpu() for name, tensor in model.state_dict().items()}

    def save_and_sample() -> None:
        tuned = pretrained.load(options.model, fused=not options.stock)
        tuned.load_state_dict(weights)
        if options.output:
            pretrained.save(tuned, tokenizer, options.output)
            say(f"saved in {options.output}")
        prompt = options.prompt or tokenizer.decode(tokens[:8])
        sample = pretrained.sample(tuned.to(device), tokenizer, prompt, options.sample_tokens)
        say(f"sample:\n{printable(sample.encode())}")

    job.on_every_rank(lambda: save_and_sample() if dist.get_rank() == 0 else None)
    return history


if __name__ == "__main__":
    options = parse()
    job.run(lambda device: finetune(options, device), options.device)
