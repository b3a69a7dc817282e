"""The schema, the fuzzer, `kgen doctor` and the cache's upkeep."""

import json
import os
import time
from collections import Counter

import fuzz_specs
import jsonschema
import pytest
from commands import ROOT, kgen

from kgen import KgenError
from kgen.ops.library import load_ops
from kgen.runtime import records
from kgen.spec.document import read_document
from kgen.toolchain import cache, upkeep
from kgen.tuning import tune


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE", str(tmp_path / "cache"))
    return cache.cache_folder()


def validator(*kind):
    schema = json.loads(kgen("schema", *kind).out)
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_every_spec_passes_the_schema():
    either, own = validator(), {kind: validator(kind) for kind in ("op", "format")}
    for path in (*ROOT.glob("specs/[of]*/*.yaml"), *ROOT.glob("examples/*.yaml"), *ROOT.glob("tests/stored/*/specs/*")):
        data = read_document(path).data | {"version": 1}
        either.validate(data)
        assert {kind: schema.is_valid(data) for kind, schema in own.items()} == {kind: kind in data for kind in own}


@pytest.mark.parametrize(
    "change",
    [
        {"fuson": "acc"},
        {"kind": "matmull"},
        {"version": 2},
        {"output": {"y": {"dtype": "u8"}}},
        {"output": {"y": {"dtype": "u8", "layout": ["M", "N"], "grid": "per_row"}}},
        {"launch": {"cuda": {"tile_m": [0]}}},
        {"launch": {"cuda": {"tile_q": 64}}},
    ],
)
def test_the_schema_finds_a_slip(change):
    data, schema = read_document(ROOT / "specs/ops/linear_w8a8.yaml").data, validator()
    assert schema.is_valid(data | {"launch": {"cuda": {"tile_m": 64}}}) and not schema.is_valid(data | change)


def test_mutated_specs_are_read_or_refused():
    outcomes = Counter()
    assert list(fuzz_specs.findings(range(600), outcomes, emits=False)) == []
    assert min(outcomes["accepted"], outcomes["refused"]) > 30


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("formats/nf4", "group: 64", f"group: {'x' * 400_000}", "the limit is 64"),
        ("ops/linear_F", "format: any", f"format: [{'q4_0,' * 90_000}]", "the limit is 256"),
        ("ops/linear_F", "[M, K]", f"[{''.join(f'A{i},' for i in range(20_000))}]", "the limit is 64"),
        ("ops/linear_F", "format: any", 'format: "~a\\0/b.yaml"', "cannot be the path"),
        ("ops/linear_F", "format: any", f"format: {'a' * 9000}.yaml", "cannot be the path"),
        ("ops/linear_F", "kind:", f"<<: [{''.join(f'{{k{i}: 1}},' for i in range(45_000))}]\nkind:", "unknown key"),
    ],
    ids=range(6),
)
def test_what_would_take_long_is_refused_quickly(tmp_path, name, old, new, message):
    (path := tmp_path / "spec.yaml").write_text((ROOT / f"specs/{name}.yaml").read_text().replace(old, new))
    start = time.process_time()
    with pytest.raises(KgenError, match=message) as refusal:
        load_ops(path)
    assert time.process_time() - start < 5 and len(str(refusal.value)) < 500


def test_doctor_passes_here_and_names_what_is_wrong(tmp_path, monkeypatch):
    assert "built, loaded and right on c:" in kgen("doctor").out
    kgen("build", "quantize_i8", "-o", tmp_path, "--target", "c", "-j", 1)
    monkeypatch.setenv("KGEN_PATH", str(tmp_path))
    assert "1 op for c:" in kgen("doctor").out
    os.truncate(next(tmp_path.glob("c/*.so")), 10)
    assert "1 file missing or changed" in kgen("doctor", status=1).out
    monkeypatch.setenv("KGEN_PATH", str(tmp_path / "typo"))
    monkeypatch.setenv("CC", "/none")
    out = kgen("doctor", status=1).out
    assert "FAIL C compiler" in out and "typo is no folder" in out and "2 problems" in out


def add(key, age=0):
    folder = cache.entry(key * 32, lambda folder: (folder / "kernel.so").write_bytes(bytes(10_000)))
    os.utime(folder, (time.time() - age,) * 2)


def test_the_limit_takes_what_is_unused_and_never_a_record(root, monkeypatch):
    tune("dequantize_i8", (1, 8, 1), target="reference", isolate=False)
    monkeypatch.setenv("KGEN_CACHE_LIMIT", "40 KB")
    old = "0" * 32
    for name, size in ((f"probes/{old}", 0), (f"cublaslt/{old}.json", 100), (f"work/{old}/a/half.so", 100)):
        cache.write_whole(root / name, bytes(size))
        os.utime(root.joinpath(*name.split("/")[:2]), (0, 0))
    for key, age in (("a", 900), ("b", 800), ("c", 700)):
        add(key, age)
    cache.entry("a" * 32, None)
    add("d")
    assert sorted(path.name[0] for path in root.glob("kernels/*")) == ["a", "c", "d"]
    assert not [*root.rglob(f"{old}*"), *root.rglob("half.so")] and len(records.every_record()) == 1


def test_a_build_is_whole_although_the_cache_cannot_hold_it(root, tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE_LIMIT", "0")
    monkeypatch.setattr(upkeep, "_IN_USE_SECONDS", 0.05)
    kgen("build", "dequantize_i8", "-o", tmp_path / "out", "--target", "c:portable", "-j", 1)
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert set(manifest["ops"]["dequantize_i8"]["c:portable"]["kernels"]) == set(manifest["kernels"])


def test_clearing_keeps_records_and_what_is_not_kgens(root):
    assert "0.0 KiB of 2.0 GiB" in kgen("cache").out and "Freed 0.0 KiB" in kgen("cache", "clear").out
    tune("dequantize_i8", (1, 8, 1), target="reference", isolate=False)
    add("a")
    (root.parent / "notes.txt").write_text("mine")
    assert "compiled kernels" in kgen("cache").out
    assert "kept 1 tuning record" in kgen("cache", "clear").out
    assert not cache.entry_files(cache.entry_folder("a" * 32))
    kgen("cache", "clear", "--records")
    assert not records.every_record() and (root.parent / "notes.txt").exists()


def test_limits_as_people_type_them(monkeypatch):
    for text, size in {"500M": 500 << 20, "1.5 GiB": 3 << 29, "4gb": 4 << 30, " 1000 ": 1000}.items():
        monkeypatch.setenv("KGEN_CACHE_LIMIT", text)
        assert upkeep.size_limit() == size
    monkeypatch.setenv("KGEN_CACHE_LIMIT", "lots")
    with pytest.raises(KgenError, match="KGEN_CACHE_LIMIT is 'lots'"):
        add("b")
