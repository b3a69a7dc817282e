"""The target "c"."""

from kgen.emitters.c.describe import describe
from kgen.emitters.c.families.decode import DecodeFamily
from kgen.emitters.c.families.family import CFamily
from kgen.emitters.c.families.gemm import GemmFamily
from kgen.emitters.c.families.igemm import IgemmFamily
from kgen.emitters.c.families.iterator import IteratorFamily
from kgen.emitters.c.isa import ISAS
from kgen.emitters.target import Target

TARGET = Target[CFamily](
    name="c",
    runs=("c", *(f"c:{isa}" for isa in ISAS)),
    families=(GemmFamily(), IgemmFamily(), DecodeFamily(), IteratorFamily()),
    can_save=True,
    describe=describe,
)
