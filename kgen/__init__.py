"""A declarative generator of quantized inference kernels."""

from kgen.errors import KgenError, KgenWarning

__version__ = "0.1.0"
__all__ = ["KgenError", "KgenWarning"]
