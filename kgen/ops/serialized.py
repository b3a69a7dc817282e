"""An op as the specs that declare it, so that it can travel without its author's folders."""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from kgen.errors import SpecError
from kgen.ir.op import Op
from kgen.ops.reader import read_op_file
from kgen.ops.writer import op_text
from kgen.spec.format import Format, parse_format, read_format, split_arguments
from kgen.spec.search import BUILT_IN

Files = tuple[tuple[str, bytes], ...]  # relative paths with their content; the op's own file is last

_FORMAT_FILE = "../formats/weights.yaml"


class Specs(NamedTuple):
    """The texts of an op and of its weights' format, as they were when the op was read."""

    op: str
    format: str | None


def format_text(weights: Format) -> str:
    """One that kgen 0.1.0 pickled has none, so its file must still mean the same."""
    if weights.text:
        return weights.text
    if (again := read_format(weights.path, None, **dict(weights.arguments))) != weights:
        raise SpecError(f"{weights.path} has changed since {weights.name} was pickled. Load it again with load_format")
    return again.text


def op_specs(op: Op) -> Specs:
    return Specs(op_text(op, _FORMAT_FILE), format_text(op.format) if op.format else None)


@lru_cache(maxsize=256)
def op_from_specs(op: str, format: str | None) -> Op:
    """With no text for it, a format is the built-in one that the op names."""
    file = read_op_file(Path("ops/layer.yaml"), op.encode())
    if not file.formats:
        return file.op(None)
    name, arguments = split_arguments(file.formats[0])
    if format is None:
        return file.op(read_format(BUILT_IN / "formats" / f"{name}.yaml", None, **arguments))
    return file.op(parse_format(Path(name), format.encode(), tuple(arguments.items())))


def op_files(op: Op) -> Files:
    """For a folder of specs. A built-in format goes by its name."""
    files, reference = [], None
    if op.format and not op.format.path.is_relative_to(BUILT_IN):
        content = format_text(op.format).encode()
        files.append((f"formats/{op.format.name}_{hashlib.sha256(content).hexdigest()[:8]}.yaml", content))
        reference = f"../{files[0][0]}"
    return (*files, (f"ops/{op.name}.yaml", op_text(op, reference).encode()))
