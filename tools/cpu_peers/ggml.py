"""ggml's matrix product and attention, from the libraries that llama-cpp-python compiled for this processor."""

import ctypes
import importlib.util
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import gguf
import numpy as np

_CONTEXT_BYTES = 1 << 18
_F32, _I32 = 0, 26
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


def _call(name: str, *arguments: int | bytes | ctypes.c_float | ctypes.Structure) -> int:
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
    cleanup: ExitStack,
    rows: np.ndarray,
    fmt: str,
    x: np.ndarray,
    threads: int,
    copies: int,
    routes: Sequence[np.ndarray] = (),
) -> dict[str, list[Callable[[], np.ndarray]]]:
    """For each layout that ggml has for the format, calls that each compute x @ w.T on their own copy of w.

    With `routes`, w is a stack of experts, and each copy has a call of mul_mat_id for each of those ids [T, S].
    """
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

    def tensor(within: int, kind: int, shape: Sequence[int]) -> int:
        return _call(f"new_tensor_{len(shape)}d", within, kind, *reversed(shape))

    def run(graph: int, result: np.ndarray) -> np.ndarray:
        compute(backend, graph)
        return result

    def calls(layout: int) -> list[Callable[[], np.ndarray]]:
        weights, work, k = context(), context(), x.shape[-1]
        w = tensor(weights, _type(fmt), (*rows.shape[:-1], k))
        activations = tensor(work, _F32, (len(x), x[0].size // k, k) if routes else x.shape)
        ids = [tensor(work, _I32, each.shape) for each in routes]
        ys = [_call("mul_mat_id", work, w, activations, each) for each in ids] or [
            _call("mul_mat", work, w, activations)
        ]
        cleanup.callback(_call, "backend_buffer_free", _call("backend_alloc_ctx_tensors_from_buft", weights, layout))
        if not _call("backend_dev_supports_op", device, ys[0]) % 2:
            return []
        cleanup.callback(_call, "backend_buffer_free", _call("backend_alloc_ctx_tensors", work, backend))
        for target, array in ((w, rows), (activations, x), *zip(ids, routes, strict=True)):
            _call("backend_tensor_set", target, array.ctypes.data, 0, array.nbytes)
        shape, made = (*(routes[0].shape if routes else x.shape[:1]), rows.shape[-2]), []
        for y in ys:
            graph = _call("new_graph", context())
            _call("build_forward_expand", graph, y)
            memory = (ctypes.c_float * math.prod(shape)).from_address(_call("get_data", y))
            made.append(partial(run, graph, np.ctypeslib.as_array(memory).reshape(shape)))
        return [*made]

    found = {}
    for index, layout in enumerate(_layouts(device)):
        if first := calls(layout):
            more = (call for _ in range(copies - 1) for call in calls(layout))
            found["ggml" + " repacked" * bool(index) + f" {index}" * (index > 1)] = [*first, *more]
    return found


def attention(
    cleanup: ExitStack, q: np.ndarray, k: np.ndarray, v: np.ndarray, cache: str, threads: int, heads_first: bool
) -> Callable[[], np.ndarray]:
    """A call of causal `flash_attn_ext` on its own copy of kgen's arrays. llama.cpp does not keep the heads first."""
    backend = _call("backend_cpu_init")
    cleanup.callback(_call, "backend_free", backend)
    _call("backend_cpu_set_n_threads", backend, threads)
    context = _call("init", _ContextSettings(_CONTEXT_BYTES, None, True))
    cleanup.callback(_call, "free", context)
    (queries, _, size), keys = q.shape, len(k)
    hidden = np.triu(np.full((queries, keys), -np.inf, np.float16), keys - queries + 1)
    k, v = (np.ascontiguousarray(array.swapaxes(0, int(heads_first))) for array in (k, v))
    pairs = ((_F32, q), (_type(cache), k), (_type(cache), v))
    tensors = [_call("new_tensor_3d", context, kind, size, array.shape[1], len(array)) for kind, array in pairs]
    mask = _call("new_tensor_2d", context, _type("f16"), keys, queries)
    swapped = [_call("permute", context, tensor, 0, 2, 1, 3) for tensor in tensors]
    by_head = [swapped[0], *(tensors if heads_first else swapped)[1:]]
    y = _call("flash_attn_ext", context, *by_head, mask, *map(ctypes.c_float, (size**-0.5, 0, 0)))
    cleanup.callback(_call, "backend_buffer_free", _call("backend_alloc_ctx_tensors", context, backend))
    for tensor, array in zip((*tensors, mask), (q, k, v, hidden), strict=True):
        _call("backend_tensor_set", tensor, array.ctypes.data, 0, array.nbytes)
    graph = _call("new_graph", context)
    _call("build_forward_expand", graph, y)
    result = np.ctypeslib.as_array((ctypes.c_float * q.size).from_address(_call("get_data", y))).reshape(q.shape)

    def run() -> np.ndarray:
        _call("backend_graph_compute", backend, graph)
        return result

    return run
