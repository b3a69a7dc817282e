"""Turns a choice for a nest into launches."""

from kgen.ir.problem import Choice
from kgen.schedule.cuda.launches import LaunchSequence
from kgen.schedule.cuda.nests import streams
from kgen.schedule.cuda.nests.depthwise import depthwise_steps
from kgen.schedule.cuda.nests.problem import StridedCall
from kgen.schedule.cuda.nests.products import ProductWriter


def nest_steps(call: StridedCall, choice: Choice) -> LaunchSequence:
    """Buffers are named after slots, and a constant's holds it as it is packed."""
    match choice.kernel:
        case "wgmma" | "tensor" | "scalar":
            return ProductWriter(call, choice).steps()
        case "map":
            return LaunchSequence(tuple(streams.map_launches(call)), 0, ())
        case "pool":
            return streams.pool_steps(call)
        case "depthwise":
            return depthwise_steps(call, choice)
    return streams.reduce_steps(call, choice)
