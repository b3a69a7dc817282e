"""The inner loops of the quantizer. Levels are run-time arguments, so one binary serves every format."""

from kgen.emitters.c.isa import ISAS
from kgen.emitters.source import Source, templates


def lanes_of(isa: str) -> int:
    """How many groups of weights are worked on side by side."""
    return ISAS[isa].lanes


def quantizer_source(isa: str) -> Source:
    text = templates(__name__).get_template("quantizer.c.j2").render(lanes=lanes_of(isa))
    return Source("quantizer", "c", isa, text)
