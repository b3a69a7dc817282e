"""A module's constants, packed for the device that it is on, and the tensor by which a compiled graph finds them."""

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from kgen.errors import KgenError, TargetError, TensorError
from kgen.runtime import Prepared, prepare
from kgen.spec.op import Op
from kgen.torch.threads import share_threads

_HANDLE_LENGTH = 16  # random bytes, one to an element: every float of 16 bits holds them exactly
_BF16 = np.dtype(ml_dtypes.bfloat16)


class Packed:
    """It keeps its handle alive, so no other tensor can have that address."""

    def __init__(self, op: Op, constants: Mapping[str, Any], names: Sequence[str], like: torch.Tensor) -> None:
        token = tuple(os.urandom(_HANDLE_LENGTH))
        handle = like.new_tensor(token)
        self.op, self.constants, self.names = op, constants, names
        self.handle, self.address, self.device = handle, handle.data_ptr(), handle.device
        self._storage = handle.untyped_storage()  # `handle.data = ...` would let go of it
        self._prepared: Prepared | None = None
        self._on_host: Prepared | None = None  # the same, if it is on the CPU and takes x alone
        self._lock = threading.Lock()
        if self.address:
            _KNOWN[self.address] = _KNOWN[token] = self

    @property
    def prepared(self) -> Prepared:
        """Packed on first use, since most modules are moved or loaded between being made and being run."""
        if self._prepared is None:
            with self._lock:
                self._prepared = self._prepared or self._prepare()
        return self._prepared

    def _prepare(self) -> Prepared:
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                torch.cuda.init()
                return prepare(self.op, self.constants, target="cuda")
        if self.device.type != "cpu":
            raise TargetError(f"kgen's modules run on the CPU and on CUDA, and this one is on {self.device}")
        layer = prepare(self.op, self.constants, target="c")
        share_threads()
        if len(self.names) == 1 and not self.op.is_dynamic and self.op.output.follows_x:
            self._on_host = layer
        return layer

    def run(self, inputs: Sequence[torch.Tensor]) -> Any:
        """The output, or the codes and scales of a dynamic grid."""
        x = inputs[0]
        if (layer := self._on_host) is not None and x.is_cpu and x.layout is torch.strided:
            # Through NumPy, a call costs a few microseconds less than through DLPack.
            if (dtype := x.dtype) is torch.float32 or dtype is torch.float16:
                return torch.from_numpy(layer._run({self.names[0]: x.numpy(force=True)}, None, None))
            if dtype is torch.bfloat16:
                y = layer._run({self.names[0]: x.view(torch.int16).numpy().view(_BF16)}, None, None)
                return torch.from_numpy(y.view(np.int16)).view(dtype)
        if x.device != self.device:
            raise TensorError(f"{self.names[0]} is on {x.device}, but this module is on {self.device}. Move one")
        return self.prepared._run(dict(zip(self.names, inputs, strict=True)), None, None)


_KNOWN: weakref.WeakValueDictionary[int | tuple[int, ...], Packed] = weakref.WeakValueDictionary()


def packed_behind(handle: torch.Tensor) -> Packed:
    """By its address, which needs no wait for a GPU. A copy of it is known by its values."""
    if (packed := _KNOWN.get(handle.data_ptr()) or _KNOWN.get(tuple(handle.tolist()))) is None:
        raise KgenError(
            "this graph calls a kgen module that is gone, or has been moved or loaded since. "
            "A traced or exported graph holds no weights of kgen's: keep the module, and trace it again"
        )
    return packed
