"""The C kernels that a program needs at any sizes, so that a new batch or sequence length waits for no compiler.

Sizes are arguments of the kernels. They decide only which of a few kernels runs: one for each small count of rows, one
that reads its operand in place, one for a long reduction. So the steps are planned for small and for large sizes.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kgen.emitters.source import Source
from kgen.errors import TensorError
from kgen.graph.execution import call_shapes
from kgen.graph.lowering.placement import PlacedLayer
from kgen.graph.program import LoweredGraph
from kgen.ir.dims import Symbolic
from kgen.ir.problem import Problem
from kgen.runtime.backend import LoadedLayer
from kgen.runtime.c.backend import CBackend

_SIZES = (1, 2, 7, 32, 224)


def foreseen_sources(
    program: LoweredGraph, backend: CBackend, layers: Mapping[PlacedLayer, LoadedLayer]
) -> list[Source]:
    trials = [sizes for sizes in _trials(program) if program.fits(sizes)]
    shapes = {first: _shapes(first, trials) for first in dict.fromkeys(program.alike.values())}
    sources: list[Source] = []
    seen = set()
    for step, first in program.alike.items():
        # Steps that are alike differ in their kernels only by what `prepare` could fold.
        if (kind := (first, layers[step].packed.facts.get("folding"))) not in seen:
            seen.add(kind)
            sources += _sources(backend, layers[step], shapes[first])
    return list(dict.fromkeys(sources))


def _trials(program: LoweredGraph) -> Iterator[dict[str, int]]:
    """The first symbol is most often the batch."""
    shapes = (node.shape for node in program.graph.inputs.values())
    symbols = list(dict.fromkeys(str(size) for shape in shapes for size in shape if isinstance(size, Symbolic)))
    pairs = [*((size, size) for size in _SIZES), *((1, size) for size in _SIZES), (_SIZES[-1], 1)]
    for sizes in dict.fromkeys((batch, *(other,) * len(symbols))[: len(symbols)] for batch, other in pairs):
        yield dict(zip(symbols, sizes, strict=True))


def _shapes(step: PlacedLayer, trials: list[dict[str, int]]) -> list[Problem]:
    shapes: list[Problem] = []
    for sizes in trials:
        try:
            shapes += call_shapes(step, sizes)
        except TensorError:  # no run can have such sizes either
            continue
    return list(dict.fromkeys(shapes))


def _sources(backend: CBackend, layer: LoadedLayer, shapes: list[Problem]) -> Iterator[Source]:
    if len(shapes) > 1 and layer.packed.is_dense and (first := shapes[0]).matrix:
        ladder = (replace(first, matrix=first.matrix._replace(m=rows)) for rows in itertools.count(1))
        few = itertools.takewhile(lambda shape: backend.candidates(layer, shape)[0].kernel == "gemv", ladder)
        # Any count of rows is a multiple of what the model's fixed axes give.
        unit = math.gcd(*(shape.m for shape in shapes))
        shapes = [*(each for each in few if each.matrix and each.matrix.m % unit == 0), max(shapes, key=lambda s: s.m)]
    for shape in shapes:
        yield from backend.job_call(layer, shape, backend.candidates(layer, shape)[0]).sources.values()
