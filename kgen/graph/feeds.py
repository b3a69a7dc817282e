"""Holds the inputs of a run against what the model declares."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kgen.errors import TensorError
from kgen.graph.ports import Port
from kgen.runtime.tensors import adopt, to_host
from kgen.spec.document import suggest


def read_feeds(ports: Mapping[str, Port], given: Mapping[str, Any], keep_on_gpu: bool = False) -> dict[str, Any]:
    """NumPy arrays; with `keep_on_gpu`, what is on a GPU stays there as a DeviceArray."""
    if not isinstance(given, Mapping):
        example = f"{{{next(iter(ports), 'x')!r}: array}}"
        raise TensorError(f"inputs are given by name, as in {example}, not as a {type(given).__name__}")
    for name in given:
        if name not in ports:
            raise TensorError(f"the model has no input {name!r}. {suggest(str(name), ports)}")
    if missing := [f"{name!r} ({port})" for name, port in ports.items() if name not in given]:
        raise TensorError(f"the model needs {', '.join(missing)}")
    return {name: _checked(name, port, given[name], keep_on_gpu) for name, port in ports.items()}


def _checked(name: str, port: Port, value: Any, keep_on_gpu: bool) -> Any:
    array: Any = adopt(name, value) if keep_on_gpu else to_host(name, value)
    if isinstance(value, list | tuple | int | float) and np.can_cast(array.dtype, port.dtype, "same_kind"):
        # Python's numbers have no width of their own.
        converted = array.astype(port.dtype)
        array = converted if port.dtype.kind not in "iu" or np.array_equal(converted, array) else array
    if array.dtype != port.dtype or not fits(port, array.shape):
        raise TensorError(f"{name!r} is {array.dtype.name}{list(array.shape)}; expected {port}")
    return array


def fits(port: Port, shape: tuple[int, ...]) -> bool:
    if port.shape is None:
        return True
    pairs = zip(port.shape, shape, strict=False)
    return len(port.shape) == len(shape) and all(size == given for size, given in pairs if isinstance(size, int))
