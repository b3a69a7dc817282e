"""The target "reference": ops run in NumPy."""

from kgen.runtime.reference.backend import open_backend

__all__ = ["open_backend"]
