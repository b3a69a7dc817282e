"""Ops with their shapes, for any target: `for case in CASES: check(case, target)`."""

import random
from dataclasses import dataclass, field

import numpy as np
import yaml

from kgen.ir.attributes import read_attributes
from kgen.ir.op import Op
from kgen.ops.library import load_op
from kgen.ops.reader import make_op
from kgen.reference.compare import mismatch, poisoned
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.runtime.tensors import DeviceArray
from kgen.runtime.views import spanned
from kgen.tuning.workbench import constant_names

ROUNDINGS = ("half_even", "half_away", "half_toward_zero", "floor", "ceil", "away", "toward_zero")


def op_of(kind, y, fusion=None, over=None, transposed=False, arithmetic=None, **inputs):
    """A tensor is its dtype, its axes and any further keys: "u8 [M, K] grid: per_tensor"."""

    def tensor(text):
        dtype, _, rest = text.partition(" ")
        layout, _, keys = rest.partition("]")
        return yaml.safe_load(f"{{dtype: {dtype}, layout: {layout}], {keys}}}")

    spec = {"op": "test", "kind": kind, "inputs": {name: tensor(text) for name, text in inputs.items()}}
    rest = {"fusion": fusion, "over": over, "transposed": transposed, "arithmetic": arithmetic}
    return make_op(spec | {"output": {"y": tensor(y)}} | rest)


@dataclass
class Case:
    name: str
    op: Op
    sizes: dict  # as `sample_inputs` takes them
    attributes: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.op.kind}-{self.name}"


def scattered(array, rng):
    """The same values in a view with shuffled axes, gaps and reversals, of an array that is otherwise poison."""
    order = rng.permutation(array.ndim)
    steps = rng.choice([1, 1, 2, -1], array.ndim)
    backing = poisoned(tuple(array.shape[axis] * abs(steps[axis]) + 1 for axis in order), array.dtype)
    view = backing.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]
    view = view[(*(slice(size) for size in array.shape), ...)]
    view[...] = array
    return view


def placed(array, device):
    """The array where the kernels are, with its strides, and the memory that it spans."""
    flat, place = spanned(array)
    memory = device.put(flat)
    if isinstance(memory, np.ndarray) or array.flags.c_contiguous:
        return (array if isinstance(memory, np.ndarray) else memory), memory
    first, strides = memory.pointer + place.offset * array.itemsize, place.bytes_apart(array.itemsize)
    return DeviceArray(first, array.dtype, array.shape, strides, memory.device, memory), memory


def check(case, target, *, constants=True, strided=False, extreme=False, every_choice=False, seed=0):
    """`constants` gives a layer's weights and grids to prepare. `strided` scatters every tensor of the call."""
    op, rng = case.op, np.random.default_rng(seed)
    attributes = read_attributes(op, case.attributes)
    arrays = sample_inputs(op, case.sizes, attributes, seed, extreme)
    names = constant_names(op) if constants else set()
    layer = prepare(op, {name: arrays[name] for name in names}, target=target, **case.attributes)
    device, tolerance = layer.backend.timer, layer.backend.tolerance(layer.layers[0], op)

    def laid(array):
        return scattered(array, rng) if strided and array.size else array

    tensors = {name: placed(laid(array), device)[0] for name, array in arrays.items() if name not in names}
    pinned = [layer.pinned(choice) for choice in layer.candidates(tensors)] if every_choice and not strided else []
    for way in pinned or [layer]:
        blanks = [laid(poisoned(shape, slot.dtype.numpy)) for slot, shape, _ in layer.signature(tensors).outputs]
        outs = [placed(blank, device) for blank in blanks]
        dispatch(way, tensors, out=tuple(out for out, _ in outs))
        got = {}
        for slot, blank, (_, memory) in zip(op.output_slots, blanks, outs, strict=True):
            after, place = np.array(device.get(memory)), spanned(blank)[1]
            got[slot.name] = place.within(after).copy()
            place.within(after)[...] = poisoned(blank.shape, blank.dtype)
            assert after.tobytes() == poisoned(after.shape, after.dtype).tobytes(), f"{case} wrote into a gap"
        fault = mismatch(op, arrays, got, attributes, tolerance=tolerance)
        assert fault is None, f"{case} by {way.choice(tensors)}: {fault}"


