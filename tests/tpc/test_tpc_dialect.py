"""Every emitted kernel keeps to TPC-C, including those that no other test runs."""

import math
import re
import subprocess

import pytest
from commands import ROOT
from random_formats import draw_format

from kgen.emitters.tpc.target import CHIP, TARGET
from kgen.errors import TargetError
from kgen.ops.library import load_ops, op_for_format
from kgen.spec.format import read_format

VECTORS = {"float64": 1, "uint64": 1, "int256": 4}
REFUSED = [
    r"#\s*include|#\s*define|loop_taken",
    r"\b(double|long|half|goto|sizeof|union|u?int\d+_t)\b",
    r"\w\s*\*\s*\)|\(\s*\*|->|[(,=]\s*[&*]\w",  # pointers
    r"\b(char|short|bf16)\s+\w+\s*\[",  # arrays of narrow scalars
    r"\b(first|end|panel|at)\[(?![0-4]\])",  # an int5's subscript is a constant
    r"\b\d+\.\d*(e[-+]?\d+)?(?![\dfe])",  # a float literal says that it is one
    r"\d\.\d*f\s*[*/+]|[*/]\s*\d+\.",  # float arithmetic goes through intrinsics
    r"\b(float|int|uint)(64|256) \w+ = \{(?!0\})",  # a vector's braces hold only 0
    r"v_\w+_(min|max|div|reciprocal)_|minifloat|_f16_|_f8_",  # their NaN, subnormals or range are not IEEE's
]
# Every intrinsic that kgen may use. Each is in Intel's headers for Gaudi2.
INTRINSICS = re.compile(
    r"get_index_space_(offset|size)|gen_addr|read_lane_id_4b_b|MkWr|as_(float|float64|u?int64|u?char256|ushort128)"
    r"|s_(f32|i32|u16|i8|u8)_ld_g|v_f32_ld_g|v_(f32|i32|u16|i8|u8)_ld_tnsr_b|v_(f32|i32|bf16|u16|i8|u8)_st_tnsr"
    r"|v_f32_(add|sub|mul|mac|nearbyint|mov_dual_group)_b|v_f32_reduce_max|v_f32_st_tnsr_partial|v_i32_add_b"
    r"|v_i8_(add|mac)_b|v_u8_shuffle_b|v_(f32|u32|u8)_sel_(less|grt|eq)_(f32|u32|u8)_b"
    r"|v_convert_(i32_to_f32|f32_to_i32|[iu]8_to_f32_all|f32_to_bf16_all)_b"
    r"|convert_u?char256_to_float256|convert_float256_to_u?char256"
)
# With a scalar in place of each vector, a C99 compiler checks the rest of the language, and refuses to read a lane.
AS_SCALARS = """
typedef int tensor, bool, int64, char256, int5 __attribute__((vector_size(32)));
typedef unsigned uint64, uchar256;
typedef float float64;
typedef struct { float64 v1, v2; } float128;
typedef struct { float64 v1, v2, v3, v4; } float256;
typedef struct { int64 v1, v2, v3, v4; } int256;
enum { false, true, SW_SAT, SW_RHNE, SW_LINEAR, SW_UNPACK, SW_UNPCK_16_TO_32, SW_UNPCK_8_TO_32, SW_PACK,
       SW_PCK_32_TO_16, SW_PCK_32_TO_8 };
#define __local__ static
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("formats"), {}
    formats = [read_format(draw_format(seed, folder)) for seed in range(100, 112)]
    drawn = [op_for_format(f"{kind}_{{format}}", fmt) for fmt in formats for kind in ("dequantize", "linear")]
    for op in (*load_ops(ROOT / "specs", ROOT / "examples"), *drawn):
        try:
            found |= {source.name: re.sub("//.*", "", source.text) for source in TARGET.sources(op, CHIP)}
        except TargetError:
            if op.name not in ("linear_fp8_block", "linear_mxfp4_a4", "linear_nvfp4_a4"):
                assert op.yaml_kind not in ("matmul", "dequantize", "elementwise"), op.name
    assert len(found) > 400
    return found


def called(text):
    return set(re.findall(r"\b(\w+)\(", text))


def test_nothing_that_the_dialect_refuses(sources):
    assert max(map(len, sources)) < 64
    lines = "\n".join({line for text in sources.values() for line in text.splitlines()})
    assert [found.group() for pattern in REFUSED if (found := re.search(pattern, lines))] == []


def test_functions_and_parameters(sources):
    for name, text in sources.items():
        *functions, main = re.split(r"^(?=static inline |void main)", text, flags=re.MULTILINE)[1:]
        defined, used = [], called(main)
        for function in functions:
            own, _, body = function.split(maxsplit=3)[3].partition("(")
            assert all(callee in defined or INTRINSICS.fullmatch(callee) for callee in called(body)), (name, own)
            defined.append(own)
            used |= called(body)
        assert {callee for callee in used if not INTRINSICS.fullmatch(callee)} == {*defined, "main"}, name
        parameters = re.fullmatch(r"void main\(((?:tensor \w+, )+)(int \w+(, )?){3,4}\)", main.splitlines()[0])
        assert parameters and parameters[1].count(",") <= 16, name


def test_local_memory(sources):
    for name, text in sources.items():
        vectors = scalars = 0
        for kind, sizes in re.findall(r"^\s*(?:__local__ )?(\w+) \w+((?:\[\w+\])+);", text, re.MULTILINE):
            count = math.prod(map(int, re.findall(r"\w+", sizes)))
            if kind == "unsigned":
                scalars += count
            else:
                vectors += count * VECTORS[kind]
        budget = 16 if "_reduce_" in text else 80  # KiB, as a reduction uses the lookup table's memory
        assert (vectors + 40) * 256 <= budget * 1024 and scalars * 4 <= 1024, name


def test_it_is_c99_with_no_warnings(sources, tmp_path):
    intrinsics = sorted(filter(INTRINSICS.fullmatch, set().union(*map(called, sources.values()))))
    results = {"get_index": "int5", "_to_float256": "float256", "to_f32_all": "float256", "v_i8_mac": "int256"}
    declarations = [
        f"{next((kind for part, kind in results.items() if part in name), 'unsigned')} {name}();" for name in intrinsics
    ]
    (tmp_path / "scalars.h").write_text("\n".join([AS_SCALARS, *declarations, ""]))
    for name, text in sources.items():
        (tmp_path / f"{name}.c").write_text(text)
    flags = ["-std=c99", "-pedantic", "-Wall", "-Werror", "-Wvla", "-Wno-main", "-Wno-psabi", "-Wno-unknown-pragmas"]
    command = ["cc", *flags, "-fsyntax-only", "-include", "scalars.h", *(f"{name}.c" for name in sources)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:2000]
