"""`open_model`: from what a user names to files on this machine."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from kgen.errors import ModelError, TensorError
from kgen.llm.checkpoints.folder import CONFIG, INDEX, TEXT_FILES, open_folder
from kgen.llm.checkpoints.gguf import open_gguf
from kgen.llm.checkpoints.model_files import ModelFiles
from kgen.llm.checkpoints.schemes import QUANTIZATION_FILES
from kgen.llm.extra import library
from kgen.runtime.gguf_file import shard_names
from kgen.spec.document import brief

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<file>(?:\w[\w.+-]*/)*\w[\w.+-]*\.gguf))?", re.ASCII)


def open_model(source: str | os.PathLike[str]) -> ModelFiles:
    """A GGUF file, a checkpoint's folder, or on the hub OWNER/NAME or OWNER/NAME/FILE.gguf. No weight is read."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source) or "\0" in os.fspath(source):
        raise ModelError(f"expected a GGUF file, a checkpoint's folder or a name on the hub, not {brief(source)}")
    path = Path(os.path.expanduser(source))
    try:
        return _open_path(path) if os.path.exists(path) else _open_hub(source)
    except TensorError as error:
        raise ModelError(str(error)) from None


def _open_path(path: Path) -> ModelFiles:
    if path.suffix.lower() in (".safetensors", ".json") and not path.is_dir():
        raise ModelError(f"{path} is a part of a checkpoint. Name its folder")
    files = open_folder(path) if path.is_dir() else open_gguf(path)
    _ = files.weights  # a missing shard is reported now
    return files


def _open_hub(source: str | os.PathLike[str]) -> ModelFiles:
    named = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if not named or named["repository"].lower().endswith(".gguf") or os.path.exists(named["repository"]):
        raise ModelError(f"{os.fspath(source)}: no such file or folder")
    repository = named["repository"]
    if file := named["file"]:
        return open_gguf(_download(repository, shard_names(file)) / file)
    folder = _download(repository, (CONFIG, INDEX, *QUANTIZATION_FILES, *TEXT_FILES))
    if not (folder / CONFIG).exists():
        raise ModelError(f"{repository} has no {CONFIG}. If it holds GGUF files, name one: {repository}/FILE.gguf")
    return open_folder(folder, lambda names: _fetch_missing(repository, folder, names))


def _fetch_missing(repository: str, folder: Path, names: list[str]) -> None:
    """A snapshot's folder is named after its commit, so the weights are those that go with its config."""
    if not all((folder / name).exists() for name in names):
        _download(repository, names, folder.name)


def _download(repository: str, names: Iterable[str], revision: str | None = None) -> Path:
    hub = library("huggingface_hub")
    try:
        return Path(hub.snapshot_download(repository, revision=revision, allow_patterns=[*map(glob.escape, names)]))
    except Exception as error:  # the client raises its own errors, those of its HTTP library, and OSError
        reason = " ".join(str(error).split())
        raise ModelError(f"{repository} is no file or folder here, and the hub did not give it: {reason}") from None
