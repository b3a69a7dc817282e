"""The cuBLASLt calls. Importing a module registers the calls that it implements."""

from . import descriptors, matmul

__all__ = ["descriptors", "matmul"]
