"""`kgen compare`."""

from pathlib import Path
from typing import Annotated

import typer

from kgen.cli.options import Target
from kgen.cli.plot import check_plot, draw_trials
from kgen.cli.terminal import counted, duration, print_table, progress
from kgen.errors import TensorError
from kgen.formats.normal import normal_form
from kgen.ir.problem import MatrixShape
from kgen.runtime.quantizer.rows import row_ends
from kgen.runtime.tensor_files import read_matrix
from kgen.spec.format import read_format
from kgen.tuning.formats import Trial, quick_formats, sampled_rows, try_format

_FIGURES = ("bits per weight", "bytes", "RMS error", "worst error", "time")


def compare(
    file: Annotated[Path, typer.Argument(help="A .npy, .safetensors or .gguf file.")],
    formats: Annotated[
        list[str] | None, typer.Argument(help="Names or paths. Default: all but those with codebooks of vectors.")
    ] = None,
    tensor: Annotated[str | None, typer.Option(help="Which of the file's tensors. Default: the largest.")] = None,
    transpose: Annotated[bool, typer.Option("--transpose", help="The tensor is [K, N], not [N, K].")] = False,
    rows: Annotated[int, typer.Option(min=0, help="M, the rows of activations to time. 0 times nothing.")] = 1,
    target: Target = "c",
    plot: Annotated[Path | None, typer.Option(help="Draws the results in this .png, .svg or .pdf file.")] = None,
) -> None:
    """Quantizes a tensor in several formats, and compares their size, error and speed."""
    if plot:
        check_plot(plot)
    candidates = list(dict.fromkeys(map(read_format, formats))) if formats else quick_formats()
    for fmt in candidates:
        normal_form(fmt)
    matrix = read_matrix(file, tensor)
    row_ends(matrix.values)
    values = matrix.values.T if transpose else matrix.values
    shape, sample = MatrixShape(rows, *values.shape), values[sampled_rows(values.shape)]

    trials, left_out = [], []
    if misfits := [fmt for fmt in candidates if shape.k % fmt.weights]:
        listed = ", ".join(f"{fmt.name} ({fmt.weights})" for fmt in misfits)
        left_out.append(f"Left out {listed}: a row of {shape.k} is not whole blocks")
        candidates = [fmt for fmt in candidates if fmt not in misfits]
    with progress(logged=False) as show:
        for done, fmt in enumerate(candidates):
            show(f"Trying {fmt.name}", done, len(candidates))
            try:
                trials.append(try_format(fmt, sample, shape, target if rows else None))
            except TensorError as reason:
                left_out.append(f"Left out {fmt.name}: {reason}")
    if not trials:
        raise TensorError("\n".join([f"no format can hold {matrix.name}", *left_out]))
    trials.sort(key=lambda trial: (trial.bits_per_weight, trial.error))

    title = f"{matrix.name if matrix.name.isprintable() else ascii(matrix.name)}, N={shape.n}, K={shape.k}"
    print(f"{title}\n")
    columns = len(_FIGURES) + bool(rows)
    print_table(("format", *_FIGURES)[:columns], [_row(trial)[:columns] for trial in trials], _FIGURES)
    measured = "" if len(sample) == shape.n else f", on {len(sample):,} of the rows"
    print(f"\nErrors are shares of the weights' RMS{measured}.")
    if matrix.decoded_from:
        print(f"The tensor is {matrix.decoded_from} already, so errors are against its decoded values.")
    if rows:
        others = "".join(f" ({trial.op} for {trial.name})" for trial in trials if trial.op == f"linear_{trial.name}")
        print(f"Time is that of linear_F_a8{others} with {counted(rows, 'row')}, on {target}.")
    for line in left_out:
        print(line)
    if plot:
        draw_trials(trials, title, rows, plot)
    print(f"The plot is in {plot}" if plot else "For a plot, add --plot FILE.png")


def _row(trial: Trial) -> tuple[str, ...]:
    size = f"{trial.bits_per_weight:.3f}", f"{trial.stored_bytes:,}"
    return trial.name, *size, f"{trial.error:.2%}", f"{trial.worst_error:.1%}", duration(trial.seconds or 0)