def sizes(rest=None, **named):
    return named | ({} if rest is None else {"...": rest})


PT = "grid: per_tensor"


def _contractions():
    def contraction(x, w, y, fusion=None, **rest):
        return op_of("contraction", y, fusion, x=x, w=w, **rest)

    ragged, bias = sizes((2,), M=7, N=35, K=67), "i32 [N] grid: accumulator"
    for a in ("u8", "i8"):
        for b in ("u8", "i8"):
            op = contraction(
                f"{a} [..., M, K] grid: {{per: [..., M]}}", f"{b} [N, K] grid: {{per: N}}", "i32 [..., M, N]"
            )
            yield f"{a}-{b}-zero-points", op, ragged
    for name in ("matmul_u8", "matmul_f32"):
        yield name, load_op(name), sizes(x=(2, 1), w=(3,), M=17, N=33, K=21)
        yield f"{name}-one-row", load_op(name), sizes((), M=1, N=65, K=129)
        yield f"{name}-nothing-summed", load_op(name), sizes((2,), M=2, N=3, K=0)
        yield f"{name}-no-rows", load_op(name), sizes((2,), M=0, N=3, K=4)
    yield "fixed-double", load_op("linear_w8a8_fixed"), sizes((3, 5), N=19, K=50)
    y = "u8 [M, N] grid: {per: N, rounding: fixed_single}"
    yield "fixed-single", contraction(f"u8 [M, K] {PT}", "i8 [N, K]", y, "relu(acc + bias)", bias=bias), ragged
    op = contraction(f"i8 [J, B, M, K] {PT}", "i8 [K, N, B, J] grid: {per: [N, B]}", f"i8 [B, M, N] {PT}")
    yield "two-summed-axes", op, sizes(B=3, M=5, N=18, K=9, J=4)
    op = contraction(
        "f32 [A, M, K]", "f32 [K, C, N]", "f32 [A, M, C, N]", "gelu(acc + b) + r", b="f32 [C]", r="f16 [M, N]"
    )
    yield "several-free-axes", op, sizes(A=2, M=5, C=3, N=17, K=33)
    yield "vector", contraction("f32 [K]", "f32 [K]", "f32 []"), sizes(K=300)
    yield "transposed-output", contraction("bf16 [K, M]", "bf16 [K, N]", "bf16 [N, M]"), ragged
    yield "hybrid", contraction("f32 [..., K]", "u8 [K, N] grid: {per: N, bits: 4}", "f32 [..., N]"), ragged
    yield (
        "16-bit",
        contraction(f"i16 [M, K] {PT}", f"i8 [N, K] {PT}", f"i16 [M, N] {PT}", "acc + bias", bias=bias),
        ragged,
    )
    for fp8 in ("e4m3", "e5m2", "e4m3fnuz"):
        yield fp8, contraction(f"{fp8} [M, K] {PT}", f"{fp8} [N, K] grid: {{per: N}}", f"{fp8} [M, N] {PT}"), ragged
    stacked, own = (f"i8 [..., M, K] {PT}", f"i8 [..., K, N] {PT}"), f"i8 [N] {PT}"
    y = "f32 [..., M, N] grid: {snap: true, range: [-100, 100]}"
    yield "own-bias-dequantized", contraction(*stacked, y, "acc + c", c=own), ragged
    yield "comparison", contraction(*stacked, "bool [..., M, N]", "acc >= c", c=own), ragged


