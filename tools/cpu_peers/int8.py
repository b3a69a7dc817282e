"""An int8 layer in ONNX Runtime and in oneDNN, each with its weights packed beforehand."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

Run = Callable[[], np.ndarray]


def in_onnx_runtime(layer: Mapping[str, np.ndarray], x: np.ndarray, threads: int) -> Run:
    n = len(layer["w"])
    constants = {**layer, "w_zero_point": np.zeros(n, np.int8)}
    inputs = [f"{operand}{part}" for operand in "xw" for part in ("", "_scale", "_zero_point")]
    node = helper.make_node(
        "QGemm", [*inputs, "bias", "y_scale", "y_zero_point"], ["y"], domain="com.microsoft", transB=1
    )
    source = helper.make_tensor_value_info("x", onnx.TensorProto.UINT8, x.shape)
    result = helper.make_tensor_value_info("y", onnx.TensorProto.UINT8, (len(x), n))
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    model = helper.make_model(
        helper.make_graph([node], "layer", [source], [result], initializers),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    feed = {"x": x}
    return lambda: session.run(None, feed)[0]


def in_onednn(layer: Mapping[str, np.ndarray], x: np.ndarray, threads: int) -> Run:
    torch.set_num_threads(threads)
    operations, w_scale = torch.ops.onednn, torch.from_numpy(layer["w_scale"])
    w = operations.qlinear_prepack(torch.from_numpy(layer["w"]), list(x.shape))
    real_bias = torch.from_numpy(layer["bias"].astype(np.float32) * layer["w_scale"] * layer["x_scale"])
    x_side = torch.from_numpy(x), layer["x_scale"].item(), layer["x_zero_point"].item()
    w_side = w, w_scale, torch.zeros_like(w_scale, dtype=torch.int64)
    y_side = layer["y_scale"].item(), layer["y_zero_point"].item(), None
    arguments: tuple[object, ...] = (*x_side, *w_side, real_bias, *y_side, "none", [], "")
    linear = operations.qlinear_pointwise
    return lambda: linear(*arguments).numpy()
