"""The command `survey`."""

import argparse
import contextlib
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from torch.optim.optimizer import register_optimizer_step_post_hook

from dtensor_rules._errors import LoadError, RuleError, ShardingError
from dtensor_rules.checking.survey._source import existing_rules
from dtensor_rules.checking.survey._survey import survey
from dtensor_rules.cli import _loading

_EPILOG = (
    "example: dtensor-rules survey train.py --batch-size 4 --write my_rules.py. Words that are no "
    "options of this command go to the script, and so do all words after --. The exit status is 1 "
    "if a kernel lacks a rule that --write does not give it, or has a wrong one."
)


class _Enough(BaseException):
    """Ends the script, past its own handlers of errors."""


@contextlib.contextmanager
def _stopping_after(steps: int | None) -> Iterator[None]:
    taken = 0

    def count(*_: object) -> None:
        nonlocal taken
        if (taken := taken + 1) == steps:
            raise _Enough

    with register_optimizer_step_post_hook(count), contextlib.suppress(_Enough):
        yield


@contextlib.contextmanager
def _as_main(script: Path, words: list[str]) -> Iterator[types.ModuleType]:
    """What `python script.py` sets up. It lasts while the kernels are examined."""
    main = types.ModuleType("__main__")
    main.__file__ = str(script)
    own = sys.modules["__main__"]
    sys.modules["__main__"] = main
    sys.path.insert(0, str(script.parent))
    try:
        with mock.patch.object(sys, "argv", [str(script), *words]):
            yield main
    finally:
        sys.modules["__main__"] = own


def _run_script(script: Path, main: types.ModuleType) -> None:
    try:
        exec(compile(script.read_bytes(), str(script), "exec", dont_inherit=True), vars(main))
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise ShardingError(f"survey: {script.name} has exited with {ending.code!r}.") from None
    except Exception as error:
        traceback.print_exception(type(error), error, error.__traceback__.tb_next)  # type: ignore[union-attr]
        raise ShardingError(
            f"survey: {script.name} has raised {type(error).__name__}: {error}\n"
            "The script must run in one process, as `python` alone would start it."
        ) from None


def _run(options: argparse.Namespace) -> tuple[int, object]:
    script = Path(options.script).resolve()
    if not script.is_file():
        raise LoadError(f"there is no file {options.script}. Give the path of a Python script.")
    if options.stop_after is not None and options.stop_after < 1:
        raise ShardingError(f"survey: --stop-after is {options.stop_after}. Give 1 or more steps.")
    target = options.write and Path(options.write).resolve()  # the script may change folders
    if target and not (target.suffix == ".py" and target.stem.isidentifier()):
        raise ShardingError(
            f"survey: Python cannot import {target.name}. Name it like my_rules.py."
        )
    if target:
        existing_rules(target)
    with _as_main(script, options.passed_on) as main:
        try:
            _loading.load(options)
            early = False
        except RuleError:  # they may be rules for what the script defines
            early = True
        with survey() as found:
            with _stopping_after(options.stop_after):
                _run_script(script, main)
            if early:
                _loading.load(options)
    if target:
        found.write(target)
    ok = not any(it.needs_attention or (it.is_new and not target) for it in found.kernels)
    if options.json:
        return int(not ok), found.as_dict() | {"ok": ok, "written": target and str(target)}
    count = f"{len(found.new)} new rule{'s' * (len(found.new) != 1)}"
    ending = f"\nWrote {count} to {options.write}." if target else ""
    ending = "\nAdd --write my_rules.py to keep the rules." if found.new and not target else ending
    return int(not ok), f"{found}{ending}"


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "survey",
        help="run a script, and find rules for all its kernels",
        epilog=_EPILOG,
        usage="%(prog)s script [its arguments] [options]",
        allow_abbrev=False,
    )
    parser.add_argument("script", help="runs the model in one process, forward and backward")
    parser.add_argument("--write", metavar="FILE.py", help="write the new rules to this file")
    parser.add_argument(
        "--stop-after",
        type=int,
        metavar="STEPS",
        help="end the script after so many optimizer steps",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    _loading.add_arguments(parser)
    parser.set_defaults(run=_run, passed_on=[])
