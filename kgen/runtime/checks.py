"""Holds tensors against their slots, before any native code sees them."""

import difflib
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from kgen.emitters.target import Constants
from kgen.errors import TensorError
from kgen.ir.axes import matrix_form, matrix_order
from kgen.ir.op import Op, Slot
from kgen.ir.shapes import MAX_SIZE
from kgen.runtime.tensors import Array, to_host
from kgen.spec.dtypes import BY_NUMPY, F32


def described(array: Array) -> str:
    return f"{BY_NUMPY.get(array.dtype, array.dtype)}{list(array.shape)}"


def check_names(op: Op, given: Collection[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It takes: {', '.join(known)}"
            raise TensorError(f"{op.name} has no tensor {name!r}. {hint}")


def check_call_names(op: Op, constants: Collection[str], given: Collection[str]) -> None:
    names = [slot.name for slot in op.input_slots if slot.name not in constants]
    if twice := [name for name in given if name in constants]:
        raise TensorError(f"{', '.join(twice)} was given to prepare already. To change it, prepare again")
    check_names(op, given, names)
    if missing := [name for name in names if name not in given]:
        raise TensorError(f"{op.name} needs {', '.join(missing)}")


def is_transposed(op: Op, name: str) -> bool:
    return any(matrix_order(op, tensor.slot, 2) == (1, 0) for tensor in op.inputs if tensor.name == name)


def weight_names(op: Op, given: Collection[str]) -> tuple[str, ...]:
    """The keys that `prepare` cannot do without."""
    if op.yaml_kind == "elementwise":
        return ()
    if op.w.format:
        return op.w.format.array_names(op.w.name, given)
    return (op.w.name, *(slot.name for slot in op.w.grid_slots))


def fit_shape(slot: Slot, array: Array, rows: tuple[int, ...], n: int, k: int) -> tuple[int, ...]:
    """The slot's shape, if the array's is one that means the same. `rows` is M as the caller's axes."""
    m = math.prod(rows)
    shapes: dict[tuple[str, ...], list[tuple[int, ...]]] = {
        (): [(), (1,), (1, 1)],
        ("M",): [rows, (*rows, 1), (m,), (m, 1)],
        ("N",): [(n,), (1, n)] + ([(n, 1)] if slot.role != "data" else []),
        ("M", "N"): [(*rows, n), (m, n)],
        ("M", "K"): [(*rows, k)],
        ("N", "K"): [(n, k)],
    }
    accepted = shapes[slot.layout]
    one_for_all = slot.role != "data" and isinstance(array, np.ndarray) and array.size == 1
    if array.shape not in accepted and not one_for_all:
        expected = f"{slot.dtype}{list(accepted[0])}" + (f" ([{', '.join(slot.layout)}])" if slot.layout else "")
        raise TensorError(f"{slot.name} is {described(array)}; expected {expected}")
    return tuple({"M": m, "N": n, "K": k}[axis] for axis in slot.layout)


def wrong_type(slot: Slot, array: Array) -> TensorError:
    return TensorError(f"{slot.name} is {described(array)}; expected {slot.dtype} ({slot.dtype.numpy.name})")


def fit_values(op: Op, slot: Slot, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A grid's or a bias's values in the slot's type, and in its range. Only float64 to float32 may round."""
    if array.dtype != slot.dtype.numpy:
        if array.dtype.kind not in "iuf" and array.dtype not in BY_NUMPY:
            raise wrong_type(slot, array)
        with np.errstate(all="ignore"):
            wide = array.astype(np.float64)
            array = wide.astype(slot.dtype.numpy)
        if slot.dtype != F32 and (changed := array.astype(np.float64) != wide).any():
            raise TensorError(f"{slot.name} holds {wide[changed].flat[0]:.9g}, which {slot.dtype} cannot hold")
    if slot.role == "scale" and (bad := ~np.isfinite(array) | (array == 0)).any():
        raise TensorError(f"{slot.name} holds {array[bad].flat[0]}; a scale must be finite and not 0")
    if limits := op.limits(slot):
        check_range(slot.name, array, *limits)
    return np.full(shape, array.flat[0], array.dtype) if array.size == 1 else array


def check_range(name: str, array: np.ndarray, low: float, high: float) -> None:
    if array.size and not low <= array.min() <= array.max() <= high:
        stray = array[~((low <= array) & (array <= high))].flat[0]
        raise TensorError(f"{name} holds {stray}; expected {low:.10g} to {high:.10g}")


def check_sizes(op: Op, *sizes: int) -> None:
    if max(sizes) > MAX_SIZE:
        raise TensorError(f"{op.name} was given an axis of {max(sizes)}; the limit is {MAX_SIZE}")


def check_constants(op: Op, given: Mapping[str, Any]) -> Constants:
    """Everything given to `prepare`, on the host."""
    slots = {slot.name: slot for slot in (matrix_form(op) or op).input_slots}
    needed = weight_names(op, given)
    check_names(op, given, [*slots, *(name for name in needed if name not in slots)])
    if missing := [name for name in needed if name not in given]:
        raise TensorError(f"{op.name} needs {', '.join(missing)}: weights and their grids are packed by prepare")

    arrays = {name: to_host(name, value) for name, value in given.items() if name in slots}
    blocks: Mapping[str, np.ndarray] = {}
    n, k = None, 1
    if op.yaml_kind == "elementwise":
        n = max((a.size for name, a in arrays.items() if slots[name].layout == ("N",) and a.size != 1), default=None)
    elif op.w.format:
        n, k, blocks = op.w.format.check_arrays(op.w.name, {name: _parts(name, given[name]) for name in needed})
    else:
        w = arrays[op.w.name]
        if w.ndim != 2 or w.dtype != op.w.dtype.numpy:
            layout = "[K, N]" if is_transposed(op, op.w.name) else "[N, K]"
            raise TensorError(f"{op.w.name} is {described(w)}; expected {op.w.dtype}{layout}")
        arrays[op.w.name] = w = w.T if is_transposed(op, op.w.name) else w
        n, k = w.shape
    if n is None and any(slots[name].layout == ("N",) for name in arrays):
        n = 1
    check_sizes(op, n or 0, k)

    followers = {tensor.name for tensor in op.inputs if tensor.follows_x and len(op.x.choices) > 1}
    for name, array in arrays.items():
        slot = slots[name]
        if "M" in slot.layout:
            raise TensorError(f"{name} varies along M, so it is no constant. Pass it to dispatch")
        if name in followers:
            raise TensorError(f"{name} has the type of {op.x.name}, which is not known yet. Pass it to dispatch")
        shape = fit_shape(slot, array, (), n or 0, k)
        if slot.layout != ("N", "K"):
            array = fit_values(op, slot, array, shape)
        arrays[name] = np.require(array.reshape(shape), requirements=("C", "A"))
    return Constants(n, k, arrays, blocks)


def _parts(name: str, value: Any) -> Any:
    """Weights in a format, which may be several arrays under one key."""
    if isinstance(value, Mapping):
        return {key: to_host(f"{name}[{key!r}]", part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(to_host(name, part) for part in value)
    return to_host(name, value)
