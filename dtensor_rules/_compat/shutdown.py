"""Ends gloo's threads before Python ends.

A gloo thread drops a collective's tensors after the caller has gone on, and takes the GIL for it.
Python kills a thread that asks for the GIL during finalization, and inside a C++ destructor that
aborts the process. `destroy_process_group` stops no thread: only the group's destructor does, and
meshes in DTensor's caches and ours, FSDP, and default arguments in `torch.distributed.nn` all keep
the group alive.

The groups are released at exit and not when they are destroyed. Until then a cached mesh may stand
in for an equal new one, and be asked for its group's name.
"""

import atexit
import os
import weakref

from torch.distributed import ProcessGroup

from dtensor_rules import _C

_PATIENCE_SECONDS = 10.0
_destroyed: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


def _release() -> None:
    _C.release_gloo_groups(list(_destroyed), _PATIENCE_SECONDS)


def install() -> None:
    original = ProcessGroup.shutdown

    def shutdown(self: ProcessGroup) -> None:
        original(self)
        _destroyed.add(self)

    setattr(ProcessGroup, shutdown.__name__, shutdown)
    os.register_at_fork(after_in_child=_destroyed.clear)  # a fork has none of the threads
    atexit.register(_release)
