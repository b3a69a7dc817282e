"""Turns a choice for a strided op into launches."""

from kgen.emitters.cuda.schedule.launches import LaunchSequence
from kgen.emitters.cuda.schedule.strided import streams
from kgen.emitters.cuda.schedule.strided.depthwise import depthwise_steps
from kgen.emitters.cuda.schedule.strided.igemm import IgemmWriter
from kgen.emitters.cuda.schedule.strided.problem import StridedCall
from kgen.emitters.cuda.schedule.strided.whole_rows import whole_row_steps
from kgen.ir.problem import Choice


def strided_steps(call: StridedCall, choice: Choice) -> LaunchSequence:
    """Buffers are named after slots, and a constant's holds it as it is packed."""
    match choice.kernel:
        case "wgmma" | "tensor" | "scalar":
            return IgemmWriter(call, choice).write()
        case "map":
            return LaunchSequence(tuple(streams.map_launches(call)), 0, ())
        case "whole_rows":
            return whole_row_steps(call, choice)
        case "pool":
            return streams.pool_steps(call)
        case "depthwise":
            return depthwise_steps(call, choice)
    return streams.reduce_steps(call, choice)
