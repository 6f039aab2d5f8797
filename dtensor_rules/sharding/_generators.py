"""The global generators of Python and numpy, from which kernels often draw their own seed."""

import random
import sys

from dtensor_rules._compat.tracing import never_compiled


class SeededGenerators:
    """Seeds them until it is dropped. The interpreter holds the only reference."""

    @never_compiled
    def __init__(self, seed: int) -> None:
        self._saved = [(random.setstate, random.getstate())]
        random.seed(seed)
        # torch has imported numpy if it is installed.
        if numpy := sys.modules.get("numpy"):
            self._saved.append((numpy.random.set_state, numpy.random.get_state()))
            numpy.random.seed(random.getrandbits(32))

    @never_compiled
    def __del__(self) -> None:
        for restore, state in self._saved:
            restore(state)
