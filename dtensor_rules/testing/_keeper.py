"""Runs a command, and kills everything it started once it ends or standard input closes.

torchrun puts each rank in a session of its own, and a killed pytest runs no clean-up, so this
takes a process that outlives both. It runs as a script and needs only the standard library.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def main(command: list[str]) -> None:
    # Orphaned descendants become children of this process, wherever they have moved.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    owner = os.getppid()
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        while child.poll() is None and os.getppid() == owner:
            if select.select([sys.stdin], [], [], 0.1)[0]:
                break
    finally:
        while children := _children():
            for pid in children:
                os.kill(pid, signal.SIGKILL)
            for pid in children:
                os.waitpid(pid, 0)


if __name__ == "__main__":
    main(sys.argv[1:])
