"""Benchmarks: `python -m benchmarks --help`. A suite is a module with `run(settings)`."""
