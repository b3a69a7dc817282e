"""The keys of an op spec, and the form of each value. How they must fit together is in assembly and rules."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from kgen.ir.compute import ScaleType
from kgen.ir.op import REST, Kind, Rounding
from kgen.spec.document import brief, suggest
from kgen.spec.dtypes import DTYPES, DType

MAX_NAME = 64
MAX_INPUTS = 12
MAX_OUTPUTS = 8
MAX_AXES = 64
MAX_FORMATS = 256  # in a family's list
PLACEHOLDER = "{format}"  # in the name of a family
ANY_FORMAT = "any"

_ALIASES = {
    **{dtype.numpy.name: dtype for dtype in DTYPES.values()},
    **{
        alias: DTYPES[name]
        for name, aliases in {
            "i8": "s8",
            "i16": "s16",
            "i32": "s32",
            "i64": "s64",
            "f16": "fp16 half",
            "f32": "fp32 float",
            "e4m3": "e4m3fn fp8_e4m3 fp8_e4m3fn f8e4m3fn",
            "e5m2": "fp8_e5m2 f8e5m2",
        }.items()
        for alias in aliases.split()
    },
    **DTYPES,
}


def dtype_named(name: str) -> DType | None:
    return _ALIASES.get(name.lower())


def unknown_dtype(name: str) -> str:
    near = suggest(name, _ALIASES)
    return f"unknown dtype {brief(name)}. {near + ' ' if near.endswith('?') else ''}There are {', '.join(DTYPES)}"


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or len(name) > MAX_NAME:
        raise ValueError(
            f"{brief(name)} cannot be a name, since names go into C code and file names. "
            f"Use up to {MAX_NAME} ASCII letters, digits and underscores, starting with a letter"
        )
    return name


def _check_op_name(name: str) -> str:
    check_name(name.replace(PLACEHOLDER, "F", 1))
    return name


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _grid(value: Any) -> Any:
    if isinstance(value, str) and value not in ("per_tensor", "accumulator"):
        hint = suggest(value, ("per_tensor", "accumulator"))
        raise ValueError(f"unknown grid {brief(value)}. {hint} (for a scale along an axis, write {{per: N}})")
    return {} if value == "per_tensor" else value


Name = Annotated[str, AfterValidator(check_name)]
Axis = Annotated[str, AfterValidator(lambda name: name if name == REST else check_name(name))]
Size = Annotated[int, Field(gt=0, le=2**16)]
Sizes = Annotated[list[Size], BeforeValidator(_listed), Field(min_length=1)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class GridSpec(_Section):
    per: str | Annotated[list[str], Field(max_length=MAX_AXES)] = "tensor"
    block: Size | Annotated[list[Size], Field(max_length=MAX_AXES)] | None = None
    symmetric: bool | None = None
    narrow: bool = False
    bits: int | None = None
    range: Annotated[list[int], Field(min_length=2, max_length=2)] | None = None
    rounding: Literal[Rounding, "fixed_single", "fixed_double"] = "half_even"
    zero_point: Literal["after_rounding", "before_rounding"] = "after_rounding"
    dynamic: bool = False
    saturate: bool = True
    snap: bool = False


class ComputeSpec(_Section):
    dtype: str
    block: int | Literal["row"] | None = None
    scale: ScaleType | None = None
    row_scale: bool | None = None


class TensorSpec(_Section):
    layout: Annotated[list[Axis], Field(max_length=MAX_AXES)]
    dtype: Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)] | None = None
    format: Annotated[list[str], BeforeValidator(_listed), Field(min_length=1, max_length=MAX_FORMATS)] | None = None
    grid: Annotated[GridSpec | Literal["accumulator"] | None, BeforeValidator(_grid)] = None
    compute: Annotated[ComputeSpec | None, BeforeValidator(lambda v: {"dtype": v} if isinstance(v, str) else v)] = None
    indexes: Name | None = None
    prologue: str | None = None


class OpSpec(_Section):
    op: Annotated[str, AfterValidator(_check_op_name)]
    kind: Literal["matmul", "dequantize", "elementwise", Kind]
    inputs: Annotated[dict[Name, TensorSpec], Field(min_length=1)]
    output: dict[Name, TensorSpec]
    fusion: str | dict[Name, str] | None = None
    over: Annotated[list[Axis], BeforeValidator(_listed), Field(max_length=MAX_AXES)] | None = None
    transposed: bool = False
    arithmetic: Literal["float", "integer"] | None = None
    launch: dict[str, dict[str, Sizes]] = {}
