"""What the training examples share: processes, text, the loop, its check and checkpoints."""
