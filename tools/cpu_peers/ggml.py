"""ggml's matrix product, from the libraries that llama-cpp-python compiled for this processor."""

import ctypes
import importlib.util
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import gguf
import numpy as np

_CONTEXT_BYTES = 1 << 18
_F32 = 0
_SILENCE = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(lambda *message: None)


class _ContextSettings(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("has_no_data", ctypes.c_bool))


@cache
def _library() -> ctypes.CDLL:
    """GGML_LIBRARIES may name the folder of another build, such as one for fewer instructions."""
    if not (folder := os.environ.get("GGML_LIBRARIES")):
        spec = importlib.util.find_spec("llama_cpp")
        if spec is None or spec.origin is None:
            raise SystemExit("this needs llama-cpp-python: pip install -e '.[bench]'")
        folder = str(Path(spec.origin).with_name("lib"))
    library = ctypes.CDLL(str(Path(folder, "libggml-cpu.so").absolute()))
    library.ggml_log_set(_SILENCE, None)
    return library


def _call(name: str, *arguments: int | bytes | ctypes.Structure) -> int:
    """Pointers, sizes and enumerations all travel in one register, so each is passed as a pointer."""
    function = _library()[f"ggml_{name}"]
    function.restype = ctypes.c_size_t
    return function(*(ctypes.c_void_p(value) if isinstance(value, int) else value for value in arguments))


def _type(fmt: str) -> int:
    return gguf.GGMLQuantizationType[fmt.upper()].value


def quantized(values: np.ndarray, fmt: str) -> np.ndarray:
    n, k = values.shape
    rows = np.empty((n, _call("row_size", _type(fmt), k)), np.uint8)
    _call("quantize_chunk", _type(fmt), values.ctypes.data, rows.ctypes.data, 0, n, k, 0)
    return rows


def _layouts(device: int) -> Iterator[int]:
    """Buffer types: the plain one, and then those that repack their weights."""
    yield _call("backend_cpu_buffer_type")
    lister = _call("backend_reg_get_proc_address", _call("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts")
    kinds = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.c_size_t)(lister)(device)
    yield from itertools.takewhile(bool, (kinds[index] for index in itertools.count()))


def products(
    cleanup: ExitStack, rows: np.ndarray, fmt: str, x: np.ndarray, threads: int, copies: int
) -> dict[str, list[Callable[[], np.ndarray]]]:
    """For each layout that ggml has for the format, calls that each compute x @ w.T on their own copy of w."""
    backend = _call("backend_cpu_init")
    cleanup.callback(_call, "backend_free", backend)
    _call("backend_cpu_set_n_threads", backend, threads)
    device = _call("backend_get_device", backend)
    compute = _library()["ggml_backend_graph_compute"]
    compute.argtypes = (ctypes.c_void_p, ctypes.c_void_p)

    def context() -> int:
        made = _call("init", _ContextSettings(_CONTEXT_BYTES, None, True))
        cleanup.callback(_call, "free", made)
        return made

    def product(layout: int) -> Callable[[], np.ndarray] | None:
        weights, work = context(), context()
        w = _call("new_tensor_2d", weights, _type(fmt), x.shape[1], len(rows))
        activations = _call("new_tensor_2d", work, _F32, x.shape[1], len(x))
        y = _call("mul_mat", work, w, activations)
        cleanup.callback(_call, "backend_buffer_free", _call("backend_alloc_ctx_tensors_from_buft", weights, layout))
        if not _call("backend_dev_supports_op", device, y) % 2:
            return None
        cleanup.callback(_call, "backend_buffer_free", _call("backend_alloc_ctx_tensors", work, backend))
        for tensor, array in ((w, rows), (activations, x)):
            _call("backend_tensor_set", tensor, array.ctypes.data, 0, array.nbytes)
        graph = _call("new_graph", work)
        _call("build_forward_expand", graph, y)
        memory = (ctypes.c_float * (len(x) * len(rows))).from_address(_call("get_data", y))
        result = np.ctypeslib.as_array(memory).reshape(len(x), len(rows))

        def run() -> np.ndarray:
            compute(backend, graph)
            return result

        return run

    found = {}
    for index, layout in enumerate(_layouts(device)):
        if first := product(layout):
            more = (product(layout) for _ in range(copies - 1))
            found["ggml" + " repacked" * bool(index) + f" {index}" * (index > 1)] = [first, *filter(None, more)]
    return found
