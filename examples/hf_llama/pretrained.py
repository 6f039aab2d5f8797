"""Loads, samples and saves a Hugging Face Llama."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from common.job import UsageError

try:
    import transformers

    from dtensor_rules.contrib.transformers import fuse
except ImportError as error:
    raise SystemExit(f"error: {error}. Run `pip install 'transformers>=5'`.") from None


@contextmanager
def _reading(name: str) -> Iterator[None]:
    transformers.logging.disable_progress_bar()  # each rank would draw its own
    try:
        yield
    except Exception as error:  # the hub, JSON and safetensors each have their own
        raise UsageError(f"--model {name} cannot be loaded: {error}") from None


def describe(name: str) -> tuple[Any, Any]:
    """The config and the tokenizer, which settle the flags before any weight is fetched."""
    with _reading(name):
        config = transformers.AutoConfig.from_pretrained(name)
    if config.model_type != "llama":
        raise UsageError(f"--model {name} is a {config.model_type} model, and must be a Llama")
    with _reading(name):
        return config, transformers.AutoTokenizer.from_pretrained(name)


def load(name: str, *, fused: bool) -> Any:
    with _reading(name):
        # In bfloat16, most of AdamW's small updates would round to nothing.
        model = transformers.LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)
    return fuse(model) if fused else model


def sample(model: Any, tokenizer: Any, prompt: str, count: int) -> str:
    inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False).to(model.device)
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=True, temperature=0.7)
    return str(tokenizer.decode(tokens[0], skip_special_tokens=True))


def claim(folder: Path) -> None:
    """Fails before the training if rank 0 could not save there, or would overwrite something."""
    if dist.get_rank() != 0:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise UsageError(f"--output {folder} is not empty; name a new folder")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"--output {folder} is no usable folder: {error}") from None


def save(model: Any, tokenizer: Any, folder: Path) -> None:
    try:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    except OSError as error:
        raise UsageError(f"cannot save {folder}: {error}") from None
