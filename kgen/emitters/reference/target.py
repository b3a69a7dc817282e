"""The target "reference"."""

from kgen.emitters.target import Family, Target
from kgen.ir.op import Op


def _fuses(op: Op) -> bool:
    return not op.w.blocks


TARGET = Target[Family](name="reference", runs=("reference",), families=(), fuses=_fuses)
