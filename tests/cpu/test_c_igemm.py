"""Contractions and convolutions in C: every case on this processor, and each arithmetic on each instruction set."""

import random
import shutil
import subprocess

import cpu_targets
import numpy as np
import op_pitfalls
import pytest
from cpu_targets import EVERY_ISA
from op_cases import CASES, PT, Case, check, op_of, sizes

from kgen.emitters.c.igemm import every_source
from kgen.emitters.c.igemm_method import SLIDES
from kgen.emitters.c.isa import ISAS
from kgen.ir.attributes import read_attributes
from kgen.ops.library import load_op
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.runtime.c import backend
from kgen.toolchain import cc

PRODUCTS = {str(case): case for case in CASES if case.op.is_gemm}
ON_EVERY_ISA = [
    *(f"convolution-{name}" for name in ("3x3", "stem", "depthwise", "nchw", "float-groups-12", "hybrid-groups-1")),
    *("convolution-depthwise-stride", "convolution-depthwise-dilated"),
    *("contraction-matmul_u8", "contraction-matmul_f32", "contraction-16-bit"),
]
PITFALLS = [
    op_pitfalls.sums_are_wide_and_exact,
    op_pitfalls.a_long_sum_may_wrap_on_its_way,
    op_pitfalls.padding_reads_the_zero_point,
    op_pitfalls.the_spare_pad_has_its_side,
    op_pitfalls.a_bias_keeps_its_own_scale,
    op_pitfalls.a_bias_never_wraps,
    op_pitfalls.empty_tensors,
    op_pitfalls.hybrid_leaves_activations_as_they_are,
]
X, W, Y = "[B, H, W, C]", "[O, KH, KW, C]", "[B, H, W, O]"
CONVOLUTIONS = [
    load_op("conv2d_w8a8"),
    load_op("conv2d_w8a8_nchw"),
    load_op("conv_transpose2d_w8a8"),
    op_of("convolution", f"i32 {Y}", x=f"i8 {X} {PT}", w=f"u8 {W} grid: {{per: O}}"),
    op_of("convolution", f"f32 {Y}", x=f"f32 {X}", w=f"f32 {W}"),
]


@pytest.fixture(params=EVERY_ISA)
def target(request, monkeypatch):
    if cc.missing_features(request.param):
        monkeypatch.setattr(backend, "open_backend", lambda *_: cpu_targets.emulated(request.param))
    return f"c:{request.param}"


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_agrees_with_the_reference(name):
    check(PRODUCTS[name], "c", every_choice=True)
    check(PRODUCTS[name], "c", strided=True, extreme=True)
    check(PRODUCTS[name], "c", constants=False)
    check(PRODUCTS[name], "c", constants=False, strided=True, seed=1)


@pytest.mark.parametrize("name", ON_EVERY_ISA)
def test_each_arithmetic_on_each_instruction_set(name, target):
    check(PRODUCTS[name], target, extreme=True)
    check(PRODUCTS[name], target, constants=not name.startswith("contraction-matmul"), strided=True)


@pytest.mark.parametrize("pitfall", PITFALLS, ids=lambda pitfall: pitfall.__name__)
def test_pitfalls(pitfall, target):
    pitfall(target)


def drawn_convolution(seed):
    """Large enough for several output tiles, RHS blocks and passes along K."""
    rng = random.Random(seed)
    op = CONVOLUTIONS[seed % len(CONVOLUTIONS)]
    groups, channels, filters = rng.choice(
        [
            (1, rng.randint(1, 4), 70),
            (1, rng.choice([32, 67, 200]), 90),
            (3, 8, 20),
            (12, 3, 4),
            (rng.randint(2, 150), 1, 2),
        ]
    )
    shape = sizes(B=rng.randint(1, 2), H=rng.randint(1, 30), W=rng.randint(1, 45), KH=rng.randint(1, 3))
    shape |= {"KW": rng.randint(1, 5), "C": groups * channels, "O": groups * rng.randint(1, filters)}
    attributes = {name: rng.choices([1, 2, 3, 9], [8, 4, 1, 1], k=2) for name in ("stride", "dilation")}
    attributes["padding"] = rng.choice([0, 1, [(rng.randint(-1, 4), rng.randint(0, 4)) for _ in range(2)]])
    if not op.transposed and rng.random() < 0.2:
        attributes["input_dilation"] = (rng.randint(1, 2), rng.randint(1, 3))
    if op.transposed:
        attributes["stride"] = [min(stride, 3) for stride in attributes["stride"]]
    return Case(f"drawn-{seed}", op, shape, attributes | {"groups": groups})


