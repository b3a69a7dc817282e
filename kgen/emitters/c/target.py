"""The target "c"."""

from typing import Protocol

from kgen.emitters.c.attention import AttentionFamily
from kgen.emitters.c.decode import DecodeFamily
from kgen.emitters.c.describe import describe
from kgen.emitters.c.gemm import GemmFamily, fuses
from kgen.emitters.c.igemm import IgemmFamily
from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.iterator import IteratorFamily
from kgen.emitters.c.layer_kernels import LayerKernels, PackerRunner
from kgen.emitters.c.shared_rows import SharedRowsFamily, shared_rows_sources
from kgen.emitters.target import Constants, Family, PackedLayer, Packing, Target
from kgen.ir.op import Op


class CFamily(Family, Protocol):
    def pack(self, op: Op, constants: Constants, isa: Isa, run: PackerRunner) -> Packing:
        """The arrays that it makes. The backend adds the constants other than the weights, as they are."""

    def kernels(self, op: Op, packed: PackedLayer) -> LayerKernels:
        """What the planner chooses from. Renders and compiles nothing."""


TARGET = Target[CFamily](
    name="c",
    runs=("c", *(f"c:{isa}" for isa in ISAS)),
    families=(GemmFamily(), IgemmFamily(), DecodeFamily(), IteratorFamily(), AttentionFamily(), SharedRowsFamily()),
    compiler="cc",
    build_rules="c_library",
    can_save=True,
    describe=describe,
    shared_rows_sources=shared_rows_sources,
    fuses=fuses,
)
