"""A choice's steps, loaded and bound to an op's constants."""

from collections.abc import Mapping
from typing import Any

from kgen.emitters.cuda.families import ScalarArgument
from kgen.emitters.cuda.schedule.launches import (
    INDEX_FLAG,
    WORKSPACE,
    WORKSPACE_ALIGNMENT,
    BufferArgument,
    Gemm,
    Launch,
    LaunchSequence,
    Scalar,
    TensorMap,
)
from kgen.ir.op import Op
from kgen.runtime.backend import Unusable
from kgen.runtime.cuda import cublaslt
from kgen.runtime.cuda.device import Device, is_capturing
from kgen.runtime.cuda.kernels import KernelLauncher
from kgen.runtime.cuda.resident import Resident
from kgen.runtime.cuda.tensor_maps import tensor_map
from kgen.runtime.tensors import DeviceArray


class _Addresses:
    """Where one call's buffers are. A slot with no axes that came from the host has a value instead."""

    __slots__ = ("pointers", "scalars")

    def __init__(self, pointers: dict[str | None, int], scalars: dict[str, float]) -> None:
        self.pointers, self.scalars = pointers, scalars

    def of(self, buffer: BufferArgument) -> int:
        return self.pointers.get(buffer.name, 0) + buffer.offset

    def resolve(self, argument: BufferArgument | Scalar | TensorMap) -> Any:
        if type(argument) is BufferArgument:
            return self.pointers.get(argument.name, 0) + argument.offset
        if type(argument) is Scalar:
            return self.scalars.get(argument.name, 0)
        assert isinstance(argument, TensorMap)
        return tensor_map(self.of(argument.buffer), argument.rows, argument.row_bytes, argument.box_rows)


class _KernelStep:
    def __init__(self, device: Device, step: Launch) -> None:
        self._launcher = KernelLauncher(device, step.kernel, step.blocks, step.threads, step.shared_bytes, step.cluster)
        self._launcher.fit(step.persistent)
        self._arguments: list[Any] = list(step.arguments.values())

    def launch(self, addresses: _Addresses, stream: int) -> None:
        resolve = addresses.resolve
        self._launcher.launch([value if type(value) is int else resolve(value) for value in self._arguments], stream)


class _LibraryStep:
    def __init__(self, device: Device, step: Gemm, workspace_offset: int) -> None:
        algorithms = cublaslt.algorithms(device, step.problem)
        if step.algorithm >= len(algorithms):
            raise Unusable("cuBLASLt has no such algorithm")
        self.matmul = cublaslt.Matmul(device, step.problem, algorithms[step.algorithm])
        self._step = step
        self._workspace = (
            BufferArgument(WORKSPACE, workspace_offset) if self.matmul.workspace_bytes else BufferArgument(None)
        )

    def launch(self, addresses: _Addresses, stream: int) -> None:
        step, pointers = self._step, addresses.pointers
        alpha: float = 1
        for name in (step.x_scale, step.w_scale):
            alpha *= addresses.scalars.get(name or "", 1)
        scales = (pointers.get(step.x_scale, 0), pointers.get(step.w_scale, 0))
        x, w, out, workspace = map(addresses.of, (step.x, step.w, step.out, self._workspace))
        self.matmul.launch(x, w, out, scales, alpha, workspace, stream)


class CudaPlan:
    def __init__(
        self, device: Device, op: Op, weights: Resident, steps: LaunchSequence, by_value: ScalarArgument
    ) -> None:
        self._device, self._weights, self._by_value = device, weights, by_value
        self._scalars = {name: by_value(array) for name, array in weights.scalars.items()}
        self._steps = [
            _KernelStep(device, step) if isinstance(step, Launch) else _LibraryStep(device, step, steps.workspace_bytes)
            for step in steps.steps
        ]
        size = steps.workspace_bytes + sum(s.matmul.workspace_bytes for s in self._steps if isinstance(s, _LibraryStep))
        self.workspace_bytes = size and size + WORKSPACE_ALIGNMENT - 1
        self.output_name = op.output.name
        self.aligned_slots = steps.aligned_slots
        self.gathers = any(field == "index_flag" for kernel in steps.kernels for field, _ in kernel.fields)

    def run(self, tensors: Mapping[str, Any], workspace: DeviceArray | None) -> None:
        self.launch(tensors, workspace.pointer if workspace else 0, self._device.own_stream)

    def launch(self, tensors: Mapping[str, Any], workspace: int, stream: int, index_flag: int | None = None) -> None:
        """Neither allocates nor waits. A gather reports to the stream's flag, unless `index_flag` leads to another."""
        if not self._device.is_current:
            with self._device.current():
                return self.launch(tensors, workspace, stream, index_flag)
        pointers: dict[Any, int] = self._weights.pointers.copy()
        pointers[WORKSPACE] = workspace + -workspace % WORKSPACE_ALIGNMENT
        if self.gathers and index_flag is None and not is_capturing(stream):  # kgen never sees a caller's graph run
            index_flag = self._device.index_flag(stream).argument
        pointers[INDEX_FLAG] = index_flag or 0
        scalars = self._scalars
        for name, array in tensors.items():
            if type(array) is DeviceArray:
                pointers[name] = array.pointer
            else:
                scalars = scalars | {name: self._by_value(array)}
        addresses = _Addresses(pointers, scalars)
        try:
            for step in self._steps:
                step.launch(addresses, stream)
        finally:
            self._device.streams.note_work(stream)
