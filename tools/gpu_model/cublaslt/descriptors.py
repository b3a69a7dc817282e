"""cuBLASLt's handle and its three kinds of attribute bags."""

import ctypes
from ctypes import c_int, c_uint64
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar, Self

from ..abi import Int, call, write
from ..driver.devices import current_device, lasting_text
from ..errors import CallError, require
from ..state import state

VERSION = (13, 1, 0)


class LtStatus(IntEnum):
    SUCCESS = 0
    NOT_INITIALIZED = 1
    INVALID_VALUE = 7
    EXECUTION_FAILED = 13
    INTERNAL_ERROR = 14
    NOT_SUPPORTED = 15


@dataclass
class Handle:
    device: int


class Attributes:
    """Values by name. FIELDS gives each attribute's number a name, a size in bytes and a default."""

    FIELDS: ClassVar[dict[int, tuple[str, int, int]]]

    def __init__(self, **given: int) -> None:
        self.values = {name: default for name, _, default in self.FIELDS.values()} | given

    def __getitem__(self, name: str) -> int:
        return self.values[name]

    @classmethod
    def snapshot(cls, handle: int) -> Self:
        """A copy, which later changes by the caller do not reach."""
        return cls(**state.get(handle, cls, LtStatus.INVALID_VALUE).values)


class Operation(Attributes):
    FIELDS: ClassVar = {
        0: ("compute_type", 4, 0),
        1: ("scale_type", 4, 0),
        2: ("pointer_mode", 4, 0),
        3: ("transpose_a", 4, 0),
        4: ("transpose_b", 4, 0),
        7: ("epilogue", 4, 1),
        8: ("bias", 8, 0),
        15: ("sm_count_target", 4, 0),
        17: ("a_scale", 8, 0),
        18: ("b_scale", 8, 0),
        25: ("fast_accumulation", 1, 0),
        26: ("bias_type", 4, 2**32 - 1),
        31: ("a_scale_mode", 4, 0),
        32: ("b_scale_mode", 4, 0),
    }


class Layout(Attributes):
    FIELDS: ClassVar = {
        0: ("type", 4, 0),
        1: ("order", 4, 0),
        2: ("rows", 8, 0),
        3: ("columns", 8, 0),
        4: ("leading", 8, 0),
        5: ("batch_count", 4, 1),
        6: ("batch_stride", 8, 0),
    }


class Preference(Attributes):
    FIELDS: ClassVar = {
        0: ("search_mode", 4, 0),
        1: ("max_workspace", 8, 0),
        3: ("reduction_schemes", 4, 7),
        **{5 + index: (f"alignment_{name}", 4, 256) for index, name in enumerate("abcd")},
    }


def _register_accessors(prefix: str, kind: type[Attributes]) -> None:
    def find(handle: int, attribute: int, size: int) -> tuple[Attributes, str]:
        require(attribute in kind.FIELDS, LtStatus.NOT_SUPPORTED, f"attribute {attribute} is not modelled")
        name, expected, _ = kind.FIELDS[attribute]
        require(size == expected, LtStatus.INVALID_VALUE, f"attribute {name} takes {expected} bytes, not {size}")
        return state.get(handle, kind, LtStatus.INVALID_VALUE), name

    @call(f"{prefix}SetAttribute")
    def set_attribute(handle: int, attribute: Int, buffer: int, size: int) -> None:
        bag, name = find(handle, attribute, size)
        require(buffer, LtStatus.INVALID_VALUE, "the value is a null pointer")
        bag.values[name] = int.from_bytes(ctypes.string_at(buffer, size), "little")

    @call(f"{prefix}GetAttribute")
    def get_attribute(handle: int, attribute: Int, buffer: int, size: int, written: int) -> None:
        bag, name = find(handle, attribute, size)
        require(buffer, LtStatus.INVALID_VALUE, "the value is a null pointer")
        ctypes.memmove(buffer, bag[name].to_bytes(size, "little"), size)
        if written:
            write(c_uint64, written, size)

    @call(f"{prefix}Destroy")
    def destroy(handle: int) -> None:
        state.remove(handle, kind, LtStatus.INVALID_VALUE)


_register_accessors("cublasLtMatmulDesc", Operation)
_register_accessors("cublasLtMatrixLayout", Layout)
_register_accessors("cublasLtMatmulPreference", Preference)


@call("cublasLtMatmulDescCreate")
def create_operation(out: int, compute_type: Int, scale_type: Int) -> None:
    write(c_uint64, out, state.add(Operation(compute_type=compute_type, scale_type=scale_type)))


@call("cublasLtMatrixLayoutCreate")
def create_layout(out: int, data_type: Int, rows: int, columns: int, leading: int) -> None:
    write(c_uint64, out, state.add(Layout(type=data_type, rows=rows, columns=columns, leading=leading)))


@call("cublasLtMatmulPreferenceCreate")
def create_preference(out: int) -> None:
    write(c_uint64, out, state.add(Preference()))


@call("cublasLtCreate")
def create_handle(out: int) -> None:
    try:
        write(c_uint64, out, state.add(Handle(current_device())))
    except CallError as error:
        raise CallError(LtStatus.NOT_INITIALIZED, str(error)) from None


@call("cublasLtDestroy")
def destroy_handle(handle: int) -> None:
    state.remove(handle, Handle, LtStatus.NOT_INITIALIZED)


@call("cublasLtGetVersion")
def version() -> int:
    return 10000 * VERSION[0] + 100 * VERSION[1] + VERSION[2]


@call("cublasLtGetCudartVersion")
def runtime_version() -> int:
    return 13000


@call("cublasLtGetProperty")
def version_part(part: Int, out: int) -> None:
    require(0 <= part < len(VERSION), LtStatus.INVALID_VALUE, f"there is no property {part}")
    write(c_int, out, VERSION[part])


@call("cublasLtGetStatusName")
def status_name(status: Int) -> int:
    return lasting_text(f"CUBLAS_STATUS_{LtStatus(status).name}" if status in list(LtStatus) else "<unknown>")


@call("cublasLtGetStatusString")
def status_string(status: Int) -> int:
    latest, cause = state.last_error
    return lasting_text(cause) if status and status == latest else status_name(status)
