"""Runs a check in a child process, so that no kernel can take the caller down."""
