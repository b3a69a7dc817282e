import hashlib
import json
import os
import shutil

import pytest
from commands import ROOT, finish, kgen, start
from op_specs import spec_text

from kgen.toolchain import cache, cc

NO_COMPILER = "/no/such/compiler"
RUN = """
import sys
import numpy as np
from kgen import KgenError
from kgen.runtime import dispatch, prepare

try:
    layer = prepare(sys.argv[1], {}, target=sys.argv[2])
    print(dispatch(layer, {"x": np.array([[1, -2]], np.float32)}).tolist(), layer.target)
except KgenError as error:
    print(type(error).__name__, error)
"""
EVERY_CALL = """
import numpy as np
from kgen.runtime import dispatch, prepare
from layers import Sample

calls = 0
for name, late in [("ffn_up", ()), ("linear_w8a8", ()), ("linear_w8a8", ("x_zero_point", "bias"))]:
    for shape in [(1, 40, 64), (2, 7, 128), (3, 24, 64), (4, 48, 64), (5, 7, 64), (16, 32, 256), (130, 200, 192)]:
        sample = Sample(name, shape)
        tensors = sample.tensors | {key: sample.constants.pop(key) for key in late}
        layer = prepare(name, sample.constants)
        for choice in layer.candidates(tensors):
            np.testing.assert_allclose(dispatch(layer.pinned(choice), tensors), sample.expected, atol=1e-4)
            calls += 1
print(calls)
"""


def write_op(folder, name, fusion):
    text = spec_text("elementwise", "dtype: f32, layout: [M, N]", fusion, x="dtype: f32, layout: [M, N]")
    (folder / f"{name}.yaml").write_text(text.replace("op: test", f"op: {name}"))


@pytest.fixture
def specs(tmp_path):
    (folder := tmp_path / "specs").mkdir()
    write_op(folder, "twice", "x * 2")
    write_op(folder, "positive", "relu(x)")
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def build(specs, out, target="c:portable", status=0):
    return kgen("build", specs, "-o", out, "--target", target, "-j", 1, status=status)


def manifest(out):
    return json.loads((out / "manifest.json").read_text())


def files_of(out, op):
    built = manifest(out)
    digests = [digest for variant in built["ops"][op].values() for digest in variant["kernels"]]
    return [out / name for digest in digests for name in built["kernels"][digest]["files"]]


def stamps(out):
    return {path: (path.stat().st_mtime_ns, path.stat().st_ino) for path in out.rglob("*") if path.is_file()}


def assert_whole(out):
    """The folder holds what its manifest lists, and nothing else."""
    built = manifest(out)
    listed = {name: sha for kernel in built["kernels"].values() for name, sha in kernel["files"].items()}
    held = {str(path.relative_to(out)): hashlib.sha256(path.read_bytes()).hexdigest() for path in stamps(out)}
    del held["manifest.json"]
    assert held == listed | built["specs"] | built["libraries"]


def run(op, target="c", **variables):
    return finish(start("-c", RUN, op, target, **variables)).strip()


def test_a_build_has_sources_and_binaries_for_each_target(specs, out):
    kgen("build", specs, "-o", out, "--arch", "sm_80,sm_90a", "-j", 2)
    assert_whole(out)
    machines = {f"c:{cc.host_isa()}", "cuda:sm_80", "cuda:sm_90a"}
    assert {name: set(variants) for name, variants in manifest(out)["ops"].items()} == dict.fromkeys(
        ("twice", "positive"), machines
    )
    files = files_of(out, "twice")
    assert {(path.parent.name, path.suffix) for path in files} >= {
        *(("c", ".c"), ("c", ".so"), ("cuda", ".cu"), ("cuda", ".cubin"))
    }
    assert all(path.read_bytes().startswith(b"\x7fELF") for path in files if path.suffix in (".so", ".cubin"))


