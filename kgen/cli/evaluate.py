"""`kgen evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from kgen.cli.plot import check_plot, draw_evaluations
from kgen.cli.terminal import plain, print_table, progress, shortened, size
from kgen.llm import evaluation
from kgen.llm.text.windows import WINDOW

_FIGURES = ("size", "bits", "perplexity", "KL", "same top", "prompt/s", "decode/s")


def evaluate(
    models: Annotated[
        list[str], typer.Argument(help="Each a .gguf file, a checkpoint's folder, or a name on the hub.")
    ],
    against: Annotated[str, typer.Option(help="The model to compare them with, usually their source.")],
    text: Annotated[Path, typer.Option(help="A text file that they were not calibrated on.")],
    plot: Annotated[Path | None, typer.Option(help="Draws the results in this .png, .svg or .pdf file.")] = None,
    tokens: Annotated[int, typer.Option(help="The most tokens of the text to use.")] = evaluation.SCORED_TOKENS,
    window: Annotated[int, typer.Option(help="The most tokens that a model sees at once.")] = WINDOW,
    speed: Annotated[bool, typer.Option(help="Whether each model is also loaded whole, and timed.")] = True,
    target: Annotated[str | None, typer.Option(help="c, cuda, or one instruction set, such as c:avx2.")] = None,
    a8: Annotated[bool, typer.Option(help="Whether activations may be quantized to 8 bits.")] = True,
) -> None:
    """Compares language models with a base: size, perplexity, KL divergence, top-token agreement and speed."""
    if plot:
        check_plot(plot)
    with progress() as show:
        results = evaluation.evaluate(
            models,
            against,
            text,
            tokens=tokens,
            window=window,
            speed=speed,
            target=target,
            a8=a8,
            progress=lambda stage, done, total: show(plain(stage), done, total),
        )
    names = [Path(result.name).name or result.name for result in results]
    names = names if len(set(names)) == len(names) else [result.name for result in results]
    results = [result._replace(name=shortened(name)) for result, name in zip(results, names, strict=True)]
    columns = 1 + len(_FIGURES) - 2 * (not speed)
    print_table(("model", *_FIGURES)[:columns], [_row(result)[:columns] for result in results], _FIGURES)
    scored = f"{results[0].tokens:,} tokens of {plain(text.name)}"
    print(f"\nOn {scored}. KL divergence and the same top token are against the last model.")
    if speed:
        print("Speeds are tokens a second." + " A model with none is too large for memory." * _is_untimed(results))
    if plot:
        draw_evaluations(results, f"Against {results[-1].name}, on {scored}", plot)
    print(f"The plot is in {plain(str(plot))}" if plot else "For a plot, add --plot FILE.png")


def _is_untimed(results: list[evaluation.ModelScore]) -> bool:
    return any(result.decode_speed is None for result in results)


def _row(result: evaluation.ModelScore) -> tuple[str, ...]:
    quality = f"{result.perplexity:,.3f}", f"{result.kl_divergence:.4f}", f"{result.agreement:.1%}"
    speeds = ("" if rate is None else f"{rate:,.1f}" for rate in (result.prompt_speed, result.decode_speed))
    return result.name, size(result.bytes), f"{result.bits_per_weight:.2f}", *quality, *speeds
