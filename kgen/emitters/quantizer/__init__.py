"""The inner loops of the quantizer. Levels are run-time arguments, so one binary serves every format."""

from kgen.emitters.source import Source, templates


def lanes_of(isa: str) -> int:
    """How many groups of weights are worked on side by side."""
    return 16 if isa.startswith("avx512") else 8 if isa == "avx2" else 4


def quantizer_source(isa: str) -> Source:
    text = templates(__name__).get_template("quantizer.c.j2").render(lanes=lanes_of(isa))
    return Source("quantizer", "c", isa, text)
