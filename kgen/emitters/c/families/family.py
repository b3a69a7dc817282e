"""What the C backend asks of a family."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from kgen.emitters.c.isa import ISAS, Isa
from kgen.emitters.c.layer_kernels import LayerKernels
from kgen.emitters.target import Constants, Family, PackedLayer, Packing
from kgen.ir.op import Op
from kgen.ir.problem import MatrixShape

PackerRunner = Callable[[LayerKernels, MatrixShape, Mapping[str, np.ndarray]], None]  # on the host, by slot


class CFamily(Family, Protocol):
    def pack(self, op: Op, constants: Constants, isa: Isa, run: PackerRunner) -> Packing:
        """The arrays that it makes. The backend adds the constants other than the weights, as they are."""

    def kernels(self, op: Op, packed: PackedLayer) -> LayerKernels:
        """What the planner chooses from. Renders and compiles nothing."""


def isa_of(packed: PackedLayer) -> Isa:
    return ISAS[packed.machine.partition(":")[2]]
