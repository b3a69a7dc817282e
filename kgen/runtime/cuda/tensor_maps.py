"""Descriptors for TMA. They are made through ctypes, since the bindings' own are not aligned as the driver asks."""

import ctypes
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from functools import cache, lru_cache
from typing import Any

from kgen.emitters.cuda.schedule.tiles import K_BYTES
from kgen.runtime.cuda.driver import call, cu, failure

_SIZE = 128
_SINCE_VERSION = 12000


@cache
def _encoder() -> Any:
    address, _ = call(cu.cuGetProcAddress, b"cuTensorMapEncodeTiled", _SINCE_VERSION, 0)
    return ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4)(int(address))


@lru_cache(maxsize=4096)
def tensor_map(pointer: int, rows: int, row_bytes: int, box_rows: int) -> bytes:
    buffer = ctypes.create_string_buffer(2 * _SIZE)
    aligned = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % _SIZE
    status = _encoder()(
        aligned,
        int(cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8),
        2,
        pointer,
        (c_uint64 * 2)(row_bytes, rows),
        (c_uint64 * 1)(row_bytes),
        (c_uint32 * 2)(K_BYTES, box_rows),
        (c_uint32 * 2)(1, 1),
        int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
        int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    if status:
        raise failure("cuTensorMapEncodeTiled", cu.CUresult(status))
    return ctypes.string_at(aligned, _SIZE)
