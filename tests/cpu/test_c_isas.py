"""The instruction sets that other tests leave out, how one is chosen, and the check of those that have never run."""

import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import cpu_targets
import numpy as np
import op_cases
import pytest
from cpu_targets import POSSIBLE, check
from op_specs import matmul

from kgen.emitters.c.isa import ISAS
from kgen.errors import KgenWarning
from kgen.ops.library import load_op
from kgen.runtime.c import backend, processor
from kgen.toolchain import cc, features

CASES = {str(case): case for case in op_cases.CASES}
SLOW = pytest.mark.slow


def on(quick="", slow=""):
    """Those that the tests of every instruction set do not take on this machine."""
    names = [isa for isa in f"{quick} {slow}".split() if isa in POSSIBLE and isa not in cpu_targets.RUNNABLE]
    return pytest.mark.parametrize("isa", [pytest.param(isa, marks=[SLOW] * (isa in slow.split())) for isa in names])


@on("i8mm avxvnni armv8", "avx512vnni")
def test_bytes_at_the_ends_of_their_range(isa):
    op, tile = load_op("linear_w8a8"), ISAS[isa].integer_tiles[0]
    for m, k in ((1, 1), (2, 7), (3, 8), (4, 9), (tile.rows - 1, 64), (2 * tile.rows, 3001)):
        check(op, isa, (m, 2 * tile.panels * ISAS[isa].lanes - 1, k), seed=m, extreme=True)


@on("i8mm", "armv8")
def test_products_of_the_least_signed_bytes(isa):
    op = matmul("dtype: i8", "dtype: i8")
    least = np.full((16, 40), -128, np.int8)
    assert (cpu_targets.check_inputs(op, isa, {"x": least[:3], "w": least}) == 40 * 128 * 128).all()


@on("i8mm avxvnni", "armv8 avx512vnni avx512")
def test_a_format_with_offsets_for_every_count_of_rows(isa):
    rows = ISAS[isa].block_tile.rows
    for m in range(rows + 1, 2 * rows + 1, 1 if isa == "i8mm" else 4):
        check(load_op("linear_q4_k_a8"), isa, (m, 21, 768), seed=m, extreme=True)


@on("i8mm", "avxvnni")
def test_a_gemv_of_levels_that_fill_a_byte(isa):
    check(load_op("linear_q8_0_a8"), isa, (1, 21, 96), extreme=True)


@pytest.fixture
def target(isa, monkeypatch):
    monkeypatch.setattr(backend, "open_backend", lambda *_: cpu_targets.emulated(isa))
    return f"c:{isa}"


@on("i8mm", "avxvnni")
@pytest.mark.parametrize("name", ["3x3", "stem"])
def test_a_convolution(target, name):
    op_cases.check(CASES[f"convolution-{name}"], target, extreme=True)


@on(slow="avxvnni armv8")
def test_a_depthwise_convolution(target):
    op_cases.check(CASES["convolution-depthwise"], target, extreme=True)


@on(slow="i8mm avxvnni avx512vnni")
def test_attention_in_integers(isa):
    check(load_op("attention_q8_0_a8"), isa, {"T": 20, "H": 4, "Hkv": 2, "S": 40, "D": 64, "Dv": 64})


def test_features_are_those_that_linux_lists():
    listed = Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else pytest.skip("needs Linux")
    for name, word in {"AVX2": "avx2", "AVXVNNI": "avx_vnni", "ASIMDDP": "asimddp", "I8MM": "i8mm"}.items():
        assert (name in features.present.__wrapped__()) == (word in listed)


