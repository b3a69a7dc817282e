"""Turns a choice for a nest into launches."""

from kgen.schedule.choice import Choice
from kgen.schedule.cuda.launches import Steps
from kgen.schedule.cuda.nests import streams
from kgen.schedule.cuda.nests.problem import NestProblem
from kgen.schedule.cuda.nests.products import ProductWriter


def nest_steps(problem: NestProblem, choice: Choice) -> Steps:
    """Buffers are named after slots, and a constant's holds it as it is packed."""
    match choice.kernel:
        case "tensor" | "scalar":
            return ProductWriter(problem, choice).steps()
        case "map":
            return Steps(tuple(streams.map_launches(problem)), 0, ())
        case "pool":
            return streams.pool_steps(problem)
        case "depthwise":
            return streams.depthwise_steps(problem, choice["pixels"])
    return streams.reduce_steps(problem, choice.kernel)
