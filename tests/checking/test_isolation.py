"""No kernel takes the caller of `verify` or `infer` down."""

import ctypes
import io
import os
import subprocess
import sys
import threading
import time

import pytest
import torch

import dtensor_rules as dr
from dtensor_rules.checking.child import _children, _experiments, _supervisor
from tests.checking.ops import integers, op, randn
from tests.checking.test_verify import rejects


def _segfault():
    ctypes.string_at(0)


def _trusting(crash):
    """Like a raw kernel, it takes for granted that its arguments fit each other."""

    def scale(x, w):
        if x.shape[1] != len(w):
            crash()
        return x.exp() * w.exp()

    return scale


ARGS = randn(2, 4), randn(4)


@pytest.mark.parametrize(
    ("crash", "death"),
    [
        (_segfault, "was killed by SIGSEGV"),
        (os.abort, "was killed by SIGABRT"),
        (lambda: os._exit(0), "ended the process with status 0"),
    ],
)
def test_a_crash_under_a_wrong_rule_is_a_violation(crash, death):
    message = f"fails when n is split[\\s\\S]*{death}[\\s\\S]*passes on the sample: x.m n., w.n."
    rejects(_trusting(crash), ARGS, "x[_ n], w[_] -> [_ n]", message)


def test_a_crash_on_the_sample_is_bad_input():
    lock = threading.Lock()  # which no other process can get
    with pytest.raises(dr.ShardingError, match=r"on the sample itself.*killed by SIGSEGV"):
        dr.infer(lambda x: lock and _segfault(), ARGS[:1])


def test_infer_outlives_a_corrupted_heap():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    spoiled = []

    def overflow():
        spoiled.append(libc.malloc(2048))
        ctypes.memset(spoiled[-1] - 8, 0xFF, 8)

    def scale(x, w):
        """The allocator notices in the next call, which is innocent."""
        if spoiled:
            libc.free(ctypes.c_void_p(spoiled.pop()))
        # Two parts are one experiment, and the last one must leave the damage behind.
        if x.shape[1] != len(w) and next(calls) % 2:
            overflow()
        return x.exp() * (w.exp() if x.shape[1] == len(w) else 1)

    calls = iter(range(10_000))
    assert dr.infer(scale, (randn(4, 4), randn(4))) == dr.Rule("x[m n], w[n] -> [m n]")


def test_a_stray_write_into_the_sample_spoils_no_verdict():
    x, w = randn(4, 4), randn(4)

    def overrun():
        ctypes.memset(x.data_ptr(), 0x40, 64)
        raise ValueError("too late")

    def scale(x, w):
        return x.exp() * w.exp() if x.shape[-1:] == w.shape else overrun()

    assert dr.infer(scale, (x, w), quiet=True) == dr.Rule("x[... n], w[n] -> [... n]")
    assert torch.equal(x, randn(4, 4))


def test_infer_outlives_a_call_that_never_returns(monkeypatch, capsys):
    def head(x, count):
        while count > len(x):
            time.sleep(1)
        return x[:count].exp()

    monkeypatch.setattr(_supervisor, "GUESS_TIME_LIMIT", 1)
    assert dr.infer(head, (randn(3), 2)) == dr.Rule("x[_] -> [_]")
    assert "trial calls crashed or hung" in capsys.readouterr().out


def test_no_index_out_of_range_is_used_in_the_caller():
    caller = os.getpid()

    def lookup(table, ids):
        assert os.getpid() != caller
        if ids.max() >= len(table):
            os.abort()
        return table[ids]

    rule = dr.infer(lookup, (randn(4, 2), torch.tensor([3, 0, 1])), quiet=True)
    assert rule == dr.Rule("table[_ m], ids[...] -> [... m]; linear table")


def test_a_device_that_a_call_has_broken_gets_a_new_process(monkeypatch):
    broken = []

    def synchronize(device):
        if broken:
            raise RuntimeError("device-side assert triggered")

    def check():
        with pytest.raises(_experiments.Crashed, match=r"device unusable \(device-side assert"):
            _experiments.experiment("bad", lambda: broken.append(True))
        return _experiments.experiment("good", lambda: len(broken))

    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    assert _children.in_fork(check, torch.device("meta")) == 0


def _not_in_a_fork(function):
    """Like a kernel for a GPU, it works in the caller and in a new interpreter."""
    caller, module = os.getpid(), __name__

    def kernel(x, w):
        if os.getpid() != caller and module in sys.modules:
            raise RuntimeError("cannot initialise the device in a forked process")
        return function(x, w)

    return kernel


