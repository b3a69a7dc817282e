"""Real kernels and records, through races, kills, damage and a full disk."""

import errno
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from commands import ROOT, finish, kgen, start
from layers import Sample
from op_specs import spec_text

from kgen import KgenError, KgenWarning
from kgen.emitters.source import Source
from kgen.ir.shapes import MAX_SIZE
from kgen.runtime import dispatch, prepare, records
from kgen.runtime.c import native, processor
from kgen.toolchain import binaries, cache, cc
from kgen.tuning import tune

TUNE_AND_RUN = """
import os, sys
import numpy as np
from kgen.runtime import dispatch
from kgen.tuning import tune

# One process for each argument, all starting at once.
for width in sys.argv[1:]:
    if not os.fork():
        break
else:
    sys.exit(any([os.wait()[1] for _ in sys.argv[1:]]))
tuned = tune("dequantize_i8", (1, int(width), 1), target="c:portable", isolate=False)
x = np.array([[3, -128]], np.int8)
y = dispatch("dequantize_i8", {"x": x, "x_scale": 0.5, "x_zero_point": 1}, target="c:portable")
os.write(1, f"{y} {width} {tuned.is_new}\\n".encode())
"""
RIGHT = "[[  1.  -64.5]]"


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE", str(tmp_path / "cache"))
    return cache.cache_folder()


