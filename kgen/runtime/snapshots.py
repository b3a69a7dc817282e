"""A backend as plain values and arrays, and back, with nothing packed again.

These follow the backends' own members, so a snapshot is of use only to the very code that took it.
"""

import dataclasses
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kgen
from kgen.emitters.c.igemm_method import IgemmArithmetic
from kgen.emitters.c.isa import Isa
from kgen.emitters.c.packing.formats import aligned_bytes
from kgen.errors import TargetError
from kgen.ir.op import Op
from kgen.packing.offsets import Folding
from kgen.runtime.backend import Backend
from kgen.runtime.tensors import DeviceArray
from kgen.toolchain.cache import checksum

Arrays = dict[str, np.ndarray]

_RECORDS = {record.__name__: record for record in (Folding, IgemmArithmetic, Isa)}
_OF_THIS_PROCESS = ("bind", "processor", "arrays", "method", "device", "memory_like", "_weights", "target")


@cache
def packing_key() -> str:
    """Changes with any code that could change what packed constants mean."""
    package = Path(kgen.__file__).parent
    layers = (
        package / layer
        for layer in ("spec", "ir", "ops", "formats", "reference", "packing", "schedule", "emitters", "runtime")
    )
    files = sorted(path for layer in layers for path in layer.rglob("*") if path.suffix in (".py", ".j2"))
    return checksum(b"\0".join([kgen.__version__.encode(), *(path.read_bytes() for path in files)]))[:32]


def plain(value: Any) -> Any:
    """As JSON holds it."""
    if dataclasses.is_dataclass(value):
        return {_RECORDS[type(value).__name__].__name__: plain(vars(value))}
    if isinstance(value, Mapping):
        return {"dict": {name: plain(item) for name, item in value.items()}}
    if isinstance(value, tuple | list | frozenset):
        return list(map(plain, sorted(value) if isinstance(value, frozenset) else value))
    if isinstance(value, float):  # which may not be finite
        return {"float": value.hex()}
    return plain(value.item()) if isinstance(value, np.generic) else value


def rich(value: Any) -> Any:
    if not isinstance(value, dict):
        return tuple(map(rich, value)) if isinstance(value, list) else value
    [(kind, content)] = value.items()
    if kind == "dict":
        return {name: rich(item) for name, item in content.items()}
    return float.fromhex(content) if kind == "float" else _RECORDS[kind](**rich(content))


def snapshot(backend: Any) -> tuple[dict[str, Any], Arrays]:
    state = {name: value for name, value in vars(backend).items() if name not in _OF_THIS_PROCESS}
    if not backend.target.startswith("cuda"):
        return state, backend.arrays
    from kgen.runtime.cuda import buffers

    weights = dict(vars(backend._weights))
    allocation, device = weights.pop("allocation"), backend.device
    weights["pointers"] = {name: pointer - allocation.pointer for name, pointer in weights["pointers"].items()}
    whole = DeviceArray(allocation.pointer, np.dtype(np.uint8), (allocation.size,), None, device.index, allocation)
    return state | {"_weights": weights}, {"weights": buffers.read(device, whole, device.own_stream)}


class _Pickled(NamedTuple):
    state: dict[str, Any]
    arrays: Arrays
    gpu: int | None


def pickled(backend: Any) -> Any:
    """What stands for a backend in a pickle or a deep copy. Those of the other targets are plain data already."""
    if backend.target.startswith("cuda:"):
        return _Pickled(*snapshot(backend), backend.device.index)
    return _Pickled(*snapshot(backend), None) if backend.target.startswith("c:") else backend


def unpickled(op: Op, stored: Any) -> Backend:
    from kgen.toolchain import cc

    if not isinstance(stored, _Pickled):
        return stored
    if stored.gpu is not None:
        return on_gpu(op, stored.state, stored.arrays, stored.gpu)
    if missing := cc.missing_features(isa := stored.state["isa"].name):
        raise TargetError(
            f"this layer was packed for c:{isa}, and this processor lacks {', '.join(missing)}. "
            "Move it between processors with kgen.runtime.save"
        )
    return on_cpu(op, stored.state, {name: _aligned(array) for name, array in stored.arrays.items()})


def _aligned(array: np.ndarray) -> np.ndarray:
    """Kernels load packed weights as aligned vectors, and a pickle keeps no alignment."""
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _made(kind: type, members: Mapping[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    vars(made).update(members)
    return made


def on_cpu(op: Op, state: Mapping[str, Any], arrays: Arrays) -> Backend:
    from kgen.emitters.c.method import method_for
    from kgen.runtime.c import backend, native, processor

    isa = state["isa"]
    own = {"bind": native.bind, "processor": processor.this_processor(), "arrays": arrays, "target": f"c:{isa.name}"}
    method = {"method": method_for(op, isa)} if op.kind == "matmul" else {}
    return _made(backend.backend_kind(op), {**state, **own, **method})


def on_gpu(op: Op, state: Mapping[str, Any], arrays: Arrays, index: int | None = None) -> Any:
    """All architectures read the same packing."""
    from kgen.runtime.cuda import backend, buffers, device, memory, nest_backend, weights
    from kgen.schedule.cuda.problem import check_supported

    gpu = device.open_device(index)
    if not op.is_nest:
        check_supported(op, gpu.machine)
    allocation = buffers.Allocation(gpu, arrays["weights"].size)
    buffers.write(gpu, allocation.pointer, [arrays["weights"]], gpu.own_stream)
    pointers = {name: allocation.pointer + offset for name, offset in state["_weights"]["pointers"].items()}
    members = {**state["_weights"], "allocation": allocation, "pointers": pointers}
    if "given" in members:
        members["given"] = frozenset(members["given"])
    own = {
        "device": gpu,
        "target": f"cuda:{gpu.machine.arch}",
        "memory_like": partial(memory.DeviceMemory, gpu),
        "_weights": _made(weights.NestWeights if op.is_nest else weights.Weights, members),
    }
    return _made(nest_backend.CudaNestBackend if op.is_nest else backend.CudaBackend, {**state, **own})
