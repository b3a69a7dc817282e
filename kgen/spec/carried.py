"""An op as the files that declare it, so that it can travel without its author's folders."""

import hashlib
import tempfile
from functools import lru_cache
from pathlib import Path

from kgen.spec.library import load_op
from kgen.spec.op import Op
from kgen.spec.op_writer import op_text
from kgen.spec.search import BUILT_IN

Files = tuple[tuple[str, bytes], ...]  # relative paths with their content; the op's own file is last


def op_files(op: Op) -> Files:
    """A built-in format goes by its name."""
    files, reference = [], None
    if op.format and not op.format.path.is_relative_to(BUILT_IN):
        content = op.format.path.read_bytes()
        files.append((f"formats/{op.format.name}_{hashlib.sha256(content).hexdigest()[:8]}.yaml", content))
        reference = f"../{files[0][0]}"
    return (*files, (f"ops/{op.name}.yaml", op_text(op, reference).encode()))


@lru_cache(maxsize=256)
def op_from_files(files: Files) -> Op:
    with tempfile.TemporaryDirectory(prefix="kgen-") as folder:
        for name, content in files:
            (path := Path(folder, name)).parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        return load_op(path)
