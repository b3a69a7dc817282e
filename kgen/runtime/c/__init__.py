"""The target "c": generated kernels, run by a pool of threads."""

from kgen.runtime.c.backend import open_backend

__all__ = ["open_backend"]
