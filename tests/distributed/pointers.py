"""Kernels that reach memory as compiled ones do."""

import ctypes

import torch


def copy_by_pointer(source, target):
    """Writes as a compiled kernel does: autograd and the version counter see nothing."""
    assert type(source) is type(target) is torch.Tensor and target.is_contiguous()
    source = source.contiguous()
    if target.is_cuda:
        target.data.copy_(source)
    else:
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        result = torch.empty_like(x)
        copy_by_pointer(x * weight, result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0)
