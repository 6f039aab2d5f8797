"""A bad call names the op, the argument and what was found."""

import pytest
import torch

from dtensor_rules import ops
from tests.op_table import DEVICES, OPS

raw = torch.ops.dtensor_rules


@pytest.fixture(params=[*DEVICES, "meta"])
def device(request):
    with torch.device(request.param):
        yield request.param


@pytest.mark.parametrize("op", OPS, ids=str)
@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.complex64, torch.float8_e5m2])
def test_unsupported_dtype(op, dtype, device):
    tensors = [torch.empty(tuple(shape), dtype=dtype) for shape in op.typical.shapes]
    with pytest.raises(RuntimeError, match=rf"::{op}: \w+ has dtype {dtype}\. Convert"):
        op.function(*tensors)


@pytest.mark.parametrize("op", [op for op in OPS if len(op.typical.shapes) > 1], ids=str)
def test_second_operand_of_another_dtype_or_device(op):
    first, second, *rest = op.typical.tensors()
    with pytest.raises(
        RuntimeError, match=rf"::{op}: \w+ has dtype torch.float64.*torch.(float32|int64)"
    ):
        op.function(first, second.double(), *rest)
    for other in ("meta", *DEVICES[1:]):
        with pytest.raises(RuntimeError, match=rf"::{op}: \w+ is on {other}.* but \w+ is on cpu"):
            op.function(first, second.to(other), *rest)


@pytest.mark.parametrize(
    ("function", "shapes", "rest", "message"),
    [
        (ops.add, [(2, 3), (2,)], (), r"a has shape \[2, 3\] and b has shape \[2\]"),
        (ops.add, [(0,), (2,)], (), "do not broadcast"),
        (ops.swiglu, [(2, 3), (3,)], (), r"up has shape \[3\] but gate has shape \[2, 3\]"),
        (ops.swiglu, [(2, 3), (2, 1)], (), r"up has shape \[2, 1\]"),
        (ops.rms_norm, [(2, 3), (2,)], (), r"Give weight the shape \[3\]"),
        (ops.rms_norm, [(2, 3), (1, 3)], (), r"weight has shape \[1, 3\]"),
        (ops.rms_norm, [(2, 3), ()], (), r"weight has shape \[\]"),
        (ops.rms_norm, [(), ()], (), "no last dim"),
        (ops.add_rms_norm, [(2, 3), (1, 3), (3,)], (), r"residual has shape \[1, 3\]"),
        (ops.swiglu_packed, [(2, 3)], (), "last dim is odd"),
        (ops.swiglu_packed, [()], (), "no last dim"),
        (ops.rope, [(2, 3), (3,), (3,)], (), "last dim is odd"),
        (ops.rope, [(2, 8), (3,), (3,)], (), "a last dim of 8 or 4"),
        (ops.rope, [(2, 8), (2,), (2,)], (), "pass their number as rotary_dim"),
        (ops.rope, [(2, 8), (8,), (8,)], (False, 4), "a last dim of 4 or 2.*rotary_dim=4"),
        *(
            (ops.rope, [(2, 8), (2,), (2,)], (False, n), f"rotary_dim is {n}.* from 0 to 8")
            for n in (-4, 3, 10)
        ),
        (ops.rope, [(2, 8), (3, 4), (3, 4)], (), r"cos has shape \[3, 4\] but x has shape"),
        (ops.rope, [(8,), (2, 8), (2, 8)], (), r"cos has shape \[2, 8\] but x has shape"),
        (ops.rope, [(2, 8), (4,), (8,)], (), r"sin has shape \[8\] but cos has shape \[4\]"),
        (raw.swiglu_backward, [(2,), (3,), (3,)], (), r"grad has shape \[2\]"),
        (raw.rms_norm_backward, [(1, 3), (2, 3), (3,)], (1e-6,), r"grad has shape \[1, 3\]"),
        (raw.softmax_backward, [(2,), (3,)], (0, torch.float32), r"grad has shape \[2\]"),
        (raw.softmax_backward, [(3,), (3,)], (0, torch.float64), "x_dtype is torch.float64"),
    ],
)
def test_arguments_that_do_not_fit(function, shapes, rest, message, device):
    with pytest.raises(RuntimeError, match=message):
        function(*map(torch.empty, shapes), *rest)


@pytest.mark.parametrize(("shape", "dim"), [((2, 3), 2), ((2, 3), -3), ((), 1), ((0,), 1)])
def test_softmax_dim_out_of_range(shape, dim, device):
    with pytest.raises(IndexError, match=f"::softmax: dim is {dim}"):
        ops.softmax(torch.empty(shape), dim)


LOSSES = pytest.mark.parametrize("op", [op for op in OPS if op.widens], ids=str)


@LOSSES
def test_scales_that_are_out_of_range(op, device):
    with torch.device("cpu"):
        tensors = op.typical.tensors(device=device)
    bad = (
        {"softcap": [0.0, 1e10], "z_loss": []}
        if op.is_loss
        else {"softcap": [0.0], "temperature": [0.0]}
    )
    for name, values in bad.items():
        for value in (*values, -1.0, float("inf"), float("nan")):
            with pytest.raises(ValueError, match=f"::{op}: {name} is .* Pass a"):
                op.function(*tensors, **{name: value})
        with pytest.raises(TypeError, match=f"::{op}: {name} is a Tensor"):
            op.function(*tensors, **{name: torch.nn.Parameter(torch.tensor(0.5))})


@pytest.mark.parametrize("op", [op for op in OPS if op.multiplies], ids=str)
def test_a_bias_that_does_not_fit(op, device):
    with torch.device("cpu"):
        tensors = op.typical.tensors(device=device)
    for shape in ((), (1,), (1, 7)):
        with pytest.raises(RuntimeError, match=rf"::{op}: bias has .* Give bias the shape \[7\]"):
            op.function(*tensors, torch.empty(shape))
    with pytest.raises(RuntimeError, match=f"::{op}: bias has dtype torch.float64"):
        op.function(*tensors, torch.empty(7, dtype=torch.float64))


@pytest.mark.parametrize("op", [op for op in OPS if op.is_loss], ids=str)
def test_loss_options_and_target_shape(op, device):
    with torch.device("cpu"):
        *operands, target = op.typical.tensors(device=device)
    with pytest.raises(ValueError, match=f"::{op}: reduction is 'avg'"):
        op.function(*operands, target, reduction="avg")
    for smoothing in (-0.1, 1.5, float("nan")):
        with pytest.raises(ValueError, match=f"::{op}: label_smoothing is"):
            op.function(*operands, target, label_smoothing=smoothing)
    with pytest.raises(RuntimeError, match=r"Give target the shape \[3, 5\]"):
        op.function(*operands, target.flatten())


@pytest.mark.parametrize("shape", [(6,), (6, 7)])
def test_projection_weight_of_another_shape(shape, device):
    with pytest.raises(RuntimeError, match="weight has shape"):
        ops.linear_cross_entropy(torch.empty(2, 6), torch.empty(shape), torch.zeros(2).long())


@LOSSES
@pytest.mark.parametrize("bad", [-1, 7, 2**40])
@pytest.mark.parametrize("trained", [False, True])
def test_target_out_of_range(op, bad, trained):
    first, *rest = op.typical.tensors()
    rest[-1][2, 1] = bad
    with pytest.raises(IndexError, match=f"::{op}: target holds {bad}, which is out of range"):
        op.function(first.requires_grad_(trained), *rest)
