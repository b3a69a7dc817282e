"""Runs the examples on each page that has the line `<!-- tested -->`, in order, from an empty folder.

`python` blocks share their names, and `sh` blocks must succeed. A `text` block must be part of what the block before
it printed. On the line above a block, `<!-- not run -->` leaves it out, and `<!-- file: NAME -->` saves it.
A comment that opens with the line `<!-- python` is run too, for setting up what a page takes as given.
"""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from commands import ROOT

from kgen.runtime import records

PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "<!-- tested -->" in path.read_text("utf-8")
]
BLOCK = re.compile(
    r"^(?:<!-- ([^\n]*) -->\n)?(?:```|<!-- (?=python\n))(\w*)\n(.*?)^(?:```|-->)$", re.DOTALL | re.MULTILINE
)


def run_page(text, name):
    """Returns how many blocks it ran."""
    names, printed, ran = {"__name__": "__main__"}, "", 0
    for note, language, body in BLOCK.findall(text):
        if note.startswith("file: "):
            Path(note.removeprefix("file: ")).write_text(body, encoding="utf-8")
        elif note == "not run":
            continue
        elif language == "text":
            assert " ".join(body.split()) in " ".join(printed.split())
        elif language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as out:
                exec(compile(body, name, "exec"), names)
            printed, ran = out.getvalue(), ran + 1
        elif language == "sh":
            done = subprocess.run(["sh", "-ec", body], capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            printed, ran = done.stdout, ran + 1
    return ran


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """Kernels are shared with the other tests, and tuning records are not."""
    (cache := tmp_path / ".cache" / "v1").mkdir(parents=True)
    for name in ("kernels", "work"):
        (shared := records.folder().with_name(name)).mkdir(parents=True, exist_ok=True)
        (cache / name).symlink_to(shared)
    monkeypatch.setenv("KGEN_CACHE", str(cache.parent))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page):
    text = page.read_text(encoding="utf-8")
    for package in {"torch", "jax"} & set(re.findall(r"^import (\w+)", text, re.MULTILINE)):
        pytest.importorskip(package)
    assert run_page(text, page.name)


def test_a_wrong_example_fails():
    page = "<!-- python\nn = 2\n-->\n<!-- file: a -->\n```yaml\nb\n```\n```python\nprint(n * open('a').read())\n```\n"
    assert run_page(page + "<!-- not run -->\n```sh\nfalse\n```\n```text\nb b\n```\n", "page") == 2
    for wrong in ("```sh\nfalse\ntrue\n```\n", "```text\nc\n```\n"):
        with pytest.raises(AssertionError):
            run_page(page + wrong, "page")
