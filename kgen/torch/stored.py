"""The constants of a module, or of several whose weights are tied, and what has been packed of them."""

import threading
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from kgen.emitters.target import GPU_TARGET, HOST_TARGET
from kgen.errors import TargetError, TensorError
from kgen.formats.definition import dequantize
from kgen.ir.attributes import read_attributes
from kgen.ir.op import Op
from kgen.ops.serialized import op_from_specs, op_specs
from kgen.runtime import Prepared, prepare
from kgen.runtime.checks import GivenConstants, check_given
from kgen.runtime.quantizer.rows import quantize
from kgen.runtime.tensors import to_host
from kgen.torch import state
from kgen.torch.state import DESCRIPTION
from kgen.torch.threads import share_threads
from kgen.torch.watched import WatchedTensor, stamp, watch


class Stored:
    """`tensors` are the truth. Anyone may write to them, so what was packed is held against them before it runs."""

    def __init__(self, op: Op, tensors: Mapping[str, Tensor], in_features: int, attributes: Mapping[str, Any]) -> None:
        self.op, self.attributes, self._formats = op, attributes, state.held_formats(op, tensors)
        self.in_features = in_features if self._formats else 0  # the columns of the first of those
        described = {DESCRIPTION: state.description(self._formats, in_features)} if self._formats else {}
        self.tensors = {name: WatchedTensor.of(tensor) for name, tensor in {**tensors, **described}.items()}
        self.generation = 0  # counts the times that what was packed became stale
        self.captured: set[Prepared] = set()  # which CUDA graphs may still read
        self._is_tied = False  # whether they have stood for floats. A swapped handle can lead to some that have not
        self._kinds = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items() if name != DESCRIPTION}
        self._prepared: weakref.WeakValueDictionary[torch.device, Prepared] = weakref.WeakValueDictionary()
        self._checksum: int | None = None  # of the tensors when they were packed
        self._stamps: list[tuple[int, int]] = []
        self._source: tuple[Tensor, tuple[int, int]] | None = None  # the floats that they stand for, and their stamp
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        self._check(self.tensors)
        tensors = {name: _Picklable.of(tensor) for name, tensor in self.tensors.items()}
        return unpickled, (*op_specs(self.op), tensors, self.in_features, self.attributes)

    def lend(self, name: str) -> Tensor:
        """NumPy and `torch.distributed` write past a tensor's version, so the next call compares checksums."""
        self._stamps = []
        return self.tensors[name]

    def load(self, given: Mapping[str, Tensor], is_assigned: bool = False) -> None:
        """All of them or none. They are copied in, or if `is_assigned` take the place of those that were there."""
        self._check({**self.tensors, **given})
        with self._lock:
            for name, tensor in given.items():
                if name == DESCRIPTION:
                    self.tensors[name] = WatchedTensor.of(state.description(self._formats, self.in_features))
                elif is_assigned:
                    self.tensors[name] = WatchedTensor.of(tensor)
                else:
                    self.tensors[name].copy_(tensor.detach())
            self._stamps = []

    def check_alike(self, other: "Stored") -> None:
        """Raises unless these could load the other's tensors."""
        if any(getattr(other, name) != getattr(self, name) for name in ("op", "attributes", "in_features", "_kinds")):
            raise TensorError(f"the weights given are of {other.op.name}, or of another shape than this {self.op.name}")

    def checked(self) -> GivenConstants:
        return self._check(self.tensors)

    def _check(self, tensors: Mapping[str, Tensor]) -> GivenConstants:
        if self._formats:
            state.check_description(tensors[DESCRIPTION], self._formats, self.in_features)
        for name, (dtype, shape) in self._kinds.items():
            if not isinstance(tensor := tensors[name], Tensor) or tensor.is_meta:
                raise TensorError(f"{name} is not a tensor with values")
            if (tensor.dtype, tensor.shape) != (dtype, shape):
                raise TensorError(f"{name} is {tensor.dtype}{list(tensor.shape)}; expected {dtype}{list(shape)}")
        return check_given(self.op, state.as_constants(self.op, tensors), read_attributes(self.op, self.attributes))

    def dequantized(self) -> Tensor:
        assert self.op.format is not None
        values = dequantize(self.op.format, self.checked().blocks[self.op.w.name])
        return torch.from_numpy(values[:, : self.in_features])

    def quantized(self, weight: Tensor, rows: int) -> dict[str, Tensor]:
        """What `load` takes, from floats."""
        wanted = [rows, self.in_features]
        if weight.is_meta or not weight.is_floating_point() or list(weight.shape) != wanted:
            found = f"{weight.dtype}{list(weight.shape)} on {weight.device}"
            raise TensorError(f"weight is {found}; expected floats {wanted}")
        assert self.op.format is not None
        values = to_host("weight", weight.detach().to("cpu", torch.float32))
        padded = np.pad(values, ((0, 0), (0, -self.in_features % self.op.format.weights)))
        return state.stored_weights(self.op.w, quantize(self.op.format, padded))

    def follow(self, source: Tensor, rows: int) -> None:
        """Quantizes a float weight again if it has changed."""
        with self._lock:
            if self._is_tied and not source.is_meta and not self.stands_for(source):
                self.load(self.quantized(source, rows))
                self.stand_for(source)

    def stands_for(self, source: Tensor) -> bool:
        """Moving or casting a float weight is no change. Its old memory is let go of here."""
        if self._source is None or source.is_meta or source.is_inference():
            return False
        old, seen = self._source
        if stamp(source) == seen and source.stride() == old.stride():
            return True
        is_moved = source._version == seen[0] and stamp(old) == seen and torch.equal(old.to(source), source)
        self.stand_for(source if is_moved else None)
        return is_moved

    def stand_for(self, source: Tensor | None) -> None:
        """Takes the tensors to be this float weight, as it is now."""
        self._is_tied |= source is not None
        if source is None or source.is_meta or source.is_inference():
            self._source = None
        else:
            watch(source)
            self._source = source.detach(), stamp(source)  # it keeps the memory, so no other tensor gets the address

    def refresh(self) -> None:
        """Drops what was packed, if the tensors have changed since."""
        if (stamps := [stamp(tensor) for tensor in self.tensors.values()]) == self._stamps:
            return
        with self._lock:
            if self._checksum is not None and self._checksum != self.checksum():
                self._prepared.clear()
                self._checksum = None
                self.generation += 1
            self._stamps = stamps

    def checksum(self) -> int:
        checksum = xxhash.xxh3_128()
        for name, tensor in self.tensors.items():
            checksum.update(np.ascontiguousarray(to_host(name, tensor)).reshape(-1).view(np.uint8).data)
        return checksum.intdigest()

    def prepared(self, device: torch.device) -> Prepared:
        """Packed once for a device, for as long as the caller holds it."""
        with self._lock:
            if (layer := self._prepared.get(device)) is None:
                self._check(self.tensors)
                self._checksum = self._checksum or self.checksum()
                layer = self._prepared[device] = self._prepare(device)
            return layer

    def _prepare(self, device: torch.device) -> Prepared:
        packed = partial(prepare, self.op, state.as_constants(self.op, self.tensors), **self.attributes)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.init()
                return packed(target=GPU_TARGET)
        if device.type != "cpu":
            raise TargetError(f"kgen's modules run on the CPU and on CUDA, and this one is on {device}")
        layer = packed(target=HOST_TARGET)
        share_threads()
        return layer


class _Picklable:
    """`pickle.loads` fails on tensors of PyTorch's newer types, so they travel as bytes and are viewed again."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @classmethod
    def of(cls, tensor: Tensor) -> Any:
        is_fp8 = tensor.is_floating_point() and tensor.itemsize == 1
        return cls(tensor) if is_fp8 or tensor.dtype in (torch.uint16, torch.uint32) else tensor

    def __reduce__(self) -> tuple[Any, ...]:
        tensor = self._tensor.detach()
        return from_bytes, (tensor.contiguous().view(-1).view(torch.uint8), tensor.dtype, tuple(tensor.shape))


def from_bytes(data: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Pickles name this function, so it keeps its place and its arguments."""
    return data.view(dtype).view(shape)


def unpickled(
    op: str, format: str | None, tensors: Mapping[str, Tensor], in_features: int, attributes: Any = ()
) -> Stored:
    """Pickles name this function, so it keeps its place and its arguments."""
    return Stored(op_from_specs(op, format), tensors, in_features, dict(attributes))
