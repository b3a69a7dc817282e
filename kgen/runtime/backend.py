"""What running an op asks of a target."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from kgen.emitters.target import GPU_TARGET, HOST_TARGET, Constants, PackedLayer, check_target
from kgen.ir.op import Op
from kgen.ir.problem import Choice
from kgen.runtime.memory import HostMemory, Launcher, Memory
from kgen.runtime.timer import Timer, host_timer


@dataclass(frozen=True, eq=False)
class LoadedLayer:
    """A packed layer where kernels can read it."""

    op: Op
    packed: PackedLayer
    bytes: int  # that its constants take there


LayerT = TypeVar("LayerT", bound=LoadedLayer)


class Backend(ABC, Generic[LayerT]):
    """One machine or device. It holds no layer. What is not abstract here suits a target that runs on the host.

    An `op` beside a layer is the layer's own, for one of the types of x.
    """

    target: str  # in full, such as "c:avx2" or "cuda:sm_90a"
    machine: str  # what its packed layers are for
    gpu: int | None = None

    @property
    def identity(self) -> str:
        """The device, in words."""
        return self.target

    @property
    def timer(self) -> Timer:
        return host_timer()

    def memory_like(self, like: Any) -> Memory:
        """For one call, whose results are of the kind of the tensor `like`."""
        return HostMemory(like)

    @abstractmethod
    def pack(self, op: Op, constants: Constants) -> PackedLayer: ...

    def load(self, op: Op, packed: PackedLayer) -> LoadedLayer:
        return LoadedLayer(op, packed, sum(array.nbytes for array in packed.arrays.values()))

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
    def candidates(self, layer: LayerT, op: Op, shape: Any) -> Sequence[Choice]:
        """Every legal choice, the default first. Compiles nothing."""

    @abstractmethod
    def launcher(self, layer: LayerT, op: Op, shape: Any, choice: Choice) -> Launcher:
        """Compiles or loads what the choice needs. Raises Unusable to give way to the next candidate."""


class Unusable(Exception):
    """A candidate that turned out not to work here."""


def open_backend(target: str | None, gpu: int | None = None, op_name: str = "") -> Backend:
    """With no `target`, for where the tensors are. Where there is no compiler, the op's builds decide the machine."""
    target = target if target is not None else HOST_TARGET if gpu is None else GPU_TARGET
    check_target(target)
    name, _, machine = target.partition(":")
    return importlib.import_module(f"kgen.runtime.{name}.backend").open_backend(machine, gpu, op_name)
