"""What `kgen explain` and `kgen bench` print for a language model."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from kgen.cli.drawing import check_drawing, draw
from kgen.cli.models import print_layers
from kgen.cli.terminal import counted, duration, plain, print_table, size
from kgen.llm.builder import PAGE
from kgen.tuning.language_runs import LanguageRun
from kgen.tuning.layers import call_seconds


def _heading(run: LanguageRun) -> str:
    model, sizes = run.language_model, run.sizes
    work = f"{counted(sizes['tokens'], 'token')} after {sizes['past']} in {counted(sizes['sequences'], 'sequence')}"
    return f"{plain(str(run.path))}, a {model.architecture} on {run.target}: {work}"


def explain_language_model(runs: Iterable[LanguageRun], drawing: Path | None, list_steps: bool) -> None:
    if drawing:
        check_drawing(drawing)
    for number, run in enumerate(runs):
        print("\n" * bool(number) + _heading(run) + "\n")
        entries, seconds = print_layers(run, list_steps)
        weights, pool = sum(layer.bytes for layer in run.plan.graph.layers), run.language_model.runner.pool
        print(f"\n{counted(len(seconds), 'layer')} in {duration(sum(seconds.values()))}")
        print(
            f"The weights take {size(weights)}, the arena {size(run.plan.sized.arena_bytes)}, "
            f"and the KV cache {size(pool.page_bytes // PAGE)} a token"
        )
        if drawing and not number:
            draw(entries, seconds, _heading(run), drawing)
            print(f"The drawing is in {plain(str(drawing))}")


def bench_language_model(runs: Iterable[LanguageRun]) -> None:
    """Layers that do the same in each of the model's blocks share a row."""
    for run in runs:
        totals: dict[tuple[str, ...], list[float]] = defaultdict(lambda: [0.0] * 4)
        for call, step, choice, time in zip(
            run.plan.sized.calls, run.steps, run.plan.run.choices, call_seconds(run), strict=True
        ):
            problem, op = call.problem, step.op
            read = run.plan.graph.layers[call.layer].bytes * op.is_gemm
            if op.is_gemm and op.index:  # no more experts are read than rows choose
                read *= min(problem.m / problem.extent, 1)
            figures = 1, time, read, 2 * problem.m * problem.n * problem.k * op.is_gemm
            total = totals[step.layer.name.rpartition(".")[2], step.layer.precision, choice.kernel]
            total[:] = map(sum, zip(total, figures, strict=True))
        whole = sum(time for _, time, _, _ in totals.values()) or 1
        rows = [
            (*key, int(calls), duration(time), f"{time / whole:.1%}", _rate(work, time), _rate(read, time))
            for key, (calls, time, read, work) in totals.items()
        ]
        headings = ("layer", "precision", "kernel", "calls", "time", "share", "GOP/s", "GB/s")
        print(f"{_heading(run)}\n")
        print_table(headings, rows, headings[3:])
        seconds, tokens = run.seconds(), run.sizes["tokens"] * run.sizes["sequences"]
        print(f"\nA feed takes {duration(seconds)}: {tokens / seconds:,.1f} tokens a second. ", end="")
        print(f"The model loaded in {duration(run.load_seconds)}\n")


def _rate(amount: float, seconds: float) -> str:
    return f"{amount / seconds / 1e9:,.1f}" if amount and seconds else ""
