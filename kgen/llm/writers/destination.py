"""Puts a new model in its place whole or not at all, and never over what a user could not make again."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kgen.errors import ModelError
from kgen.llm.checkpoints import ModelFiles
from kgen.llm.checkpoints.folder import CONFIG, SINGLE, TEXT_FILES, read_json
from kgen.llm.checkpoints.schemes.own import METHOD
from kgen.runtime.gguf_file import shard_names
from kgen.runtime.gguf_header import MAGIC
from kgen.runtime.mapped import map_file


def is_gguf(out: Path) -> bool:
    return out.suffix.lower() == ".gguf"


def check_destination(out: Path, source: ModelFiles) -> None:
    """Raises now what `replacing` would, for a caller with long work to do before it writes."""
    try:
        _check(Path(os.path.realpath(out)), is_gguf(out), source)
    except OSError as error:
        raise _unwritable(out, error) from None


def _unwritable(out: Path, error: OSError) -> ModelError:
    return ModelError(f"{out}: cannot be written: {error.strerror or error}")


@contextmanager
def replacing(out: Path, source: ModelFiles) -> Iterator[Path]:
    """Gives a path beside `out`, which takes its place if the block ends well."""
    is_file, out = is_gguf(out), Path(os.path.realpath(out))
    aside, old = (out.with_name(f".{uuid.uuid4().hex}.tmp") for _ in range(2))
    try:
        _check(out, is_file, source)
        out.parent.mkdir(parents=True, exist_ok=True)
        yield aside
        _check(out, is_file, source)  # hours may have passed
        if out.is_dir():
            out.rename(old)
        aside.replace(out)
    except OSError as error:
        raise _unwritable(out, error) from None
    finally:
        if old.exists() and not out.exists():
            old.rename(out)
        for path in filter(os.path.exists, (aside, old)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _check(out: Path, is_file: bool, source: ModelFiles) -> None:
    if is_file and shard_names(out.name) != [out.name]:
        raise ModelError(f"{out} is named as one shard of several, but kgen writes one file")
    if not is_file and out.suffix == ".safetensors":
        raise ModelError(f"{out}: name a .gguf file, or a folder for the checkpoint")
    if not out.exists():
        return
    for path in (source.path, *source.weights.paths):
        if out.samefile(path) or path.resolve().is_relative_to(out):
            raise ModelError(f"{out} holds the model that is being read. Write to another place")
    if is_file and (out.is_dir() or map_file(out)[: len(MAGIC)].tobytes() not in (MAGIC, b"")):
        raise ModelError(f"{out} exists and is not a GGUF file, so it is not replaced")
    if not is_file and not (out.is_dir() and _is_replaceable(out)):
        raise ModelError(f"{out} exists, and holds what kgen did not write. Name a new or empty folder")


def _is_replaceable(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir()}
    settings = read_json(folder / CONFIG).get("quantization_config")
    is_ours = isinstance(settings, dict) and settings.get("quant_method") == METHOD
    return not names or (is_ours and names <= {CONFIG, SINGLE, *TEXT_FILES})
