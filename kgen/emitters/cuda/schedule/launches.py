"""What a plan is made of: kernel launches and library calls, with arguments that name their buffers."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from kgen.emitters.cuda.schedule.fused import FusedEpilogue
from kgen.emitters.offsets import Folding
from kgen.ir.op import Op
from kgen.spec.dtypes import DType

# Buffers that are not slots. No tensor's name can start like these.
WORKSPACE = "@workspace"
PACKED = "@packed"
OFFSET = "@offset"
FLIPPED_OFFSET = "@flipped_offset"  # for u8 activations that were shifted down to i8
COLUMN_SUMS = "@column_sums"
W_ZERO_POINT = "@w_zero_point"
W_SCALES = "@w_scales"  # of plain weights that are scaled in blocks
INDEX_FLAG = "@index_flag"  # holds the address at which a gather reports an index that is out of range

WORKSPACE_ALIGNMENT = 256
LIBRARY_WORKSPACE = 32 << 20  # the most that cuBLASLt may ask for


@dataclass(frozen=True)
class BufferArgument:
    name: str | None  # None is a null pointer
    offset: int = 0


NOTHING = BufferArgument(None)


@dataclass(frozen=True)
class Scalar:
    """The value of a slot with no axes, if the caller passed it from the host. A strided kernel takes its bits."""

    name: str


@dataclass(frozen=True)
class TensorMap:
    """Rows of bytes that TMA reads in swizzled boxes, with zeros beyond the edges."""

    buffer: BufferArgument
    rows: int
    row_bytes: int
    box_rows: int


Argument = TensorMap | BufferArgument | Scalar | int
FieldKind = Literal["map", "pointer", "long", "float", "int"]
FIELD_KINDS: dict[type, FieldKind] = {TensorMap: "map", BufferArgument: "pointer", Scalar: "float", int: "int"}


@dataclass(frozen=True)
class CudaKernel:
    """All that a kernel's source depends on."""

    skeleton: str
    arch: str
    tiles: Hashable
    fields: tuple[tuple[str, FieldKind], ...]  # of its one argument, widest first so that none needs padding
    op: Op | None = None  # whose epilogue it runs
    folding: Folding = Folding()  # noqa: RUF009 (frozen)
    fused: FusedEpilogue | None = None  # the epilogues that it runs instead, of which `op`'s is the first


@dataclass(frozen=True)
class Launch:
    kernel: CudaKernel
    arguments: Mapping[str, Argument]
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    persistent: bool = False  # no more blocks are launched than can run at once


def launch_of(
    skeleton: str, arch: str, tiles: Hashable, arguments: Mapping[str, Argument], *epilogue: Any, **grid: Any
) -> Launch:
    """The kernel's fields follow from the arguments. `epilogue` is the rest of its record."""
    order = list(FIELD_KINDS)
    arguments = dict(sorted(arguments.items(), key=lambda item: order.index(type(item[1]))))
    fields = tuple((name, FIELD_KINDS[type(value)]) for name, value in arguments.items())
    return Launch(CudaKernel(skeleton, arch, tiles, fields, *epilogue), arguments, **grid)


@dataclass(frozen=True)
class GemmProblem:
    """Row-major out[m, n] = x[m, k] * w[n, k]^T, with no gaps between rows."""

    m: int
    n: int
    k: int
    x_type: DType
    w_type: DType
    out_type: DType
    vector_scales: bool = False


@dataclass(frozen=True)
class Gemm:
    """A call of cuBLASLt. Its own workspace follows the plan's."""

    problem: GemmProblem
    algorithm: int  # by rank in the library's heuristic
    x: BufferArgument
    w: BufferArgument
    out: BufferArgument
    x_scale: str | None = None
    w_scale: str | None = None


@dataclass(frozen=True)
class LaunchSequence:
    steps: tuple[Launch | Gemm, ...]
    workspace_bytes: int  # from an aligned start
    aligned_slots: tuple[str, ...]  # those that must start on 16 bytes

    @property
    def kernels(self) -> tuple[CudaKernel, ...]:
        return tuple(step.kernel for step in self.steps if isinstance(step, Launch))


class LaunchWriter:
    """Collects a sequence, and lays out its workspace."""

    def __init__(self) -> None:
        self.steps: list[Launch | Gemm] = []
        self.workspace_bytes = 0
        self.aligned_slots: list[str] = []

    def reserve(self, size: int) -> BufferArgument:
        start = self.workspace_bytes
        self.workspace_bytes += round_up(size, WORKSPACE_ALIGNMENT)
        return BufferArgument(WORKSPACE, start)

    def sequence(self) -> LaunchSequence:
        return LaunchSequence(tuple(self.steps), self.workspace_bytes, tuple(self.aligned_slots))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b
