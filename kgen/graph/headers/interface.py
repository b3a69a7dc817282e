"""What a header's caller sees, and how users' names are rendered in it."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import kgen
from kgen.emitters.source import templates
from kgen.errors import KgenError
from kgen.graph.ir import Node
from kgen.graph.lowering.layer import FusedLayer
from kgen.graph.lowering.placement import PlacedLayer
from kgen.graph.ports import ModelSource
from kgen.graph.program import LoweredGraph
from kgen.ir.dims import Dim, renamed, shape_of, size_of
from kgen.ir.plan import BufferSlice, ExecutionPlan, SizedPlan

_LONGEST_NAME = 60
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")
# Keywords of C and C++, what compilers and standard headers define as macros, and the run function's own names.
_RESERVED = frozenset(
    """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield
    compl complex concept const const_cast consteval constexpr constinit continue decltype default delete do double
    dynamic_cast else enum errno explicit export extern false far float for friend goto i386 if imaginary inline int
    interface linux long math_errhandling mips mutable namespace near new noexcept noreturn not not_eq nullptr operator
    or or_eq pixel private protected public register reinterpret_cast requires restrict return short signed sizeof small
    sparc static static_assert static_cast stderr stdin stdout stream struct sun switch template tensors this
    thread_local throw true try typedef typeid typename typeof typeof_unqual union unix unsigned using vector virtual
    void volatile weights weights_bytes while workspace workspace_bytes xor xor_eq""".split()  # noqa: SIM905
)


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise KgenError(f"a header's name starts C identifiers, so {name[:80]!r} will not do. Try {usable_name(name)}")


def usable_name(text: str, otherwise: str = "net") -> str:
    name = "_".join(re.findall("[A-Za-z0-9]+", text))[: _LONGEST_NAME - 10].strip("_")
    return name if name[:1].isalpha() else f"{otherwise}_{name}".strip("_")


def quoted(text: str) -> str:
    """For a comment: ASCII on one line, with nothing that could end the comment, open another or form a trigraph."""
    shown = json.dumps(text if len(text) <= 2 * _LONGEST_NAME else f"{text[:_LONGEST_NAME]}...{text[-_LONGEST_NAME:]}")
    return re.sub(r"[*?\x7f]", lambda found: f"\\u{ord(found[0]):04x}", shown)


def advanced(place: BufferSlice) -> str:
    """What is added to a slice's address for the loop's `step`."""
    terms = zip(("step", "step % 2"), place.advance, strict=True)
    return "".join(f" {'+-'[size < 0]} {factor} * {abs(size)}" for factor, size in terms if size)


def described(layer: FusedLayer) -> str:
    return f"{quoted(layer.name)}: {'matmul' if layer.is_dense else layer.op.kind}, {layer.precision}"


class Parameter(NamedTuple):
    space: str  # "input" or "output"
    key: str
    name: str
    dtype: np.dtype
    shape: list[Dim]  # with the parameters' names for open sizes
    size: int  # the most elements
    meaning: np.dtype  # the model's own type, which is held as `dtype`
    table: int | None  # the length of the shortest table that it indexes

    @property
    def c_type(self) -> str:
        if self.dtype == np.float32:
            return "float"
        return f"{'' if self.dtype.kind == 'i' else 'u'}int{8 * self.dtype.itemsize}_t"

    @property
    def declaration(self) -> str:
        return f"{'const ' * (self.space == 'input')}{self.c_type} *{self.name}"

    @property
    def summary(self) -> str:
        held = f", held as {self.dtype.name}" if self.meaning != self.dtype else ""
        held += ", as bits" if self.dtype.kind not in "iub" and self.dtype != np.float32 else ""
        return f"{self.space} {quoted(self.key)}, {self.meaning.name}{self.shape}{held}"


class OpenSizes(NamedTuple):
    """The dimensions that a header's caller gives with each run."""

    ranges: Mapping[str, range]
    plan: ExecutionPlan
    fed: Mapping[str, Node]  # what the inputs that are not the model's stand for


@dataclass(frozen=True)
class HeaderInterface:
    name: str
    parameters: tuple[Parameter, ...]  # inputs, then outputs
    weights_apart: bool
    steps: tuple[PlacedLayer, ...]  # by the number of a call's layer
    plan: SizedPlan  # if sizes are open, at their greatest
    opened: OpenSizes | None = None
    dimensions: tuple[tuple[str, range], ...] = ()  # the open ones, as parameters, in the order of the plan's symbols

    @staticmethod
    def of(
        name: str,
        source: ModelSource,
        program: LoweredGraph,
        plan: SizedPlan,
        weights_apart: bool,
        opened: OpenSizes | None = None,
    ) -> HeaderInterface:
        parameters: list[Parameter] = []
        taken = {*_RESERVED, *["sizes"] * bool(opened)}

        def unique(space: str, key: str) -> str:
            word = usable_name(key, space).lower()
            if word.endswith("_t") or word.startswith((f"{name.lower()}_", "st_", "sa_", "si_")):
                word = f"{space}_{word}_data"
            while word in taken:
                word = f"{word}_{len(parameters)}"
            taken.add(word)
            return word

        words = {symbol: unique("size", symbol) for symbol in plan.sizes}

        def add(space: str, key: str, node: Node, meaning: np.dtype) -> None:
            tables = () if opened else program.tables  # the plan then checks each gather
            lengths = [size_of(length, {}) for index, length in tables if (space, key) == ("input", index)]
            shape, shown = shape_of(node.shape, plan.sizes), [renamed(size, words) for size in node.shape]
            word, table = unique(space, key), min(lengths, default=None)
            parameters.append(Parameter(space, key, word, node.dtype, shown, math.prod(shape), meaning, table))

        for key, port in source.inputs.items():
            add("input", key, program.graph.inputs[key], port.dtype)
        for key, (dtype, _) in plan.outputs.items():
            add("output", key, program.graph.outputs[key], program.graph.outer_dtypes.get(key, dtype))
        dimensions = tuple((word, opened.ranges[symbol]) for symbol, word in words.items()) if opened else ()
        return HeaderInterface(name, tuple(parameters), weights_apart, program.steps, plan, opened, dimensions)

    def number(self, space: str, key: str | int) -> int:
        return next(number for number, found in enumerate(self.parameters) if found[:2] == (space, key))

    def render(self, template: str, **context: Any) -> bytes:
        names = {"name": self.name, "NAME": self.name.upper(), "version": kgen.__version__}
        own = {
            "parameters": self.parameters,
            "weights_apart": self.weights_apart,
            "runs": list(self.plan.runs()),
            "dimensions": self.dimensions,
        }
        return templates("kgen.graph.headers").get_template(template).render(names | own | context).encode()
