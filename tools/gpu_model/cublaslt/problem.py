"""A matmul as its descriptors give it, held to the restrictions that the cuBLAS manual states."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ..errors import require
from ..state import state
from .descriptors import Layout, LtStatus, Operation

F32, F16, S8, S32, BF16, E4M3, E5M2 = 0, 2, 3, 10, 14, 28, 29  # cudaDataType
DTYPES: dict[int, np.dtype] = {
    F32: np.dtype(np.float32),
    F16: np.dtype(np.float16),
    S8: np.dtype(np.int8),
    S32: np.dtype(np.int32),
    BF16: np.dtype(ml_dtypes.bfloat16),
    E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    E5M2: np.dtype(ml_dtypes.float8_e5m2),
}
COMPUTE_32F, COMPUTE_32I = 68, 72
DEFAULT, RELU, BIAS = 1, 2, 4  # epilogues; the last two combine
SCALAR, OUTER_VECTOR = 0, 3  # scale modes
HOST_POINTERS, DEVICE_POINTERS = 0, 1


def supported(condition: object, message: str) -> None:
    require(condition, LtStatus.NOT_SUPPORTED, message)


@dataclass(frozen=True)
class Problem:
    operation: Operation
    a: Layout
    b: Layout
    c: Layout
    d: Layout

    @classmethod
    def checked(cls, operation: int, *layouts: int) -> "Problem":
        problem = cls(Operation.snapshot(operation), *map(Layout.snapshot, layouts))
        problem._check_shapes()
        problem._check_types()
        problem._check_epilogue()
        return problem

    @property
    def layouts(self) -> dict[str, Layout]:
        return {"a": self.a, "b": self.b, "c": self.c, "d": self.d}

    @property
    def is_integer(self) -> bool:
        return self.a["type"] == S8

    @property
    def is_fp8(self) -> bool:
        return self.a["type"] in (E4M3, E5M2)

    @property
    def bias_type(self) -> int:
        return BF16 if self.is_fp8 and self.d["type"] == F32 else self.d["type"]

    def alignment(self, layout: Layout) -> int:
        """The bytes that a matrix's address and leading dimension must be multiples of."""
        return 16 if self.is_fp8 else 4 if self.is_integer else DTYPES[layout["type"]].itemsize

    def _oriented(self, name: str) -> tuple[int, int]:
        rows, columns = self.layouts[name]["rows"], self.layouts[name]["columns"]
        return (columns, rows) if self.operation[f"transpose_{name}"] else (rows, columns)

    def _check_shapes(self) -> None:
        for name, layout in self.layouts.items():
            supported(
                layout["order"] == 0 and layout["batch_count"] == 1, "only single column-major matrices are modelled"
            )
            supported(layout["type"] in DTYPES, f"data type {layout['type']} is not modelled")
            valid = layout["leading"] >= layout["rows"] > 0 and layout["columns"] > 0
            require(
                valid, LtStatus.INVALID_VALUE, f"{name.upper()} is empty, or its leading dimension is below its rows"
            )
        (m, k), (depth, n) = self._oriented("a"), self._oriented("b")
        outputs = {(layout["rows"], layout["columns"]) for layout in (self.c, self.d)}
        require(k == depth and outputs == {(m, n)}, LtStatus.INVALID_VALUE, "the shapes of the matrices do not agree")
        if self.is_integer or self.is_fp8:
            transposes = (self.operation["transpose_a"], self.operation["transpose_b"])
            supported(transposes == (1, 0), "8-bit matmuls need A transposed and B not")
        if self.is_integer:
            sides = (m, k, *(layout["leading"] for layout in self.layouts.values()))
            supported(
                all(side % 4 == 0 for side in sides), "int8 needs m, k and leading dimensions to be multiples of 4"
            )
        if self.is_fp8:
            sizes = [x[key] * DTYPES[x["type"]].itemsize for x in self.layouts.values() for key in ("rows", "leading")]
            supported(
                all(size % 16 == 0 for size in sizes), "FP8 needs columns and their strides in multiples of 16 bytes"
            )

    def _check_types(self) -> None:
        a, b, c, d = (layout["type"] for layout in self.layouts.values())
        arithmetic = (self.operation["compute_type"], self.operation["scale_type"])
        arch = state.settings.architecture
        supported(c == d, "C and D have different types")
        supported(self.operation["pointer_mode"] in (HOST_POINTERS, DEVICE_POINTERS), "a vector alpha is not modelled")
        if self.is_integer:
            supported((b, d, arithmetic) == (S8, S32, (COMPUTE_32I, S32)), "int8 is modelled only as s8 x s8 -> s32")
            return
        supported(arithmetic == (COMPUTE_32F, F32), "float matmuls are modelled only with f32 compute and scale types")
        if self.is_fp8:
            supported((arch.major, arch.minor) >= (8, 9), "FP8 needs sm_89 or later")
            supported(b in (E4M3, E5M2) and E4M3 in (a, b), "FP8 needs e4m3 on one side and e4m3 or e5m2 on the other")
            supported(d in (F16, BF16, F32), "FP8 is modelled only with f16, bf16 or f32 output")
        else:
            supported(
                a == b and a in (F16, BF16, F32) and d in (a, F32), "A and B must agree, and D must be that or f32"
            )

    def _check_epilogue(self) -> None:
        operation = self.operation
        epilogue, modes = operation["epilogue"], {operation["a_scale_mode"], operation["b_scale_mode"]}
        supported(epilogue in (DEFAULT, RELU, BIAS, RELU | BIAS), f"epilogue {epilogue} is not modelled")
        supported(epilogue == DEFAULT or not self.is_integer, "s32 output takes no epilogue")
        if epilogue & BIAS:
            default = Operation()["bias_type"]
            supported(operation["bias_type"] in (default, self.bias_type), f"the bias must be {DTYPES[self.bias_type]}")
        supported(self.is_fp8 or not (operation["a_scale"] or operation["b_scale"]), "only FP8 takes scale pointers")
        if modes != {SCALAR}:
            supported(self.is_fp8 and modes == {OUTER_VECTOR}, "FP8 scales must be both scalars or both outer vectors")
            supported(state.settings.architecture.major == 9, "outer-vector scales need sm_90")
