"""The arithmetic of a matmul, on device memory."""

import numpy as np

from ..driver.memory import heap
from .descriptors import Layout
from .problem import BIAS, DTYPES, F32, OUTER_VECTOR, RELU, Problem


def vector(address: int, data_type: int, count: int) -> np.ndarray:
    return heap.view(address, count * DTYPES[data_type].itemsize).view(DTYPES[data_type])


def extent(layout: Layout) -> int:
    """The bytes from a matrix's first element to the end of its last."""
    return ((layout["columns"] - 1) * layout["leading"] + layout["rows"]) * DTYPES[layout["type"]].itemsize


def _matrix(address: int, layout: Layout) -> np.ndarray:
    dtype = DTYPES[layout["type"]]
    shape, strides = (layout["rows"], layout["columns"]), (dtype.itemsize, layout["leading"] * dtype.itemsize)
    return np.ndarray(shape, dtype, heap.view(address, extent(layout)), 0, strides)


def _operand(problem: Problem, name: str, address: int) -> np.ndarray:
    """op(A) or op(B), scaled. Doubles hold every sum of 8-bit products exactly."""
    operation = problem.operation
    matrix = _matrix(address, problem.layouts[name]).astype(np.float64)
    matrix = matrix.T if operation[f"transpose_{name}"] else matrix
    if not operation[f"{name}_scale"]:
        return matrix
    shape = (1, 1)
    if operation[f"{name}_scale_mode"] == OUTER_VECTOR:
        shape = (matrix.shape[0], 1) if name == "a" else (1, matrix.shape[1])
    return matrix * vector(operation[f"{name}_scale"], F32, max(shape)).reshape(shape)


def multiply(problem: Problem, addresses: dict[str, int], alpha: float, beta: float) -> None:
    epilogue, d = problem.operation["epilogue"], _matrix(addresses["d"], problem.d)
    with np.errstate(all="ignore"):
        result = alpha * (_operand(problem, "a", addresses["a"]) @ _operand(problem, "b", addresses["b"]))
        if beta:
            result += beta * _matrix(addresses["c"], problem.c).astype(np.float64)
        if epilogue & BIAS:
            result += vector(problem.operation["bias"], problem.bias_type, len(d)).astype(np.float64)[:, None]
        if epilogue & RELU:
            result = np.maximum(result, 0)
        d[...] = result.astype(np.int64 if problem.is_integer else np.float32).astype(d.dtype)