def test_only_what_changed_is_built_again(specs, out, monkeypatch):
    build(specs, out)
    before, twice = stamps(out), [path.read_bytes() for path in files_of(out, "twice")]
    with monkeypatch.context() as patch:
        patch.setattr("kgen.toolchain.build._emit", lambda _: pytest.fail("emitted with nothing changed"))
        assert " 0 compiled" in build(specs, out).out
    assert stamps(out) == before

    write_op(specs, "twice", "x * 3")
    build(specs, out)
    assert all(stamps(out)[path] == before[path] for path in files_of(out, "positive"))
    assert [path.read_bytes() for path in files_of(out, "twice")] != twice
    assert_whole(out)


def test_stale_files_go_and_the_users_own_stay(specs, out):
    build(specs, out)
    edited, *stale = sorted({*files_of(out, "twice")} - {*files_of(out, "positive")})
    edited.write_text("mine now")
    (notes := out / "c/notes.txt").write_text("mine")
    (specs / "twice.yaml").unlink()
    assert "stale file" in build(specs, out).out
    assert not any(path.exists() for path in stale)
    assert (edited.read_text(), notes.read_text(), list(manifest(out)["ops"])) == ("mine now", "mine", ["positive"])


def test_damage_to_a_build_is_mended(specs, out):
    build(specs, out)
    for path in (*files_of(out, "twice"), out / "manifest.json"):
        path.write_bytes(path.read_bytes()[:100])
        build(specs, out)
        assert_whole(out)


def test_a_manifest_of_something_else_is_left_alone(specs, out):
    out.mkdir()
    (out / "manifest.json").write_text('{"name": "my app"}')
    assert "was not written by this kgen" in build(specs, out, status=1).err
    assert manifest(out) == {"name": "my app"}


@pytest.mark.parametrize("text", ['{\n // mine\n "name": "app"}', '{"kgen": "^0.1", "version": 1}', "[]"])
def test_a_manifest_that_only_looks_damaged_is_left_alone(specs, out, text):
    out.mkdir()
    (out / "manifest.json").write_text(text)
    assert "was not written by this kgen" in build(specs, out, status=1).err
    assert [path.read_text() for path in stamps(out)] == [text]


@pytest.mark.parametrize("name", ["c/lib/kgen.h", "c/lib/libkgen.so", "resolved/ops/twice.yaml", "tpc/Makefile"])
def test_a_file_in_the_way_stops_the_build_before_it_writes(specs, out, name):
    (path := out / name).parent.mkdir(parents=True)
    for make in (lambda: path.write_text("mine"), lambda: path.symlink_to("nowhere")):
        make()
        assert f"{path} was not written by kgen" in build(specs, out, "c:portable,tpc", status=1).err
        assert [found for found in out.rglob("*") if not found.is_dir()] == [path]
        path.unlink()


def test_an_edited_source_stops_the_build_and_a_changed_binary_is_kept(specs, out):
    build(specs, out)
    (header := out / "c/lib/kgen.h").write_text(header.read_text() + "// mine")
    before = stamps(out)
    assert f"{header} has been edited" in build(specs, out, status=1).err
    assert stamps(out) == before
    header.unlink()
    for number in range(2):
        (out / "c/lib/libkgen.so").write_text(f"mine {number}")
        assert "It is kept as" in build(specs, out).out
    kept = sorted(out.rglob("*.changed*"))
    assert [path.read_text() for path in kept] == ["mine 0", "mine 1"]
    for path in kept:
        path.unlink()
    assert_whole(out)


def test_the_files_of_an_interrupted_build_are_known_as_kgens(specs, out, monkeypatch):
    def all_but_the_manifest(path, content, write=cache.write_whole):
        if path.name == "manifest.json":
            raise OSError("interrupted")
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(cache, "write_whole", all_but_the_manifest)
        build(specs, out, status=1)
    (specs / "positive.yaml").unlink()
    write_op(specs, "twice", "x * 3")
    build(specs, out)
    assert_whole(out)


def test_a_build_of_version_1_is_built_again(specs, out):
    shutil.copytree(ROOT / "tests/stored/v1/build", out)
    write_op(specs, "layer", "x * 2")
    build(specs, out)
    assert_whole(out)


