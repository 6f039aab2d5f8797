"""What Triton's interpreter lacks to run real libraries' kernels on CPU tensors."""

import os

# Triton reads this as it is imported, so only the command that starts pytest can set it.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
BACKEND = "gloo" if INTERPRETED else "cuda"


def add_libdevice():
    """Must run before a library imports these by name."""
    import triton.language as tl
    from triton.language.extra import libdevice

    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    libdevice.tanh = lambda x: 2 * tl.sigmoid(2 * x) - 1


def pass_floats_as_scalars():
    """Compiled kernels get them so, and may call their methods."""
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._implicit_cvt

    def converted(value):
        if not isinstance(value, float):
            return convert(value)
        handle = interpreter.TensorHandle(np.array([value], np.float32), tl.float32)
        return tl.tensor(handle, tl.float32)

    interpreter._implicit_cvt = converted


def let_loop_indices_be_cast():
    """A compiled kernel's loop index is a scalar, and the interpreter's a Python int."""
    import triton.language as tl
    from triton.runtime import interpreter

    class Index(int):
        def to(self, dtype):
            return tl.full((), int(self), dtype)

    rewrite = interpreter.InterpretedFunction.rewrite

    def rewritten(self):
        function = rewrite(self)
        function.__globals__["range"] = lambda *bounds: [Index(i) for i in range(*bounds)]
        return function

    interpreter.InterpretedFunction.rewrite = rewritten


def skip_autotuning():
    """Timing a config needs a GPU."""
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda self, kwargs: prune(self, kwargs)[:1]


def install():
    add_libdevice()
    pass_floats_as_scalars()
    let_loop_indices_be_cast()
    skip_autotuning()
