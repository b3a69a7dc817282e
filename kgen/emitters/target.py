"""What a target declares, and the registry of targets. Nothing here touches a device or a file."""

import contextlib
import importlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from kgen.emitters.source import Source
from kgen.errors import TargetError
from kgen.formats.form import NormalForm
from kgen.ir.attributes import Attributes
from kgen.ir.fused import Fuses, fuses_nothing
from kgen.ir.op import Op
from kgen.ir.split import split
from kgen.spec.format_columns import Columns, sort_columns

# Each has `TARGET` in kgen/emitters/NAME/target.py, and `open_backend` in kgen/runtime/NAME/backend.py.
REGISTRY = ("c", "cuda", "tpc", "reference")
HOST_TARGET, GPU_TARGET = "c", "cuda"  # where an op runs if the caller names no target

# Raised whenever a packed layer of one release would mean something else to another, or an op is split otherwise.
PACKING_VERSION = 2

COLUMNS = ("@sources", "@places")  # the arrays of `Columns`, for weights whose columns were sorted

Facts = dict[str, Any]  # numbers, texts, bools, and tuples of those, in any layer that can be saved
Packing = tuple[dict[str, np.ndarray], Facts]


@dataclass(frozen=True)
class Constants:
    """The constants of a primitive op, checked, as host arrays. Whoever keeps one of them copies it."""

    n: int | None  # the rows of the weights, in each batch or group; None without weights
    k: int
    arrays: Mapping[str, np.ndarray]  # by slot: contiguous, and of its type. A GEMM's w is [G, N, K]
    blocks: Mapping[str, np.ndarray]  # weights in a format, as `check_blocks` gives them
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of both, as the slots' layouts have them
    attributes: Attributes = field(default_factory=Attributes)
    # A fused contraction has no `n` and no `blocks`. Its arrays are as they were given, and these are its formats'.
    formatted: Mapping[str, Mapping[str, np.ndarray]] = field(default_factory=dict)

    def as_matrices(self, form: Op) -> "Constants":
        """For an op's `matrix_form`: w is [N, K], and a vector has a value for each of N, if the weights give N."""
        arrays = dict(self.arrays)
        for slot in (slot for slot in form.input_slots if slot.name in arrays):
            if slot.layout == ("N", "K"):
                arrays[slot.name] = arrays[slot.name][0]
            elif slot.layout:
                vector = arrays[slot.name].reshape(-1)
                arrays[slot.name] = vector if self.n in (None, len(vector)) else vector.repeat(self.n or 0)
        return replace(self, arrays=arrays)

    def in_whole_blocks(self, op: Op) -> tuple["Constants", dict[str, np.ndarray]]:
        """With act-order columns sorted by group and a short block filled up, and then the arrays of COLUMNS."""
        blocks, columns = sort_columns(op.format, dict(self.blocks)) if op.format and self.blocks else ({}, None)
        if columns is None:
            return self, {}
        return replace(self, k=len(columns.sources), blocks=blocks), dict(zip(COLUMNS, columns, strict=True))


@dataclass(frozen=True, eq=False)
class PackedLayer:
    """An op's constants as one family's kernels read them. It is all that is saved, pickled or copied of a layer."""

    machine: str  # "c:avx2"; or "cuda", since all architectures read one packing
    family: str
    arrays: Mapping[str, np.ndarray]  # on the host
    facts: Facts
    shapes: Mapping[str, tuple[int, ...]]  # of the constants, as they were given
    is_dense: bool  # whether the tensors of a call must be contiguous

    @property
    def columns(self) -> Columns | None:
        return Columns(*(self.arrays[name] for name in COLUMNS)) if COLUMNS[0] in self.arrays else None


class BuiltLayer(NamedTuple):
    """A model's layer, as far as that decides its kernels."""

    op: Op
    constants: frozenset[str]
    strided: bool
    owners: tuple[Op, ...] = ()  # of a gather: the GEMMs in whose packed weights it may read its rows


class Family(Protocol):
    """Kernels that share a packing. Each target adds the methods by which its own backend packs and plans."""

    name: str
    is_dense: bool

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        """`constants` are names. This is asked at `prepare`, since packing comes before any strides are known."""

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        """What a primitive op's usual calls need; with `complete`, all that any call can need."""


