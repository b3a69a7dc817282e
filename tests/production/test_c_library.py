"""The header and library that a build gives, held against the same ops through Python."""

import ctypes
import platform
import shutil
import subprocess

import checkpoints
import numpy as np
import pytest
from c_caller import Library, Problem, SampledCall, as_stored, buffer, has_guards
from commands import ROOT, kgen
from random_ops import random_op

from kgen.emitters.c.library.call import library_call
from kgen.ops.library import load_op, op_names
from kgen.ops.reader import make_op
from kgen.reference.compare import mismatch
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.spec.dtypes import BF16
from kgen.toolchain import c_library, cc
from kgen.tuning.workbench import as_given

pytestmark = pytest.mark.skipif(not c_library.IS_POSSIBLE, reason="the library is for Linux")

SPECS = {
    "unsigned": """
op: unsigned
kind: matmul
inputs:
  x: {dtype: i8, layout: [M, K], grid: {per: M}}
  w: {dtype: u8, layout: [K, N], grid: {per: N, narrow: true}}
  int: {dtype: f32, layout: [M, N]}
output:
  y: {dtype: f32, layout: [M, N]}
fusion: acc + int
""",
    "mixed": """
op: mixed
kind: elementwise
inputs:
  x: {dtype: f32, layout: [M, N]}
  row: {dtype: f32, layout: [M]}
  column: {dtype: f16, layout: [N]}
output:
  y: {dtype: bf16, layout: [M, N]}
fusion: x * row + column
""",
    "experts": """
op: experts
kind: contraction
inputs:
  x: {dtype: f32, layout: [E, M, K]}
  w: {format: awq, layout: [E, N, K]}
output:
  y: {dtype: f32, layout: [E, M, N]}
""",
    "dot": """
op: dot
kind: contraction
inputs:
  a: {dtype: f32, layout: [K]}
  b: {dtype: f32, layout: [K]}
output:
  y: {dtype: f32, layout: []}
""",
    "columns": """
op: columns
kind: contraction
inputs:
  x: {dtype: f32, layout: [K, T]}
  w: {format: q8_0, layout: [N, K]}
output:
  y: {dtype: f32, layout: [T, N]}
""",
}
USUAL = [
    *("linear_q8_0_a8", "linear_gptq_a8", "linear_fp8", "dequantize_awq", "dequantize_q4_k"),
    *(
        "dequantize_nvfp4_modelopt",
        "dequantize_matmul_nbits",
        "requantize_u8",
        "quantize_i8_dynamic",
        "unsigned",
        "mixed",
    ),
    *("dequantize_gptq(bits=7, group=32)", "linear_nvfp4_modelopt_a8"),
]
IMAGES = {"B": 2, "H": 10, "W": 9, "C": 12}
ANY_RANK = ["conv2d_w8a8", "max_pool2d_u8", "matmul_f32", "broadcast_add_u8", "softmax_u8", "embedding_i8"]
ANY_RANK += ["route", "scatter_q8_0"]
COMPLETE = ["linear_w8a8", "linear_q4_0_a8"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    for name, text in SPECS.items():
        (folder / f"{name}.yaml").write_text(text)
    named = [name for name in USUAL if name not in SPECS]
    kgen("build", *named, *ANY_RANK, folder, "-o", folder / "usual", "--target", "c", "-j", 1)
    kgen("build", *COMPLETE, "-o", folder / "complete", "--target", "c", "--complete", "-j", 1)
    return folder


@pytest.fixture(scope="module")
def usual(folder):
    return Library(folder / "usual")


@pytest.fixture(scope="module")
def complete(folder):
    return Library(folder / "complete")


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setenv("KGEN_NUM_THREADS", "3")


class Call:
    def __init__(self, library, op, shape, x_type=0, **changed):
        self.library, self.op, self.problem = library, op, Problem(*shape, 3, x_type)
        arrays = sample_inputs(op, shape)
        constants, self.tensors = as_given(op, arrays | changed)
        self.layer = prepare(op, constants, target="c")
        self.arrays = {
            name: np.array(a, order="C")
            for name, a in (constants | self.tensors | as_stored(op, arrays.get(op.w.name))).items()
            if not isinstance(a, dict)
        }
        outputs = self.layer.signature(self.tensors).outputs
        self.outputs = {o.slot.name: buffer(int(np.prod(o.shape)) * o.slot.dtype.size, 4) for o in outputs}
        self.packed = library.packed(op, self.problem, self.arrays)
        status, size = library.sizes(op, "workspace_bytes", self.problem)
        assert status == "OK"
        self.workspace = buffer(size, 1)

    def run(self, **changed):
        given = {"problem": self.problem, "packed": self.packed, "workspace": self.workspace}
        given = {name: changed.pop(name, value) for name, value in given.items()}
        return self.library.run(self.op, arrays=self.arrays | self.outputs | changed, **given)

    def check(self):
        assert self.run() == "OK"
        expected = dispatch(self.layer, self.tensors)
        for got, wanted in zip(self.outputs.values(), expected if self.op.is_dynamic else [expected], strict=True):
            assert got.tobytes() == wanted.tobytes(), (self.op.name, self.problem.m, self.problem.n, self.problem.k)
        assert all(map(has_guards, [self.workspace, *self.outputs.values()]))


def shapes(op, rows):
    if not (op.is_gemm or op.is_decode):
        return [(m, n, 1) for m, n in [(1, 1), (700, 3), (5, 17), (130, 1000), (1, 70001), (0, 4), (3, 0)]]
    unit = op.format.weights if op.format else 13
    sizes = [(70, 3 * unit), (1, unit), (136, 2048 // unit * unit), (8, 0), (0, unit)]
    return [(m, n, k) for m in (rows if op.is_gemm else [1]) for n, k in sizes]


@pytest.mark.parametrize("name", USUAL)
def test_the_bits_are_pythons(usual, folder, name):
    op = load_op(folder / f"{name}.yaml" if name in SPECS else name)
    for shape in shapes(op, [0, 1, 37]):
        Call(usual, op, shape).check()


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("linear_gptq_a8", lambda: checkpoints.gptq(40, 200)),
        ("linear_nvfp4_modelopt_a8", lambda: checkpoints.modelopt(19, 48)),
    ],
)
def test_checkpoints_with_a_short_last_block(usual, name, make):
    op, (arrays, weights) = load_op(name), make()
    (n, k), given = weights.shape, {f"w_{key}": np.array(array) for key, array in arrays.items()}
    for m in (1, 9):
        problem, x = Problem(m, n, k), np.random.default_rng(0).standard_normal((m, k), np.float32)
        y, scratch = buffer(4 * m * n), buffer(usual.sizes(op, "workspace_bytes", problem)[1])
        assert usual.run(op, problem, usual.packed(op, problem, given), {"x": x, "y": y}, scratch) == "OK"
        assert np.linalg.norm(y.view("f4").reshape(m, n) - x @ weights.T) < 0.01 * np.linalg.norm(x @ weights.T)


def test_a_usual_build_runs_a_few_rows_one_by_one(usual):
    call = Call(usual, load_op("linear_q8_0_a8"), (3, 40, 128))
    assert call.run() == "OK"
    assert call.outputs["y"].tobytes() == b"".join(dispatch(call.layer, {"x": x}).tobytes() for x in call.tensors["x"])


@pytest.mark.parametrize("name", COMPLETE)
def test_a_complete_build_plans_as_python_does(complete, name):
    op = load_op(name)
    for shape in shapes(op, [1, 2, 5, 7, 300]):
        (call := Call(complete, op, shape)).check()
        assert call.workspace.size == call.layer.workspace_bytes(call.tensors), shape


def test_types_of_x(usual, complete):
    Call(complete, load_op("linear_q4_0_a8").with_x_dtype(BF16), (9, 20, 64), x_type=3).check()
    assert usual.sizes(load_op("linear_q8_0_a8"), "workspace_bytes", Problem(1, 1, 32, 1, 3)) == ("NOT_BUILT", 7)


def test_sums_at_the_limit_of_32_bits(complete):
    op = load_op("linear_w8a8")
    Call(complete, op, (7, 20, 64), bias=np.full(20, 2**31 - 1, np.int32)).check()
    arrays = Call(complete, op, (1, 1, 64)).arrays | {"w": np.full((1, 140_000), -128, np.int8)}
    problem = Problem(1, 1, 140_000)
    _, size, scratch = complete.sizes(op, "pack_bytes", problem)
    assert complete.pack(op, problem, arrays, buffer(size), buffer(scratch)) == "SUM_TOO_LONG"


def test_bad_calls_have_a_status_and_write_nothing(usual):
    op = load_op("linear_q8_0_a8")
    call = Call(usual, op, (9, 20, 64))
    x, y = call.arrays["x"].reshape(-1), call.outputs["y"]
    for status, name, changed in [
        ("WRONG_LENGTH", "x", {"x": x[:-1]}),
        ("WRONG_LENGTH", "y", {"y": y[:-1]}),
        ("WRONG_LENGTH", "packed", {"packed": call.packed[:-1]}),
        ("NULL_POINTER", "x", {"x": None}),
        ("MISALIGNED", "x", {"x": buffer(x.nbytes, 2)}),
        ("MISALIGNED", "packed", {"packed": buffer(call.packed.size, 8)}),
        ("OVERLAP", "y", {"y": x}),
        ("SHORT_WORKSPACE", "workspace", {"workspace": call.workspace[:-1]}),
        ("WRONG_PACKING", "packed", {"problem": Problem(9, 19, 64)}),
        ("WRONG_PACKING", "packed", {"packed": Call(usual, load_op("linear_fp8"), (9, 20, 64)).packed}),
        ("BAD_SIZE", "", {"problem": Problem(-1, 20, 64)}),
    ]:
        assert (call.run(**changed), usual.native.kgen_refused_tensor().decode()) == (status, name)
        assert (y == 0xA5).all()
    for sizes in [(1, 1, 33), (2**31, 1, 32), (2**30, 2**30, 32)]:
        assert usual.sizes(op, "workspace_bytes", Problem(*sizes)) == ("BAD_SIZE", 7)


@pytest.mark.parametrize(
    ("name", "status", "changed"),
    [
        ("linear_q8_0_a8", "WRONG_LENGTH", {"w": np.zeros(8 * 8 * 34 + 1, np.uint8)}),
        ("linear_fp8", "BAD_VALUE", {"x_scale": np.zeros(1, np.float32)}),
        ("unsigned", "BAD_VALUE", {"w_zero_point": np.uint8([0] * 7 + [255])}),
        ("unsigned", "OK", {"w_zero_point": np.uint8([0] * 7 + [254])}),
        ("linear_gptq_a8", "BAD_VALUE", {"w_g_idx": np.arange(256, dtype=np.int32) % 2}),
        ("linear_gptq_a8", "OK", {"w_g_idx": np.arange(256, dtype=np.int32) // 128}),
    ],
)
def test_constants_are_checked(usual, folder, name, status, changed):
    call = Call(usual, load_op(folder / f"{name}.yaml" if name in SPECS else name), (1, 8, 256))
    scratch = buffer(usual.sizes(call.op, "pack_bytes", call.problem)[2])
    assert usual.pack(call.op, call.problem, call.arrays | changed, call.packed, scratch) == status


@pytest.mark.parametrize(
    ("name", "sizes", "settings"),
    [
        ("conv2d_w8a8", IMAGES | {"O": 20, "KH": 3, "KW": 2}, {"stride": (2, 1), "padding": ((1, 2), (-1, 0))}),
        ("conv2d_w8a8", IMAGES | {"O": 12, "KH": 3, "KW": 3}, {"groups": 12, "dilation": 2, "reverse": (0, 1)}),
        ("conv2d_w8a8", IMAGES | {"B": 0, "O": 6, "KH": 1, "KW": 1}, {"groups": 3}),
        ("max_pool2d_u8", IMAGES, {"window": 3, "stride": 2, "ceil_mode": True}),
        ("max_pool2d_u8", IMAGES, {"window": (2, 3), "stride": 2, "padding": 1}),
        ("matmul_f32", {"M": 7, "N": 9, "K": 33, "...": (2, 3), "x": (2, 1), "w": (3,)}, {}),
        ("broadcast_add_u8", {"...": (4, 5, 70), "a": (4, 1, 70), "b": (5, 1)}, {}),
        ("broadcast_add_u8", {"...": (0, 3), "a": (0, 1), "b": (3,)}, {}),
        ("softmax_u8", {"...": (2, 3), "N": 50}, {}),
        ("embedding_i8", {"...": (2, 3), "V": 11, "D": 40}, {}),
        ("route", {"...": (2, 3), "E": 40}, {"k": 3}),
        ("scatter_q8_0", {"...": (2,), "T": 9, "S": 4, "D": 64}, {}),
        ("experts", {"E": 3, "M": 2, "N": 24, "K": 256}, {}),
        ("dot", {"K": 70}, {}),
        ("columns", {"T": 9, "N": 24, "K": 64}, {}),
    ],
)
def test_every_kind_of_op(usual, folder, name, sizes, settings):
    call = SampledCall(usual, load_op(folder / f"{name}.yaml" if name in SPECS else name), sizes, settings)
    status, got = call.run()
    assert (status, mismatch(call.op, call.inputs, got, call.attributes)) == ("OK", None)
    if call.op.kind in ("convolution", "pool"):
        found = (ctypes.c_int64 * 2)()
        assert not getattr(usual.native, f"kgen_{name}_output_sizes")(call.problem(), found)
        assert tuple(found) == got["y"].shape[1:3]


def test_every_shipped_or_drawn_op_has_a_plan():
    shipped = [load_op(name) for name in op_names() if not name.startswith(("linear_", "dequantize_"))]
    shipped = [op for op in shipped if all(t.format.name in ("q4_k", "gptq") for t in op.tensors if t.format)]
    for op in (*shipped, *(make_op(random_op(seed).spec) for seed in range(40))):
        assert library_call(op).plan.calls


def test_bad_sizes_indices_and_sums_of_any_op(usual):
    conv = SampledCall(usual, load_op("conv2d_w8a8"), IMAGES | {"O": 4, "KH": 1, "KW": 1})
    add = SampledCall(usual, load_op("broadcast_add_u8"), {"...": (2, 3)})
    for call, changed in [
        *((conv, {name: value}) for name, value in [("groups", 5), ("kh", 0), ("stride", (-1, 1)), ("h", 2**40)]),
        (conv, {"padding": ((2**63 - 1, 0), (0, 0))}),
        *((add, {"b_axes": axes}) for axes in [(1, (2,)), (7, ()), (-1, ()), (6, (2**30,) * 4 + (2, 3))]),
    ]:
        assert usual.sizes(call.op, "workspace_bytes", call.problem(**changed)) == ("BAD_SIZE", 7), changed
    lookup = SampledCall(usual, load_op("embedding_i8"), {"...": (2,), "V": 11, "D": 8})
    assert [lookup.run(ids=np.int64([0, last]))[0] for last in (-11, 10, -12, 11)] == ["OK"] * 2 + ["BAD_INDEX"] * 2
    long = SampledCall(usual, conv.op, {"B": 1, "H": 1, "W": 1, "C": 140_000, "O": 1, "KH": 1, "KW": 1})
    assert [long.run(w=np.full(140_000, code, np.int8))[0] for code in (1, -128)] == ["OK", "SUM_TOO_LONG"]


def test_the_header_is_c_and_cpp_and_has_every_op(usual, folder):
    assert all(f"kgen_{name}_run(" in usual.header for name in (*ANY_RANK, *SPECS))
    for language, standard in [("c", "c99"), ("c++", "c++11")][: 1 + bool(shutil.which("g++"))]:
        flags = ["-x", language, f"-std={standard}", "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only"]
        subprocess.run(["cc", *flags, folder / "usual" / c_library.HEADER], check=True)


def test_the_example_needs_only_the_header_and_the_library(folder, tmp_path):
    lib = shutil.copytree(folder / "usual/c/lib", tmp_path / "lib")
    options = [f"-I{lib}", f"-L{lib}", "-lkgen", f"-Wl,-rpath,{lib}", "-Wall", "-Werror", "-o", tmp_path / "linear"]
    subprocess.run(["cc", ROOT / "examples/linear.c", *options], check=True)
    assert subprocess.check_output([tmp_path / "linear"], text=True, env={}) == "32.0 64.0 96.0\n-8.0 -16.0 -24.0\n"
    if platform.machine() == "x86_64" and cc.host_isa() != "portable" and shutil.which("qemu-x86_64"):
        old = subprocess.run(["qemu-x86_64", "-cpu", "Nehalem", tmp_path / "linear"], capture_output=True, text=True)
        assert old.returncode == 1 and "this processor lacks" in old.stderr
