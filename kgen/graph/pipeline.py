"""The passes, in the order in which a model goes through them."""

from collections.abc import Callable
from dataclasses import replace

from kgen.graph.ir import Graph
from kgen.graph.passes.attention import fuse_attention
from kgen.graph.passes.elide import elide
from kgen.graph.passes.exact_sums import exact_sums
from kgen.graph.passes.fold import fold_constants
from kgen.graph.passes.grow import grow_regions
from kgen.graph.passes.layout import choose_layouts
from kgen.graph.passes.qdq import to_qdq
from kgen.graph.passes.recognize import recognize
from kgen.graph.passes.scale_sums import scale_sums
from kgen.graph.passes.share import share_duplicates
from kgen.graph.passes.simplify import simplify
from kgen.graph.passes.stored import read_stored_weights
from kgen.graph.passes.tables import gather_stored_rows, settle_decodes
from kgen.ir import dims

PASSES: tuple[Callable[[Graph], Graph], ...] = (
    to_qdq,
    gather_stored_rows,
    read_stored_weights,
    share_duplicates,  # while a large constant is still a small formula
    fold_constants,
    simplify,
    share_duplicates,
    recognize,
    fuse_attention,
    choose_layouts,
    scale_sums,
    share_duplicates,
    # With the transposes gone, pads meet their convolutions and clamps their quantize.
    simplify,
    elide,
    grow_regions,
    exact_sums,
    elide,
    share_duplicates,
    settle_decodes,
)


def optimize(graph: Graph) -> Graph:
    with dims.assuming() as assumptions:
        for step in PASSES:
            graph = step(graph)
    return replace(graph, assumptions=graph.assumptions | assumptions)
