"""`prepare` and `dispatch`."""

import contextlib
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from kgen.emitters.matrices import SumTooLong
from kgen.emitters.target import GPU_TARGET, usual_constants
from kgen.errors import KgenError, TargetError, out_of_memory
from kgen.ir.attributes import Attributes, read_attributes
from kgen.ir.op import Op
from kgen.ir.split import split
from kgen.ops.library import load_op
from kgen.runtime import checks
from kgen.runtime.backend import Backend, open_backend
from kgen.runtime.layers import pack_op, takes_dense
from kgen.runtime.prepared import Prepared
from kgen.runtime.tensors import DeviceArray, adopt, arrays_in, first_array, is_cupy, is_torch

OpLike = str | os.PathLike[str] | Op


def prepare(op: OpLike, constants: Mapping[str, Any], *, target: str | None = None, **attributes: Any) -> Prepared:
    """Packs an op's weights and folds its other constants, once.

    `op` is a name or a spec's path. `constants` holds the inputs that do not change between calls, such as the weights
    with their grid. With no `target`, the op runs where the constants are. A convolution or a pool takes attributes,
    such as `stride=(2, 2)`.
    """
    record = op_named(op)
    try:
        backend = open_backend(target, _gpu(checks.by_name(constants)), record.name)
        return _prepare(backend, record, constants, read_attributes(record, attributes))
    except MemoryError as error:
        raise out_of_memory(record.name, error) from None


def dispatch(
    op: OpLike | Prepared,
    tensors: Mapping[str, Any],
    *,
    target: str | None = None,
    out: Any = None,
    workspace: Any = None,
    **attributes: Any,
) -> Any:
    """Runs an op, and returns its output as a tensor of x's kind.

    An op with several outputs returns a tuple, in which an output with a dynamic grid is followed by its scales.
    `op` is a name, a spec's path, or what `prepare` returned. Only the last keeps its packed weights between calls.
    """
    try:
        if not isinstance(op, Prepared):
            op = op_named(op)
            return _dispatch_once(op, checks.by_name(tensors), target, out, workspace, read_attributes(op, attributes))
        if target is not None and target not in (op.target, op.target.partition(":")[0]):
            raise TargetError(f"this op was prepared for {op.target}; prepare it again for {target}")
        if attributes:
            raise KgenError(f"{', '.join(attributes)}: the attributes of a prepared op go to prepare")
        y = op._fast.run(tensors, out, workspace)
        return op._run_any(tensors, out, workspace) if y is None else y
    except MemoryError as error:
        raise out_of_memory(op_named(op.op if isinstance(op, Prepared) else op).name, error) from None


def _dispatch_once(
    op: Op, tensors: Mapping[str, Any], target: str | None, out: Any, workspace: Any, attributes: Attributes
) -> Any:
    """Weights are packed first only for the kernels of dense matrices, or where their values must be looked at."""
    gpu = _gpu(tensors)
    if target == GPU_TARGET and gpu is None:  # the current one, which may change between calls
        gpu = open_backend(target).gpu
    layer = _with_no_constants(op, target, gpu, attributes)
    if layer and not ((op.is_gemm or op.is_decode) and _packs_first(layer.backend, op, tensors)):
        with contextlib.suppress(SumTooLong):
            return layer._run(tensors, out, workspace)
    rows = set(op.x.layout) - set(op.w.layout)
    varying = {slot.name for slot in op.input_slots if slot == op.x.slot or rows & set(slot.layout)}
    varying -= {slot.name for w in op.weights for slot in w.grid_slots}
    varying |= {tensor.name for tensor in op.inputs if tensor.follows_x}
    constants = {name: value for name, value in tensors.items() if name not in varying}
    layer = _prepare(open_backend(target, gpu, op.name), op, constants, attributes)
    return layer._run({name: value for name, value in tensors.items() if name in varying}, out, workspace)


def _packs_first(backend: Backend, op: Op, tensors: Mapping[str, Any]) -> bool:
    """Plain weights on a GPU are read there, since packing them would bring them to the host."""
    if checks.has_offset(op, tensors):
        return True
    if not op.w.format and backend.gpu is not None and _gpu({op.w.name: tensors.get(op.w.name, 0)}) is not None:
        return False
    names = usual_constants(op)
    stages = (stage for stage in split(op, names, backend.fuses) if stage.op.is_gemm or op.is_decode)
    return any(takes_dense(backend, stage, names) for stage in stages)


def synchronize(tensor: Any) -> None:
    """Waits for the stream that a call on this GPU tensor would use, and raises what kgen's kernels reported there."""
    if isinstance(array := adopt("tensor", tensor), DeviceArray):
        open_backend(GPU_TARGET, array.device).wait_for(tensor)


def op_named(op: OpLike) -> Op:
    if not isinstance(op, str | os.PathLike | Op):
        raise KgenError(f"an op is a name or a spec's path, not a {type(op).__name__}")
    return op if isinstance(op, Op) else load_op(op)


def _gpu(tensors: Mapping[str, Any]) -> int | None:
    """That of the first tensor that is on one."""
    arrays = (adopt(name, part) for name, value in tensors.items() for part in arrays_in(value))
    return next((array.device for array in arrays if isinstance(array, DeviceArray)), None)


@lru_cache(maxsize=256)
def _with_no_constants(op: Op, target: str | None, gpu: int | None, attributes: Attributes) -> Prepared | None:
    """None if the target can run the op only with its weights packed."""
    backend = open_backend(target, gpu, op.name)
    try:
        return _prepare(backend, op, {}, attributes)
    except TargetError:
        if not usual_constants(op):
            raise
        return None


def _prepare(backend: Backend, op: Op, constants: Mapping[str, Any], attributes: Attributes) -> Prepared:
    packed = pack_op(backend, op, constants, attributes)
    takes_input = any(tensor.name not in {*packed.shapes, *packed.deferred} for tensor in op.inputs)
    return Prepared(op, packed, None if takes_input else _of_same_kind(constants))


def _of_same_kind(given: Mapping[str, Any]) -> Any:
    """A tensor of the first constant's library and device that does not keep it alive."""
    name, value = next(iter(given)), first_array(next(iter(given.values())))
    if is_torch(value):
        return value.new_empty(0)
    if is_cupy(value):
        return value[:0].copy()
    if hasattr(value, "__array_namespace__") and not isinstance(value, np.ndarray | np.generic):
        return value.__array_namespace__().empty(0, device=value.device)
    array = adopt(name, value)
    return DeviceArray(0, array.dtype, (0,), None, array.device, None) if isinstance(array, DeviceArray) else None
