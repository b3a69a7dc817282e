"""Writes a checkpoint's folder, whose config.json carries the specs of its formats."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kgen.llm.checkpoints import StoredTensor
from kgen.llm.checkpoints.folder import CONFIG, SINGLE
from kgen.llm.checkpoints.schemes.own import quantization_config, stored_arrays_of
from kgen.runtime.safetensors_file import METADATA, TYPES
from kgen.spec.format_arrays import array_order

_ENTRY_BYTES = 160  # more than an array takes in the header, besides its name
_TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


class FolderSink:
    """Arrays are appended as they come, behind room for the header."""

    def __init__(
        self, path: Path, config: Mapping[str, Any], files: Mapping[str, bytes], tensors: Mapping[str, StoredTensor]
    ) -> None:
        """Of `tensors`, only the shapes and encodings count."""
        path.mkdir()
        formats = {name: (tensor.format, tensor.shape) for name, tensor in tensors.items() if tensor.format}
        config = {**config, "quantization_config": quantization_config(formats)}
        for name, content in {**files, CONFIG: json.dumps(config, indent=2).encode()}.items():
            (path / name).write_bytes(content)
        parts = {name: array_order(tensor.format) if tensor.format else [""] for name, tensor in tensors.items()}
        room = sum(len(json.dumps(name + part)) + _ENTRY_BYTES for name, own in parts.items() for part in own)
        self._room = room + -room % 8 + _ENTRY_BYTES
        self._header: dict[str, Any] = {METADATA: {"format": "pt"}}
        self._uneven: dict[str, np.ndarray] = {}  # they go last, since the format has no padding to align the next
        self.file = open(path / SINGLE, "xb")  # noqa: SIM115
        self.file.seek(8 + self._room)

    def write(self, name: str, index: int, count: int, tensor: StoredTensor) -> None:
        assert count == 1, "transformers stores experts apart"
        data = tensor.read()
        for key, array in (
            stored_arrays_of(name, tensor.format, tensor.shape, data) if tensor.format else {name: data}
        ).items():
            if array.nbytes % 8:
                self._uneven[key] = array.copy()
            else:
                self._append(key, array)

    def finish(self) -> None:
        for name, array in sorted(self._uneven.items(), key=lambda item: -item[1].itemsize):
            self._append(name, array)
        header = json.dumps(self._header).encode().ljust(self._room)
        assert len(header) == self._room
        self.file.seek(0)
        self.file.write(self._room.to_bytes(8, "little") + header)

    def _append(self, name: str, array: np.ndarray) -> None:
        start = self.file.tell() - 8 - self._room
        offsets = [start, start + array.nbytes]
        self._header[name] = {"dtype": _TYPE_NAMES[array.dtype], "shape": array.shape, "data_offsets": offsets}
        self.file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
