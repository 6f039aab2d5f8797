"""Records the kernels that a run meets, finds a rule for each, and writes them to a file."""