FamilyT = TypeVar("FamilyT", bound=Family)


@dataclass(frozen=True)
class Target(Generic[FamilyT]):
    name: str
    runs: tuple[str, ...]  # what a caller may give as `target=`
    families: Sequence[FamilyT]  # the first that supports an op takes it
    compiler: str = ""  # its module in kgen/toolchain/, if it has kernels
    build_rules: str = ""  # the module there that has its `BUILD_RULES`
    on_gpu: bool = False
    can_save: bool = False  # whether its packing is worth a file
    describe: Callable[[NormalForm], list[str]] | None = None  # how its kernels decode a format
    describe_op: Callable[[Op], list[str]] | None = None  # how it runs an op, where its bare name is none of `runs`
    fuses: Fuses = fuses_nothing  # any other fused contraction runs in stages
    shared_rows_sources: Callable[[Op, Op, str], list[Source]] = lambda op, gemm, machine: []

    def layer_sources(self, layer: BuiltLayer, machine: str) -> list[Source]:
        """All that any call of a model's layer can need."""
        own = self.family(layer.op, layer.constants, machine, layer.strided).sources(layer.op, machine, True)
        return own + [source for gemm in layer.owners for source in self.shared_rows_sources(layer.op, gemm, machine)]

    def family(self, op: Op, constants: Collection[str], machine: str, strided: bool = False) -> FamilyT:
        """With `strided`, one for dense matrices only if there is no other."""
        for family in sorted(self.families, key=lambda family: strided and family.is_dense):
            if family.supports(op, constants, machine):
                return family
        raise TargetError(f"{op.name} has a {op.kind} for which {self.name} has no kernel")

    def family_of(self, packed: PackedLayer) -> FamilyT:
        return next(family for family in self.families if family.name == packed.family)

    def sources(self, op: Op, machine: str, complete: bool = False) -> list[Source]:
        """For a build. Raises TargetError, with the reason, if the machine has no kernels for the op."""

        def needed(constants: frozenset[str]) -> list[Source]:
            found = []
            for stage in split(op, constants, self.fuses):
                own = [name for name, outer in stage.slots.items() if outer in constants]
                found += self.family(stage.op, own, machine).sources(stage.op, machine, complete)
            return found

        sources = needed(usual_constants(op))
        for constants in _other_constants(op, complete):
            with contextlib.suppress(TargetError):  # then `prepare` refuses these constants too
                sources += needed(constants)
        return list(dict.fromkeys(sources))


def usual_constants(op: Op) -> frozenset[str]:
    """What a layer is all but sure to give to `prepare`: the weights with their grid, and what is in a format."""
    weights = [slot for w in op.weights if not op.waits_for_x(w) for slot in (w.slot, *w.grid_slots)]
    return frozenset([*(slot.name for slot in weights), *(tensor.name for tensor in op.formatted)])


def _other_constants(op: Op, complete: bool) -> list[frozenset[str]]:
    """Those that lead to other kernels: none at all, or a contraction's x."""
    if op.formatted:
        return []
    takes_x = op.kind == "contraction" and not op.waits_for_x(op.x)
    is_named = op.w.name == "w" or op.x.name == "x"  # if no name says which operand is the weights, either is usual
    of_x = frozenset(slot.name for slot in (op.x.slot, *op.x.grid_slots))
    return [frozenset[str]()] * complete + [of_x] * (takes_x and (complete or not is_named))


def packed_layer(machine: str, family: Family, constants: Constants, packing: Packing) -> PackedLayer:
    return PackedLayer(machine, family.name, *packing, constants.shapes, family.is_dense)


@cache
def _target(name: str) -> Target:
    return importlib.import_module(f"kgen.emitters.{name}.target").TARGET


def targets() -> list[Target]:
    return list(map(_target, REGISTRY))


def target_named(name: str) -> Target:
    """By its name alone, or with a machine's, as in "c:avx2"."""
    return _target(name.partition(":")[0])


def check_target(name: Any) -> None:
    """Raises unless an op can be prepared for it."""
    if not (isinstance(name, str) and name.partition(":")[0] in REGISTRY and name in target_named(name).runs):
        known = (each for target in targets() for each in target.runs)
        raise TargetError(f"there is no target {name!r}. The targets are {', '.join(known)}")
