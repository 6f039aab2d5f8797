"""What one process gives for a sample, and whether another result is the same."""