@pytest.fixture
def an_arm(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(features, "present", features.present.__wrapped__)
    monkeypatch.setattr(cc, "compiler_fault", lambda isa: None)


@pytest.mark.parametrize(
    ("first", "second", "best"), [(0x8FF, 0, "armv8"), (0x10119FFF, 0, "neon"), (0xDFFFFFFF, 0x1F201, "i8mm")]
)
def test_linux_on_arm_takes_the_best_that_its_hwcaps_allow(an_arm, monkeypatch, first, second, best):
    library = SimpleNamespace(getauxval=lambda entry: {16: first, 26: second}[entry])
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(features.ctypes, "CDLL", lambda _: library)
    assert cc.host_isa() == best


@pytest.mark.parametrize(("has_i8mm", "best"), [(0, "neon"), (1, "i8mm")])
def test_macos_is_asked_by_sysctl(an_arm, monkeypatch, has_i8mm, best):
    numbers = {"optional.neon": 1, "optional.arm.FEAT_DotProd": 1, "optional.arm.FEAT_I8MM": has_i8mm, "activecpu": 8}
    fast = {"physicalcpu": 4, "l1dcachesize": 128 << 10, "l2cachesize": 16 << 20, "cpusperl2": 4}
    numbers |= {f"perflevel0.{name}": number for name, number in fast.items()}
    values = {f"hw.{name}".encode(): number.to_bytes(4, sys.byteorder) for name, number in numbers.items()}
    values[b"machdep.cpu.brand_string"] = b"Apple M2\0"

    def sysctlbyname(name, value, size, *_):
        if name in values:
            value.raw, size._obj.value = values[name], len(values[name])
        return -(name not in values)

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(features.ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(processor, "_cache_bytes", processor._cache_bytes.__wrapped__)
    monkeypatch.delenv("KGEN_NUM_THREADS", raising=False)
    found = processor.this_processor()
    assert (found.threads, found.level1_bytes, found.level2_bytes) == (4, 128 << 10, 4 << 20)
    assert (cc.host_isa(), processor.model.__wrapped__()) == (best, "arm64 Apple M2")


on_x86 = pytest.mark.skipif("avxvnni" not in POSSIBLE or bool(cc.compiler_fault("avxvnni")), reason="needs AVX2")


@on_x86
def test_a_compiler_that_is_too_old_gives_way(tmp_path, monkeypatch):
    (old := tmp_path / "old.sh").write_text('case "$*" in *-mavxvnni*) echo unknown flag >&2; exit 1;; esac; cc "$@"\n')
    monkeypatch.setattr(features, "present", lambda: {feature.name for feature in ISAS["avxvnni"].features})
    assert cc.host_isa() == "avxvnni"
    monkeypatch.setenv("CC", shlex.join(["sh", str(old)]))
    assert backend.open_backend("", None, "").target == "c:avx2"
    with pytest.warns(KgenWarning, match="(?s)c:avx2 stands in for c:avxvnni.*unknown flag"):
        assert backend.open_backend("avxvnni", None, "").target == "c:avx2"


# A user's program, on a processor whose AVX-VNNI is the model. It prints each layer's machine, and what was checked.
PROGRAM = """
import pickle, sys, warnings
import cpu_targets, x86_model, numpy as np, kgen
from onnx import TensorProto, helper, numpy_helper
from kgen.ops.library import load_op
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.runtime.c import probe, processor
from kgen.toolchain import features

name, how = sys.argv[1:]
processor.model = lambda: name
features.present().difference_update([each for each in features.present() if each.startswith("AVX512")])
features.present().add("AVXVNNI")
cpu_targets.MODELLED.append("avxvnni")
if how == "wrong":
    x86_model.INSTRUCTIONS["vpdpbusd"] = "u32", x86_model.INSTRUCTIONS["vpdpbusd"][1].replace("a->u8", "a->i8")
checked, find_fault = [], probe._find_fault
probe._find_fault = lambda backend, layer: checked.append(layer) or find_fault(backend, layer)

arrays = sample_inputs(load_op("linear_w8a8"), (5, 32, 40))
x = {"x": arrays.pop("x")}
ports = ("x", TensorProto.UINT8, [5, 40]), ("y", TensorProto.INT32, [5, 32])
node, w = helper.make_node("MatMulInteger", ["x", "w"], ["y"]), numpy_helper.from_array(arrays["w"].T, "w")
proto = helper.make_model(helper.make_graph([node], "g", *([helper.make_tensor_value_info(*p)] for p in ports), [w]))
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    layer = pickle.loads(pickle.dumps(prepare("linear_w8a8", arrays, target="c")))
    assert np.array_equal(dispatch(layer, x), dispatch("linear_w8a8", arrays | x, target="reference"))
    model = kgen.compile(proto, target="c")
    assert np.array_equal(model.run(x)["y"], x["x"].astype(np.int32) @ arrays["w"].T.astype(np.int32))
print(layer.layers[0].packed.machine, len(checked), *(each.message for each in warned))
"""


def run_program(name, how):
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, "-c", PROGRAM, str(name), how]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@on_x86
def test_a_kernel_that_fails_its_check_gives_way(tmp_path):
    said = run_program(tmp_path, "wrong")
    assert said.startswith("c:avx2 2 linear_w8a8 takes c:avx2, since with c:avxvnni on this processor it fails a check")
    assert said.count("takes c:avx2") == 2


@SLOW
@on_x86
def test_a_kernel_that_passes_is_checked_only_once(tmp_path):
    assert [run_program(tmp_path, "right") for _ in range(2)] == ["c:avxvnni 2\n", "c:avxvnni 0\n"]
