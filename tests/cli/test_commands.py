import gguf
import numpy as np
import pytest
from commands import ROOT, kgen

import kgen as package

SMALL = ("--shape", "M=3,N=40,K=256")
SLICES = ROOT.parent / "shared/models/slices.gguf"


def rows(out, op):
    """The error and the time of each of an op's rows in the table of `kgen bench`."""
    lines = [line.split() for line in out.splitlines() if f" {op} " in f" {line}" and ",N=" in line]
    return [(float(words[words.index(op) + 6]), float(words[words.index(op) + 2])) for words in lines]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny model.gguf"
    writer, rng, kind = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0), gguf.GGMLQuantizationType.Q8_0
    for name, shape in {"[bold]q\x1b[2J": (24, 64), "k": (24, 64), "experts": (3, 8, 96)}.items():
        writer.add_tensor(name, gguf.quantize(rng.standard_normal(shape, np.float32), kind), raw_dtype=kind)
    writer.add_tensor("norm", np.ones(64, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_version_and_help():
    assert kgen("--version").out == f"kgen {package.__version__}\n"
    assert {"build", "autotune", "bench", "explain"} <= set(kgen("--help").out.split())


def test_bench_prints_error_and_speed():
    out = kgen("bench", "linear_w8a8", "linear_q8_0_a8", "linear_q8_0", *SMALL).out
    [(exact, time)], [(int8, _)], [(floats, _)] = (rows(out, f"linear_{n}") for n in ("w8a8", "q8_0_a8", "q8_0"))
    assert time > 0 and exact == 0 and floats < 1e-5 and 1e-3 < int8 < 1e-2


def test_bench_runs_the_matrices_of_a_model(model):
    out = kgen("bench", model, "--shape", "M=1", "--shape", "M=5").out
    assert len(rows(out, "linear_q8_0_a8")) == len(rows(out, "linear_q8_0")) == 4
    assert r"'[bold]q\x1b[2J' and 1 more" in out and "experts[0] and 2 more" in out and "norm" not in out
    assert "M=5,N=8,K=96" in out and "The sum over all matrices, by linear_F at M=5" in out


@pytest.mark.skipif(not SLICES.exists(), reason="needs the shared models")
def test_bench_on_real_weights():
    out = kgen("bench", SLICES, "--shape", "M=8").out
    for name in ("q4_k", "q6_k", "q5_0", "q8_0"):
        assert rows(out, f"linear_{name}")[0][0] < 1e-5 and rows(out, f"linear_{name}_a8")[0][0] < 1e-2


@pytest.mark.slow
def test_autotune_takes_a_model_or_the_last_build(model, tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE", str(tmp_path / "cache"))
    assert "Stored 4 records" in kgen("autotune", model, "--shape", "M=2", "--target", "reference", "--again").out
    monkeypatch.chdir(tmp_path)
    assert "run `kgen build specs/` first" in kgen("autotune", status=1).err
    kgen("build", "dequantize_u8", "--target", "c")
    assert kgen("autotune", *SMALL).out.startswith("dequantize_u8 M=3,N=40 on c:")


def test_explain_an_op():
    out = kgen("explain", ROOT / "examples/residual_gelu.yaml", *SMALL, "--steps").out
    for expected in ("(code - x_zero_point) * x_scale", "gelu(acc + bias) + skip", "result = t", "(chosen: "):
        assert expected in out


def test_weights_of_the_type_of_x_come_with_the_call(tmp_path):
    spec = tmp_path / "floats.yaml"
    spec.write_text("""
op: floats
kind: matmul
inputs:
  w: {dtype: x, layout: [N, K]}
  x: {dtype: [f32, bf16], layout: [M, K]}
output:
  y: {dtype: x, layout: [M, N]}
""")
    [(error, _)] = rows(kgen("bench", spec, *SMALL, "--target", "reference").out, "floats")
    assert error < 1e-6


def test_explain_counts_the_blocks_of_scales(tmp_path):
    spec = tmp_path / "lookup.yaml"
    spec.write_text("""
op: lookup
kind: map
inputs:
  table: {dtype: i8, layout: [V, D], grid: {per: D, block: 32, symmetric: true}}
  ids: {dtype: i32, layout: [T], indexes: V}
output:
  y: {dtype: f32, layout: [T, D]}
""")
    out = kgen("explain", spec, "--target", "reference").out
    assert "[V, ceil(D/32)]" in out and "positions along V" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("build", "nowhere/"), "nowhere/: no such file or folder"),
        (("build", "linear_w8a8", "--target", "metal"), "there is no target 'metal'"),
        (("build", "linear_w8a8", "--target", "c:sse"), "there is no target 'c:sse'"),
        (("build", "linear_w8a8", "--arch", "ampere"), "'ampere' is not a CUDA architecture"),
        (("build", "linear_w8a8", "--arch", "sm_61"), "It needs sm_80 or later"),
        (("build", "linear_w8a8", "--target", "c:neon,c:avx2"), "Build it on a machine of its own architecture"),
        (("build", "linear_w8a8", "--target", "c", "--arch", "sm_80"), "--arch is for CUDA"),
        (("build", "linear_w8a8", "--target", "c", "-o", "file"), "cannot write the build in file"),
        (("build", "bad.yaml"), "bad.yaml:2: kind: unknown value 'matmull'. Did you mean 'matmul'?"),
        (("bench", "linear_q4k"), "Did you mean 'linear_q4_k'?"),
        (("bench", "linear_q4_k", "--shape", "K=100"), "K = 100 is not whole blocks of q4_k"),
        (("bench", "linear_q4_k", "--shape", "M=0"), "cannot read the shape 'M=0'"),
        (("bench", "linear_q4_k", "--shape", "N=4,096"), "cannot read the shape 'N=4,096'"),
        (("bench", "linear_q4_k", "--shape", "M=1,M=2"), "Give each axis once"),
        (("bench", "linear_q4_k", "--dtype", "i8"), "cannot be 'i8'. It is f32 or f16 or bf16"),
        (("bench", "linear_w8a8", "--shape", "N=2000000000,K=2000000000"), "GiB; there are"),
        (("bench", "missing.gguf"), "missing.gguf: cannot be read"),
        (("bench", "missing.gguf", "--shape", "N=8"), "Give only M"),
        (("autotune", "linear_w8a8", *SMALL, "--target", "gpu"), "there is no target 'gpu'"),
        (("explain", "bad.yaml"), "bad.yaml:2: kind"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    (tmp_path / "bad.yaml").write_text((ROOT / "specs/ops/linear_w8a8.yaml").read_text().replace("matmul", "matmull"))
    [line] = kgen(*arguments, status=1).err.splitlines()
    assert line.startswith("kgen: ") and message in line
