"""Builds the extension. Nothing here is installed, and nothing here imports torch."""


class BuildError(Exception):
    """The build cannot go on; the message says what to change."""
