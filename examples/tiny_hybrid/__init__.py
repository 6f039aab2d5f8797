"""The parts of train_hybrid.py."""
