"""`load_gguf`: the quantized matrices of a GGUF file as prepared ops, and its other tensors as arrays."""

import os
import warnings
from collections.abc import Iterable

import numpy as np

from kgen.errors import KgenWarning, SpecError, TensorError
from kgen.ops.library import op_for_format
from kgen.runtime.api import prepare
from kgen.runtime.gguf_file import read_gguf
from kgen.runtime.prepared import Prepared


class GgufLayers(dict[str, Prepared]):
    """Prepared ops by tensor name. `arrays` has the tensors that are not quantized matrices: norms, biases and such.

    `unread` says, for each tensor that kgen cannot read, why.
    """

    def __init__(self) -> None:
        super().__init__()
        self.arrays: dict[str, np.ndarray] = {}
        self.unread: dict[str, str] = {}

    def __missing__(self, name: str) -> Prepared:
        reason = self.unread.get(name) or self.unread.get(str(name).partition("[")[0])
        raise SpecError(reason) if reason else KeyError(name)


def load_gguf(
    path: str | os.PathLike[str],
    op: str = "linear_F",
    *,
    experts: str | None = None,
    names: str | Iterable[str] | None = None,
    target: str | None = None,
    mmap: bool = False,
) -> GgufLayers:
    """Prepares every quantized matrix of a GGUF file.

    `op` is a family: "linear_F", "linear_F_a8" or "dequantize_F". `names` keeps only the tensors that match one of
    its patterns, such as "blk.0.*". A tensor of an unknown type is an error when it is asked for by its name.
    With `experts`, a family such as "experts_F_a8", a stack of experts is one layer, and not one for each.
    With `mmap`, float tensors are read-only views of the file, which must then not be overwritten in place.
    """
    layers = GgufLayers()
    patterns = [names] if isinstance(names, str) else None if names is None else list(names)
    for tensor in read_gguf(path, patterns):
        try:
            fmt = tensor.format if tensor.is_quantized else None
        except SpecError as reason:
            layers.unread[tensor.name] = f"{path}: {reason}"
            if tensor.name in (patterns or ()):
                raise SpecError(layers.unread[tensor.name]) from None
            continue
        if fmt is None or len(tensor.shape) < 2:
            layers.arrays[tensor.name] = tensor.values() if mmap else np.require(tensor.values(), requirements="O")
            continue
        is_stack = experts is not None and len(tensor.shape) == 3
        record = op_for_format(experts if experts and is_stack else op, fmt)
        for name, arrays in [(tensor.name, tensor.arrays)] if is_stack else tensor.matrices():
            try:
                layers[name] = prepare(record, {record.w.name: arrays}, target=target)
            except TensorError as error:
                raise TensorError(f"{path}: {name}: {error}") from None
    if reason_given := next(iter(layers.unread.values()), None):
        if not layers and not layers.arrays:
            raise SpecError(reason_given)
        message = f"{reason_given}. The result leaves out {len(layers.unread)} tensor(s), which its `unread` names"
        warnings.warn(message, KgenWarning, stacklevel=2)
    return layers
