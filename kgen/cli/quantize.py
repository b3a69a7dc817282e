"""`kgen quantize`."""

import math
import signal
import sys
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from kgen.cli.terminal import plain, print_table, progress, size
from kgen.llm.quantization import whole
from kgen.llm.text.windows import WINDOW

_FIGURES = ("matrices", "bits per weight", "bytes")


def quantize(
    model: Annotated[
        str, typer.Argument(help="A .gguf file, a checkpoint's folder, or a name on the Hugging Face hub.")
    ],
    out: Annotated[Path, typer.Option("--out", "-o", help="A .gguf file, or a folder for a checkpoint.")],
    format: Annotated[
        list[str] | None,
        typer.Option(help="A format for all matrices, or PATTERN=FORMAT for some; may be repeated. A later one wins."),
    ] = None,
    calibrate: Annotated[Path | None, typer.Option(help="A text file to run the model on.")] = None,
    imatrix: Annotated[
        Path | None, typer.Option(help="An importance matrix of llama.cpp's, in place of a text.")
    ] = None,
    bits: Annotated[float | None, typer.Option(help="Chooses the formats, for so many bits a weight in all.")] = None,
    tokens: Annotated[int, typer.Option(help="The most tokens of the text to use.")] = whole.CALIBRATION_TOKENS,
    window: Annotated[int, typer.Option(help="The most tokens that the model sees at once.")] = WINDOW,
) -> None:
    """Quantizes a language model, and writes it as a GGUF file or a checkpoint."""
    # An exit removes the unfinished file, which the signal's own action would leave.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with progress() as show:
            options = {"calibrate": calibrate, "imatrix": imatrix, "bits": bits, "tokens": tokens, "window": window}
            report = whole.quantize(model, out, format or (), progress=show, **options)  # type: ignore[arg-type]
    finally:
        signal.signal(signal.SIGTERM, before)
    groups = defaultdict(list)
    for matrix in report.matrices:
        groups[matrix.role, matrix.format].append(matrix)
    roles, rows = list(dict.fromkeys(role for role, _ in groups)), []
    for (role, name), matrices in sorted(groups.items(), key=lambda item: (roles.index(item[0][0]), item[1][0].bytes)):
        stored, weights = sum(each.bytes for each in matrices), sum(math.prod(each.shape) for each in matrices)
        rows.append((role, name, len(matrices), f"{8 * stored / weights:.3f}", f"{stored:,}"))
    print_table(("role", "format", *_FIGURES), rows, _FIGURES)
    calibration = f", calibrated on {report.tokens:,} tokens" * bool(report.tokens)
    print(f"\nWrote {plain(str(out))}: {size(report.bytes)}, {report.bits_per_weight:.3f} bits a weight{calibration}.")
    for note in report.notes:
        print(f"{plain(note)}.")