def _convolutions():
    conv = load_op("conv2d_w8a8")

    def image(side, c, o, taps, b=1):
        return sizes(B=b, D=4, H=side, W=side + 2, C=c, O=o, KD=2, KH=taps, KW=taps)

    yield "3x3", conv, image(9, 20, 35, 3, 2), {"padding": 1}
    yield "1x1", conv, image(7, 67, 33, 1), {}
    yield "1x1-stride", conv, image(8, 32, 64, 1), {"stride": 2}
    yield "stem", conv, image(19, 3, 17, 7), {"stride": 2, "padding": 3}
    yield "depthwise", conv, image(10, 37, 37, 3), {"padding": 1, "groups": 37}
    yield "depthwise-stride", conv, image(11, 16, 16, 5, 2), {"padding": 2, "stride": 2, "groups": 16}
    yield "depthwise-dilated", conv, image(10, 37, 37, 3), {"padding": 2, "dilation": 2, "groups": 37}
    yield "channel-multiplier", conv, image(6, 5, 15, 3), {"groups": 5}
    yield "groups", conv, image(8, 18, 15, 2), {"groups": 3, "dilation": (2, 1), "padding": ((0, 3), (2, -1))}
    yield "all-padding", conv, image(1, 4, 4, 2), {"padding": 4, "stride": 3}
    yield "input-dilation", conv, image(4, 6, 7, 3), {"input_dilation": (2, 3), "reverse": (1, 0), "padding": 1}
    yield "empty", conv, image(2, 4, 4, 3), {}
    yield "nchw", load_op("conv2d_w8a8_nchw"), image(9, 6, 18, 3, 2), {"padding": "same_lower", "stride": 2}
    yield "1d", load_op("conv1d_w8a8"), image(40, 9, 17, 4, 2), {"padding": "same", "dilation": 2}
    transposed = {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2}
    yield "transposed", load_op("conv_transpose2d_w8a8"), image(5, 6, 10, 3), transposed
    yield "fp8", load_op("conv2d_fp8"), image(6, 17, 19, 3), {"padding": 1}
    x, w, y = "[B, H, W, C]", "[O, KH, KW, C]", "[B, H, W, O]"
    for groups in (1, 12):
        kinds = {
            "weight-zero-points": (f"i8 {x} {PT}", f"u8 {w} grid: {{per: O}}", f"i32 {y}"),
            "hybrid": (f"f32 {x}", f"i8 {w} grid: {{per: O}}", f"f32 {y}"),
            "float": (f"f32 {x}", f"f32 {w}", f"f32 {y}"),
        }
        for name, (a, b, result) in kinds.items():
            op = op_of("convolution", result, x=a, w=b)
            yield f"{name}-groups-{groups}", op, image(6, 12, 12, 3), {"padding": 1, "groups": groups}
    op = op_of("convolution", f"u8 {y} {PT}", "relu(acc + r)", x=f"u8 {x} {PT}", w=f"i8 {w} {PT}", r=f"u8 {y} {PT}")
    yield "residual", op, image(7, 16, 20, 3), {"padding": 1}
    op = op_of("convolution", "f32 [B, O, D, H, W]", x="f32 [B, C, D, H, W]", w="f32 [O, C, KD, KH, KW]")
    yield "3d", op, image(5, 3, 5, 2), {"padding": 1, "stride": (1, 2, 2)}
    rng = random.Random(0)
    for number in range(12):
        groups = rng.choice([1, 1, 2, 5])
        shape = image(rng.randint(3, 12), groups * rng.randint(1, 9), groups * rng.randint(1, 19), rng.randint(1, 4))
        pairs = {name: (rng.randint(1, 3), rng.randint(1, 2)) for name in ("stride", "dilation")}
        padding = [(rng.randint(-1, 3), rng.randint(0, 3)) for _ in range(2)]
        yield f"drawn-{number}", conv, shape, pairs | {"padding": padding, "groups": groups}