def test_a_closure_that_no_fork_can_run_goes_to_a_new_interpreter():
    multiply = torch.ops.aten.mul
    kernel = _not_in_a_fork(lambda x, w: multiply(x, w).exp())
    assert dr.infer(kernel, ARGS, quiet=True) == dr.Rule("x[...], w[...] -> [...]")


def test_an_op_and_its_rule_go_to_a_new_interpreter(tmp_path, monkeypatch):
    (tmp_path / "sent_ops.py").write_text(
        "import os, torch\nLOADED_BY = os.getpid()\n"
        "@torch.library.custom_op('sent::total', mutates_args=())\n"
        "def total(x: torch.Tensor) -> torch.Tensor:\n"
        "    assert os.getpid() == LOADED_BY\n    return x.sum(0)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    __import__("sent_ops")
    dr.register("sent::total", "x[m] -> [m]")
    # Only a child searches for a new rule.
    rejects("sent::total", (randn(4),), None, r"passes on the sample: x.m. -> sum")


def test_without_a_child_only_calls_that_the_rule_vouches_for_are_made(capsys):
    lock, caller = threading.Lock(), os.getpid()  # no other process can get a lock
    table, ids = randn(5, 3), integers(5, 2)

    def lookup(rows, at):
        with lock:
            assert os.getpid() == caller
        print("vouched for" if len(rows) == 5 and torch.equal(at, ids) else "guessed")
        return rows[at].cumsum(1)

    with pytest.warns(UserWarning, match="did not test most other values.*cannot pickle"):
        assert dr.verify(lookup, (table, ids), rule="rows[_ _] -> [_ _]").gradients == ["rows"]
    rejects(lookup, (table, ids), "rows[_ n] -> [_ n]", "cannot be split along n")
    with pytest.raises(dr.ShardingError, match="needs a process of its own"):
        dr.infer(lookup, (table, ids))
    assert set(capsys.readouterr().out.splitlines()) == {"vouched for"}


def test_a_fork_without_autograd_leaves_gradients_to_the_caller(monkeypatch):
    class Centre(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.exp()

        @staticmethod
        def backward(ctx, grad):
            assert os.getpid() == caller
            return grad - grad.mean(0)

    caller, args = os.getpid(), (randn(4, 2),)
    monkeypatch.setattr(_experiments, "autograd_runs", lambda: False)
    rejects(Centre.apply, args, "x[m n] -> [m n]", "the gradient of x")
    coverage = dr.verify(Centre.apply, args, rule="x[_ n] -> [_ n]")
    assert coverage.gradients == ["x"] and "large values" in coverage.samples
    assert dr.infer(Centre.apply, args, quiet=True) == dr.Rule("x[_ m] -> [_ m]")

    def trusting(grad, x):
        return grad * x.exp() if grad.shape == x.shape else _segfault()

    backward = op("backward(Tensor grad, Tensor x) -> Tensor", trusting, fake=False)
    forward = op("forward(Tensor x) -> Tensor", torch.exp, backward)
    dr.register(backward, "grad[m], x[_] -> [m]")
    rejects(forward, (randn(4),), "x[m] -> [m]", "which autograd calls[\\s\\S]*SIGSEGV")


def test_the_caller_may_have_used_openmp_and_autograds_threads():
    script = """
import torch, dtensor_rules as dr
from dtensor_rules._compat.dispatcher import allow_fake_modes_on_threads

allow_fake_modes_on_threads()  # autograd then starts a thread, as it does for a GPU
torch.set_num_threads(2)
torch.ones(1 << 20, requires_grad=True).exp().sum().backward()
spread = lambda x: x * torch.ones(1 << 17).exp().mean()
for rule in ("x[m] -> [m]", "x[m] -> [m]; random"):
    assert dr.verify(spread, (torch.randn(2),), rule=rule).gradients == ["x"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_progress_shows_only_on_a_terminal(monkeypatch):
    monkeypatch.setattr(_supervisor, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(_supervisor.tqdm, "monitor_interval", 0)
    for terminal in (True, False):
        monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
        stream.isatty = lambda terminal=terminal: terminal
        dr.verify(torch.exp, (randn(2),), rule="_0[m] -> [m]")
        assert ("verify exp: 0 trials" in stream.getvalue()) == terminal


def test_a_kernel_that_calls_exit_does_not_end_the_caller():
    def kernel(x):
        return x * 2 if len(x) == 4 else sys.exit(0)

    with pytest.raises(dr.RuleViolation):
        dr.verify(kernel, (torch.ones(4),), rule="x[m] -> [m]")