def test_a_manifest_cannot_make_a_build_remove_files_outside_it(specs, out):
    build(specs, out)
    outside = specs / "twice.yaml"
    listed = {"c/../../specs/twice.yaml": hashlib.sha256(outside.read_bytes()).hexdigest()}
    (out / "manifest.json").write_text(json.dumps(manifest(out) | {"specs": listed}))
    build(specs, out)
    assert outside.exists()


def test_a_new_compiler_or_new_flags_are_a_miss(specs, out, monkeypatch):
    build(specs, out)
    monkeypatch.setattr(cc, "compiler_version", lambda: f"a compiler for {out}")
    assert " 0 compiled" not in build(specs, out).out
    usual = cc.flags
    monkeypatch.setattr(cc, "flags", lambda source: [*usual(source), "-g"])
    monkeypatch.setattr("kgen.toolchain.cache.code_checksum", lambda _: "with the new flag")
    assert " 0 compiled" not in build(specs, out).out
    assert_whole(out)


def test_a_failed_compile_is_reported_and_tried_again(specs, out, tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE", str(tmp_path / "cache"))
    with monkeypatch.context() as patch:
        patch.setattr(cc, "flags", lambda _: ["--no-such-flag"])
        assert "did not compile" in build(specs, out, status=1).err
    build(specs, out)
    assert files_of(out, "twice")


def test_builds_at_the_same_time(specs, out, tmp_path):
    arguments = ("-m", "kgen", "build", "-o", out, "--target", "c:portable")
    wanted = (specs, specs / "twice.yaml", specs / "positive.yaml")
    for process in [start(*arguments, spec, KGEN_CACHE=tmp_path / "cache") for spec in wanted]:
        finish(process)
    assert_whole(out)


def test_a_moved_build_runs_with_no_specs_no_compiler_and_no_cache(specs, out, tmp_path):
    build(specs, out)
    shutil.rmtree(specs)
    moved = out.rename(tmp_path / "a folder; $(with) 'marks'")
    alone = {"KGEN_PATH": moved, "KGEN_CACHE": tmp_path / "cache", "CC": NO_COMPILER}
    assert run("twice", **alone) == "[[2.0, -4.0]] c:portable"

    for path in files_of(moved, "twice"):
        os.truncate(path, 100)
    assert run("twice", **alone).startswith(f"MissingKernel no C compiler: cannot run '{NO_COMPILER}'")
    assert run("twice", "c:portable", KGEN_PATH=moved) == "[[2.0, -4.0]] c:portable"


def test_a_complete_build_brings_its_format_and_serves_every_call(out, tmp_path):
    specs = shutil.copytree(ROOT / "examples", tmp_path / "specs")
    kgen("build", specs / "ffn_up.yaml", "linear_w8a8", "-o", out, "--target", "c", "--complete", "-j", 1)
    shutil.rmtree(specs)
    alone = {"KGEN_PATH": out, "KGEN_CACHE": tmp_path / "cache", "CC": NO_COMPILER, "PYTHONPATH": ROOT / "tests"}
    assert int(finish(start("-c", EVERY_CALL, **alone))) > 20


def test_no_compiler_is_said_plainly(specs, out, monkeypatch):
    monkeypatch.setenv("CC", NO_COMPILER)
    assert "Install gcc or clang, or name one in CC" in build(specs, out, status=1).err


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="this machine has a driver")
def test_no_gpu_is_said_plainly(specs):
    said = run(specs / "twice.yaml", "cuda", LD_LIBRARY_PATH="")
    assert said.startswith("TargetError") and "GPU" in said


def test_an_instruction_set_that_this_processor_lacks_is_never_loaded(specs):
    isa = next(isa for isa in ("neon", "avx2") if cc.missing_features(isa))
    said = run(specs / "twice.yaml", f"c:{isa}")
    assert said.startswith("TargetError") and cc.missing_features(isa)[0] in said
