"""Contractions, convolutions, maps, reduces and pools give the reference's results."""

import itertools
from dataclasses import replace
from unittest import mock

import gpu_model
import ml_dtypes
import numpy as np
import pytest
from gpu_bench import check_machine_code, on
from op_cases import CASES, PT, Case, check, op_of, sizes
from op_pitfalls import PITFALLS

from kgen.emitters.cuda.render import kernel_source
from kgen.emitters.cuda.schedule.machine import usual_machine
from kgen.emitters.cuda.schedule.strided import StridedCall, streams, strided_candidates, strided_steps
from kgen.emitters.cuda.schedule.strided.arguments import MOST_ITEMS, divisor
from kgen.emitters.cuda.schedule.strided.tiles import SCALAR_SHAPES, TENSOR_SHAPES, WGMMA_SHAPES
from kgen.errors import KgenWarning, TargetError, TensorError
from kgen.ir.attributes import read_attributes
from kgen.ir.binding import bind
from kgen.ir.problem import Choice, Strided
from kgen.ops.library import load_op
from kgen.reference.compare import poisoned
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.runtime.cuda import strided_probe
from kgen.runtime.cuda.timing import to_device, to_host
from kgen.runtime.tensors import DeviceArray
from kgen.toolchain import verdicts

pytestmark = pytest.mark.filterwarnings("error::kgen.errors.KgenWarning")

SCHEDULES = list(itertools.product(("forward", "reverse"), ("late", "immediate")))
CONV = load_op("conv2d_w8a8")
NHWC = ("[B, H, W, C]", "[O, KH, KW, C]", "[B, H, W, O]")


def image(side, c, o, taps=3, b=2):
    return sizes(B=b, H=side, W=side + 2, C=c, O=o, KH=taps, KW=taps)


def convolution(x, w, y, x_grid="", w_grid=""):
    return op_of("convolution", f"{y} {NHWC[2]}", x=f"{x} {NHWC[0]} {x_grid}", w=f"{w} {NHWC[1]} {w_grid}")


def under_every_schedule(model, case, choices, **how):
    with mock.patch("kgen.emitters.cuda.families.strided_candidates", return_value=choices):
        for order, delivery in SCHEDULES:
            model(order=order, delivery=delivery)
            check(case, "cuda", every_choice=True, **how)


def dense_calls(case):
    """On sm_90a, with constant weights."""
    op, attributes = case.op, read_attributes(case.op, case.attributes)
    tensors = {name: Strided.dense(array.shape) for name, array in sample_inputs(op, case.sizes, attributes).items()}
    problems = bind(op, tensors, attributes, frozenset([op.w.name] if op.is_gemm else []))
    return [StridedCall(op, problem, usual_machine("sm_90a"), op.is_gemm) for problem in problems]


def check_kernel(model, case, choice, instruction, **how):
    under_every_schedule(model, case, [choice], **how)
    [call] = dense_calls(case)
    check_machine_code(map(kernel_source, strided_steps(call, choice).kernels), instruction)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(case, model):
    check(case, "cuda")
    model(order="reverse", delivery="immediate")
    check(case, "cuda", extreme=True, seed=1)


@pytest.mark.parametrize("case", [c for i, c in enumerate(CASES) if not c.op.is_gemm or i % 8 == 0], ids=str)
def test_scattered_tensors_and_no_constants(case):
    check(case, "cuda", strided=True, constants=False)


@pytest.mark.parametrize("row", PITFALLS, ids=lambda row: row.__name__)
def test_pitfall(row):
    row("cuda")


@pytest.mark.slow
@pytest.mark.parametrize("shape", TENSOR_SHAPES, ids=str)
def test_tensor_tiles(shape, model):
    choices = [Choice.of("tensor", tile_m=shape[0], tile_n=shape[1], split=split) for split in (1, 3)]
    under_every_schedule(model, Case("aligned", CONV, image(8, 80, 139), {"padding": 1}), choices)
    channels = 3 if shape[1] == 64 else 20
    under_every_schedule(model, Case("gathered", CONV, image(8, channels, 70, 7), {"padding": 3}), choices)


def on_wgmma(shape=WGMMA_SHAPES[0]):
    """Three stages make the ring wrap within a tile."""
    tile_m, tile_n, warps, blocks = shape
    return Choice.of("wgmma", tile_m=tile_m, tile_n=tile_n, warps=warps, blocks=blocks, stages=3, split=1)


