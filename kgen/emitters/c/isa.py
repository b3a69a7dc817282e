"""Each instruction set as one record, from which its flags, its processor test, its macros and its target follow."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kgen.emitters.c import vectors


class Feature(NamedTuple):
    """Something that a processor may lack."""

    numpy_name: str
    flag: str  # turns it on in GCC and Clang
    macro: str  # which they then define
    c_test: str  # at run time, in the C library: see library/processor.c.j2
    zig_flag: str = ""  # if zig takes another


class RegisterTile(NamedTuple):
    """The sums that a microkernel keeps in registers: MR rows by NR columns, which are `panels` vectors."""

    rows: int
    panels: int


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
    kr: int = 4  # the bytes of K that a lane takes at a step. The microkernels are written for 4
    row_panels: int = 2  # that the GEMV of a single row reads at once. Each is a stream from memory
    has_dot: bool = False  # their products are added to a lane exactly; otherwise pairs are, in 16 bits that saturate
    signed_dot: bool = False  # both operands of that are signed; otherwise one is unsigned
    has_word_dot: bool = False  # two 16-bit products are added to a lane
    has_byte_table: bool = True  # a table of 16 bytes is read by one instruction
    table_floats: int = 0  # and so is a table of this many floats
    in_headers: bool = True  # a header has it unless one instruction set is asked for

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def macros(self) -> tuple[str, ...]:
        """A compiler defines all of these when its flags allow the instruction set."""
        return (f"__{self.architecture}__", *(feature.macro for feature in self.features)) if self.features else ()


def _x86(name: str, leaf: int, register: str, saved: str, numpy_name: str = "") -> Feature:
    test = f"(cpuid({leaf}, {register}) & bit_{name}) && is_saved({saved})"
    return Feature(numpy_name or name, f"-m{name.lower()}", f"__{name}__", test)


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
    has_word_dot=True,
    table_floats=8,
    row_panels=4,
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
_DOT_PRODUCT = Feature(
    "ASIMDDP",
    "-march=armv8.2-a+dotprod",
    "__ARM_FEATURE_DOTPROD",
    "getauxval(AT_HWCAP) & HWCAP_ASIMDDP",
    "-mcpu=baseline+v8_2a+dotprod",
)
_NEON = Isa(
    "neon",
    "aarch64",
    (_DOT_PRODUCT,),
    vectors.NEON,
    lanes=4,
    registers=32,
    products=80,
    integer_tiles=(RegisterTile(6, 4), RegisterTile(12, 2), RegisterTile(12, 1)),
    block_tile=RegisterTile(6, 2),
    float_tile=RegisterTile(12, 2),
    has_dot=True,
    signed_dot=True,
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
    has_dot=True,
    has_byte_table=False,
)

ISAS = {isa.name: isa for isa in (_AVX512_VNNI, _AVX512, _AVX2, _NEON, PORTABLE)}  # the best first
