"""`load_gguf`: the tensors of a GGUF file, and its quantized matrices as prepared ops."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from kgen.errors import KgenError, SpecError, TensorError
from kgen.reference.formats import dequantize
from kgen.runtime.api import prepare
from kgen.runtime.prepared import Prepared
from kgen.spec.document import brief, suggest
from kgen.spec.format import Format, read_format
from kgen.spec.library import op_for_format
from kgen.spec.search import list_specs

_SHARD = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.gguf", re.DOTALL)


@dataclass(frozen=True)
class GgufTensor:
    name: str
    type: str  # as GGUF spells it, such as "Q4_K" or "F16"
    shape: tuple[int, ...]  # in NumPy's order, so K is last
    data: np.ndarray  # a read-only view of the file: numbers, or uint8 [..., bytes a row]

    @property
    def is_quantized(self) -> bool:
        return self.data.dtype == np.uint8

    @property
    def format(self) -> Format:
        """Of a quantized tensor."""
        name = self.type.lower()
        if name not in list_specs("format"):
            raise SpecError(f"{self.name} is {self.type}, which has no format. Declare {name}.yaml in KGEN_PATH")
        return read_format(name)

    def matrices(self) -> Iterator[tuple[str, np.ndarray]]:
        """The data as named matrices: a stack of experts [E, N, K] gives NAME[0], NAME[1] and so on."""
        data = np.atleast_2d(self.data)
        for index in np.ndindex(data.shape[:-2]):
            yield self.name + "".join(f"[{i}]" for i in index), data[index]

    def values(self) -> np.ndarray:
        """The numbers, decoded to float32 if they are quantized."""
        if not self.is_quantized:
            return self.data
        fmt, rows = self.format, self.data.reshape(int(np.prod(self.shape[:-1])), self.data.shape[-1])
        return dequantize(fmt, fmt.check_arrays(self.name, {self.name: rows})[2]).reshape(self.shape)


class GgufLayers(dict[str, Prepared]):
    """Prepared ops by tensor name. `arrays` has the tensors that are not quantized matrices: norms, biases and such."""

    def __init__(self) -> None:
        super().__init__()
        self.arrays: dict[str, np.ndarray] = {}


def load_gguf(
    path: str | os.PathLike[str],
    op: str = "linear_F",
    *,
    names: str | Iterable[str] | None = None,
    target: str | None = None,
) -> GgufLayers:
    """Prepares every quantized matrix of a GGUF file.

    `op` is a family: "linear_F", "linear_F_a8" or "dequantize_F". `names` keeps only the tensors that match one of
    its patterns, such as "blk.0.*".
    """
    layers = GgufLayers()
    for tensor in read_gguf(path, names):
        if not tensor.is_quantized or len(tensor.shape) < 2:
            layers.arrays[tensor.name] = tensor.values()
            continue
        record = op_for_format(op, tensor.format)
        for name, blocks in tensor.matrices():
            try:
                layers[name] = prepare(record, {record.w.name: blocks}, target=target)
            except TensorError as error:
                raise TensorError(f"{path}: {name}: {error}") from None
    return layers


def read_gguf(path: str | os.PathLike[str], names: str | Iterable[str] | None = None) -> list[GgufTensor]:
    """The tensors of a file, or of every shard of the model that it is a shard of. Their data is mapped, not read."""
    if not isinstance(path, str | os.PathLike):
        raise KgenError(f"expected the path of a GGUF file, not {brief(path)}")
    first = Path(os.path.expanduser(path))
    files = [first]
    if (shard := _SHARD.fullmatch(first.name)) and int(shard[2]):
        files = [first.with_name(f"{shard[1]}-{i + 1:05}-of-{shard[2]}.gguf") for i in range(int(shard[2]))]
    tensors = {tensor.name: tensor for file in files for tensor in _read_file(file)}
    if names is None:
        return list(tensors.values())
    chosen: set[str] = set()
    for pattern in [names] if isinstance(names, str) else names:
        if not (found := [name for name in tensors if name == pattern or fnmatchcase(name, str(pattern))]):
            raise TensorError(f"{path} has no tensor {brief(pattern)}. {suggest(pattern, tensors)}")
        chosen.update(found)
    return [tensor for name, tensor in tensors.items() if name in chosen]


def _read_file(path: Path) -> Iterator[GgufTensor]:
    try:
        import gguf
    except ImportError:
        raise KgenError("reading a GGUF file needs the gguf package. Install it: pip install 'kgen[gguf]'") from None

    class Reader(gguf.GGUFReader):
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
            """Unlike the package's own, this notices the end of the file, and is quick on a large vocabulary."""
            kind = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
            if (end := offset + kind.itemsize * int(count)) > len(self.data):
                raise TensorError(f"{path} is truncated or damaged: it has {len(self.data):,} bytes, and needs {end:,}")
            return np.frombuffer(self.data, kind, int(count), offset)

    try:
        reader = Reader(path)
    except OSError as error:
        raise TensorError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise TensorError(f"{path} is not a GGUF file that the gguf package reads: {error}") from None
    if reader.byte_order == "S":
        raise TensorError(f"{path} is big-endian. Convert it with the gguf package's gguf-convert-endian")
    for tensor in reader.tensors:
        kind = tensor.tensor_type.name
        data = tensor.data.view(ml_dtypes.bfloat16) if kind == "BF16" else tensor.data
        yield GgufTensor(tensor.name, kind, tuple(tensor.shape[::-1].tolist()), data)
