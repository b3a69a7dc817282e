#!/usr/bin/env python3
"""Races quantized StableHLO dots and convolutions against their ONNX twins, both compiled by kgen."""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import kgen

X_SCALE, X_ZERO, Y_ZERO = 2.0**-5, 3, -6


class Twins(NamedTuple):
    stablehlo: str
    onnx: onnx.ModelProto
    x: np.ndarray


def twins(x_shape: tuple[int, ...], w_shape: tuple[int, ...], through_i32: bool) -> Twins:
    """A dot, or an NHWC by HWIO convolution, with a scale for each channel. An i32 accumulator also takes a bias."""
    rng, channels, is_dot = np.random.default_rng(0), w_shape[-1], len(w_shape) == 2
    x, w = (rng.integers(-127, 128, shape, np.int8) for shape in (x_shape, w_shape))
    scales = (2.0 ** -rng.integers(6, 9, channels)).astype(np.float32)
    bias, y_scale = rng.integers(-999, 999, channels, np.int32), 2.0**-2
    y_shape, last, pad = (*x_shape[:-1], channels), len(w_shape) - 1, w_shape[0] // 2

    def tensor(shape: tuple[int, ...], element: str) -> str:
        return f"tensor<{'x'.join(map(str, shape))}x{element}>"

    def per_channel(shape: tuple[int, ...], storage: str, factor: float) -> str:
        listed = ", ".join(f"{scale * factor:.17e}" for scale in scales)
        return tensor(shape, f"!quant.uniform<{storage}:f32:{len(shape) - 1}, {{{listed}}}>")

    def constant(array: np.ndarray, kind: str) -> str:
        value = f'dense<"0x{array.tobytes().hex()}"> : {tensor(array.shape, f"i{8 * array.itemsize}")}'
        return f"stablehlo.constant() {{value = {value}}} : () -> {kind}"

    x_type = tensor(x_shape, f"!quant.uniform<i8:f32, {X_SCALE}:{X_ZERO}>")
    y_type = tensor(y_shape, f"!quant.uniform<i8:f32, {y_scale}:{Y_ZERO}>")
    w_type = per_channel(w_shape, "i8", 1)
    sums, bias_type = (per_channel(shape, "i32", X_SCALE) for shape in (y_shape, (channels,)))
    op = "stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]"
    if not is_dot:
        op = "stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], "
        op += f"window = {{pad = {[[pad, pad]] * 2}}} {{batch_group_count = 1 : i64, feature_group_count = 1 : i64}}"
    lines = [f"%y = {op} : ({x_type}, {w_type}) -> {y_type}"]
    if through_i32:
        lines = [
            f"%sums = {op} : ({x_type}, {w_type}) -> {sums}",
            f"%bias = {constant(bias, bias_type)}",
            f"%spread = stablehlo.broadcast_in_dim %bias, dims = [{last}] : ({bias_type}) -> {sums}",
            f"%total = stablehlo.add %sums, %spread : {sums}",
            f"%y = stablehlo.uniform_quantize %total : ({sums}) -> {y_type}",
        ]
    head = [f"func.func @main(%x: {x_type}) -> {y_type} {{", f"%w = {constant(w, w_type)}"]
    text = "\n".join([*head, *lines, f"return %y : {y_type}", "}"])

    weights = {"x_scale": np.float32(X_SCALE), "x_zero": np.int8(X_ZERO), "y_scale": np.float32(y_scale)}
    arrays = {**weights, "y_zero": np.int8(Y_ZERO), "w": w if is_dot else w.transpose(3, 2, 0, 1), "w_scale": scales}
    arrays |= {"bias": bias, "bias_scale": scales * np.float32(X_SCALE)}
    node, operands = helper.make_node, ["weights", *["offsets"] * through_i32]
    nodes = [
        node("DequantizeLinear", ["arg0", "x_scale", "x_zero"], ["values"]),
        node("DequantizeLinear", ["w", "w_scale"], ["weights"], axis=int(is_dot)),
        node("DequantizeLinear", ["bias", "bias_scale"], ["offsets"], axis=0),
        *([node("Gemm", ["values", *operands], ["sums"])] if is_dot else []),
        *([] if is_dot else [node("Transpose", ["values"], ["planes"], perm=[0, 3, 1, 2])]),
        *([] if is_dot else [node("Conv", ["planes", *operands], ["maps"], pads=[pad] * 4)]),
        *([] if is_dot else [node("Transpose", ["maps"], ["sums"], perm=[0, 2, 3, 1])]),
        node("QuantizeLinear", ["sums", "y_scale", "y_zero"], ["result0"]),
    ]
    ports = [
        [helper.make_tensor_value_info(n, TensorProto.INT8, s)] for n, s in (("arg0", x_shape), ("result0", y_shape))
    ]
    stored = [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "twin", ports[0], ports[1], stored)
    return Twins(text, helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), x)


SHAPES = [
    ((1, 1024), (1024, 1024)),
    ((256, 1024), (1024, 1024)),
    ((1, 56, 56, 64), (3, 3, 64, 64)),
    ((1, 56, 56, 64), (1, 1, 64, 256)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="c")
    parser.add_argument("--rounds", type=int, default=300)
    arguments = parser.parse_args()
    print(f"{'x by w':40} {'result':14} {'StableHLO':>10} {'ONNX':>10}  ratio")
    for x_shape, w_shape in SHAPES:
        for through_i32 in (False, True):
            text, proto, x = twins(x_shape, w_shape, through_i32)
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, "twin.mlir")).write_text(text, encoding="utf-8")
                runs = [
                    partial(kgen.compile(model, target=arguments.target).run, {"arg0": x}) for model in (path, proto)
                ]
            np.testing.assert_array_equal(*(run()["result0"] for run in runs))
            laps: list[list[float]] = [[], []]
            for _ in range(arguments.rounds):
                for run, times in zip(runs, laps, strict=True):
                    start = time.perf_counter()
                    run()
                    times.append(time.perf_counter() - start)
            ours, theirs = (1e6 * statistics.median(times) for times in laps)
            result = "i32, bias, i8" if through_i32 else "i8"
            print(f"{f'{x_shape} by {w_shape}':40} {result:14} {ours:7.1f} us {theirs:7.1f} us  {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
