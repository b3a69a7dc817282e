"""One op at one shape, on data and buffers of its own, for checking and timing its candidates."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from kgen.reference.compare import mismatch, poisoned
from kgen.reference.ops import Arrays
from kgen.reference.samples import sample_inputs
from kgen.runtime import Prepared, dispatch, prepare
from kgen.schedule.choice import Choice, Shape
from kgen.spec.dtypes import DType
from kgen.spec.op import Op
from kgen.tuning import clock

_FEW_ROWS = 16  # up to here a layer's time is that of fetching its weights, which a model does not find in cache
_SMALL_BYTES = 1 << 20  # a model of layers this small does fit in cache
_MOST_COLD_BYTES = 256 << 20
_GPU_CACHE_BYTES = 128 << 20


class Device(NamedTuple):
    put: Callable[[np.ndarray], Any]
    get: Callable[[Any], np.ndarray]
    time_calls: Callable[[Sequence[Callable[[], object]]], float]
    cache_bytes: int


def device_of(layer: Prepared) -> Device:
    if not layer.target.startswith("cuda"):
        return Device(np.asarray, np.asarray, clock.time_calls, clock.last_level_cache_bytes())
    from kgen.runtime.cuda import timing

    return Device(timing.to_device, timing.to_host, timing.time_calls, _GPU_CACHE_BYTES)


def as_given(op: Op, arrays: Arrays, blocks: Arrays) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The reference's inputs as a caller gives them: those for `prepare`, and those for each call."""
    constants: dict[str, Any] = {op.w.name: blocks} if op.format else {}
    tensors = {}
    swapped = {tensor.name for tensor in op.inputs if tensor.transposed}
    followers = {tensor.name for tensor in op.inputs if tensor.follows_x}
    for slot in op.input_slots:
        array = arrays[slot.name].T.copy() if slot.name in swapped else arrays[slot.name]
        (tensors if "M" in slot.layout or slot.name in followers else constants)[slot.name] = array
    return constants, tensors


def bound_call(layer: Prepared, tensors: Mapping[str, Any], device: Device) -> Callable[..., Any]:
    """Runs the layer it is given, which is like this one, into poisoned outputs, with nothing left to allocate."""
    outputs = [device.put(poisoned(o.caller_shape, o.slot.dtype.numpy)) for o in layer.signature(tensors).outputs]
    size = layer.workspace_bytes(tensors)
    workspace = device.put(poisoned((size,), np.dtype(np.uint8))) if size else None
    out = tuple(outputs) if len(outputs) > 1 else outputs[0]
    return partial(dispatch, tensors=tensors, out=out, workspace=workspace)


class Workbench:
    def __init__(self, op: Op, shape: Shape, target: str | None = None, x_dtype: DType | None = None) -> None:
        self.op = op.with_x_dtype(x_dtype) if x_dtype in op.x.choices and x_dtype else op
        self.shape = shape
        self.arrays, self.blocks = sample_inputs(self.op, shape)
        constants, tensors = as_given(self.op, self.arrays, self.blocks)
        self._prepare = partial(prepare, op, constants, target=target)
        self.layer = self._prepare()
        self.device = device_of(self.layer)
        self.tensors = {name: self.device.put(array) for name, array in tensors.items()}

    @property
    def candidates(self) -> list[Choice]:
        return self.layer.candidates(self.tensors)

    @property
    def tuning_key(self) -> str:
        return self.layer.backend.tuning_key(self.layer.signature(self.tensors).op)

    @cached_property
    def copies(self) -> list[Prepared]:
        """Enough equal layers that, taken in turn, each finds its weights where a model's layer would."""
        size = self.layer.packed_bytes
        is_cold = self.shape.m <= _FEW_ROWS and size >= _SMALL_BYTES and self.layer.target != "reference"
        count = -(-min(3 * self.device.cache_bytes, _MOST_COLD_BYTES) // size) if is_cold else 1
        return [self.layer, *(self._prepare() for _ in range(count - 1))]

    def run(self, choice: Choice) -> dict[str, np.ndarray]:
        layer = self.layer.pinned(choice)
        result = bound_call(layer, self.tensors, self.device)(layer)
        results = result if isinstance(result, tuple) else (result,)
        return {slot.name: self.device.get(value) for slot, value in zip(self.op.output_slots, results, strict=True)}

    def mismatch(self, choice: Choice) -> str | None:
        slack = getattr(self.layer.backend, "slack", None)
        return mismatch(self.op, self.arrays, self.blocks, self.run(choice), slack=slack(self.op) if slack else 0.0)

    def seconds(self, choice: Choice) -> float:
        layers = [layer.pinned(choice) for layer in self.copies]
        call = bound_call(layers[0], self.tensors, self.device)
        for layer in layers:
            layer.workspace_bytes(self.tensors)  # plans it, so that no timed call does
        return self.device.time_calls([partial(call, layer) for layer in layers])
