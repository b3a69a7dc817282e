"""The CUDA target."""

from functools import cache, partial
from pathlib import Path

import kgen
from kgen.ir.op import Op
from kgen.ir.problem import Choice, MatrixShape
from kgen.ops.writer import op_text
from kgen.runtime.backend import Constants
from kgen.runtime.cuda import cublaslt
from kgen.runtime.cuda.device import open_device
from kgen.runtime.cuda.memory import DeviceMemory
from kgen.runtime.cuda.plan import CudaPlan
from kgen.runtime.cuda.probe import require_right
from kgen.runtime.cuda.weights import Weights
from kgen.schedule.cuda.accuracy import error_bound, rounding_tolerance
from kgen.schedule.cuda.candidates import candidates
from kgen.schedule.cuda.columns import with_gather
from kgen.schedule.cuda.problem import DenseCall, check_supported
from kgen.schedule.cuda.steps import steps_for
from kgen.toolchain import nvrtc
from kgen.toolchain.cache import checksum


class CudaBackend:
    tolerance = staticmethod(rounding_tolerance)
    error_bound = staticmethod(error_bound)

    def __init__(self, op: Op, constants: Constants, device: int | None) -> None:
        self.device = open_device(device)
        check_supported(op, self.device.machine)
        self.target = f"cuda:{self.device.machine.arch}"
        self.memory_like = partial(DeviceMemory, self.device)
        self._weights = Weights(op, constants, self.device)
        self.packed_bytes = self._weights.allocation.size

    def problem(self, op: Op, shape: MatrixShape) -> DenseCall:
        shape = shape._replace(k=self._weights.sorted_k or shape.k)
        return DenseCall(op, shape, self.device.machine, self._weights.folding, self._weights.fit_f16)

    def tuning_key(self, op: Op) -> str:
        problem = self.problem(op, MatrixShape(1, 1, 1))
        what = f"{op_text(op, 'F')} {op.x.dtype} {problem.folding} {problem.layout if op.format else ''}"
        tools = f"{nvrtc.compiler_version()} cuBLASLt {cublaslt.version()}"
        return f"{self.device.identity} {tools} {op.name} {checksum(f'{what} {generator_checksum()}'.encode())[:32]}"

    def candidates(self, op: Op, shape: MatrixShape) -> list[Choice]:
        problem = self.problem(op, shape)
        return candidates(problem, len(cublaslt.algorithms(self.device, problem.gemm)) if problem.gemm else 0)

    def plan(self, op: Op, shape: MatrixShape, choice: Choice) -> CudaPlan:
        problem = self.problem(op, shape)
        steps = steps_for(problem, choice)
        require_right(self.device, problem, self._weights, choice, steps)
        if self._weights.sorted_k:
            steps = with_gather(steps, problem, shape.k)
        return CudaPlan(self.device, op, self._weights, steps)


@cache
def generator_checksum() -> str:
    """Changes with any kernel's source."""
    folder = Path(kgen.__file__).parent / "emitters" / "cuda"
    paths = sorted(path for suffix in ("py", "j2") for path in folder.rglob(f"*.{suffix}"))
    return checksum(b"".join(path.read_bytes() for path in paths))
