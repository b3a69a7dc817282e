"""A module's constants, packed for the device that it is on, and the tensor by which a compiled graph finds them."""

import os
import weakref
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from kgen.errors import KgenError, TensorError
from kgen.runtime import Prepared
from kgen.runtime.tensors import torch_dtypes
from kgen.spec.dtypes import F32
from kgen.torch.stored import Stored

_HANDLE_LENGTH = 16  # random bytes, one to an element: every float of 16 bits holds them exactly
_BF16 = np.dtype(ml_dtypes.bfloat16)
HALVES = (torch.float16, torch.bfloat16)


class PackedModule:
    """It keeps its handle alive, so no other tensor can have that address."""

    def __init__(self, stored: Stored, like: Tensor) -> None:
        self._token = tuple(os.urandom(_HANDLE_LENGTH))
        with torch.inference_mode(False):
            handle = like.new_tensor(self._token)
        op = stored.op
        self.stored, self._x_name = stored, op.x.name
        self.handle, self.address, self.device = handle, handle.data_ptr(), handle.device
        self._storage = handle.untyped_storage()  # `handle.data = ...` would let go of it
        self._version = handle._version
        self._takes_numpy = handle.is_cpu and len(op.output_slots) == 1 and op.output.follows_x
        self._layers: tuple[int, Prepared, dict[bool, Prepared]] | None = None  # its generation; with a bias
        if self.address:
            _KNOWN[self.address] = _KNOWN[self._token] = self

    def current(self) -> Stored:
        """A copy of one model's buffers into another's writes to the handle, which stands for the weights."""
        if self.handle._version != self._version:
            if self.address and (other := _KNOWN.get(tuple(self.handle.tolist()))):
                self.stored.check_alike(other.stored)
                self.stored.load(other.stored.tensors)
            self.handle.data.copy_(self.handle.new_tensor(self._token))
            self._version = self.handle._version
        return self.stored

    def _current_layers(self) -> tuple[int, Prepared, dict[bool, Prepared]]:
        """Packed on first use, since most modules are moved or loaded between being made and being run."""
        stored = self.current()
        stored.refresh()
        if (layers := self._layers) is None or layers[0] != stored.generation:
            layers = self._layers = None  # the old one's memory goes first
            layers = self._layers = stored.generation, stored.prepared(self.device), {}
        return layers

    @property
    def prepared(self) -> Prepared:
        return self._current_layers()[1]

    def run(self, inputs: Mapping[str, Tensor]) -> Any:
        """The output, or a tuple as `dispatch` gives it."""
        layer = self._current_layers()[1]
        x = inputs.get(self._x_name) if self._takes_numpy and len(inputs) == 1 else None
        if x is not None and x.is_cpu and x.layout is torch.strided and not x.is_nested:
            # Through NumPy, a call costs a few microseconds less than through DLPack.
            if (dtype := x.dtype) is torch.float32 or dtype is torch.float16:
                return torch.from_numpy(layer._run({self._x_name: x.numpy(force=True)}, None, None))
            if dtype is torch.bfloat16 and not x.is_neg():
                y = layer._run({self._x_name: x.view(torch.int16).numpy().view(_BF16)}, None, None)
                return torch.from_numpy(y.view(np.int16)).view(dtype)
        return self._run(layer, inputs)

    def run_linear(self, x: Tensor, bias: Tensor | None, source: Tensor | None, rows: int) -> Tensor:
        """The bias joins the float32 sums, which are then rounded once. `source` is a float weight to follow."""
        if source is not None:
            self.stored.follow(source, rows)
        if bias is None:
            return self.run({self._x_name: x})
        if x.dtype not in HALVES:
            return self.run({self._x_name: x}).add_(bias)
        if not x.is_cuda:  # where kernels widen x anyway, and a build of the plain op then needs no compiler
            return self.run({self._x_name: x.float()}).add_(bias).to(x.dtype)
        _, layer, with_bias = self._current_layers()
        if (is_half := bias.dtype == x.dtype) not in with_bias:
            with_bias[is_half] = layer._with_bias(None if is_half else F32)
        return self._run(with_bias[is_half], {self._x_name: x, "bias": bias if is_half else bias.float()})

    def _run(self, layer: Prepared, tensors: Mapping[str, Tensor]) -> Any:
        out = None
        if not tensors:  # only an output can tell the device
            kinds = ((shape, torch_dtypes()[slot.dtype.numpy]) for slot, _, shape in layer.signature({}).outputs)
            out = tuple(self.handle.new_empty(shape, dtype=dtype) for shape, dtype in kinds)
        elif (x := tensors[name := next(iter(tensors))]).device != self.device:
            raise TensorError(f"{name} is on {x.device}, but this module is on {self.device}. Move one")
        if self.handle.is_cuda and torch.cuda.is_current_stream_capturing():
            self.stored.captured.add(layer)
        return layer._run(tensors, out[0] if out and len(out) == 1 else out, None)


_KNOWN: weakref.WeakValueDictionary[int | tuple[int, ...], PackedModule] = weakref.WeakValueDictionary()


def known(handle: Tensor) -> PackedModule | None:
    """By its address, which needs no wait for a GPU. A copy of it is known by its values."""
    return None if handle.is_meta else _KNOWN.get(handle.data_ptr()) or _KNOWN.get(tuple(handle.tolist()))


def packed_behind(handle: Tensor) -> PackedModule:
    if (packed := known(handle)) is None:
        raise KgenError(
            "this graph calls a kgen module that is gone, or has been moved or loaded since. "
            "A traced or exported graph holds no weights of kgen's: keep the module, and trace it again"
        )
    return packed
