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
_SEPARATOR = "\0"  # between the texts of several formats. No YAML has one


class Specs(NamedTuple):
    """The texts of an op and of its formats, as they were when the op was read."""

    op: str
    format: str | None


def format_text(weights: Format) -> str:
    """One that kgen 0.1.0 pickled has none, so its file must still mean the same."""
    if weights.text:
        return weights.text
    if (again := read_format(weights.path, None, **dict(weights.arguments))) != weights:
        raise SpecError(f"{weights.path} has changed since {weights.name} was pickled. Load it again with load_format")
    return again.text


def _formats(op: Op) -> list[Format]:
    return [tensor.format for tensor in op.tensors if tensor.format]


def op_specs(op: Op) -> Specs:
    texts = [format_text(weights) for weights in _formats(op)]
    return Specs(op_text(op, *[_FORMAT_FILE] * len(texts)), _SEPARATOR.join(texts) or None)


@lru_cache(maxsize=256)
def op_from_specs(op: str, format: str | None) -> Op:
    """With no text for them, the formats are the built-in ones that the op names."""
    file = read_op_file(Path("ops/layer.yaml"), op.encode())
    formats = {}
    for place, (tensor, written) in enumerate(file.written.items()):
        name, arguments = split_arguments(written[0])
        if format is None:
            formats[tensor] = read_format(BUILT_IN / "formats" / f"{name}.yaml", None, **arguments)
        else:
            text = format.split(_SEPARATOR)[place]
            formats[tensor] = parse_format(Path(name), text.encode(), tuple(arguments.items()))
    return file.op_in(formats)


def op_files(op: Op) -> Files:
    """For a folder of specs. A built-in format goes by its name."""
    files, references = {}, list[str | None]()
    for weights in _formats(op):
        if weights.path.is_relative_to(BUILT_IN):
            references.append(None)
            continue
        content = format_text(weights).encode()
        files[path := f"formats/{weights.name}_{hashlib.sha256(content).hexdigest()[:8]}.yaml"] = content
        references.append(f"../{path}")
    return (*files.items(), (f"ops/{op.name}.yaml", op_text(op, *references).encode()))
