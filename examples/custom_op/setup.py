"""Builds the CUDA kernels too where there are a GPU and a toolkit, or FORCE_CUDA=1."""

import os

import torch
from setuptools import setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CppExtension, CUDAExtension

import dtensor_rules

with_cuda = bool(torch.cuda.is_available() and CUDA_HOME) or os.environ.get("FORCE_CUDA") == "1"
extension = (CUDAExtension if with_cuda else CppExtension)(
    "custom_op._ops",
    ["csrc/bias_silu.cpp", *(["csrc/bias_silu_cuda.cu"] if with_cuda else [])],
    include_dirs=[dtensor_rules.get_include()],
    extra_compile_args={"cxx": ["-std=c++20", "-g0"], "nvcc": ["-std=c++20", "-O2"]},
    define_macros=[("WITH_CUDA", None)] if with_cuda else [],
)

setup(
    ext_modules=[extension],
    cmdclass={"build_ext": BuildExtension.with_options(no_python_abi_suffix=True)},
)
