"""What a target declares, and the registry of targets. Nothing here touches a device or a file."""

import importlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from kgen.emitters.source import Source
from kgen.errors import TargetError
from kgen.formats.form import NormalForm
from kgen.ir.attributes import Attributes
from kgen.ir.axes import matrix_form
from kgen.ir.op import Op
from kgen.spec.format_columns import Columns, sort_columns

# Each has `TARGET` in kgen/emitters/NAME/target.py, and `open_backend` in kgen/runtime/NAME/backend.py.
REGISTRY = ("c", "cuda", "tpc", "reference")
HOST_TARGET, GPU_TARGET = "c", "cuda"  # where an op runs if the caller names no target

COLUMNS = ("@sources", "@places")  # the arrays of `Columns`, for weights whose columns were sorted

Facts = dict[str, Any]  # numbers, texts, bools, and tuples of those
Packing = tuple[dict[str, np.ndarray], Facts]


@dataclass(frozen=True)
class Constants:
    """What `prepare` was given, checked, as host arrays. Whoever keeps one of them copies it."""

    n: int | None  # None only for an elementwise op none of whose constants has that axis
    k: int
    arrays: Mapping[str, np.ndarray]  # by slot name: of the slot's type, in its layout, contiguous
    blocks: Mapping[str, np.ndarray]  # weights in a format, as Format.check_arrays gives them
    # Only a nest has these. Its `arrays` have the shapes that the caller gave, but for a product's weights, which are
    # [G, N, K] as `weight_matrices` makes them. Without those, `n` is None.
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # as the caller gave them
    attributes: Attributes = field(default_factory=Attributes)

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self.arrays)

    def in_whole_blocks(self, op: Op) -> tuple["Constants", dict[str, np.ndarray]]:
        """With act-order columns sorted by group and a short block filled up, and then the arrays of COLUMNS."""
        blocks, columns = sort_columns(op.format, dict(self.blocks)) if op.format else ({}, None)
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


class Family(Protocol):
    """Kernels that share a packing. Each target adds the methods by which its own backend packs and plans."""

    name: str
    is_dense: bool

    def supports(self, op: Op, constants: Collection[str], machine: str) -> bool:
        """`constants` are names. This is asked at `prepare`, since packing comes before any strides are known."""

    def sources(self, op: Op, machine: str, complete: bool) -> list[Source]:
        """What the op's usual calls need; with `complete`, all that any call can need."""


FamilyT = TypeVar("FamilyT", bound=Family)


@dataclass(frozen=True)
class Target(Generic[FamilyT]):
    name: str
    runs: tuple[str, ...]  # what a caller may give as `target=`
    families: Sequence[FamilyT]  # the first that supports an op takes it
    can_save: bool = False  # whether its packing is worth a file
    describe: Callable[[NormalForm], list[str]] | None = None  # how its kernels decode a format

    def family(self, op: Op, constants: Collection[str], machine: str) -> FamilyT:
        return next(family for family in self.families if family.supports(op, constants, machine))

    def family_of(self, packed: PackedLayer) -> FamilyT:
        return next(family for family in self.families if family.name == packed.family)

    def sources(self, op: Op, machine: str, complete: bool = False) -> list[Source]:
        """For a build. Raises TargetError, with the reason, if the machine has no kernels for the op."""
        op = matrix_form(op) or op if op.yaml_kind else op
        return list(dict.fromkeys(self.family(op, (), machine).sources(op, machine, complete)))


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
