"""A finished build on a machine that has no compiler, no disk to write to, or another processor."""

import importlib.util
import json
import platform
import shutil
import subprocess

import numpy as np
import onnx
import pytest
import tiny_llms
from commands import ROOT, finish, kgen, start
from graph.graph_kit import Net

from kgen.runtime import records
from kgen.toolchain import cc
from kgen.tuning import tune
from kgen.tuning.workbench import Workbench

SERVE = """
import os, sys
import numpy as np
from kgen import KgenError
from kgen.runtime import dispatch
from kgen.toolchain import cc
from layers import Sample

def refuse_writes(event, arguments):
    if event in ("os.mkdir", "os.rename") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        raise SystemExit(f"it wrote: {event} {arguments}")

present = cc.features.present()
present -= {feature for feature in present if feature.startswith(os.environ.get("WITHOUT", "-"))}
if sys.argv[2:]:
    sys.addaudithook(refuse_writes)
sample = Sample(sys.argv[1], (40, 100, 128))
try:
    layer = sample.prepare()
    np.testing.assert_array_equal(dispatch(layer, sample.tensors), sample.expected)
    print(layer.target, layer.choice(sample.tensors))
except KgenError as error:
    print(error)
"""


def serve(op, *read_only, **variables):
    return finish(start("-B", "-W", "ignore", "-c", SERVE, op, *read_only, PYTHONPATH=ROOT / "tests", **variables))


def test_a_tuned_build_serves_with_no_compiler_and_writes_nothing(tmp_path, monkeypatch):
    kgen("build", "linear_w8a8", "-o", tmp_path, "--target", "c", "--complete", "-j", 1)
    monkeypatch.setattr(records, "folder", lambda: tmp_path / "elsewhere")
    monkeypatch.setattr(Workbench, "seconds", lambda bench, choice: 1.0 if choice == bench.candidates[-1] else 2.0)
    tuned = tune("linear_w8a8", (40, 100, 128), isolate=False)
    kgen("records", "export", tmp_path)
    said = serve("linear_w8a8", "read-only", KGEN_PATH=tmp_path, KGEN_CACHE=tmp_path / "none", PATH="", CC="/none")
    assert tuned.best != tuned.default and said == f"{tuned.target} {tuned.best}\n"


@pytest.mark.skipif(platform.machine() != "x86_64" or bool(cc.missing_features("avx2")), reason="needs AVX2")
def test_a_build_for_another_processor_is_never_loaded(tmp_path, monkeypatch):
    older = {"KGEN_PATH": tmp_path, "WITHOUT": "AVX512"}
    kgen("build", "dequantize_i8", "-o", tmp_path, "--target", "c:avx512", "-j", 1)
    assert "for another processor (c:avx512 needs AVX512" in serve("dequantize_i8", CC="/none", **older)
    assert serve("dequantize_i8", **older).startswith(("c:avx2 ", "c:avxvnni "))

    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"host": "Linux riscv64"}))
    monkeypatch.setenv("KGEN_PATH", str(tmp_path))
    assert "are for Linux riscv64, and this is" in kgen("doctor", status=1).out


@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="needs the extra zig")
def test_the_zig_extra_compiles_where_there_is_no_compiler(tmp_path):
    assert serve("dequantize_i8", PATH="", CC="", KGEN_CACHE=tmp_path).startswith(f"c:{cc.host_isa()} ")
    if platform.machine() == "x86_64" and shutil.which("objdump"):
        [driver] = [path for path in tmp_path.rglob("*.so") if "runtime" in path.name]
        assert "%ymm" not in subprocess.check_output(["objdump", "-d", driver], text=True)  # it is for any processor


SERVE_MODEL = """
import sys, warnings
import numpy as np
import kgen

def refuse_writes(event, arguments):
    is_opened = event == "open" and not isinstance(arguments[0], int)
    if event in ("os.mkdir", "os.rename") or (is_opened and arguments[2] & 3):
        raise SystemExit(f"it wrote: {event} {arguments}")

sys.addaudithook(refuse_writes)
warnings.simplefilter("error")
model, reference = (kgen.compile(sys.argv[1], target=target) for target in ("c", "reference"))
for rows, bias_rows in ((1, 1), (3, 3), (70, 70), (5, 1)):
    rng = np.random.default_rng(rows)
    feed = {"x": rng.random((rows, 32), np.float32), "bias": rng.random((bias_rows, 8), np.float32)}
    [got], [want] = (each.run(feed).values() for each in (model, reference))
    np.testing.assert_allclose(got, want, 1e-5)
print("served")
"""


def test_a_built_model_serves_any_shape_with_no_compiler_and_writes_nothing(tmp_path):
    """Its positions follow the sizes, and a bias of one row breaks what the graph for all shapes assumes."""
    net = Net()
    x, bias = net.input(np.ones((1, 32), "f4"), shape=["N", 32]), net.input(np.ones((1, 8), "f4"), "bias", ["M", 8])
    count = net.Cast(net.Range(np.int64(0), net.Gather(net.Shape(x), np.int64(0)), np.int64(1)), to=1)
    y = net.Add(net.MatMul(x, np.eye(32, 8, dtype="f4")), bias)
    onnx.save(net.model(net.Mul(y, net.Unsqueeze(net.Sqrt(count), np.int64([1])))), path := tmp_path / "m.onnx")
    assert "Built 1 model" in kgen("build", path, "-o", tmp_path / "build", "--target", "c", "-j", 1).out
    alone = {"KGEN_PATH": tmp_path / "build", "KGEN_CACHE": tmp_path / "none", "PATH": "", "CC": "/none"}
    assert finish(start("-B", "-c", SERVE_MODEL, path, **alone)) == "served\n"


@pytest.mark.slow
def test_a_built_decoder_keeps_its_past_in_place_with_no_compiler(tmp_path):
    net = Net()
    past, new = (net.input(np.ones((1, 4), "f4"), name, [name, 4]) for name in ("past", "new"))
    present = net.Concat(past, net.Neg(new), axis=0)
    onnx.save(net.model(net.Abs(present), present), path := tmp_path / "m.onnx")
    kgen("build", path, "-o", tmp_path / "build", "--target", "c", "--in-place", f"past={present}", "-j", 1)
    script = f"""
import sys, numpy as np, kgen
model, past = kgen.compile(sys.argv[1], in_place={{"past": "{present}"}}), np.zeros((9, 4), "f4")
model.run({{"past": past, "new": np.ones((3, 4), "f4")}}, past_length=5)
print(past[4:, 0].tolist())
"""
    alone = {"KGEN_PATH": tmp_path / "build", "KGEN_CACHE": tmp_path / "none", "PATH": "", "CC": "/none"}
    assert finish(start("-B", "-c", script, path, **alone)) == "[0.0, -1.0, -1.0, -1.0, 0.0]\n"


@pytest.mark.slow
def test_a_built_language_model_runs_with_no_compiler(tmp_path):
    weights = tiny_llms.random_weights()
    tiny_llms.write_gguf(path := tmp_path / "m.gguf", weights)
    kgen("build", path, "-o", tmp_path / "build", "--target", "c", "--kv-cache", "q8_0", "-j", 1)
    script = """
import sys, kgen.llm
sequence = kgen.llm.load(sys.argv[1], kv_cache="q8_0").sequence()
print([sequence.feed([1] * count, all_logits=True).shape[0] for count in (70, 1, 3)])
"""
    alone = {"KGEN_PATH": tmp_path / "build", "KGEN_CACHE": tmp_path / "none", "PATH": "", "CC": "/none"}
    assert finish(start("-B", "-c", script, path, **alone)) == "[70, 1, 3]\n"
