"""What the backends of all kinds of op share."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from kgen.emitters.c import blocking, default_sources
from kgen.emitters.c.isa import Isa
from kgen.ir.op import Op, Slot
from kgen.ir.problem import Choice
from kgen.runtime.backend import Constants, Launcher
from kgen.runtime.c import native, processor
from kgen.toolchain import binaries, cache

COLUMNS = ("@sources", "@places")  # among the arrays, for weights whose columns were sorted


@lru_cache(maxsize=1024)
def _kernels_key(op: Op, isa: str) -> str:
    text = "".join(source.text for source in default_sources(op, isa))
    return f"{binaries.c_compiler_for(op.name, isa)}; {cache.checksum(text.encode())}"


class CpuBackend:
    def __init__(self, op: Op, constants: Constants, isa: Isa, bind: native.Binder) -> None:
        self.isa, self.bind = isa, bind
        self.target = f"c:{isa.name}"
        self.processor = processor.this_processor()
        weights = op.w.name if op.is_gemm else None
        self.arrays = {name: array.copy() for name, array in constants.arrays.items() if name != weights}
        constants, columns = constants.in_whole_blocks(op)
        self.arrays |= dict(zip(COLUMNS, columns, strict=True)) if columns else {}
        self.pack(op, constants)
        self.packed_bytes = sum(array.nbytes for array in self.arrays.values())

    def pack(self, op: Op, constants: Constants) -> None:
        """Adds to `arrays` whatever is made of the weights."""

    def tuning_key(self, op: Op) -> str:
        return f"{self.target}; {processor.model()}; {self.processor}; {_kernels_key(op, self.isa.name)}"

    def candidates(self, op: Op, shape: Any) -> Sequence[Choice]:
        return blocking.map_candidates(op, shape, self.isa, self.processor)

    def plan(self, op: Op, shape: Any, choice: Choice) -> Launcher:
        raise NotImplementedError

    def bound(self, slots: Iterable[Slot]) -> list[np.ndarray | str]:
        return [self.arrays.get(slot.name, slot.name) for slot in slots]
