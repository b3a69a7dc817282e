"""Times a decoder at lengths that it has never seen, against the same lengths repeated.

    python tools/bench_sizes.py [--layers 30] [--width 64] [--lengths 200] [--past]

The model computes its causal mask and its rotary positions from the length. With --past it takes one token and a cache
of keys and values that grows.
"""

import argparse
import resource
import statistics
import time

import numpy as np
import onnx
import onnx.parser

import kgen

HEAD = 16

_START = """
    length = Shape<start=1>(ids)
    total = Add(before, length)
    first = Squeeze(before)
    end = Squeeze(total)
    keys = Range(zero, end, one)
    queries = Range(first, end, one)
    column = Unsqueeze(queries, last)
    visible = LessOrEqual(keys, column)
    mask = Where(visible, nothing, lowest)
    position = Cast<to=1>(column)
    angle = Mul(position, frequencies)
    cos = Cos(angle)
    sin = Sin(angle)
    h0 = Gather(table, ids)
"""
_PROJECTION = """
    {name}_flat@ = MatMul(normed@, w{name}@)
    {name}_split@ = Reshape({name}_flat@, by_head)
    {name}@ = Transpose<perm=[0, 2, 1, 3]>({name}_split@)
"""
_ROTATION = """
    {name}_low@, {name}_high@ = Split<axis=3, num_outputs=2>({name}@)
    {name}_negative@ = Neg({name}_high@)
    {name}_swapped@ = Concat<axis=3>({name}_negative@, {name}_low@)
    {name}_cos@ = Mul({name}@, cos)
    {name}_sin@ = Mul({name}_swapped@, sin)
    {name}_rotated@ = Add({name}_cos@, {name}_sin@)
"""
_REST = """
    k_columns@ = Transpose<perm=[0, 1, 3, 2]>(all_k@)
    scores@ = MatMul(q_rotated@, k_columns@)
    masked@ = Add(scores@, mask)
    shares@ = Softmax(masked@)
    mixed@ = MatMul(shares@, all_v@)
    by_token@ = Transpose<perm=[0, 2, 1, 3]>(mixed@)
    joined@ = Reshape(by_token@, flat)
    attended@ = MatMul(joined@, wo@)
    middle@ = Add(h@, attended@)
    normed_again@ = LayerNormalization(middle@, gain)
    up@ = MatMul(normed_again@, wup@)
    active@ = Relu(up@)
    down@ = MatMul(active@, wdown@)
"""


def decoder(layers: int, width: int, has_past: bool) -> onnx.ModelProto:
    rng, heads = np.random.default_rng(0), width // HEAD
    arrays = {
        **{"zero": np.int64(0), "one": np.int64(1), "last": np.array([-1]), "flat": np.array([0, 0, width])},
        **{"nothing": np.float32(0), "lowest": np.float32(-1e9), "by_head": np.array([0, 0, heads, HEAD])},
        "frequencies": np.tile(np.float32(1e-4) ** np.linspace(0, 1, HEAD // 2, dtype=np.float32), 2),
        "table": rng.standard_normal((100, width), np.float32),
        "gain": np.ones(width, np.float32),
    }
    inputs, outputs = ["int64[batch, length] ids"], [f"float[batch, length, {width}] h{layers}"]
    text = "before = Shape<start=2, end=3>(past_k0)" if has_past else "before = Constant<value=int64[1] {0}>()"
    text += _START
    for layer in range(layers):
        lines = "normed@ = LayerNormalization(h@, gain)" + "".join(_PROJECTION.format(name=name) for name in "qkv")
        lines += _ROTATION.format(name="q") + _ROTATION.format(name="k")
        for name, new in (("k", "k_rotated@"), ("v", "v@")):
            lines += f"all_{name}@ = " + (
                f"Concat<axis=2>(past_{name}@, {new})\n" if has_past else f"Identity({new})\n"
            )
            inputs += [f"float[batch, {heads}, past, {HEAD}] past_{name}{layer}"] * has_past
            outputs += [f"float[batch, {heads}, seen, {HEAD}] all_{name}{layer}"] * has_past
        text += (lines + _REST).replace("@", str(layer)) + f"h{layer + 1} = Add(middle{layer}, down{layer})\n"
        shapes = dict.fromkeys("qkvo", (width, width)) | {"up": (width, 4 * width), "down": (4 * width, width)}
        arrays |= {f"w{name}{layer}": rng.standard_normal(shape, np.float32) / width for name, shape in shapes.items()}
    heading = f'<ir_version: 9, opset_import: ["": 18]> decoder ({", ".join(inputs)}) => ({", ".join(outputs)})'
    model = onnx.parser.parse_model(f"{heading} {{ {text} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in arrays.items())
    return model


def feed(layers: int, width: int, has_past: bool, length: int) -> dict[str, np.ndarray]:
    if not has_past:
        return {"ids": np.arange(length)[None] % 100}
    cache = np.ones((1, width // HEAD, length, HEAD), np.float32)
    return {"ids": np.array([[7]])} | {f"past_{name}{layer}": cache for layer in range(layers) for name in "kv"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--lengths", type=int, default=200)
    parser.add_argument("--past", action="store_true")
    options = parser.parse_args()
    sizes = options.layers, options.width, options.past
    model = kgen.compile(decoder(*sizes))
    model.run(feed(*sizes, options.lengths + 1))  # so that the workspace has its full size
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def seconds(inputs: dict[str, np.ndarray]) -> float:
        start = time.perf_counter()
        model.run(inputs)
        return time.perf_counter() - start

    ratios = []
    print("length   new, ms   repeated, ms")
    for length in range(1, options.lengths + 1):
        inputs = feed(*sizes, length)
        new, repeated = seconds(inputs), statistics.median(seconds(inputs) for _ in range(3))
        ratios.append(new / repeated)
        if length.bit_count() == 1:
            print(f"{length:6} {1e3 * new:9.3f} {1e3 * repeated:14.3f}")
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"New over repeated: {statistics.median(ratios):.2f} at the median. Peak memory grew by {grown} KiB.")


if __name__ == "__main__":
    main()
