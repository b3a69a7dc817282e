"""An op as a C program sees it: its tensors, its structs and its functions."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from kgen.ir.op import Op, Slot
from kgen.spec.dtypes import BF16, F16, F32, I32, U8
from kgen.spec.format_bits import FLOAT_DTYPES
from kgen.spec.format_layout import BLOCKS, Part

X_TYPES = (F32, F16, BF16)

# Programs are compiled with these numbers, so a new status goes last.
STATUSES = {
    "OK": "done",
    "WRONG_PROCESSOR": "this processor lacks every instruction set that the library was built for",
    "NOT_BUILT": "the kernel for this type of x or this bias is missing; kgen build --complete has all",
    "BAD_SIZE": "a size is negative or too large, or K is not whole blocks of the format",
    "NULL_POINTER": "a pointer is NULL",
    "WRONG_LENGTH": "a buffer is too short, or weights are too long, for these sizes",
    "MISALIGNED": "a tensor is not aligned to its element, or packed to KGEN_PACKED_ALIGNMENT",
    "OVERLAP": "an output or the workspace overlaps another buffer",
    "SHORT_WORKSPACE": "the workspace is shorter than its size query says",
    "BAD_VALUE": "a scale is 0 or not finite, a zero point is out of range, a code is NaN, or groups are out of order",
    "SUM_TOO_LONG": "with these weights a sum could pass 32 bits; split K",
    "WRONG_PACKING": "not packed for this op, N, K, instruction set and build; pack again",
}

# The words of C and C++, and the macros of compilers and usual headers that are in lower case.
_RESERVED = re.compile(
    "alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char(8_t|16_t|32_t)?|class|compl|complex|"
    "concept|const(eval|expr|init)?|continue|co_(await|return|yield)|decltype|default|delete|do|double|else|enum|errno|"
    "explicit|export|extern|false|float|for|friend|goto|if|inline|int|linux|long|mutable|namespace|new|noexcept|"
    "noreturn|not|not_eq|nullptr|operator|or|or_eq|private|protected|public|register|requires|restrict|return|short|"
    r"signed|sizeof|static|static_assert|\w+_cast|std(in|out|err)|struct|switch|template|this|thread_local|throw|true|"
    r"try|typedef|typeid|typename|typeof(_unqual)?|union|unix|unsigned|using|virtual|void|volatile|wchar_t|while|xor|"
    r"xor_eq|kgen_\w+|[^a-z]+"
)


@dataclass(frozen=True)
class Member:
    """Of an op's struct."""

    slot: Slot
    role: str  # as native code names it
    remark: str
    part: Part | None = None


class StructField(NamedTuple):
    declaration: str
    remark: str


class Function(NamedTuple):
    name: str
    prototype: str
    arguments: str  # that it passes on


class LibraryInterface(NamedTuple):
    prefix: str
    summary: str
    constants: list[StructField]
    tensors: list[StructField]
    functions: list[Function]


def why_left_out(op: Op) -> str | None:
    if not op.yaml_kind:
        return "only Python plans ops of any rank"
    if any("M" in tensor.layout[1:] for tensor in op.inputs):
        return "an input that varies along M is transposed"
    return None


def members(op: Op) -> tuple[list[Member], list[Member]]:
    """Those that pack takes, which are all that `prepare` could; and those that run takes, with the outputs last."""
    followers = {tensor.name for tensor in (*op.inputs, op.output) if tensor.follows_x} | {op.x.name}
    constants, tensors = list[Member](), list[Member]()
    (constants if op.is_gemm else tensors).extend(_stored(op))
    for slot in (*op.input_slots, *op.output_slots):
        is_weights, is_output = op.is_gemm and slot == op.w.slot, slot in op.output_slots
        role = "OUTPUT" if is_output else "WEIGHTS" if is_weights else "SCALE" if slot.role == "scale" else "DATA"
        dtype = "x_type" if slot.name in followers and len(op.x.choices) > 1 else slot.dtype
        is_constant = op.is_gemm and "M" not in slot.layout and slot.name not in followers
        (constants if is_constant else tensors).append(Member(slot, role, f"{dtype} [{', '.join(slot.layout) or 1}]"))
    return constants, tensors


