"""The `dtensor-rules` command."""

import argparse
import contextlib
import ctypes
import json
import os
import sys
from collections.abc import Iterator, Sequence

from dtensor_rules._errors import LoadError, RuleError, ShardingError
from dtensor_rules.cli import _check, _doctor, _explain, _survey

# Each has add_commands(subparsers), whose parsers set `run`. That takes the options, and returns
# the exit status and what to print, which under --json is a value that JSON can state.
_COMMAND_MODULES = [_survey, _check, _doctor, _explain]


@contextlib.contextmanager
def _stdout_kept_clear() -> Iterator[None]:
    """What the user's modules and kernels print, from Python or from C, goes to stderr."""

    def flush() -> None:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)

    flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        flush()
        os.dup2(saved, 1)
        os.close(saved)


def _parse(command: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """A command with the default `passed_on` gets there all the words that are not its own."""
    if command.get_default("passed_on") is None:
        return command.parse_intermixed_args(words)  # options may stand among NAME=VALUE words
    end = words.index("--") if "--" in words else len(words)
    options, others = command.parse_known_args(words[:end])
    options.passed_on = [*others, *words[end + 1 :]]
    return options


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 1 if a check finds a fault, and with 2 if the input is bad."""
    parser = argparse.ArgumentParser(
        prog="dtensor-rules", description="Check and explain DTensor sharding rules for custom ops."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in _COMMAND_MODULES:
        module.add_commands(commands)
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0] in commands.choices:
        options = _parse(commands.choices[words[0]], words[1:])
    else:
        options = parser.parse_args(words)
    status: int
    try:
        with _stdout_kept_clear() if options.json else contextlib.nullcontext():
            status, report = options.run(options)
    except (RuleError, ShardingError, LoadError) as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        status, report = 2, {"ok": False, "message": str(error)} if options.json else None
    if report is not None:
        print(json.dumps(report, indent=2) if options.json else report)
    return status
