"""The parts of finetune_llama.py."""