# By how x reaches shared memory: 16, 8 or 4 bytes at a time, by TMA, or a byte at a time.
LOADS = [(80, 3, 1), (24, 5, 2), (20, 3, 1), (400, 1, 0), (3, 7, 3)]


@pytest.mark.slow
@pytest.mark.arch("sm_90a")
@pytest.mark.parametrize(("shape", "load"), list(zip(WGMMA_SHAPES, itertools.cycle(LOADS))), ids=str)
def test_wgmma_tiles(shape, load, model):
    channels, taps, padding = load
    case = Case("ragged", CONV, image(17, channels, shape[1] + 11, taps, b=3), {"padding": padding})
    check_kernel(model, case, on_wgmma(shape), " IGMMA.")


@pytest.mark.arch("sm_90a")
@pytest.mark.parametrize(
    ("op", "shape", "attributes"),
    [
        (CONV, image(8, 96, 42), {"groups": 2, "stride": (2, 1), "dilation": (1, 3), "padding": ((0, 3), (2, -1))}),
        (CONV, image(8, 32, 40, 1), {"stride": 2}),
        (CONV, image(70, 16, 8, 3, b=1), {"dilation": 64, "padding": "same"}),  # too large for bounds of 32 bits
        (load_op("conv_transpose2d_w8a8"), image(5, 32, 9), {"stride": (2, 3), "dilation": (1, 2), "padding": 1}),
        (load_op("conv2d_w8a8_nchw"), image(9, 19, 35), {"padding": 1}),
        (load_op("conv2d_fp8"), image(6, 48, 35), {"padding": 1}),
    ],
    ids=["groups", "strided-1x1", "wide", "transposed", "nchw", "fp8"],
)
def test_windows_on_wgmma(op, shape, attributes, model):
    check_kernel(model, Case("windows", op, shape, attributes), on_wgmma(), "GMMA.")


@pytest.mark.arch("sm_90a")
@pytest.mark.parametrize("order", ["[B, H, {}, K]", "[B, {}, H, K]"])
def test_batches_on_wgmma(order, model):
    """Heads within rows make neither operand one matrix."""
    op = op_of("contraction", "f32 [B, H, M, N]", x=f"f16 {order.format('M')}", w=f"f16 {order.format('N')}")
    case = Case("heads", op, sizes(B=2, H=3, M=70, N=37, K=264))
    under_every_schedule(model, case, [on_wgmma()], constants=False)


@pytest.mark.parametrize("shape", SCALAR_SHAPES, ids=str)
def test_scalar_tiles(shape, model):
    choices = [Choice.of("scalar", tile_m=shape[0], tile_n=shape[1], split=split) for split in (1, 3)]
    case = Case("floats", convolution("f32", "f32", "f32"), image(8, 7, 131), {"padding": 1})
    under_every_schedule(model, case, choices)


def test_zero_points_of_both_operands_survive_a_split(model):
    choices = [Choice.of("tensor", tile_m=64, tile_n=64, split=split) for split in (1, 2)]
    op = convolution("u8", "i8", "i32", PT, "grid: {per: O}")
    under_every_schedule(model, Case("both", op, image(7, 32, 70), {"padding": 2}), choices, constants=False)


@pytest.mark.parametrize("dtype", [on("sm_80", "f16"), on("sm_80", "e4m3"), on("sm_89", "e4m3"), on("sm_120a", "bf16")])
def test_float_convolutions_on_other_architectures(dtype):
    check(Case(dtype, convolution(dtype, dtype, "f32"), image(6, 16, 24), {"padding": 1}), "cuda")


@pytest.mark.parametrize("name", ["layer_norm_u8", "rms_norm_i8_dynamic", "quantize_u8_dynamic", "strided"])
def test_every_scope_sums_in_the_same_order(name, model):
    op = load_op(name) if name != "strided" else op_of("reduce", "f32 [N, C]", "softmax(x)", "N", x="f32 [N, C]")
    scopes = [Choice(scope) for scope in ("lanes", "warps", "block")]
    for n in (131, 20001):
        under_every_schedule(model, Case(name, op, sizes((1, n) if name[0] == "q" else (3,), N=n, C=3)), scopes)


@pytest.mark.parametrize(("scope", "turns", "n"), [("lanes", 8, 899), ("block", 4, 4099)])
def test_a_row_that_stays_in_registers(scope, turns, n, model):
    case = Case("held", load_op("softmax_u8"), sizes((11,), N=n))
    check_kernel(model, case, Choice.of(scope, turns=turns), " F2IP.")


