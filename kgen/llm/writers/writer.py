"""`write_model`: plans a new file from a model's headers, and then streams its tensors into it."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kgen.errors import ModelError
from kgen.llm.checkpoints import StoredTensor, stack
from kgen.llm.checkpoints.folder import TEXT_FILES
from kgen.llm.checkpoints.tensors import describe
from kgen.llm.stored_model import StoredModel, about
from kgen.llm.text.export import folder_files, gguf_keys
from kgen.llm.text.gguf_vocabulary import PREFIX
from kgen.llm.text.loading import has_tokenizer, load_tokenizer
from kgen.llm.writers import placement
from kgen.llm.writers.configs import converted_config
from kgen.llm.writers.destination import is_gguf, replacing
from kgen.llm.writers.folder import FolderSink
from kgen.llm.writers.gguf import GgufSink
from kgen.runtime.gguf_file import read_gguf_model
from kgen.runtime.gguf_header import encoded_value
from kgen.spec.format import Format

Encodings = Mapping[str, Format | np.dtype]


@contextmanager
def write_model(model: StoredModel, out: str | os.PathLike[str], encodings: Encodings) -> Iterator["ModelWriter"]:
    """`out` is a .gguf file or a folder, which appears only if the block ends well.

    `encodings` has the new format or type of tensors, by their names in the source. The block must `write` each of
    those, and the others are copied at its end. Whatever cannot be written is refused before the block starts.
    """
    path = Path(os.path.expanduser(out))
    with replacing(path, model.files) as aside:
        writer = ModelWriter(model, aside, is_gguf(path), encodings)
        with writer.sink.file as file:
            yield writer
            writer.finish()
            file.flush()
            os.fsync(file.fileno())


class ModelWriter:
    def __init__(self, model: StoredModel, path: Path, to_gguf: bool, encodings: Encodings) -> None:
        head, is_tied = model.roles.model.get("head"), model.tensors["head"] is model.tensors["embedding"]
        with_head = not is_tied or bool(head and head.name in encodings)  # a copy of the embedding is left out
        self._changed, self._left = set(encodings), dict(model.files.tensors)
        for name, encoding in encodings.items():
            self._left[name] = tensor = replace(model.files.tensor(name), encoding=encoding)
            if tensor.format and (len(tensor.shape) < 2 or tensor.shape[-1] % tensor.format.k_multiple):
                raise ModelError(
                    f"{name} is {list(tensor.shape)}, which is not rows of whole blocks of {encoding.name}"
                )
        for part in (part for parts in model.roles.layers for part in parts.values()):
            stack(part.name, [self._left[name] for name in part.names])  # which refuses experts that differ
        tokenizer = None
        if (is_converted := to_gguf != (model.files.kind == "gguf")) and has_tokenizer(model.files):
            tokenizer = load_tokenizer(model.files)
        with about(model.files):
            keys, placements = self._converted(model, with_head) if is_converted else ({}, [])
            placements = placements or placement.as_they_are(model, with_head)
            planned = {each.name: self._planned(each) for each in placements}
            self.sink: GgufSink | FolderSink
            if to_gguf and is_converted:
                keys |= gguf_keys(tokenizer, model.vocabulary) if tokenizer else {f"{PREFIX}model": "none"}
                self.sink = GgufSink(path, {key: encoded_value(value) for key, value in keys.items()}, planned)
            elif to_gguf:
                encoded = read_gguf_model(model.files.path).header.encoded
                self.sink = GgufSink(path, {key: value.tobytes() for key, value in encoded.items()}, planned)
            elif is_converted:
                self.sink = FolderSink(path, keys, folder_files(tokenizer) if tokenizer else {}, planned)
            else:
                self.sink = FolderSink(path, _own_config(model), _text_files(model.files.path), planned)
        self._uses = defaultdict(list)
        for each in placements:
            for index, source in enumerate(each.sources):
                self._uses[source].append((each, index))

    def write(self, name: str, tensor: StoredTensor) -> None:
        """A tensor as the source has it, with its rows in the same order, but in the encoding that was announced."""
        if name not in self._left:
            raise ModelError(f"{name} is no tensor of the model, or was written already")
        if (tensor.shape, tensor.format, tensor.dtype) != ((own := self._left[name]).shape, own.format, own.dtype):
            raise ModelError(f"{name} is {describe(tensor)}, but was announced as {describe(own)}")
        if uses := self._uses[name]:
            data = tensor.reader()  # once, though it may be cut into several
            for each, index in uses:
                self.sink.write(each.name, index, len(each.sources), each.apply(replace(tensor, reader=lambda: data)))
        tensor.release()
        del self._left[name]

    def finish(self) -> None:
        if missing := [name for name in self._left if name in self._changed]:
            raise ModelError(f"{missing[0]} was announced, but not written")
        for name, tensor in list(self._left.items()):
            self.write(name, tensor)
        self.sink.finish()

    def _converted(self, model: StoredModel, with_head: bool) -> tuple[dict[str, Any], list[placement.Placement]]:
        keys, config, factors = converted_config(model)
        placements = list(placement.converted(model, config, with_head))
        for role, values in factors.items():
            name = f"{config.layout.tensors[role][0]}.weight"
            self._left[name] = StoredTensor.of_array(name, values)
            placements.append(placement.Placement(name, (name,)))
        return keys, placements

    def _planned(self, each: placement.Placement) -> StoredTensor:
        pieces = [each.apply(self._left[source]) for source in each.sources]
        return stack(each.name, pieces) if each.is_stack else pieces[0]


def _own_config(model: StoredModel) -> dict[str, Any]:
    """Less what points at code, which is not copied."""
    return {key: value for key, value in model.files.config.items() if key != "auto_map"}


def _text_files(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in TEXT_FILES if (folder / name).is_file()}
