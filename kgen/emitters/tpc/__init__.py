"""TPC-C kernels for Gaudi2, with the glue and the host code that run them."""

from kgen.emitters.source import Source
from kgen.emitters.tpc.kernels import kernel_source
from kgen.emitters.tpc.schedule.routes import kernels, routes, variants
from kgen.ir.op import Op

CHIP = "gaudi2"


def default_sources(op: Op, machine: str = CHIP) -> list[Source]:
    """Every kernel of the op. Raises TargetError, with the reason, if the chip has none for it."""
    found = kernels(route for variant in variants(op) for route in routes(variant))
    return [Source(kernel.guid, "tpc", machine, kernel_source(kernel)) for kernel in found]
