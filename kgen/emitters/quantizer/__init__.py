"""The inner loops of the quantizer. Levels are run-time arguments, so one binary serves every format."""

from kgen.emitters.c.isa import ISAS
from kgen.emitters.source import Source, templates

COUPLED = 4  # columns whose targets error feedback sums side by side
LONGEST_RUN = 256  # of columns that it rounds together


def lanes_of(isa: str) -> int:
    """How many groups of weights are worked on side by side."""
    return ISAS[isa].lanes


def quantizer_source(isa: str) -> Source:
    text = (
        templates(__name__)
        .get_template("quantizer.c.j2")
        .render(lanes=lanes_of(isa), own=ISAS[isa].operations, coupled=COUPLED, longest_run=LONGEST_RUN)
    )
    return Source("quantizer", "c", isa, text)
