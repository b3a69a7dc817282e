"""The commonest calls, at the least cost: NumPy arrays that native code reads and writes as they are."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kgen.runtime import checks, records
from kgen.runtime.backend import Run
from kgen.runtime.memory import spare_bytes
from kgen.runtime.recent import Recent
from kgen.runtime.signature import CallPattern, Signature, call_shapes

SIZES_KEPT = 16  # each takes kilobytes, and only microseconds to plan again
_ROUTES_KEPT = 8
_MOST_ELEMENTS = 2**48


class _Route(NamedTuple):
    """For inputs in one order, of one type and rank each."""

    pattern: CallPattern
    types: tuple  # each name, and then its type
    arguments: Callable[[Any], Iterable[np.ndarray]]  # from a call's tensors
    flattens: bool  # whether the caller's shapes are not those of the layouts


class FastCalls:
    """Those of one prepared op. It learns a route from a call that went the long way, and finds new sizes itself."""

    def __init__(self) -> None:
        self._generation = records.generation()
        self._routes: list[_Route] = []
        # The function, what it takes, its outputs' shapes and types, its workspace, and the run that keeps it valid.
        self._known: Recent[tuple, tuple[Callable, Callable, list, int, Run]] = Recent(SIZES_KEPT)

    def run(self, tensors: Mapping[str, Any], out: Any, workspace: Any) -> Any:
        """The result; None, with nothing written, if anything has to be copied or refused."""
        if not self._known or type(tensors) is not dict:
            return None
        key: tuple = ()
        for name, a in tensors.items():
            if type(a) is not np.ndarray or not a.flags.aligned:
                return None
            key += (name, a.dtype, a.shape, a.strides)
        known = self._known.get(key) or self._at_new_sizes(key, tensors)
        if known is None or self._generation != records.generation():
            return None
        function, arguments, outputs, workspace_bytes, _ = known
        if len(outputs) > 1:
            if out is None:
                out = tuple([np.empty(shape, dtype) for shape, dtype in outputs])
            elif not _are_free(out, outputs, tensors.values()):
                return None
            results = out
        else:
            [(shape, dtype)] = outputs
            if out is None:
                out = np.empty(shape, dtype)
            elif not (_is_free(out, tensors.values()) and out.dtype == dtype and out.shape == shape):
                return None
            results = (out,)
        arrays = (*arguments(tensors), *results)
        if workspace is None:
            workspace = spare_bytes(workspace_bytes)
        elif not _is_free(workspace, arrays) or workspace.nbytes < workspace_bytes:
            return None
        return None if function(workspace, *arrays) else out

    def learn(self, tensors: Mapping[str, Any], signature: Signature) -> None:
        """From a call that has run. Its inputs may be transposes of dense arrays."""
        pattern, direct = signature.pattern, signature.run.direct()
        arrays = [a for a in tensors.values() if type(a) is np.ndarray and a.flags.aligned]
        if not (direct and arrays and len(arrays) == len(tensors)) or signature.unproven_k:
            return
        key = tuple(part for name, a in tensors.items() for part in (name, a.dtype, a.shape, a.strides))
        _, inputs, outputs = direct
        if key in self._known or list(outputs) != [slot.name for slot in signature.op.output_slots]:
            return
        if any(0 in shape for _, shape, _ in signature.outputs) or not all(
            _as_stored(a).flags.c_contiguous for a in arrays
        ):
            return
        is_dense = all(a.flags.c_contiguous for a in arrays)
        arguments = dict.values if is_dense and list(tensors) == list(inputs) else partial(_picked, inputs)
        flattens = any(len(a.shape) != len(pattern.shapes.shapes[name]) for name, a in tensors.items())
        route = _Route(pattern, key[0::4] + key[1::4], arguments, flattens)
        self._keep(key, route, signature.run, [shape for _, _, shape in signature.outputs])
        if (
            is_dense
            and pattern.shapes.symbols
            and not any(route[:2] == old[:2] and flattens == old.flattens for old in self._routes)
        ):
            self._routes = [route, *self._routes[: _ROUTES_KEPT - 1]]

    def _keep(self, key: tuple, route: _Route, run: Run, shapes: Iterable[tuple[int, ...]]) -> Any:
        direct = run.direct()
        assert direct is not None
        outputs = list(zip(shapes, route.pattern.output_types, strict=True))
        return self._known.keep(key, (direct[0], route.arguments, outputs, run.workspace_bytes, run))

    def _at_new_sizes(self, key: tuple, tensors: dict[str, np.ndarray]) -> Any:
        """Axes of 0 or 1 element have patterns of their own, and huge outputs are left to fail the long way."""
        types, shapes = key[0::4] + key[1::4], {}
        for name, a in tensors.items():
            if not a.flags.c_contiguous:
                return None
            shapes[name] = a.shape
        for route in self._routes:
            pattern = route.pattern
            if route.types != types:
                continue
            flat, rows = call_shapes(pattern.op, pattern.slots, tensors) if route.flattens else (shapes, None)
            sizes = pattern.shapes.match(flat)
            if sizes is None or min(sizes) < 2 or (pattern.sums and pattern.longest_unproven(sizes)):
                continue
            if (run := pattern.executable.at(sizes)) is None:
                return None
            found = pattern.output_shapes(sizes, run)
            if rows is not None:
                found = [
                    checks.caller_shape(pattern.op, *pair, rows)
                    for pair in zip(pattern.op.output_slots, found, strict=True)
                ]
            return (
                self._keep(key, route, run, found)
                if all(0 < math.prod(shape) < _MOST_ELEMENTS for shape in found)
                else None
            )
        return None


def _as_stored(array: np.ndarray) -> np.ndarray:
    if array.flags.c_contiguous:
        return array
    return array.transpose(sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True))


def _picked(names: Iterable[str], tensors: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    return [_as_stored(tensors[name]) for name in names]


def _is_free(array: Any, others: Iterable[np.ndarray]) -> bool:
    if type(array) is not np.ndarray or not array.flags.carray:
        return False
    for other in others:  # noqa: SIM110 (a generator would cost more than the test)
        if np.may_share_memory(array, other):
            return False
    return True


def _are_free(out: Any, outputs: list, inputs: Iterable[np.ndarray]) -> bool:
    """Whether it has an array of its own for each output's shape and type."""
    if type(out) is not tuple or len(out) != len(outputs):
        return False
    taken = [*inputs]
    for array, (shape, dtype) in zip(out, outputs, strict=True):
        if not (_is_free(array, taken) and array.dtype == dtype and array.shape == shape):
            return False
        taken.append(array)
    return True
