"""The ops that kgen knows, by name or by path."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path

from kgen.errors import SpecError
from kgen.ir.op import Op
from kgen.ops.reader import OpFile, read_op_file
from kgen.ops.schema import ANY_FORMAT, PLACEHOLDER
from kgen.spec.document import brief, read_document, suggest
from kgen.spec.format import Format, read_format
from kgen.spec.search import (
    BUILT_IN,
    Stamp,
    find_spec,
    given_path,
    is_path,
    is_spec_file,
    kgen_path,
    list_specs,
    spec_folders,
    stamp,
)

__all__ = ["find_spec", "is_built_in", "list_specs", "load_op", "load_ops", "op_for_format", "op_names"]

FORMAT_FAMILIES = ("linear_{format}", "linear_{format}_a8", "dequantize_{format}")
_SAMPLE_FORMAT = "q8_0"  # it suits weights and caches alike

_loaded: dict[tuple[str, str], tuple[Op, list[tuple[str, Stamp]]]] = {}


def load_op(name_or_path: str | os.PathLike[str]) -> Op:
    """An op by its name or its spec's path. The same record is returned until a file behind it changes."""
    if not isinstance(name_or_path, str | os.PathLike):
        raise SpecError(f"expected the name or path of an op, not {brief(name_or_path)}")
    by_path = is_path(name_or_path)
    wanted = os.path.abspath(given_path(name_or_path)) if by_path else str(name_or_path)
    key = (wanted, os.environ.get("KGEN_PATH", ""))
    if (entry := _loaded.get(key)) and all(stamp(path) == seen for path, seen in entry[1]):
        return entry[0]
    file, format_name = _single(find_spec("op", name_or_path)) if by_path else _named(wanted)
    weights = file.read_format(format_name) if format_name else None
    op = file.op(weights)
    watched = [file.document.path, *(tensor.format.path for tensor in op.tensors if tensor.format)]
    if kgen_path():
        watched += [*spec_folders("op"), *spec_folders("format")]
    _loaded[key] = op, [(path, stamp(path)) for path in dict.fromkeys(map(os.path.abspath, watched))]
    return op


def op_for_format(pattern: str, weights: Format) -> Op:
    """A family's op for any format. The pattern is the family's name: "linear_{format}_a8", or "linear_F_a8"."""
    name = pattern if is_path(pattern) else re.sub(r"(?<![^_])(F|\{F?\})(?![^_])", PLACEHOLDER, pattern)
    if not is_path(name) and PLACEHOLDER not in name:
        raise SpecError(f"{brief(pattern)} is not a family of ops. Write F for the format, as in linear_F_a8")
    return _op_file(find_spec("op", name)).op(weights)


def load_ops(*paths: str | os.PathLike[str]) -> list[Op]:
    """Every op in these files and folders. A format's file stands for its three standard ops.

    In a folder, kgen's other families stand for their op in one format. All of them would be hundreds of ops.
    """
    named = {given_path(path) for path in paths}
    files = list(dict.fromkeys(file for path in paths for file in _spec_files(given_path(path))))
    documents = [d for d in map(read_document, files) if "model" not in d.data or {"op", "format"} & set(d.data)]
    if files and not documents:
        raise SpecError(f"{files[0]}: this declares a language model's architecture, and no op or format")
    files = [document.path for document in documents]
    format_files = [d.path for d in documents if "format" in d.data and "op" not in d.data]
    formats = [read_format(path) for path in format_files]
    ops: dict[str, Op] = {}
    homes: dict[str, Path] = {}

    def add(op: Op, home: Path) -> None:
        if ops.setdefault(op.name, op) != op:
            raise SpecError(f"{home}: the op {op.name} is also declared, differently, by {homes[op.name]}. Rename one")
        homes.setdefault(op.name, home)

    for path in files:
        if path not in format_files:
            file = _op_file(path)
            is_sampled = path not in named and file.spec.op not in FORMAT_FAMILIES and _is_shipped_family(file)
            for op in [file.op(read_format(_SAMPLE_FORMAT))] if is_sampled else _members(file, formats):
                add(op, path)
    declared = set(ops)
    for path, weights in zip(format_files, formats, strict=True):
        for op in _that_apply([(_op_file(find_spec("op", family)), weights) for family in FORMAT_FAMILIES]):
            if op.name not in declared:
                add(op, path)
    return list(ops.values())


