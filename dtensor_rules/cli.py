"""The `dtensor-rules` command."""

import argparse
import sys
from collections.abc import Sequence

from dtensor_rules._errors import LoadError, RuleError, ShardingError
from dtensor_rules.checking import _command as _checking
from dtensor_rules.doctor import _command as _doctor
from dtensor_rules.sharding import _command as _sharding

# Each has add_commands(subparsers), whose parsers set `run`: options -> exit status.
_COMMAND_MODULES = [
    _checking,
    _doctor,
    _sharding,
]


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
        # Options may then stand among the NAME=VALUE words.
        options = commands.choices[words[0]].parse_intermixed_args(words[1:])
    else:
        options = parser.parse_args(words)
    try:
        status: int = options.run(options)
    except (RuleError, ShardingError, LoadError) as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 2
    return status
