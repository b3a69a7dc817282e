"""The front end for ONNX and QONNX. Each module of converters adds its ops to `call.CONVERTERS`."""

from kgen.graph.onnx import arithmetic, indexing, layers, microsoft, movement, norms, qonnx, quantized, resize  # noqa: F401
from kgen.graph.onnx.reader import OnnxSource

__all__ = ["OnnxSource"]
