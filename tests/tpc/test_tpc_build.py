"""`kgen build --target tpc`, its Makefile, and the manual's example."""

import ctypes
import re
import shlex
import subprocess

import numpy as np
import pytest
from commands import ROOT, kgen
from op_specs import spec_text

from kgen.ops.library import load_op
from kgen.reference.compare import mismatch
from kgen.reference.samples import sample_inputs
from kgen.runtime.tpc import libraries
from kgen.toolchain.manifest import read_manifest

STAND_INS = ROOT / "kgen" / "runtime" / "tpc" / "model"
# Gives each kernel the "ELF" by which the model finds it, and refuses one whose name has "mul".
COMPILER = r"""
[ "$1" = --version ] && echo "stand-in 1" && exit
[ "$1 $2 $3 $4 $5 $7" = "-Wall -Werror -march=gaudi2 -O2 -c -o" ] || exit 2
case "${6##*/}" in *mul*) echo "error: no such thing" >&2; exit 1;; esac
printf '\177ELF\0' > "$8"
"""


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.delenv("TPC_CLANG", raising=False)
    monkeypatch.setattr("shutil.which", lambda _: None)


@pytest.fixture
def compiler(tmp_path):
    (tmp_path / "tpc-clang.sh").write_text(COMPILER)
    return shlex.join(["sh", str(tmp_path / "tpc-clang.sh")])


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_with_no_compiler_it_writes_sources_and_says_so(tmp_path, no_compiler):
    extras = {name: "dtype: u8, layout: [N], grid: per_tensor" for name in "abcde"}
    wide = spec_text(
        "elementwise", "dtype: f32, layout: [M, N]", "x+a+b+c+d+e", x="dtype: f32, layout: [M, N]", **extras
    )
    (tmp_path / "wide.yaml").write_text(wide)
    out = tmp_path / "out"
    text = kgen("build", "linear_q4_k", "add_u8", tmp_path / "wide.yaml", "-o", out, "--target", "tpc").out
    assert "sources only" in text and "Skipped test for tpc:gaudi2: it has 17 tensors" in text
    assert files(out) == {"manifest.json", *read_manifest(out).files}
    assert len(list(out.glob("tpc/kernels/*.c"))) == 11 and not list(out.rglob("*.o"))
    kgen("build", "linear_q4_k", "-o", out, "--target", "tpc")
    assert (
        not list(out.glob("tpc/kernels/*add_u8*")) and "add_u8" not in (out / "tpc" / "kgen_op_table.cpp").read_text()
    )


def test_an_op_of_several_dense_stages_is_skipped(tmp_path, no_compiler):
    operands = {"x": "dtype: i8, layout: [M, K], grid: per_tensor", "w": "format: q8_0, layout: [N, K]"}
    (tmp_path / "codes.yaml").write_text(spec_text("matmul", "dtype: f32, layout: [M, N]", **operands))
    text = kgen("build", "add_u8", tmp_path / "codes.yaml", "-o", tmp_path / "out", "--target", "tpc").out
    assert "Skipped test for tpc:gaudi2" in text and list(tmp_path.glob("out/tpc/kernels/*add_u8*"))


def test_with_a_compiler_it_compiles(tmp_path, monkeypatch, compiler):
    monkeypatch.setenv("TPC_CLANG", compiler)
    out = tmp_path / "out"
    assert "sources only" not in kgen("build", "add_u8", "-o", out, "--target", "tpc").out
    assert [path.read_bytes() for path in out.rglob("*.o")] == [b"\x7fELF\0"]
    assert "no such thing" in kgen("build", "add_u8", "mul_u8", "-o", out, "--target", "tpc", status=1).err
    assert len(list(out.glob("tpc/kernels/*mul_u8*.c"))) == 1


def test_the_makefile_builds_both_libraries(tmp_path, no_compiler, compiler):
    kgen("build", "linear_w8a8", "dequantize_q4_0", "-o", tmp_path, "--target", "tpc")
    sdk = [f"TPC_CLANG={compiler}", f"TPC_INCLUDE={STAND_INS}", f"SYNAPSE_INCLUDE={STAND_INS}"]
    settings = [f"SYNAPSE_LIBS={libraries.base_path()}", "CXXFLAGS=-O0 -Wall -Wextra -Werror"]
    subprocess.run(["make", "-C", tmp_path / "tpc", *sdk, *settings], check=True, stdout=subprocess.DEVNULL)
    glue, count = ctypes.CDLL(str(tmp_path / "tpc" / "libkgen_kernels.so")), ctypes.c_uint32(8)
    guids = (ctypes.c_char * 64 * 8)()
    assert glue.GetKernelGuids(3, ctypes.byref(count), guids) == 0
    assert {guid.value.decode() for guid in guids[: count.value]} == {path.stem for path in tmp_path.rglob("*.o")}
    assert glue.GetSuggestedManipulation(None, None) == 400  # GLUE_FAILED
    libraries.base()
    find = ctypes.CDLL(str(tmp_path / "tpc" / "libkgen_gaudi.so")).kgen_gaudi_find
    find.restype = ctypes.c_void_p
    assert find(b"linear_w8a8", b"u8") and find(b"dequantize_q4_0", None) and not find(b"linear_w8a8", b"f32")


MAIN = """
extern char kgen_model_library;
void kgen_model_use(void *library);

int main(void)
{
    static char packed[1 << 16];
    static float x[9 * 256], y[9 * 70];
    kgen_gaudi_buffer w = {"w", packed, 0, 0};
    if (fread(x, sizeof x, 1, stdin) != 1)
        return 1;
    w.bytes = fread(packed, 1, sizeof packed, stdin);
    kgen_model_use(&kgen_model_library);
    return multiply(w, x, y, 9, 70, 256) || fwrite(y, sizeof y, 1, stdout) != 1;
}
"""


def test_the_manuals_example(tmp_path):
    page, op = (ROOT / "docs" / "gaudi.md").read_text(encoding="utf-8"), load_op("linear_q4_k")
    [python], [c] = (re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL) for language in ("python", "c"))
    arrays = sample_inputs(op, (9, 70, 256))
    exec(python, names := {"blocks": arrays["w"]})
    (tmp_path / "main.c").write_text(c + MAIN)
    parts = [libraries.op_library(op).library._name, libraries.base_path()]
    paths = [f"-Wl,-rpath,{str(part).rpartition('/')[0]}" for part in parts]
    flags = ["-std=c99", "-Wall", "-Werror", f"-I{ROOT}/kgen/emitters/tpc/host"]
    subprocess.run(["cc", *flags, "main.c", *parts, *paths, "-o", "main"], cwd=tmp_path, check=True)
    ran = subprocess.run(
        [tmp_path / "main"], input=arrays["x"].tobytes() + names["packed"], capture_output=True, check=True
    )
    assert mismatch(op, arrays, {"y": np.frombuffer(ran.stdout, np.float32).reshape(9, 70)}) is None


def test_explain_gives_the_gaudi_strategy():
    assert (
        "Strategy on tpc:\n  Packed in panels of 64 channels, with codes in planes of 4: 4.5"
        in kgen("explain", "q4_k").out
    )
    text = kgen("explain", "linear_q4_k", "--target", "tpc").out
    assert re.search(r"matrix_engine \(M >= 9\): kgen_decode_q4_k_bf16_\w+, then gemm\n", text)