def op_names() -> list[str]:
    """The name of every op that `load_op` finds."""
    names = []
    for name, path in list_specs("op").items():
        if PLACEHOLDER in name:
            names += [name.replace(PLACEHOLDER, member) for member in _member_names(_op_file(path))]
        else:
            names.append(name)
    return list(dict.fromkeys(names))


def is_built_in(op: Op) -> bool:
    """Whether every installation of kgen has this very op."""
    weights = next((tensor.format for tensor in op.tensors if tensor.format), None)
    if weights and (weights.arguments or not weights.path.is_relative_to(BUILT_IN)):
        return False
    return any(
        file.spec.op.replace(PLACEHOLDER, weights.name if weights else PLACEHOLDER) == op.name
        and bool(file.formats) == bool(weights)
        and file.op(weights) == op
        for file in _built_in_files()
    )


def _is_shipped_family(file: OpFile) -> bool:
    return ANY_FORMAT in file.formats and any(own.spec == file.spec for own in _built_in_files())


@cache
def _built_in_files() -> list[OpFile]:
    return [read_op_file(path) for path in (BUILT_IN / "ops").glob("*.yaml")]


def _op_file(path: Path) -> OpFile:
    return _cached_op_file(path, stamp(path))


@lru_cache(maxsize=256)
def _cached_op_file(path: Path, _: Stamp) -> OpFile:
    return read_op_file(path)


def _single(path: Path) -> tuple[OpFile, str | None]:
    file = _op_file(path)
    if len(file.formats) > 1 or ANY_FORMAT in file.formats:
        raise file.document.error(
            ("op",), "this is a family of ops. Put its folder in KGEN_PATH and ask for one by name"
        )
    return file, next(iter(file.formats), None)


def _member_names(file: OpFile) -> dict[str, str]:
    """A family's formats: how each is written in the spec, by name."""
    members = {name: name for name in list_specs("format")} if ANY_FORMAT in file.formats else {}
    for written in file.formats:
        if written != ANY_FORMAT:
            members[file.read_format(written).name if is_path(written) or "(" in written else written.lower()] = written
    return members


def _named(name: str) -> tuple[OpFile, str | None]:
    """The first folder that has the op wins. Within a folder, an op of its own wins over a family's."""
    known = list_specs("op")
    folders = spec_folders("op")
    for declared in sorted(known, key=lambda d: (folders.index(known[d].parent), PLACEHOLDER in d, -len(d))):
        before, placeholder, after = declared.partition(PLACEHOLDER)
        if not placeholder and declared == name:
            return _single(known[declared])
        if placeholder and name.startswith(before) and name.endswith(after):
            file = _op_file(known[declared])
            members, member = _member_names(file), name[len(before) : len(name) - len(after)]
            if written := members.get(member) or members.get(member.lower()):
                return file, written
            if ANY_FORMAT in file.formats and member.endswith(")") and member.partition("(")[0] in members:
                return file, member
    hint = suggest(name, op_names())
    raise SpecError(
        f"unknown op {brief(name)}. {hint} (give a spec of your own by path, or by its folder in KGEN_PATH)"
    )


def _members(file: OpFile, nearby: list[Format]) -> Iterator[Op]:
    if not file.formats:
        yield file.op(None)
    yield from (file.op(file.read_format(written)) for written in file.formats if written != ANY_FORMAT)
    if ANY_FORMAT in file.formats:
        formats = {weights.name: weights for weights in nearby}
        formats |= {name: read_format(path) for name, path in list_specs("format").items() if name not in formats}
        yield from _that_apply((file, weights) for weights in formats.values())


def _that_apply(pairs: Iterable[tuple[OpFile, Format]]) -> list[Op]:
    """Leaves out a format that the family's `compute` block does not fit, unless that leaves nothing."""
    ops, errors = [], []
    for file, weights in pairs:
        try:
            ops.append(file.op(weights))
        except SpecError as error:
            errors.append(error)
    if errors and not ops:
        raise errors[0]
    return ops


def _spec_files(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        if not os.path.exists(path):
            raise SpecError(f"{path}: no such file or folder")
        return [path]
    files: list[Path] = []
    for folder, subfolders, names in os.walk(path):
        # A build keeps copies of its specs, which are not to be built again.
        subfolders[:] = sorted(s for s in subfolders if s[0] != "." and not Path(folder, s, "manifest.json").exists())
        files += filter(is_spec_file, (Path(folder, name) for name in sorted(names)))
    if not files:
        raise SpecError(f"{path}: this folder has no .yaml file")
    return files
