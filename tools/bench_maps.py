"""Races kgen's C maps, reduces and pools against a copy and against ONNX Runtime. Needs the `bench` extra.

    python tools/bench_maps.py [copy] [layers] [--target c:avx2] [--elements 262144,33554432] [--only softmax]

A ratio is the peer's time over kgen's. Kernels are timed as a model runs them, without the checks of `dispatch`, and
ONNX Runtime's time is less that of a call that has next to nothing to do. The copy moves as many bytes as the op reads
and writes. It is the faster of the C library's, on one thread, and kgen's own, on all.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from cpu_peers.instruction_sets import hold_peers

from kgen.emitters.aligned import aligned_copy
from kgen.ir.attributes import read_attributes
from kgen.ir.op import Op
from kgen.ops.library import load_op
from kgen.ops.reader import make_op
from kgen.reference.samples import sample_inputs
from kgen.runtime import prepare
from kgen.runtime.c.processor import thread_count
from kgen.runtime.selection import select

Call = Callable[[], object]
ROUNDS, LAP_SECONDS, WIDTH = 5, 0.03, 1024


def op_of(kind: str, y: str, fusion: str | None = None, over: str | None = None, **inputs: str) -> Op:
    """A tensor is its dtype and a letter for each axis. Bytes have one scale."""

    def tensor(text: str) -> dict[str, Any]:
        dtype, axes = text.split(" ")
        return {"dtype": dtype, "layout": list(axes)} | ({"grid": "per_tensor"} if dtype in ("u8", "i8") else {})

    spec = {"op": "bench", "kind": kind, "inputs": {name: tensor(text) for name, text in inputs.items()}}
    return make_op(spec | {"output": {"y": tensor(y)}, "fusion": fusion, "over": over and list(over)})


def kernel(op: Op, arrays: Mapping[str, np.ndarray], target: str, **attributes: Any) -> tuple[Call, int]:
    """The call, and the bytes that it reads and writes."""
    layer, tensors = prepare(op, {}, target=target, **attributes), {n: aligned_copy(a) for n, a in arrays.items()}
    signature = layer.signature(tensors)
    tensors |= {slot.name: aligned_copy(np.zeros(shape, slot.dtype.numpy)) for slot, shape, _ in signature.outputs}
    return partial(select(layer.backend, layer.layers[0], signature.problems[0][1])[1].run, tensors, None), sum(
        array.nbytes for array in tensors.values()
    )


def race(runners: Mapping[str, Call], rest: float = 0.0) -> dict[str, float]:
    """Median seconds a call. Runners alternate, and `rest` lets the last one's threads stop spinning."""
    laps: dict[str, list[float]] = {name: [] for name in runners}
    for _, (name, call) in itertools.product(range(ROUNDS), runners.items()):
        time.sleep(rest)
        call()
        count, start = 0, time.perf_counter()
        while (spent := time.perf_counter() - start) < LAP_SECONDS:
            call()
            count += 1
        laps[name].append(spent / count)
    return {name: statistics.median(times) for name, times in laps.items()}


def elementwise_ops() -> Iterator[tuple[str, Op]]:
    for name in (
        "quantize_u8",
        "dequantize_u8",
        "requantize_u8",
        "add_u8",
        "mul_u8",
        "quantize_e4m3",
        "dequantize_e4m3",
    ):
        yield name, load_op(name)
    yield "add a row, u8", op_of("map", "u8 MN", "x + b", x="u8 MN", b="u8 N")
    yield "multiply by a column, u8", op_of("map", "u8 MN", "x * b", x="u8 MN", b="u8 M")
    yield "gelu, u8", op_of("map", "u8 MN", "gelu(x)", x="u8 MN")
    yield "relu(x + b), f32", op_of("map", "f32 MN", "relu(x + b)", x="f32 MN", b="f32 N")
    yield "silu(x) * b, f32", op_of("map", "f32 MN", "silu(x) * b", x="f32 MN", b="f32 MN")


