#!/usr/bin/env python3
"""Writes models as ONNX Runtime's own tools leave them, for bench_models.py.

They are all-MiniLM-L6-v2 after the transformer optimizer, in float and quantized dynamically, and a dynamically
quantized LSTM of two layers with random weights.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic


def minilm(source: Path, out: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimized = out / "minilm_optimized.onnx"
    optimize_model(str(source), "bert", num_heads=12, hidden_size=384, opt_level=0).save_model_to_file(str(optimized))
    options = {"DefaultTensorType": TensorProto.FLOAT}
    quantize_dynamic(optimized, out / "minilm_optimized_int8.onnx", extra_options=options)


def lstm(out: Path, width: int = 256, hidden: int = 512) -> None:
    rng, weights = np.random.default_rng(0), [numpy_helper.from_array(np.array([1], np.int64), "axes")]
    nodes = [helper.make_node("Transpose", ["x"], ["h0"], perm=[1, 0, 2])]
    for layer, size in enumerate((width, hidden)):
        shapes = {f"w{layer}": (4 * hidden, size), f"r{layer}": (4 * hidden, hidden), f"b{layer}": (8 * hidden,)}
        for name, shape in shapes.items():
            weights.append(numpy_helper.from_array((rng.uniform(-1, 1, (1, *shape)) / hidden**0.5).astype("f4"), name))
        nodes.append(
            helper.make_node("LSTM", [f"h{layer}", *shapes], [f"y{layer}"], f"lstm{layer}", hidden_size=hidden)
        )
        nodes.append(helper.make_node("Squeeze", [f"y{layer}", "axes"], [f"h{layer + 1}"]))
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", "length", width])
    y = helper.make_tensor_value_info("h2", TensorProto.FLOAT, ["length", "batch", hidden])
    graph = helper.make_graph(nodes, "lstm", [x], [y], weights)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "lstm.onnx"
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10), path)
        quantize_dynamic(path, out / "lstm_int8.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minilm", type=Path, help="onnx/model.onnx of Xenova/all-MiniLM-L6-v2")
    parser.add_argument("out", type=Path, help="a folder")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    lstm(options.out)
    minilm(options.minilm, options.out)


if __name__ == "__main__":
    main()
