import ast
import graphlib
import re
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest

import kgen
from kgen.emitters.target import REGISTRY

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
    "llm",
    "tuning",
    "torch",
    "cli",
]


MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


@cache
def tree_of(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def imported_layers(path):
    """From import statements at any depth, and from module names that are given as text."""
    for node in ast.walk(tree_of(path)):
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


def imported_modules(node):
    """Inside functions too, but not where only a type checker looks."""
    match node:
        case ast.Import(aliases):
            yield from (alias.name for alias in aliases)
        case ast.ImportFrom(module, aliases):
            yield from (name if (name := f"{module}.{alias.name}") in MODULES else module for alias in aliases)
        case ast.If(ast.Name("TYPE_CHECKING")):
            pass
        case _:
            yield from (name for child in ast.iter_child_nodes(node) for name in imported_modules(child))


def test_no_modules_import_each_other():
    imports = {name: set(imported_modules(tree_of(path))) - {name} for name, path in MODULES.items()}
    assert MODULES.keys() <= set(graphlib.TopologicalSorter(imports).static_order())


def test_no_two_classes_have_one_name():
    homes = defaultdict(list)
    for name, path in MODULES.items():
        for node in (node for node in ast.walk(tree_of(path)) if isinstance(node, ast.ClassDef)):
            homes[node.name].append(name)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_only_a_target_tests_for_its_own_name():
    def names_a_target(node):
        texts = (part.value for part in getattr(node, "elts", [node]) if isinstance(part, ast.Constant))
        return any(isinstance(text, str) and text.partition(":")[0] in REGISTRY for text in texts)

    def is_of_a_target(node):
        sides = [node.left, *node.comparators]
        return any(map(names_a_target, sides)) and any(re.search("target|machine", ast.unparse(s)) for s in sides)

    shared = [path for path in MODULES.values() if not {*path.relative_to(PACKAGE).parts[1:-1]} & {*REGISTRY}]
    comparisons = ((path, node) for path in shared for node in ast.walk(tree_of(path)) if isinstance(node, ast.Compare))
    assert [f"{path}: {ast.unparse(node)}" for path, node in comparisons if is_of_a_target(node)] == []


def test_there_is_one_word_for_an_op():
    word = re.compile(r"(?<![A-Za-z])[Nn]ests?(?![a-z])|(?<=[a-z])Nests?(?![a-z])|(?<![A-Z])NESTS?(?![A-Z])")
    paths = [path for suffix in ("py", "j2") for path in PACKAGE.rglob(f"*.{suffix}")]
    assert [path for path in paths if word.search(f"{path.name} {path.read_text(encoding='utf-8')}")] == []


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
