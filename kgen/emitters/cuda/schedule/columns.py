"""Adds a gather to the launches for weights whose columns were sorted when they were packed."""

from dataclasses import dataclass, replace
from typing import Any

from kgen.emitters.cuda.schedule.launches import (
    WORKSPACE,
    WORKSPACE_ALIGNMENT,
    Argument,
    BufferArgument,
    Gemm,
    LaunchSequence,
    TensorMap,
    ceil_div,
    launch_of,
    round_up,
)
from kgen.emitters.cuda.schedule.problem import DenseCall

COLUMNS = "@columns"  # int32: for each column that the gather writes, the one that it reads, or -1 for a zero


@dataclass(frozen=True)
class GatherTiles:
    size: int  # of an element, in bytes
    threads = 256
    rows = 4  # that a thread gathers its column of


def with_gather(steps: LaunchSequence, problem: DenseCall, k: int) -> LaunchSequence:
    """`steps` are for `problem`, whose K is that of the sorted columns. The caller's x, or dequantized y, has `k`."""
    op, (m, n, depth) = problem.op, problem.shape
    is_output = op.is_decode
    tensor, rows = (op.output, n) if is_output else (op.x, m)
    given, staged = (
        BufferArgument(tensor.name),
        BufferArgument(WORKSPACE, round_up(steps.workspace_bytes, WORKSPACE_ALIGNMENT)),
    )

    def moved(argument: Any) -> Any:
        if isinstance(argument, TensorMap):
            return replace(argument, buffer=moved(argument.buffer))
        is_given = isinstance(argument, BufferArgument) and argument.name == tensor.name
        return replace(staged, offset=staged.offset + argument.offset) if is_given else argument

    others = [
        replace(step, x=moved(step.x))
        if isinstance(step, Gemm)
        else replace(step, arguments={name: moved(argument) for name, argument in step.arguments.items()})
        for step in steps.steps
    ]
    (source, source_k), (out, out_k) = ((staged, depth), (given, k)) if is_output else ((given, k), (staged, depth))
    arguments: dict[str, Argument] = {"source": source, "out": out, "columns": BufferArgument(COLUMNS)}
    arguments |= {"rows": rows, "source_k": source_k, "k": out_k}
    tiles = GatherTiles(tensor.dtype.size)
    blocks = ceil_div(ceil_div(rows, tiles.rows) * out_k, tiles.threads)
    gather = launch_of("gather_columns", problem.machine.arch, tiles, arguments, blocks=blocks, threads=tiles.threads)
    return replace(
        steps,
        steps=(*others, gather) if is_output else (gather, *others),
        workspace_bytes=staged.offset + round_up(rows * depth * tiles.size, WORKSPACE_ALIGNMENT),
        aligned_slots=tuple(name for name in steps.aligned_slots if name != tensor.name),
    )