def _stored(op: Op) -> list[Member]:
    if not (fmt := op.format):
        return []
    found = []
    for part in fmt.parts:
        slot = Slot(op.w.name if part.name == BLOCKS else f"{op.w.name}_{part.name}", U8, ())
        found.append(Member(slot, "PART", _part_remark(part, fmt.weights), part))
    if fmt.group_index:
        slot = Slot(f"{op.w.name}_{fmt.group_index}", I32, ("K",))
        found.append(Member(slot, "GROUP_INDEX", f"i32 [K], which must be k / {fmt.weights}; may be left out"))
    return found


def _part_remark(part: Part, weights: int) -> str:
    once = part.row_bytes(0)
    if part.name == BLOCKS:
        return f"N rows of K / {weights} blocks of {part.block_bytes} bytes" + f", and {once} more" * bool(once)
    text = f"{part.element or 'fields'}: "
    if part.block_bits:
        text += f"{part.block_bits} bits for every {weights} weights of a row"
    else:
        text += f"{part.head_bits} bits for {'the tensor' if part.per_tensor else 'each row'}"
    if part.transposed:
        words = "" if part.element in FLOAT_DTYPES else f", in 32-bit words along {'N' if part.along_n else 'K'}"
        text += f", with N last{words}"
    return text + "; may be left out" * (part.default is not None)


def _fields(given: list[Member]) -> list[StructField]:
    fields, taken = [], set()
    for member in given:
        name = member.slot.name + "_" * bool(_RESERVED.fullmatch(member.slot.name))
        while name in taken:
            name += "_"
        taken.add(name)
        fields.append(StructField(f"kgen_{'output' if member.role == 'OUTPUT' else 'input'} {name};", member.remark))
    return fields


def interface(op: Op, is_complete: bool) -> LibraryInterface:
    prefix, (constants, tensors) = f"kgen_{op.name}", members(op)
    room, passed = "void *workspace, size_t workspace_bytes", "workspace, workspace_bytes"

    def function(name: str, lines: list[str], arguments: str) -> Function:
        start = f"kgen_status {prefix}_{name}("
        whole = f"{start}kgen_problem problem, {', '.join(lines)})"
        if len(whole) >= 120:
            whole = f"{start}\n    kgen_problem problem, " + ",\n    ".join(lines) + ")"
        return Function(name, whole, f"problem, {arguments}")

    query = function("workspace_bytes", ["size_t *bytes"], "bytes")
    given = f"const {prefix}_tensors *tensors"
    if constants:
        pack = [f"const {prefix}_constants *constants", f"void *packed, size_t packed_bytes, {room}"]
        run = ["const void *packed, size_t packed_bytes", f"{given}, {room}"]
        functions = [
            function("pack_bytes", ["size_t *packed_bytes, size_t *workspace_bytes"], "packed_bytes, workspace_bytes"),
            function("pack", pack, f"constants, packed, packed_bytes, {passed}"),
            query,
            function("run", run, f"packed, packed_bytes, tensors, {passed}"),
        ]
    else:
        functions = [query, function("run", [given, room], f"NULL, 0, tensors, {passed}")]
    return LibraryInterface(prefix, _summary(op, is_complete), _fields(constants), _fields(tensors), functions)


def built_types(op: Op, is_complete: bool) -> list[Op]:
    """The op for each type of x that a build has."""
    if len(op.x.choices) < 2:
        return [op]
    return [op.with_x_dtype(dtype) for dtype in (op.x.choices if is_complete or not op.is_gemm else [op.x.dtype])]


def _summary(op: Op, is_complete: bool) -> str:
    facts = [f"{op.name}: {op.yaml_kind}" + (f" of weights in {op.format.name}" if op.format else "")]
    if not op.is_decode:
        facts.append(f"{op.output.name} = {op.fusion}")
    if len(op.x.choices) > 1:
        facts.append(f"x_type is {' or '.join(str(one.x.dtype) for one in built_types(op, is_complete))}")
    return ". ".join(facts)
