"""What the training examples share: processes, text, the optimizer step and its display."""
