"""The front end for StableHLO. Each module of converters adds its ops to `call.CONVERTERS`."""

from kgen.graph.stablehlo import arithmetic, bits, dots, indexing, movement, reductions  # noqa: F401
from kgen.graph.stablehlo.reader import StablehloSource

__all__ = ["StablehloSource"]