@pytest.mark.parametrize("seed", range(60))
def test_drawn_convolutions(seed):
    check(drawn_convolution(seed), "c", constants=seed % 3 > 0, strided=seed % 4 == 0, seed=seed)


@pytest.mark.parametrize("seed", range(40))
def test_dilated_inputs_run_by_phase(seed):
    rng, op = random.Random(seed), CONVOLUTIONS[seed % len(CONVOLUTIONS)]
    groups, channels, filters = rng.choice([(1, 8, 20), (1, 3, 70), (2, 4, 5), (6, 2, 1), (19, 1, 1)])
    shape = sizes(B=2, H=rng.randint(1, 9), W=rng.randint(1, 20), KH=rng.randint(2, 4), KW=rng.randint(2, 6))
    attributes = {"stride" if op.transposed else "input_dilation": rng.choices([1, 2, 2, 3], k=2), "groups": groups}
    attributes["padding"] = [(rng.randint(-1, 3), rng.randint(0, 3)) for _ in range(2)]
    case = Case("phases", op, shape | {"C": groups * channels, "O": groups * filters}, attributes)
    check(case, "c", every_choice=True, seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize("slide", SLIDES, ids=str)
def test_every_sliding_window(slide):
    for seed, op in enumerate(CONVOLUTIONS[:2] * 4):
        rng = random.Random(seed + 100 * slide.taps)
        groups = rng.choice([16, 37, 64, 150])
        shape = sizes(B=2, H=rng.randint(8, 20), W=rng.choice([7, 23, 600]), KH=2 + seed % 6, KW=slide.taps)
        attributes = {"stride": (rng.randint(1, 3), slide.stride), "dilation": (rng.randint(1, 2), 1)}
        attributes |= {"padding": rng.choice([0, "same"]), "groups": groups}
        case = Case("slide", op, shape | {"C": groups, "O": groups}, attributes)
        check(case, "c", strided=seed == 2, extreme=seed == 4, every_choice=seed == 0, seed=seed)


@pytest.mark.parametrize("groups", [1, 70])
def test_channels_first_with_a_residual(groups, target):
    x, y = f"u8 [B, C, H, W] {PT}", f"u8 [B, O, H, W] {PT}"
    op = op_of("convolution", y, "acc + r", x=x, w=f"i8 {W} {PT}", r="f32 [B, O, H, W]")
    check(
        Case("transposed", op, sizes(B=1, H=5, W=19, C=70, O=70, KH=3, KW=3), {"padding": 1, "groups": groups}), target
    )


@pytest.mark.parametrize("name", ["matmul_u8", "matmul_f32"])
@pytest.mark.parametrize("constants", [True, False])
def test_every_count_of_rows_and_panels(name, constants):
    for m, n, k in [*((m, 5 * m, 40) for m in range(1, 27)), (700, 20, 8), (60, 130, 1100)]:
        check(Case("ragged", load_op(name), sizes((), M=m, N=n, K=k)), "c", constants=constants, strided=m % 3 == 0)


def test_far_apart_taps_take_no_more_workspace_than_they_read():
    attributes = {"dilation": 2**19, "stride": 2**18, "padding": 2**20}
    case = Case("far", load_op("conv2d_w8a8"), sizes(B=1, H=3, W=3, C=3, O=4, KH=3, KW=3), attributes)
    check(case, "c")
    arrays = sample_inputs(case.op, case.sizes, read_attributes(case.op, attributes))
    x = arrays.pop("x")
    assert prepare(case.op, arrays, target="c", **attributes).workspace_bytes({"x": x}) < 1 << 20


def test_a_float_sum_is_the_same_for_every_choice():
    x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((3, 90, 700), (700, 150)))
    layers = [(prepare("matmul_f32", {"w": w}, target="c"), {"x": x}), (prepare("matmul_f32", {}), {"x": x, "w": w})]
    ways = [(layer.pinned(choice), tensors) for layer, tensors in layers for choice in layer.candidates(tensors)]
    assert len(ways) > 2 and len({dispatch(*way).tobytes() for way in ways}) == 1