@pytest.mark.parametrize("fusion", [None, "argmax(x)"])
def test_blocks_share_a_long_row(fusion, model):
    op = op_of("reduce", "i64 [M]", fusion, "N", x="f32 [M, N]") if fusion else load_op("quantize_u8_dynamic")
    under_every_schedule(model, Case("long", op, sizes((2, 20001), M=2, N=40001)), [Choice("blocks")])


@pytest.mark.parametrize("channels", [24, 13])
def test_depthwise_pixels(channels):
    grids = (f"u8 {NHWC[0]} {PT}", f"i8 {NHWC[1]} grid: {{per: O}}", f"u8 {NHWC[2]} {PT}")
    op = op_of("convolution", grids[2], "relu(acc + r)", x=grids[0], w=grids[1], r=grids[2])
    attributes = {"groups": channels, "padding": 1, "stride": (1, 2)}
    check(Case("pixels", op, image(9, channels, channels), attributes), "cuda", every_choice=True)


@pytest.mark.parametrize(
    ("taps", "attributes"),
    [
        ((3, 3), {"padding": 1}),
        ((7, 5), {"padding": 3, "stride": (1, 4), "dilation": 2}),
        ((2, 9), {"padding": 4}),  # too long a line to keep its weights
    ],
    ids=str,
)
def test_depthwise_lines(taps, attributes, model):
    case = Case(
        "lines", CONV, image(15, 24, 24) | dict(zip(("KH", "KW"), taps, strict=True)), attributes | {"groups": 24}
    )
    check_kernel(model, case, Choice.of("depthwise", pixels=7, run=8), " IDP.4A.", extreme=True)


@pytest.mark.model_only
@pytest.mark.parametrize("case", [c for c in CASES if c.op.kind == "convolution" or len(c.op.over) == 1], ids=str)
def test_the_probe_runs_the_kernels_that_the_call_will(case):
    for call in dense_calls(case):
        small = replace(call, problem=strided_probe._small(call)[0])
        for choice in strided_candidates(call):
            assert strided_steps(small, choice).kernels == strided_steps(call, choice).kernels, choice


def test_a_pool_of_codes_takes_either_extreme():
    op = op_of("pool", "f32 [B, H, W, C]", "amin(x)", ["H", "W"], x=f"i8 [B, H, W, C] {PT}")
    check(Case("least", op, image(7, 32, 0), {"window": 2, "padding": 1, "dilation": 3}), "cuda", extreme=True)


@pytest.mark.parametrize("name", [on("sm_80", "e4m3"), on("sm_80", "e5m2"), on("sm_90a", "e5m2fnuz")])
def test_fp8_by_hand_on_every_code_and_every_tie(name):
    widen, narrow = op_of("map", "f32 [N]", x=f"{name} [N]"), f"{name} [N] grid: {{saturate: false}}"
    codes = np.arange(256, dtype=np.uint8).view(widen.x.dtype.numpy)
    values = dispatch(widen, {"x": codes}, target="cuda")
    np.testing.assert_array_equal(values, codes.astype(np.float32))
    finite = np.unique(values[np.isfinite(values)])
    ties = np.concatenate([(finite[1:] + finite[:-1]) / 2, [finite[-1] * 1.5 - finite[-2] / 2]])
    x = np.concatenate([values, ties, np.nextafter(ties, np.float32(np.inf)), np.nextafter(ties, np.float32(0))])
    y = dispatch(op_of("map", narrow, x="f32 [N]"), {"x": x, "y_scale": 1}, target="cuda")
    np.testing.assert_array_equal(y.astype(np.float32), x.astype(codes.dtype).astype(np.float32))


@pytest.mark.parametrize("dtype", [on("sm_80", "e4m3")])
def test_an_elementwise_op_converts_fp8_with_no_instruction_for_it(dtype):
    op = op_of("elementwise", f"{dtype} [M, N] {PT}", x="f32 [M, N]")
    x = np.array([[1.0625, 1.1875, 500, -np.inf, 2**-9]], np.float32)
    y = dispatch(op, {"x": x, "y_scale": 1}, target="cuda")
    assert y.dtype == ml_dtypes.float8_e4m3fn
    assert y.astype(np.float32).tolist() == [[1, 1.25, 448, -448, 2**-9]]


