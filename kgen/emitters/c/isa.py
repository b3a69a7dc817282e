"""Each instruction set as one record, from which its flags, its processor test, its macros and its target follow."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kgen.emitters.c import vectors


class Feature(NamedTuple):
    """Something that a processor may lack."""

    name: str  # NumPy's, where its table has the feature
    flag: str  # turns it on in GCC and Clang
    macro: str  # which they then define
    c_test: str  # at run time, in the C library: see library/processor.c.j2
    zig_flag: str = ""  # if zig takes another
    hwcap: tuple[int, int] = (0, 0)  # on Arm, the entry of Linux's auxiliary vector and the bit that report it
    sysctl: str = ""  # and what macOS calls it
    recent_instruction: str = ""  # one to try the compiler on, if compilers that are still in use may lack it


class RegisterTile(NamedTuple):
    """The sums that a microkernel keeps in registers: MR rows by NR columns, which are `panels` vectors."""

    rows: int
    panels: int


class ByteStep(NamedTuple):
    """What one instruction of a byte microkernel multiplies: so many rows of x, by `kr` bytes of K."""

    rows: int
    kr: int


@dataclass(frozen=True)
class Isa:
    name: str
    architecture: str  # "x86_64", "aarch64", or "" for any
    features: tuple[Feature, ...]
    operations: Mapping[str, str] = field(compare=False, repr=False)  # the rest of `vectors.OPERATIONS` are portable C
    lanes: int  # of 32 bits
    registers: int
    products: int  # byte products that a core does in a nanosecond, roughly
    integer_tiles: tuple[RegisterTile, ...]  # widest first. The others are for layers with few channels
    block_tile: RegisterTile  # a sum takes an integer and a float register; with few of those, the float is in memory
    float_tile: RegisterTile
    gemv_rows: int  # the most that have a GEMV
    kr: int = 4  # the bytes of K that a lane holds: a K group
    byte_step: ByteStep = ByteStep(1, 4)  # noqa: RUF009
    row_panels: int = 2  # that the GEMV of a single row reads at once. Each is a stream from memory
    has_dot: bool = False  # their products are added to a lane exactly; otherwise pairs are, in 16 bits that saturate
    signed_dot: bool = False  # both operands of that are signed; otherwise one is unsigned
    has_mixed_dot: bool = False  # beside a signed one, there is one whose first operand is unsigned
    has_word_dot: bool = False  # two 16-bit products are added to a lane
    has_byte_table: bool = True  # a table of 16 bytes is read by one instruction
    table_floats: int = 0  # and so is a table of this many floats
    tuning_flags: tuple[str, ...] = ()
    in_headers: bool = True  # a header has it unless one instruction set is asked for
    has_run: bool = True  # on hardware. Otherwise its kernels are checked on each machine before they are trusted

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def macros(self) -> tuple[str, ...]:
        """A compiler defines all of these when its flags allow the instruction set."""
        return (f"__{self.architecture}__", *(feature.macro for feature in self.features)) if self.features else ()


def _x86(name: str, leaf: int, register: str, saved: str, numpy_name: str = "") -> Feature:
    test = f"(cpuid({leaf}, 0, {register}) & bit_{name}) && is_saved({saved})"
    return Feature(numpy_name or name, f"-m{name.lower()}", f"__{name}__", test)


def _arm(name: str, macro: str, extensions: str, hwcap: tuple[int, int], sysctl: str) -> Feature:
    """A compiler heeds only the last of these flags, so `extensions` has those of the features before it too."""
    flag, zig_flag = (f"-march=armv8.2-a{extensions}", f"-mcpu=baseline+v8_2a{extensions}")
    flags = (flag, zig_flag) if extensions else ("-march=armv8-a", "-mcpu=baseline")
    return Feature(name, flags[0], macro, f"(getauxval({hwcap[0]}) >> {hwcap[1]} & 1)", flags[1], hwcap, sysctl)


_AVX2 = Isa(
    "avx2",
    "x86_64",
    (_x86("AVX2", 7, "EBX", "YMM"), _x86("FMA", 1, "ECX", "YMM", "FMA3"), _x86("F16C", 1, "ECX", "YMM")),
    vectors.AVX2,
    lanes=8,
    registers=16,
    products=80,
    integer_tiles=(RegisterTile(4, 2), RegisterTile(8, 1)),
    block_tile=RegisterTile(4, 2),
    float_tile=RegisterTile(6, 2),
    gemv_rows=4,
    has_word_dot=True,
    table_floats=8,
    row_panels=4,
)
_VEX_VNNI = Feature(
    "AVXVNNI",
    "-mavxvnni",
    "__AVXVNNI__",
    "(cpuid(7, 0, EAX) && cpuid(7, 1, EAX) >> 4 & 1)",
    recent_instruction="{vex} vpdpbusd %ymm0, %ymm0, %ymm0",
)
_AVX_VNNI = replace(
    _AVX2,
    name="avxvnni",
    features=(*_AVX2.features, _VEX_VNNI),
    operations=vectors.AVX_VNNI,
    products=200,
    integer_tiles=(RegisterTile(6, 2), RegisterTile(10, 1)),
    block_tile=RegisterTile(6, 2),
    has_dot=True,
    has_run=False,
)
_AVX512 = Isa(
    "avx512",
    "x86_64",
    (*_AVX2.features, *(_x86(f"AVX512{part}", 7, "EBX", "ZMM") for part in ("F", "BW", "DQ", "VL"))),
    vectors.AVX512,
    lanes=16,
    registers=32,
    products=120,
    integer_tiles=(RegisterTile(5, 4), RegisterTile(10, 2), RegisterTile(12, 1)),
    block_tile=RegisterTile(6, 2),
    float_tile=RegisterTile(12, 2),
    gemv_rows=6,
    has_word_dot=True,
    table_floats=16,
    in_headers=False,
)
_AVX512_VNNI = replace(
    _AVX512,
    name="avx512vnni",
    features=(*_AVX512.features, _x86("AVX512VNNI", 7, "ECX", "ZMM")),
    operations=vectors.AVX512_VNNI,
    products=300,
    integer_tiles=(RegisterTile(6, 4), RegisterTile(12, 2), RegisterTile(12, 1)),
    has_dot=True,
    in_headers=True,
)
_HWCAP, _HWCAP2 = 16, 26
_ARMV8 = Isa(
    "armv8",
    "aarch64",
    (_arm("ASIMD", "__ARM_NEON", "", (_HWCAP, 1), "hw.optional.neon"),),
    vectors.ARMV8,
    lanes=4,
    registers=32,
    products=15,
    integer_tiles=(RegisterTile(5, 4), RegisterTile(10, 2), RegisterTile(12, 1)),
    block_tile=RegisterTile(4, 2),
    float_tile=RegisterTile(12, 2),
    gemv_rows=4,
    has_dot=True,  # of four instructions
    signed_dot=True,
    tuning_flags=("-fno-schedule-insns",),  # or GCC moves a tile's loads to the front, and spills its sums
    has_run=False,
)
_DOT_PRODUCT = _arm("ASIMDDP", "__ARM_FEATURE_DOTPROD", "+dotprod", (_HWCAP, 20), "hw.optional.arm.FEAT_DotProd")
_NEON = replace(
    _ARMV8,
    name="neon",
    features=(_DOT_PRODUCT,),
    operations=vectors.NEON,
    products=80,
    integer_tiles=(RegisterTile(6, 4), RegisterTile(12, 2), RegisterTile(12, 1)),
    block_tile=RegisterTile(6, 2),
    gemv_rows=6,
)
_MATRICES = _arm("I8MM", "__ARM_FEATURE_MATMUL_INT8", "+dotprod+i8mm", (_HWCAP2, 13), "hw.optional.arm.FEAT_I8MM")
_I8MM = replace(
    _NEON,
    name="i8mm",
    features=(_DOT_PRODUCT, _MATRICES._replace(recent_instruction="smmla v0.4s, v0.16b, v0.16b")),
    operations=vectors.I8MM,
    products=200,
    integer_tiles=(RegisterTile(6, 4), RegisterTile(12, 2), RegisterTile(12, 1)),
    block_tile=RegisterTile(6, 2),
    gemv_rows=4,
    byte_step=ByteStep(2, 8),
    has_mixed_dot=True,
)
PORTABLE = Isa(
    "portable",
    "",
    (),
    {},
    lanes=4,
    registers=16,
    products=10,
    integer_tiles=(RegisterTile(4, 2), RegisterTile(8, 1)),
    block_tile=RegisterTile(4, 2),
    float_tile=RegisterTile(6, 2),
    gemv_rows=4,
    has_dot=True,
    has_byte_table=False,
)

# The best first.
ISAS = {isa.name: isa for isa in (_AVX512_VNNI, _AVX512, _AVX_VNNI, _AVX2, _I8MM, _NEON, _ARMV8, PORTABLE)}
