import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kgen

PACKAGE = Path(kgen.__file__).parent
LAYERS = [
    "errors",
    "spec",
    "ir",
    "ops",
    "formats",
    "reference",
    "emitters",
    "toolchain",
    "runtime",
    "graph",
    "tuning",
    "torch",
    "cli",
]


def imported_layers(path):
    """From import statements at any depth, and from module names that are given as text."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        match node:
            case ast.Import(aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(module, aliases, level):
                assert level == 0, f"{path}: imports are absolute"
                names = [f"{module}.{alias.name}" for alias in aliases]
            case ast.Constant(str(text)) if re.fullmatch(r"kgen\.[\w.]+", text):
                names = [text]
            case _:
                continue
        yield from (name.split(".")[1] for name in names if name.startswith("kgen."))


def test_every_folder_is_a_layer():
    assert {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.glob("*/**/*.py")} <= set(LAYERS)


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if (PACKAGE / layer).is_dir()])
def test_a_folder_imports_only_from_those_above_it(layer):
    allowed = {*LAYERS[: LAYERS.index(layer) + 1], "__version__"}
    found = {(str(path), other) for path in (PACKAGE / layer).rglob("*.py") for other in imported_layers(path)}
    assert {(path, other) for path, other in found if other not in allowed} == set()


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("kgen", {"numpy", "pydantic"}), ("kgen.runtime", {"cuda", "nvmath", "torch", "gguf", "rich", "typer"})],
)
def test_an_import_loads_only_what_it_needs(module, unwanted):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert unwanted & set(loaded) == set()


def test_every_public_name_resolves():
    assert all(callable(getattr(kgen, name)) and name in dir(kgen) for name in kgen.__all__)
    assert not hasattr(kgen, "no_such_name")