def _maps():
    def unary(x, y, fusion=None, **rest):
        return op_of("map", y, fusion, x=x, **rest)

    grid = sizes(A=3, B=37, C=5)
    yield "add", load_op("broadcast_add_u8"), sizes((5, 131))
    yield "mul-broadcast", load_op("broadcast_mul_u8"), sizes(a=(2, 1, 7, 35), b=(3, 1, 35))
    yield "mul-by-column", load_op("broadcast_mul_u8"), sizes(a=(9, 33), b=(9, 1))
    yield "scalars", load_op("broadcast_add_u8"), sizes(())
    yield "requantize", unary(f"u8 [...] {PT}", f"i8 [...] {PT}"), sizes((1031,))
    yield "embedding", load_op("embedding_i8"), sizes((2, 9), V=50, D=35)
    yield "gather-elements", unary("i64 [M, V]", "i64 [M, N]", i="i32 [M, N] indexes: V"), sizes(M=5, N=19, V=7)
    for dtype in ("u8", "f16", "f32", "i64"):
        yield f"transpose-{dtype}", unary(f"{dtype} [A, B, C]", f"{dtype} [C, A, B]"), grid
    for rounding in ROUNDINGS:
        y = f"i8 [A, B, C] grid: {{per: B, bits: 5, rounding: {rounding}, zero_point: before_rounding}}"
        yield rounding, unary("f32 [A, B, C]", y), grid
    yield "short-block", unary("u8 [A, B, C] grid: {per: B, block: 16}", "bf16 [A, B, C]"), grid
    yield "blocks-in-rows", unary("f32 [A, B]", "i16 [A, B] grid: {per: B, block: 8}"), grid
    for fp8 in ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"):
        yield f"to-{fp8}", unary("f32 [B]", f"{fp8} [B] grid: {{saturate: false}}"), sizes(B=500)
        yield f"from-{fp8}", unary(f"{fp8} [B] {PT}", f"u16 [B] {PT}"), sizes(B=500)
    yield "i32-codes", unary(f"i32 [B] {PT}", f"i32 [B] {PT}"), grid
    yield "cast", unary("f32 [B]", "i64 [B]", "trunc(x * 1e10)"), grid
    yield "mask", unary("f32 [A, B]", "f32 [A, B]", "where(m, x, -inf)", m="bool [B]"), grid
    yield "table", unary(f"i8 [B] {PT}", f"u8 [B] {PT}", "hardswish(x) + erf(x)"), sizes(B=700)
    yield "maths", unary("f32 [B]", "f32 [B]", "log(x) + sqrt(x) * exp(x) - pow(x, z)", z="f32 [B]"), sizes(B=99)
    exact = {"z": "i32 [B]", "arithmetic": "integer"}
    yield "integers", unary("i64 [A, B]", "i64 [A, B]", "x * x / z + mod(x, z) - shift_right(x, 3)", **exact), grid
    yield "integer-comparison", unary("i64 [A, B]", "bool [A, B]", "x <= z", **exact), grid
    yield "fixed-point", unary("i32 [A, B]", "i8 [A, B] grid: {per: B, rounding: fixed_double}"), grid


def _reduces():
    def reduce(x, y, fusion, over="N", **rest):
        return op_of("reduce", y, fusion, over, x=x, **rest)

    for name in ("softmax_u8", "layer_norm_u8", "rms_norm_i8_dynamic", "quantize_u8_dynamic"):
        for n in (1, 45, 128, 389):
            yield f"{name}-{n}", load_op(name), sizes((2, 3) if name[0] != "q" else (3, n), N=n)
    shape = sizes(A=3, N=141, C=19, H=5, W=7)
    yield "masked-softmax", reduce("f32 [A, C, N]", "f16 [A, C, N]", "softmax(x + m)", m="f32 [A, N]"), shape
    yield "inner-softmax", reduce("f32 [A, N, C]", "f32 [A, N, C]", "log_softmax(x)"), shape
    yield "global-average", reduce(f"u8 [A, H, W, C] {PT}", f"u8 [A, C] {PT}", "mean(x)", ["H", "W"]), shape
    yield "apart", reduce("f32 [A, C, N]", "f32 [C]", "sqrt(sum(x * x))", ["A", "N"]), shape
    yield "argmax", reduce("i8 [C, N]", "i64 [C]", "argmax(x)"), shape
    yield "integers", reduce("i64 [C, N]", "i64 [C]", "sum(x) - amin(x)", arithmetic="integer"), shape
    yield "of-nothing", reduce("f32 [C, N]", "f32 [C]", "sum(x) + amax(x)"), sizes(C=3, N=0)


def _pools():
    shape = sizes(B=2, D=4, H=9, W=10, C=37)
    for name in ("max_pool2d_u8", "avg_pool2d_u8"):
        yield name, load_op(name), shape, {"window": 3, "stride": 2, "padding": 1}
        uneven = {"window": (2, 3), "stride": (2, 3), "padding": ((1, 0), (0, 1)), "dilation": (2, 1)}
        yield f"{name}-ceil", load_op(name), shape, uneven | {"ceil_mode": True, "count_padding": True}
    op = op_of("pool", "u8 [B, H, W, C]", "amax(x)", ["H", "W"], x="u8 [B, H, W, C]")
    yield "codes", op, shape, {"window": 2, "stride": 2}
    op = op_of("pool", "f32 [B, C, D, H, W]", "relu(mean(x))", ["D", "H", "W"], x="f32 [B, C, D, H, W]")
    yield "3d", op, shape, {"window": 2, "padding": "same"}


CASES = [Case(*row) for rows in (_contractions, _convolutions, _maps, _reduces, _pools) for row in rows()]
