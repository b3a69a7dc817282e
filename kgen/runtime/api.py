"""`prepare` and `dispatch`."""

import contextlib
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from kgen.errors import KgenError, TargetError, TensorError, out_of_memory
from kgen.ir.attributes import Attributes, read_attributes
from kgen.ir.axes import matrix_form
from kgen.ir.op import Op
from kgen.ops.library import load_op
from kgen.packing.products import SumTooLong
from kgen.runtime import checks, nest_checks
from kgen.runtime.backend import open_backend
from kgen.runtime.prepared import Prepared
from kgen.runtime.prepared_nest import PreparedNest
from kgen.runtime.tensors import DeviceArray, adopt, is_cupy, is_torch

OpLike = str | os.PathLike[str] | Op

_NONE = Attributes()


def prepare(op: OpLike, constants: Mapping[str, Any], *, target: str | None = None, **attributes: Any) -> Prepared:
    """Packs an op's weights and folds its other constants, once.

    `op` is a name or a spec's path. `constants` holds the weights with their grid, and any other input that does not
    vary along M. With no `target`, the op runs where the constants are. A convolution or a pool takes attributes,
    such as `stride=(2, 2)`.
    """
    record = _op(op)
    try:
        return _prepare(record, _by_name(constants), target, _device(constants), read_attributes(record, attributes))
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
    """Runs an op, and returns its output as a tensor of x's kind; an op with a dynamic grid returns (codes, scales).

    `op` is a name, a spec's path, or what `prepare` returned. Only the last keeps its packed weights between calls.
    """
    if isinstance(op, Prepared):
        if target is not None and target not in (op.target, op.target.partition(":")[0]):
            raise TargetError(f"this op was prepared for {op.target}; prepare it again for {target}")
        if attributes:
            raise KgenError(f"{', '.join(attributes)}: the attributes of a prepared op go to prepare")
    else:
        op = _op(op)
    try:
        if isinstance(op, Prepared):
            return op._run(tensors, out, workspace)
        return _dispatch_once(op, _by_name(tensors), target, out, workspace, attributes)
    except MemoryError as error:
        raise out_of_memory((op.op if isinstance(op, Prepared) else op).name, error) from None


def _dispatch_once(
    record: Op, tensors: Mapping[str, Any], target: str | None, out: Any, workspace: Any, attributes: Mapping[str, Any]
) -> Any:
    device, checked = _device(tensors), read_attributes(record, attributes)
    if not record.yaml_kind:
        return _dispatch_nest(record, tensors, (target, device, checked), out, workspace)
    if record.yaml_kind == "elementwise":
        if target == "cuda" and device is None:
            return _prepare(record, {}, target, None)._run(tensors, out, workspace)
        return _with_no_constants(record, target, device)._run(tensors, out, workspace)
    varying = {slot.name for slot in record.input_slots if "M" in slot.layout}
    varying.update(tensor.name for tensor in record.inputs if tensor.follows_x)
    layer = _prepare(record, {name: value for name, value in tensors.items() if name not in varying}, target, device)
    return layer._run({name: value for name, value in tensors.items() if name in varying}, out, workspace)


def synchronize(tensor: Any) -> None:
    """Waits for the stream that a call on this GPU tensor would use, and raises what kgen's kernels reported there."""
    if isinstance(array := adopt("tensor", tensor), DeviceArray):
        from kgen.runtime.cuda.device import open_device
        from kgen.runtime.cuda.libraries import library_of

        device = open_device(array.device)
        device.wait_for(library_of(device, tensor).stream)


def _dispatch_nest(
    op: Op, tensors: Mapping[str, Any], where: tuple[str | None, int | None, Attributes], out: Any, workspace: Any
) -> Any:
    """Weights are packed first only where their values must be looked at."""
    if not nest_checks.has_offset(op, tensors):
        layer = _prepare(op, {}, *where) if where[:2] == ("cuda", None) else _with_no_constants(op, *where)
        with contextlib.suppress(SumTooLong):
            return layer._run(tensors, out, workspace)
    names = {slot.name for slot in (op.w.slot, *op.w.grid_slots, *op.x.grid_slots)}
    names |= {nest_checks.OFFSET} if nest_checks.has_offset(op, tensors) else set()
    layer = _prepare(op, {name: value for name, value in tensors.items() if name in names}, *where)
    return layer._run({name: value for name, value in tensors.items() if name not in names}, out, workspace)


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
def _with_no_constants(op: Op, target: str | None, device: int | None, attributes: Attributes = _NONE) -> Prepared:
    return _prepare(op, {}, target, device, attributes)


def _prepare(
    op: Op, given: Mapping[str, Any], target: str | None, device: int | None, attributes: Attributes = _NONE
) -> Prepared:
    backend = open_backend(target, device, op.name)
    if not op.yaml_kind:
        constants = nest_checks.check_nest_constants(op, given, attributes)
        return PreparedNest(op, constants, backend, backend.load(op, backend.pack(op, constants)))
    constants, like = checks.check_constants(op, given), _of_same_kind(given) if op.is_decode else None
    form = matrix_form(op) or op
    return Prepared(op, constants, given, backend, backend.load(form, backend.pack(form, constants)), like)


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
