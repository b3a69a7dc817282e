"""Estimates the time of a choice."""

from kgen.schedule.choice import Choice
from kgen.schedule.cuda.launches import ceil_div
from kgen.schedule.cuda.problem import Problem


def microseconds(problem: Problem, choice: Choice) -> float:
    m, n, k = problem.shape
    if choice.kernel == "cublaslt":
        return 1e9 + choice["algorithm"]
    blocks = ceil_div(m, choice["tile_m"]) * ceil_div(n, choice["tile_n"]) * choice["split"]
    area = (choice["tile_m"] + 64) * (choice["tile_n"] + 64)
    return (
        ceil_div(blocks, problem.machine.multiprocessors)
        * area
        * (k / choice["split"] + 512)
        / 1e7
        / (2 if choice.kernel == "wgmma" else 1)
    )
