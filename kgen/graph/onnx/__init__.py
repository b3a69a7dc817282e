"""The front end for ONNX and QONNX. Each module of converters adds its ops to `call.CONVERTERS`."""

from kgen.graph.onnx import (  # noqa: F401
    arithmetic,
    attention,
    control,
    experts,
    fused,
    indexing,
    layers,
    microsoft,
    movement,
    norms,
    qonnx,
    quantized,
    recurrent,
    reductions,
    resize,
    rotary,
    sampling,
    scatters,
    selection,
    stored,
)
from kgen.graph.onnx.reader import OnnxSource

__all__ = ["OnnxSource"]
