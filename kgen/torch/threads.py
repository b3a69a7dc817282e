"""Runs kgen's C kernels on PyTorch's OpenMP threads, so that two pools do not compete for the same cores."""

import ctypes
from functools import cache

import torch

from kgen.runtime.c import native

_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num")  # LLVM's and Intel's runtimes have them too


@cache
def share_threads() -> None:
    """With a PyTorch that has no OpenMP, kgen keeps its own pool."""
    # A search from PyTorch's own library finds the runtime that it uses, of the several that a process may hold.
    library = ctypes.CDLL(torch._C.__file__)
    if all(hasattr(library, name) for name in _FUNCTIONS):
        native.borrow_threads(*(library[name] for name in _FUNCTIONS))