def test_eight_processes_on_an_empty_cache_and_then_every_file_cut_short(empty_cache):
    said = finish(start("-c", TUNE_AND_RUN, *range(1, 9)))
    assert sorted(said.splitlines()) == [f"{RIGHT} {width} True" for width in range(1, 9)]
    assert sorted(record.shape["n"] for record in records.every_record()) == list(range(1, 9))

    spared = records.folder() / next(r.name for r in records.every_record() if r.shape["n"] == 1)
    for path in empty_cache.rglob("*"):
        if path.is_file() and path != spared and path.name != "checksums.json":
            os.truncate(path, path.stat().st_size // 2)
    assert sorted(finish(start("-c", TUNE_AND_RUN, 1, 2)).splitlines()) == [f"{RIGHT} 1 False", f"{RIGHT} 2 True"]
    assert sorted(record.shape["n"] for record in records.every_record()) == [1, 2]


def test_a_build_that_is_killed_while_its_compiler_writes(empty_cache, tmp_path):
    (compiler := tmp_path / "cc").write_text(
        '#!/bin/sh\nif [ -n "$STALL" ] && [ "$1" != --version ]; then\n'
        '  for last; do :; done; echo half > "$last"; touch "$STALL"; exec sleep 60\nfi\nexec cc "$@"\n'
    )
    compiler.chmod(0o755)
    build = ("-m", "kgen", "build", "dequantize_i8", "-o", tmp_path / "out", "--target", "c:portable", "-j", 1)
    in_a_group = "import os, sys; os.setpgid(0, 0); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    with start("-c", in_a_group, *build, CC=compiler, STALL=tmp_path / "stalled") as process:
        while not (tmp_path / "stalled").exists() and process.poll() is None:
            time.sleep(0.02)
        process.kill()  # its compiler lives on, and must hold no lock
        try:
            finish(start(*build, CC=compiler))
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    assert finish(start("-c", TUNE_AND_RUN, 1, KGEN_PATH=tmp_path / "out", CC="/none")).startswith(RIGHT)


@pytest.fixture
def fill_disk(monkeypatch):
    """From then on, a write under the folder stops halfway, as it does on a full disk."""

    def fill(folder):
        def limited(write):
            def within_limit(path, content, **options):
                if not path.is_relative_to(folder):
                    return write(path, content, **options)
                write(path, content[: len(content) // 2], **options)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

            return within_limit

        for name in ("write_bytes", "write_text"):
            monkeypatch.setattr(Path, name, limited(getattr(Path, name)))

    return fill


def test_a_full_cache_stops_no_call_and_loses_no_record(empty_cache, fill_disk, tmp_path):
    tune("dequantize_i8", (1, 8, 1), target="reference", isolate=False)
    kept = records.every_record()
    fill_disk(empty_cache)
    floats = "dtype: f32, layout: [M, N]"  # no other test has loaded this op
    (spec := tmp_path / "op.yaml").write_text(spec_text("elementwise", floats, "x * 1234.5 - 6", x=floats))
    sample = Sample(spec, (2, 9, 1))
    with pytest.warns(KgenWarning, match="No space left on device"):
        np.testing.assert_array_equal(dispatch(sample.prepare("c:portable"), sample.tensors), sample.expected)
    with pytest.raises(KgenError, match=r"No space left on device\. Free some space"):
        tune("dequantize_i8", (1, 8, 1), target="reference", isolate=False, again=True)
    assert records.every_record() == kept
    assert not [path for path in empty_cache.rglob("*") if path.suffix in (".tmp", ".c")]


def test_a_full_disk_leaves_the_last_build_whole(tmp_path, fill_disk):
    arguments = ("-o", tmp_path / "out", "--target", "c:portable", "-j", 1)
    kgen("build", "dequantize_i8", *arguments)
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")}
    fill_disk(tmp_path / "out")
    assert "No space left on device" in kgen("build", "dequantize_u8", *arguments, status=1).err
    assert {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")} == before


def test_threads_that_prepare_and_compile_at_once(tmp_path):
    script = """
from concurrent.futures import ThreadPoolExecutor
import sys
from kgen.runtime import dispatch
from layers import Sample

def run(number):
    sample = Sample(("dequantize_i8", "dequantize_u8")[number % 2], (1 + number, 3000, 1))
    return (dispatch(sample.prepare("c:portable"), sample.tensors) == sample.expected).all()

sys.setswitchinterval(1e-5)
with ThreadPoolExecutor(16) as threads:
    assert all(threads.map(run, range(64)))
"""
    finish(start("-c", script, KGEN_CACHE=tmp_path, PYTHONPATH=ROOT / "tests"))


def test_threads_keep_their_answers_while_records_change(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "folder", lambda: tmp_path)
    sample = Sample("linear_w8a8", (40, 100, 128))
    layer = sample.prepare()

    def work(number):
        if number % 50 == 0:
            return not tune(sample.op, (40, 100, 128), isolate=False, again=number == 0).rejected
        rows = 1 + number % 40
        return np.array_equal(dispatch(layer, {"x": sample.x[:rows]}), sample.expected[:rows])

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(400)))


@pytest.mark.skipif(sys.platform != "linux", reason="counts on untouched pages taking no memory")
def test_offsets_past_32_bits():
    sample = Sample("linear_w8a8", (2, 1, 4096))
    x = np.zeros((2**31 // 4096 + 2, 4096), np.uint8)
    x[-2:] = sample.x
    y = dispatch(sample.prepare(), {"x": x})
    np.testing.assert_array_equal(y[-2:], sample.expected)
    assert (y[:-2] == dispatch(sample.prepare("reference"), {"x": x[:1]})).all()
    with pytest.raises(KgenError, match=f"the limit is {MAX_SIZE}"):
        dispatch(sample.prepare(), {"x": np.broadcast_to(x[0], (MAX_SIZE + 1, 4096))})


def test_new_row_counts_compile_and_tune_nothing(monkeypatch):
    sample = Sample("linear_w8a8", (300, 100, 128))
    layer, stored = sample.prepare(), records.generation()
    dispatch(layer, {"x": sample.x[:1]}), dispatch(layer, sample.tensors)
    monkeypatch.setattr(native, "binary", lambda source: pytest.fail(f"{source.name} was needed"))
    for rows in range(1, 300):
        np.testing.assert_array_equal(dispatch(layer, {"x": sample.x[:rows]}), sample.expected[:rows])
    assert records.generation() == stored


def test_another_template_flag_in_cc_or_device_is_a_miss(monkeypatch):
    plain, edited = (Source(name="probe", target="c", machine="portable", text=f"int n = {n};") for n in (1, 2))
    paths = {binaries.binary(plain), binaries.binary(edited)}
    with monkeypatch.context() as patch:
        patch.setenv("CC", f"{cc._compiler()} -g")
        assert len(paths | {binaries.binary(plain)}) == 3

    def key():
        layer = prepare("dequantize_i8", {})
        return layer.backend.tuning_key(layer.layers[0], layer.op)

    keys = set()
    for threads, model in (("1", "one"), ("2", "one"), ("2", "another")):
        monkeypatch.setenv("KGEN_NUM_THREADS", threads)
        monkeypatch.setattr(processor, "model", lambda model=model: model)
        keys.add(key())
    assert len(keys) == 3
