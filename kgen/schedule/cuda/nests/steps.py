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
            launches = list(streams.map_launches(problem))
        case "pool":
            launches = [streams.pool_launch(problem)]
        case "depthwise":
            launches = [streams.depthwise_launch(problem)]
        case team:
            launches = [streams.reduce_launch(problem, team)]
    return Steps(tuple(launches), 0, ())
