"""What running an op asks of a target."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from kgen.emitters.target import GPU_TARGET, HOST_TARGET, Constants, PackedLayer, check_target, target_named
from kgen.ir.attributes import Attributes
from kgen.ir.fused import Fuses
from kgen.ir.op import Op
from kgen.ir.plan import ExecutionPlan
from kgen.ir.problem import Choice, Problem
from kgen.runtime.memory import HostMemory, Launcher, Memory
from kgen.runtime.state import HostState, StateBuffer
from kgen.runtime.timer import Timer, host_timer


@dataclass(frozen=True, eq=False)
class LoadedLayer:
    """A packed layer where kernels can read it."""

    op: Op
    packed: PackedLayer
    bytes: int  # that its constants take there


class Run(Protocol):
    """An execution plan at one set of sizes, with its kernels loaded. Several threads may call it at once."""

    workspace_bytes: int  # with the arena, and enough to align a buffer that starts anywhere

    @property
    def output_shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    @property
    def choices(self) -> Sequence[Choice]:
        """One for each call that has something to write."""

    def direct(self) -> tuple[Callable[..., object], Sequence[str], Sequence[str]] | None:
        """A native function, if there is one, and the inputs and outputs that it takes after a workspace.

        It returns 0 if it has run, and is valid for as long as this run is.
        """

    def __call__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any], workspace: Any, memory: Memory) -> None:
        """The tensors are as `Launcher.run` takes them."""


class Executable(Protocol):
    """An execution plan with its layers."""

    def at(self, sizes: Sequence[int]) -> Run | None:
        """None if the plan's assumptions do not hold at these values of its symbols."""


LayerT = TypeVar("LayerT", bound=LoadedLayer)


class Backend(ABC, Generic[LayerT]):
    """One machine or device. It holds no layer. What is not abstract here suits a target that runs on the host.

    An `op` beside a layer, or in a problem, is the layer's own, for one of the types of x.
    """

    target: str  # in full, such as "c:avx2" or "cuda:sm_90a"
    machine: str  # what its packed layers are for
    gpu: int | None = None
    plans_natively = False  # whether new sizes cost only microseconds

    @property
    def identity(self) -> str:
        """The device, in words."""
        return self.target

    @property
    def fuses(self) -> Fuses:
        return target_named(self.target).fuses

    @property
    def timer(self) -> Timer:
        return host_timer()

    def memory_like(self, like: Any) -> Memory:
        """For one call, whose results are of the kind of the tensor `like`."""
        return HostMemory(like)

    def state_buffer(self, shape: tuple[int, ...], dtype: np.dtype) -> StateBuffer:
        return HostState(shape, dtype)

    def wait_for(self, tensor: Any) -> None:
        """Waits for the work that a call on this tensor would follow."""

    @abstractmethod
    def takes_dense(self, op: Op, constants: Collection[str], strided: bool = False) -> bool:
        """Whether `pack` would give the op to a family for dense matrices."""

    @abstractmethod
    def pack(self, op: Op, constants: Constants, strided: bool = False) -> PackedLayer:
        """`op` is primitive. With `strided`, it avoids the families that need contiguous tensors."""

    def check(self, op: Op, packed: PackedLayer, attributes: Attributes) -> None:
        """Raises Unusable if the kernels of a layer that was packed elsewhere are wrong here."""

    def load(self, op: Op, packed: PackedLayer) -> LoadedLayer:
        return LoadedLayer(op, packed, sum(array.nbytes for array in packed.arrays.values()))

    def shared_rows(self, op: Op, gemm: LayerT) -> LayerT | None:
        """A layer for a gather from the one matrix of `gemm`, which reads that as it is packed. None if it cannot.

        Its indices are i32, and from 0 to the last row. Its tensors are dense.
        """
        return None

    def unload(self, layer: LayerT) -> PackedLayer:
        return layer.packed

    def tuning_key(self, layer: LayerT, op: Op) -> str:
        """A text that changes with the device, thread count, compiler, library, or any kernel's source."""
        return f"{self.target} {op!r}"

    def tolerance(self, layer: LayerT, op: Op) -> float:
        """How far a float sum of sampled inputs may stray beyond float32's rounding, as a share of sum(abs(x * w))."""
        return 0.0

    def error_bound(self, op: Op, k: int) -> float:
        """The same for any inputs, with k products in a sum."""
        return 0.0

    @abstractmethod
    def candidates(self, layer: LayerT, problem: Problem) -> Sequence[Choice]:
        """Every legal choice, the default first. Compiles nothing."""

    @abstractmethod
    def launcher(self, layer: LayerT, problem: Problem, choice: Choice) -> Launcher:
        """Compiles or loads what the choice needs. Raises Unusable to give way to the next candidate."""

    @abstractmethod
    def executable(self, plan: ExecutionPlan, layers: Sequence[LayerT], pinned: Mapping[int, Choice]) -> Executable:
        """`pinned` has the only choice for some of the layers, by their number."""

    def model_executable(self, plan: ExecutionPlan, layers: Sequence[LayerT]) -> Executable:
        """For a plan of many calls, which may compute its own indices, and will be run at many sizes."""
        return self.executable(plan, layers, {})


class Unusable(Exception):
    """A candidate that turned out not to work here."""


def open_backend(target: str | None, gpu: int | None = None, op_name: str = "") -> Backend:
    """With no `target`, for where the tensors are. Where there is no compiler, the op's builds decide the machine."""
    target = target if target is not None else HOST_TARGET if gpu is None else GPU_TARGET
    check_target(target)
    name, _, machine = target.partition(":")
    return importlib.import_module(f"kgen.runtime.{name}.backend").open_backend(machine, gpu, op_name)
