import os
import shutil
import signal

import pytest
from commands import ROOT, finish, kgen, start

from kgen.errors import TargetError
from kgen.toolchain import cache

FILL = """
import os, sys, time
from kgen.toolchain import cache

def fill(folder):
    print("filling", flush=True)
    (folder / "kernel.so").write_text("half")
    time.sleep(float(sys.argv[1]))
    (folder / "kernel.so").write_text("whole")

print((cache.entry("key", fill) / "kernel.so").read_text())
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_CACHE", str(tmp_path / "cache"))


def writes(text):
    return lambda folder: (folder / "kernel.so").write_text(text)


def test_an_entry_is_filled_once():
    assert cache.entry("key", writes("first")) == cache.entry("key", writes("second"))
    assert (cache.entry_folder("key") / "kernel.so").read_text() == "first"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("kernel.so", b"fir"),
        ("kernel.so", b"firsu"),
        ("kernel.so", None),
        ("checksums.json", None),
        *(("checksums.json", content) for content in (b"", b"{}", b"[1]", b"\xff\0", b'{"kernel\\u0000": "0"}')),
    ],
)
def test_a_damaged_entry_is_replaced(name, content):
    path = cache.entry("key", writes("first")) / name
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    assert (cache.entry("key", writes("second")) / "kernel.so").read_text() == "second"


def test_clearing_removes_kgens_files_and_no_others():
    root, (a, b, c) = cache.cache_folder(), (digit * 32 for digit in "abc")
    shutil.copytree(ROOT / "tests/stored/v1/cache/v1", root)
    (record,) = root.glob("records/*/*.json")
    for key in (a, b):
        cache.entry(key, writes("kernel"))
    for name in (f"probes/{a}", f"cublaslt/{a}.json", f"probes/.{a}.tmp", f"work/{a}/1234/kernel.c"):
        cache.write_whole(root / name, b"")
    theirs = [root / name for name in (f"kernels/{b}/notes.txt", f"kernels/{c}/data", f"probes/{b}")]
    theirs += [record.with_name("notes.json"), root / "records" / "mine" / record.name]
    for part in ("kernels", "probes", "cublaslt", "work", "records"):
        theirs += [root / part / "mine.json", root / part / "folder" / "mine.c"]
    for path in theirs:
        cache.write_whole(path, b"mine")
    for path in root.rglob("*"):
        os.utime(path, (0, 0))
    assert "kept 1 tuning record " in kgen("cache", "clear").out
    kgen("cache", "clear", "--records")
    assert {path for path in root.rglob("*") if path.is_file()} - {root / "grown"} == set(theirs)
    assert (cache.entry(b, writes("again")) / "kernel.so").read_text() == "again"
    assert theirs[0].exists()


def test_a_failed_compile_leaves_no_entry():
    def fail(folder):
        writes("half")(folder)
        raise TargetError("the compiler failed")

    with pytest.raises(TargetError, match="the compiler failed"):
        cache.entry("key", fail)
    assert not list(cache.cache_folder().rglob("kernel.so"))


def test_eight_processes_share_one_compile():
    printed = [finish(process).split() for process in [start("-c", FILL, 0.3) for _ in range(8)]]
    assert sorted(printed) == [["filling", "whole"], *[["whole"]] * 7]


def test_a_killed_compile_holds_nobody_up():
    with start("-c", FILL, 60) as process:
        assert process.stdout.readline() == "filling\n"
        process.send_signal(signal.SIGKILL)
    assert (cache.entry("key", writes("next")) / "kernel.so").read_text() == "next"


def test_a_cache_that_cannot_be_written_is_said_plainly(tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(TargetError, match=r"cannot write to the cache in .* name another folder in KGEN_CACHE"):
        cache.entry("key", writes("first"))
