"""`prepare` and `dispatch`."""

import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from kgen.errors import KgenError, TargetError, TensorError
from kgen.runtime import checks
from kgen.runtime.memory import HostMemory
from kgen.runtime.prepared import Prepared
from kgen.runtime.tensors import DeviceArray, adopt, is_cupy, is_torch
from kgen.spec.library import load_op
from kgen.spec.op import Op

TARGETS = ("c", "c:portable", "c:avx2", "c:avx512", "c:avx512vnni", "c:neon", "cuda", "tpc:model", "reference")

OpLike = str | os.PathLike[str] | Op


def prepare(op: OpLike, constants: Mapping[str, Any], *, target: str | None = None, **attributes: Any) -> Prepared:
    """Packs an op's weights and folds its other constants, once.

    `op` is a name or a spec's path. `constants` holds the weights with their grid, and any other input that does not
    vary along M. With no `target`, the op runs where the constants are.
    """
    record = _op(op)
    if attributes:
        raise KgenError(f"{record.name} takes no attributes, but was given {', '.join(attributes)}")
    return _prepare(record, _by_name(constants), target, _device(constants))


def dispatch(
    op: OpLike | Prepared,
    tensors: Mapping[str, Any],
    *,
    target: str | None = None,
    out: Any = None,
    workspace: Any = None,
) -> Any:
    """Runs an op, and returns its output as a tensor of x's kind; an op with a dynamic grid returns (codes, scales).

    `op` is a name, a spec's path, or what `prepare` returned. Only the last keeps its packed weights between calls.
    """
    if isinstance(op, Prepared):
        if target is not None and target not in (op.target, op.target.partition(":")[0]):
            raise TargetError(f"this op was prepared for {op.target}; prepare it again for {target}")
        return op._run(tensors, out, workspace)
    record, tensors = _op(op), _by_name(tensors)
    device = _device(tensors)
    if record.kind == "elementwise":
        if target == "cuda" and device is None:
            return _prepare(record, {}, target, None)._run(tensors, out, workspace)
        return _with_no_constants(record, target, device)._run(tensors, out, workspace)
    varying = {slot.name for slot in record.input_slots if "M" in slot.layout}
    varying.update(tensor.name for tensor in record.inputs if tensor.follows_x)
    layer = _prepare(record, {name: value for name, value in tensors.items() if name not in varying}, target, device)
    return layer._run({name: value for name, value in tensors.items() if name in varying}, out, workspace)


def _op(op: OpLike) -> Op:
    if not isinstance(op, str | os.PathLike | Op):
        raise KgenError(f"an op is a name or a spec's path, not a {type(op).__name__}")
    return op if isinstance(op, Op) else load_op(op)


def _by_name(tensors: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(tensors, Mapping):
        raise TensorError(f'tensors are given by name, as in {{"w": w}}, not as a {type(tensors).__name__}')
    return tensors


def _leaves(name: str, value: Any) -> list[tuple[str, Any]]:
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else [value]
    return [(name, part) for part in parts]


def _device(tensors: Mapping[str, Any]) -> int | None:
    """The GPU of the first tensor that is on one."""
    arrays = (adopt(*leaf) for name, value in tensors.items() for leaf in _leaves(name, value))
    return next((array.device for array in arrays if isinstance(array, DeviceArray)), None)


@lru_cache(maxsize=256)
def _with_no_constants(op: Op, target: str | None, device: int | None) -> Prepared:
    return _prepare(op, {}, target, device)


def _prepare(op: Op, given: Mapping[str, Any], target: str | None, device: int | None) -> Prepared:
    target = target if target is not None else "c" if device is None else "cuda"
    if target not in TARGETS:
        raise TargetError(f"there is no target {target!r}. The targets are {', '.join(TARGETS)}")
    constants = checks.check_constants(op, given)
    like = _of_same_kind(given) if op.kind == "dequantize" else None
    if target == "cuda":
        from kgen.runtime.cuda.backend import CudaBackend

        on_gpu = CudaBackend(op, constants, device)
        return Prepared(op, constants, given, on_gpu, on_gpu.memory_like, like)
    if target == "reference":
        from kgen.runtime import reference

        backend = reference.open_backend(op, constants)
    elif target == "tpc:model":
        from kgen.runtime.tpc.backend import ModelBackend

        backend = ModelBackend(op, constants)
    else:
        from kgen.runtime import cpu

        backend = cpu.open_backend(op, constants, target.partition(":")[2] or _built_isa(op))
    return Prepared(op, constants, given, backend, HostMemory, like)


def _built_isa(op: Op) -> str | None:
    """With no compiler, the best instruction set that a build has and this processor runs. Otherwise None."""
    from kgen.toolchain import binaries, cc

    built = binaries.built_machines(op.name)
    runnable = [
        name[2:] for name in TARGETS if name in built and name[:2] == "c:" and not cc.missing_features(name[2:])
    ]
    if not runnable or cc.host_isa() in runnable:
        return None
    try:
        cc.compiler_version()
    except TargetError:
        return runnable[-1]
    return None


def _of_same_kind(given: Mapping[str, Any]) -> Any:
    """A tensor of the weights' library and device that does not keep the weights alive."""
    name, value = _leaves(*next(iter(given.items())))[0]
    if is_torch(value):
        return value.new_empty(0)
    if is_cupy(value):
        return value[:0].copy()
    if hasattr(value, "__array_namespace__") and not isinstance(value, np.ndarray):
        return value.__array_namespace__().empty(0, device=value.device)
    array = adopt(name, value)
    return DeviceArray(0, array.dtype, (0,), None, array.device, None) if isinstance(array, DeviceArray) else None