def test_nan_becomes_the_code_of_zero(target):
    """Whether arithmetic makes it, or it comes in with bits of its own."""
    operands = {"x": f"u8 [M, K] {PT}", "w": f"i8 [N, K] {PT}"}
    given = {"x": [[0], [1], [0], [1]], "w": [[-1]] * 20, "y_zero_point": 7}
    op = op_of("contraction", f"u8 [M, N] {PT}", **operands)
    op_pitfalls.expect(target, op, [[7] * 20, [0] * 20] * 2, x_scale=1e30, w_scale=1e30, **given)
    op = op_of("contraction", f"u8 [M, N] {PT}", "acc + r", **operands, r="f32 [M, N]")
    op_pitfalls.expect(target, op, [[7] * 20] * 4, r=np.full((4, 20), 0x7FC00055, np.uint32).view("f4"), **given)


def test_a_repeated_call_reads_its_own_tensors():
    layer, rng = prepare("matmul_f32", {}, target="c"), np.random.default_rng(0)
    for _ in range(3):
        x, w = (rng.integers(9, size=(5, 5)).astype(np.float32) for _ in range(2))
        expected = x @ w.T
        assert (dispatch(layer, {"x": x, "w": w.T}) == expected).all()
        assert (dispatch(layer, {"x": x, "w": w.T}, out=x) == expected).all()


@pytest.mark.parametrize("language", [("cc", "c", "-std=c99"), ("c++", "c++", "-std=c++11")], ids=lambda row: row[1])
def test_the_sources_are_strict_c99_and_cpp(language, tmp_path):
    compiler, name, standard = language
    if not shutil.which(compiler):
        pytest.skip(f"no {compiler}")
    ops = load_op("conv2d_w8a8"), CONVOLUTIONS[-1], load_op("conv2d_fp8"), PRODUCTS["contraction-16-bit"].op
    sources = list(dict.fromkeys(s for op in ops for s in every_source(op, ISAS[cc.host_isa()])))
    for number, source in enumerate(sources):
        (tmp_path / f"{source.name}_{number}.c").write_text(source.text)
    machine = [flag for flag in cc.flags(sources[0]) if flag.startswith("-m")]
    strict = [standard, "-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-x", name]
    done = subprocess.run([compiler, *machine, *strict, *tmp_path.iterdir()], capture_output=True, text=True)
    assert done.stderr == ""


@pytest.mark.skipif(bool(cc.missing_features("avx2")), reason="Winograd's convolution is for x86 without a dot product")
@pytest.mark.parametrize(
    ("height", "width", "channels", "filters"), [(8, 8, 64, 16), (9, 14, 18, 27), (8, 7, 520, 24), (30, 41, 66, 40)]
)
def test_winograds_convolution_is_exact_at_the_ends_of_every_range(height, width, channels, filters):
    op, rng = op_of("convolution", f"i32 {Y}", x=f"u8 {X}", w=f"i8 {W}"), np.random.default_rng(0)
    x = rng.choice(np.array([0, 255], np.uint8), (4, height, width, channels))
    w = rng.choice(np.array([-128, 127], np.int8), (filters, 3, 3, channels))
    x[0], x[1], w[0], w[1] = 0, 255, -128, 127
    x[2] = 255 * (np.add.outer(np.arange(height) // 2, np.arange(width) // 2) % 2)[..., None]
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))).astype(np.float64)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    layer = prepare(op, {"w": w}, target="c:avx2", padding=1)
    assert np.array_equal(dispatch(layer, {"x": x}), np.tensordot(windows, w, ((4, 5, 3), (1, 2, 3))))


@pytest.mark.parametrize("op", CONVOLUTIONS[:4], ids=["nhwc", "nchw", "transposed", "zero points"])
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (2, 2), (6, 2)])
def test_layers_that_are_wide_enough_for_winograd_or_packed_rows(op, taps, stride):
    shape = sizes(B=2, H=11, W=14, KH=taps, KW=taps, C=2 * 72, O=2 * 36)
    check(Case("wide", op, shape, {"stride": stride, "padding": 1, "groups": 2}), "c", every_choice=True, extreme=True)
