"""Runs the example's `finetune` on a small checkpoint that the tests make."""

import pytest
import torch
import torch.distributed as dist

from common.job import UsageError

pytestmark = pytest.mark.distributed(world_size=2)


@pytest.fixture
def finetune(device, shared_tmp_path, monkeypatch):
    # Imported here, so that only the ranks that run these tests pay for transformers.
    import tokenizers
    import transformers

    import finetune_llama

    monkeypatch.chdir(shared_tmp_path)
    if dist.get_rank() == 0:
        words = {word: index for index, word in enumerate("abcdefg")}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "g"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("base")
        config = transformers.LlamaConfig(
            vocab_size=7,
            hidden_size=16,
            intermediate_size=24,
            num_hidden_layers=1,
            num_attention_heads=2,
            tie_word_embeddings=True,
        )
        transformers.LlamaForCausalLM(config).save_pretrained("base")
        transformers.GPT2Config().save_pretrained("gpt2")
        (shared_tmp_path / "text").write_text("a b c d e f " * 20)
    dist.barrier()

    def run(flags):
        common = "--model base --data text --seq-len 9 --steps 4 --lr 0.1 --sample-tokens 2"
        options = finetune_llama.parse(f"{common} {flags}".split())
        return torch.tensor(finetune_llama.finetune(options, device))

    return run


def test_fused_follows_stock_under_tp_and_fsdp(finetune):
    stock = finetune("--tp 1 --stock")
    assert stock[-1, 0] < stock[0, 0]
    for flags in ("--tp 1", "--tp 2", "--tp 2 --stock"):
        torch.testing.assert_close(finetune(flags), stock, rtol=1e-4, atol=0)


def test_the_saved_model_is_the_tuned_one(finetune):
    first = finetune("--output tuned")
    assert finetune("--model tuned")[0, 0] < first[0, 0] - 0.1
    with pytest.raises(UsageError, match="--output tuned is not empty"):
        finetune("--output tuned")


def test_unusable_models_are_named(finetune):
    with pytest.raises(UsageError, match="is a gpt2 model, and must be a Llama"):
        finetune("--model gpt2")
    with pytest.raises(UsageError, match=r"--model \./text cannot be loaded"):
        finetune("--model ./text")
