"""Maps, reduces and pools give the reference's very bits on every instruction set, however their tensors lie."""

import random
import shutil
import subprocess

import cpu_targets
import numpy as np
import pytest
from cpu_targets import EVERY_ISA, RUNNABLE
from op_cases import CASES, PT, Case, check, op_of, sizes
from op_pitfalls import PITFALLS, a_remainder_is_exact, every_shorter_quantize_rounds_as_numpy

from kgen.emitters.c.planner_records import Processor
from kgen.emitters.c.target import TARGET
from kgen.ops.library import load_op
from kgen.runtime import dispatch, prepare
from kgen.runtime.c import backend, processor
from kgen.runtime.selection import select
from kgen.toolchain import cc

OURS = {str(case): case for case in CASES if not case.op.is_gemm}
# The other instruction sets leave out the cases that differ only in their program.
LOOPS = ("add", "mul", "requantize", "embedding", "gather", "transpose", "integers", "softmax_u8", "quantize", "pool")
ADD, SOFTMAX, DYNAMIC = map(load_op, ("broadcast_add_u8", "softmax_u8", "quantize_u8_dynamic"))


@pytest.fixture(params=EVERY_ISA)
def target(request, monkeypatch):
    """With three threads on any machine."""
    isa = request.param
    if cc.missing_features(isa):
        monkeypatch.setattr(backend, "open_backend", lambda *_: cpu_targets.emulated(isa))
    monkeypatch.setattr(processor, "this_processor", lambda: Processor(3, 32 << 10, 1 << 20))
    return f"c:{isa}"


def is_first(target):
    return target == f"c:{RUNNABLE[0]}"


def test_the_cases(target):
    for name, case in OURS.items():
        if is_first(target) or any(word in name for word in LOOPS):
            check(case, target)
            check(case, target, constants=False, strided=True, extreme=True)


@pytest.mark.parametrize("name", ["quantizing", "qonnx", "fp8", "fixed_point", "relu", "wide", "a_negative", "zeros"])
def test_a_pitfall(target, name):
    if target == "c:avx512" and "avx512vnni" in RUNNABLE:
        pytest.skip("these kernels are the same text as those of avx512vnni")
    [row] = [row for row in PITFALLS if row.__name__.startswith(name)]
    row(target)


def test_drawn_shapes(target):
    """Sizes lie around vectors, gangs, partial sums and tiles."""
    rng = random.Random(1)

    def size():
        return max(1, rng.choice([1, 3, 4, 16, 64, 128, 300]) + rng.randint(-1, 1))

    for seed in range(3 if target == "c:neon" else 10):
        a, b, c = rng.randint(1, 3), size(), size()
        image = sizes(B=a, D=2, H=rng.randint(3, 9), W=rng.choice([3, 8, 70]), C=c)
        window = {"window": (rng.randint(1, 3), 3), "stride": rng.randint(1, 3), "padding": rng.randint(0, 1)}
        cases = [
            Case("add", ADD, sizes(a=(a, b, c), b=rng.choice([(c,), (b, 1), (a, 1, c)]))),
            Case("table", OURS["map-requantize"].op, sizes((a, b, c))),
            Case(
                "transpose", OURS[f"map-transpose-{rng.choice(['u8', 'f16', 'f32', 'i64'])}"].op, sizes(A=a, B=b, C=c)
            ),
            Case("gather", load_op("embedding_i8"), sizes((b,), V=a, D=c)),
            Case("softmax", SOFTMAX, sizes((a, b), N=c)),
            Case("pool", load_op(rng.choice(["max_pool2d_u8", "avg_pool2d_u8"])), image, window),
        ]
        for case in cases:
            check(case, target, strided=seed % 2, seed=seed)


def test_tiles_and_threads(target):
    for case in (
        Case("sliver", ADD, sizes((2 * 16384 + 3,))),
        Case("parts", DYNAMIC, sizes((131, 1009))),
        Case("image", OURS["map-transpose-u8"].op, sizes(A=1, B=3, C=1000)),
        Case("planes", op_of("map", f"u8 [N, C] {PT}", x="f32 [C, N]"), sizes(C=3, N=9001)),
        Case("sum", op_of("reduce", "f32 [M]", "sum(x)", "N", x="f32 [N, M]"), sizes(M=70, N=1000)),
        Case(
            "inner",
            op_of("reduce", "f32 [A, M]", "mean(x * w)", "N", x="f32 [A, N, M]", w="f32 [A]"),
            sizes(A=2, M=300, N=131),
        ),
        Case("channels", load_op("max_pool2d_u8"), sizes(B=1, H=5, W=99, C=260), {"window": 3, "padding": 1}),
    ):
        check(case, target, every_choice=True)
        check(case, target, strided=True)


def test_rounding_in_whole_gangs(target):
    odd = [np.nan, np.inf, -np.inf, 2.0**31, -(2.0**31), 40000, -40000, 32767.5]
    x = {"x": np.array([*odd, *np.arange(-600, 600) / 2], np.float32)}
    for dtype, zero_point in (("u8", 0), ("u8", 255), ("i8", -128), ("i8", 3)):
        op, grid = op_of("map", f"{dtype} [N] {PT}", x="f32 [N]"), {"y_scale": 1, "y_zero_point": zero_point}
        got, right = (dispatch(prepare(op, grid, target=where), x) for where in (target, "reference"))
        np.testing.assert_array_equal(got, right)


@pytest.mark.parametrize("row", [every_shorter_quantize_rounds_as_numpy, a_remainder_is_exact])
def test_arithmetic_on_this_processor(row):
    row("c")


def test_a_gather_stays_inside_its_table_if_an_index_changes_after_its_check(target):
    layer = prepare(OURS["map-gather-elements"].op, {}, target=target)
    tensors = {"x": np.arange(5)[None], "i": np.zeros((1, 6), np.int32)}
    plan, y = select(layer.backend, layer.layers[0], layer.signature(tensors).problems[0][1])[1], np.empty(6, np.int64)
    plan.run({"x": np.arange(5), "i": np.array([5, 2**31 - 1, -1, -5, -6, -(2**31)], np.int32), "y": y}, None)
    assert y.tolist() == [4, 4, 4, 0, 0, 0]


def test_offsets_pass_32_bits():
    apart = (1 << 32) + 64
    rows = np.lib.stride_tricks.as_strided(np.zeros(apart + 70, np.uint8), (2, 70), (apart, 1))  # pages stay untouched
    rows[1] = 7
    assert dispatch(op_of("map", "u8 [M, N]", x="u8 [M, N]"), {"x": rows}, target="c").sum(axis=1).tolist() == [0, 490]


@pytest.mark.parametrize("command", ["cc -std=c99 -x c", "c++ -x c++"])
def test_the_sources_have_no_warnings(command):
    if not shutil.which(command.split()[0]):
        pytest.skip("there is no such compiler")
    ops = dict.fromkeys(case.op for case in OURS.values())
    for source in dict.fromkeys(source for op in ops for source in TARGET.sources(op, cc.host_isa())[1:]):
        flags = [flag for flag in cc.flags(source) if flag.startswith("-m")]
        arguments = [*command.split(), *flags, "-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-"]
        done = subprocess.run(arguments, input=source.text, text=True, capture_output=True)
        assert not done.returncode, done.stderr
