"""Runs a rule's programs on ranks that are threads, and compares with the oracle."""