def test_an_operand_may_come_by_value():
    op = op_of("contraction", "f32 [N]", x="f32 []", w="f32 [N]")
    assert dispatch(op, {"x": np.float32(3), "w": np.arange(3, dtype="f4")}, target="cuda").tolist() == [0, 3, 6]


def test_a_map_too_long_for_one_launch_is_cut(monkeypatch):
    monkeypatch.setattr(streams, "MOST_ITEMS", 100)
    check(Case("cut", load_op("broadcast_mul_u8"), sizes(a=(2, 1, 7, 135), b=(3, 1, 135))), "cuda")


@pytest.mark.model_only
def test_launches_count_in_32_bits():
    op, length = op_of("map", "u8 [...]", x="i8 [...]"), 5 * (2**30 + 7)
    [problem] = bind(op, {"x": Strided.dense([5, length // 5])}, read_attributes(op, {}))
    call = StridedCall(op, problem, usual_machine("sm_80"))
    launches = strided_steps(call, strided_candidates(call)[0]).steps
    counts = [launch.arguments["n"] for launch in launches]
    assert max(counts) <= MOST_ITEMS
    assert [launch.arguments["y_data"].offset for launch in launches] + [length] == [0, *itertools.accumulate(counts)]
    for by, number in itertools.product((1, 3, 7, 2**16, 2**30 + 1, MOST_ITEMS), (0, 6, 2**30, 2**31 - 1)):
        assert (number * (divisor(by) % 2**32) >> 32) + number >> (by - 1).bit_length() == number // by


def conv_layer(batch):
    attributes = {"padding": 1}
    arrays = sample_inputs(CONV, image(6, 32, 32, b=batch), read_attributes(CONV, attributes))
    x = arrays.pop("x")
    return (
        prepare(CONV, arrays, target="cuda", **attributes),
        prepare(CONV, arrays, target="reference", **attributes),
        x,
    )


def test_an_image_may_start_anywhere():
    layer, reference, x = conv_layer(1)
    buffer = to_device(np.concatenate([np.zeros(3, np.uint8), x.reshape(-1)]))
    shifted = DeviceArray(buffer.pointer + 3, x.dtype, x.shape, None, buffer.device, buffer)
    np.testing.assert_array_equal(to_host(dispatch(layer, {"x": shifted})), dispatch(reference, {"x": x}))


@pytest.mark.model_only
def test_prepared_calls_chain_with_no_allocation_or_wait():
    layer, reference, x = conv_layer(1)
    first, second, third = (to_device(x) for _ in range(3))
    workspace = to_device(poisoned((layer.workspace_bytes({"x": first}),), np.dtype(np.uint8)))
    gpu_model.counters.reset()
    dispatch(layer, {"x": first}, out=second, workspace=workspace)
    dispatch(layer, {"x": second}, out=third, workspace=workspace)
    assert (gpu_model.counters.allocations, gpu_model.counters.synchronizations) == (0, 0)
    np.testing.assert_array_equal(to_host(third), dispatch(reference, {"x": dispatch(reference, {"x": x})}))


@pytest.mark.model_only
def test_a_large_batch_needs_no_workspace():
    layer, _, x = conv_layer(64)
    assert layer.workspace_bytes({"x": x}) == 0


def test_the_probe_stops_a_kernel_that_is_wrong(monkeypatch):
    op = op_of("map", "f32 [N]", "x * 17 + 4", x="f32 [N]")
    monkeypatch.setattr(verdicts, "_verdicts", {})
    monkeypatch.setattr("kgen.runtime.cuda.plan.CudaPlan.run", lambda *arguments: None)
    with pytest.warns(KgenWarning, match="fails a check"), pytest.raises(TargetError, match="cannot run"):
        dispatch(op, {"x": np.ones(9, np.float32)}, target="cuda")


def test_a_wide_sum_of_tensors_on_the_gpu_is_exact_or_refused():
    op, w = op_of("contraction", "i64 [M, N]", x="i32 [M, K]", w="i32 [N, K]"), np.full((1, 4), 2**31 - 1, np.int32)
    assert to_host(dispatch(op, {"x": to_device(w // 2), "w": to_device(w)})).item() == 4 * (2**30 - 1) * (2**31 - 1)
    with pytest.raises(TensorError, match="64-bit accumulator"):
        dispatch(op, {"x": to_device(w), "w": to_device(w)})