def race_copy(target: str, elements: int, only: str) -> None:
    print(f"against a copy, {elements:,} elements")
    rows = 64
    for label, op in (pair for pair in elementwise_ops() if only in pair[0]):
        op = op.with_x_dtype(op.x.choices[0]) if op.x.choices else op
        arrays = sample_inputs(op, {"M": rows, "N": WIDTH})
        for slot in (slot for slot in op.input_slots if "M" in slot.layout):
            arrays[slot.name] = np.concatenate([arrays[slot.name]] * max(1, elements // (rows * WIDTH)))
        ours, moved = kernel(op, arrays, target)
        source, destination = (aligned_copy(np.ones(moved // 8, np.float32)) for _ in range(2))
        threaded, _ = kernel(op_of("map", "f32 N", x="f32 N"), {"x": source}, target)
        seconds = race({"kgen": ours, "library": partial(np.copyto, destination, source), "threads": threaded})
        best = min(seconds["library"], seconds["threads"])
        rates = ", ".join(f"{name} {moved / spent / 1e9:.0f}" for name, spent in seconds.items())
        print(f"  {label:26} {best / seconds['kgen']:5.0%}  ({rates} GB/s)", flush=True)


def layers() -> Iterator[tuple[str, Op, dict[str, Any], dict[str, Any], str, dict[str, Any]]]:
    """A label; kgen's op, sizes and attributes; and ONNX Runtime's op, which has the same inputs, and attributes."""
    yield (
        "softmax 12x128x128",
        op_of("reduce", "f32 MN", "softmax(x)", "N", x="f32 MN"),
        {"M": 1536, "N": 128},
        {},
        "Softmax",
        {},
    )
    op = op_of("reduce", "f32 MN", "layer_norm(x, 1e-5) * w + b", "N", x="f32 MN", w="f32 N", b="f32 N")
    yield "layer norm 128x384", op, {"M": 128, "N": 384}, {}, "LayerNormalization", {}
    op = op_of("map", "f32 MN", "gelu(x + b)", x="f32 MN", b="f32 N")
    yield "bias and GELU 128x1536", op, {"M": 128, "N": 1536}, {}, "BiasGelu", {}
    for n in (384, 1536):
        yield f"dynamic u8 128x{n}", load_op("quantize_u8_dynamic"), {"...": (128, n)}, {}, "DynamicQuantizeLinear", {}
    for label, dtype, order, shape in (
        ("heads", "f32", "ACBD", (1, 128, 12, 32)),
        ("keys", "f32", "ACDB", (1, 128, 12, 32)),
        ("to NHWC", "u8", "ACDB", (1, 3, 224, 224)),
        ("to NHWC", "u8", "ACDB", (1, 64, 56, 56)),
        ("to NHWC", "f32", "ACDB", (1, 3, 224, 224)),
        ("to NCHW", "u8", "ADBC", (1, 56, 56, 64)),
    ):
        x, y = ({"dtype": dtype, "layout": list(axes)} for axes in ("ABCD", order))
        op = make_op({"op": "bench", "kind": "map", "inputs": {"x": x}, "output": {"y": y}})
        label, sizes = f"{label} {dtype} {'x'.join(map(str, shape[1:]))}", dict(zip("ABCD", shape, strict=True))
        yield label, op, sizes, {}, "Transpose", {"perm": ["ABCD".index(axis) for axis in order]}
    image, window = {"B": 1, "H": 112, "W": 112, "C": 64}, {"window": 3, "stride": 2, "padding": 1}
    theirs = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    yield "max pool u8 112x112x64", load_op("max_pool2d_u8"), image, window, "NhwcMaxPool", theirs
    op = op_of("pool", "f32 BCHW", "amax(x)", "HW", x="f32 BCHW")
    yield "max pool f32 64x112x112", op, image, window, "MaxPool", theirs
    op, image = op_of("reduce", "u8 BC", "mean(x)", "HW", x="u8 BHWC"), {"B": 1, "H": 7, "W": 7, "C": 512}
    yield "global average u8 7x7x512", op, image, {}, "QLinearGlobalAveragePool", {"channels_last": 1}
    for label, name, fusion, axis in (
        ("add a row", "Add", "x + b", "N"),
        ("multiply by a column", "Mul", "x * b", "M"),
    ):
        op = op_of("map", "u8 MN", fusion, x="u8 MN", b=f"u8 {axis}")
        yield f"{label} u8 784x256", op, {"M": 784, "N": 256}, {}, f"QLinear{name}", {}
    op = op_of("reduce", "f32 BC", "mean(x)", "HW", x="f32 BCHW")
    yield "global average f32 512x7x7", op, image, {}, "GlobalAveragePool", {}


def in_onnx_runtime(name: str, attributes: Mapping[str, Any], arrays: Mapping[str, np.ndarray], threads: int) -> Call:
    import onnxruntime
    from onnx import defs, helper

    results = ["y", "scale", "zero_point"][: 3 if name == "DynamicQuantizeLinear" else 1]
    node = helper.make_node(name, list(arrays), results, domain="" if defs.has(name) else "com.microsoft", **attributes)
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in arrays.items()
    ]
    graph = helper.make_graph([node], name, inputs, [helper.make_empty_tensor_value_info(n) for n in results])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    session = onnxruntime.InferenceSession(model, options)
    binding = session.io_binding()
    for key, array in arrays.items():
        binding.bind_ortvalue_input(key, onnxruntime.OrtValue.ortvalue_from_numpy(aligned_copy(array)))
    for key, array in zip(results, session.run(None, dict(arrays)), strict=True):
        binding.bind_ortvalue_output(key, onnxruntime.OrtValue.ortvalue_from_numpy(aligned_copy(array)))
    return partial(session.run_with_iobinding, binding)


def race_layers(target: str, only: str) -> None:
    print("against ONNX Runtime")
    hold_peers(target)
    idle = race({"": in_onnx_runtime("Relu", {}, {"x": np.ones(1, np.float32)}, 1)})[""]
    for label, op, sizes, attributes, name, theirs in (layer for layer in layers() if only in layer[0]):
        arrays = sample_inputs(op, sizes, read_attributes(op, attributes))
        ours, _ = kernel(op, arrays, target, **attributes)
        inputs = {slot.name: arrays[slot.name] for slot in op.input_slots[: 1 if op.kind == "pool" else None]}
        if "b" in inputs and op.inputs[1].layout == ("M",):
            inputs["b"] = inputs["b"][:, None]
        peer = in_onnx_runtime(name, theirs, inputs, thread_count())
        seconds = race({"kgen": ours, "peer": peer}, rest=0.1)
        mine, other = seconds["kgen"] * 1e6, (seconds["peer"] - idle) * 1e6
        print(f"  {label:26} {other / mine:5.2f}x  (kgen {mine:.1f}, ONNX Runtime {other:.1f} us)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="copy or layers; both if left out")
    parser.add_argument("--target", default="c")
    parser.add_argument("--elements", default=f"{1 << 18},{1 << 22},{1 << 26}")
    parser.add_argument("--only", default="", help="a word in the labels of the lines to run")
    options = parser.parse_args()
    parts = options.parts or ["copy", "layers"]
    if unknown := set(parts) - {"copy", "layers"}:
        parser.error(f"there is no part {unknown.pop()!r}")
    print(f"{options.target} on {thread_count()} threads")
    for elements in map(int, options.elements.split(",") if "copy" in parts else ()):
        race_copy(options.target, elements, options.only)
    if "layers" in parts:
        race_layers(options.target, options.only)


if __name__ == "__main__":
    main()
