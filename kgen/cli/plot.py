"""The plots that `kgen compare` and `kgen evaluate` draw."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgen.errors import KgenError
from kgen.tuning.formats import Trial

if TYPE_CHECKING:
    from kgen.llm.evaluation import ModelScore

_SUFFIXES = (".png", ".svg", ".pdf")
_COLOUR = "#3b6ea5"
_MARKERS = "os^Dv<>PX"


def check_plot(path: Path) -> None:
    """Refuses before the work what would fail after it."""
    if importlib.util.find_spec("matplotlib") is None:
        raise KgenError("a plot needs matplotlib. Install it: pip install 'kgen[compare]'")
    if path.suffix.lower() not in _SUFFIXES:
        raise KgenError(f"{path}: the name of a plot ends in {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise KgenError(f"{path}: there is no folder {path.parent}")


def draw_trials(trials: Sequence[Trial], title: str, rows: int, path: Path) -> None:
    """A line for each format, with a bar each for size, error and time. Labelled points would hide each other."""
    from matplotlib.figure import Figure

    panels = {
        "bits per weight": [trial.bits_per_weight for trial in trials],
        "RMS error, % of the weights' RMS": [100 * trial.error for trial in trials],
    }
    if rows:
        panels[f"microseconds a call, M={rows}"] = [1e6 * (trial.seconds or 0) for trial in trials]
    figure = Figure(figsize=(1 + 3.4 * len(panels), 1.3 + 0.28 * len(trials)), dpi=150, layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (label, values) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        bars = axes.barh(range(len(trials)), values, color=_COLOUR)
        axes.bar_label(bars, [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values], padding=3)
        axes.set_yticks(range(len(trials)), [trial.name for trial in trials])
        axes.set(xlabel=label, xlim=(0, 1.2 * max(values) or 1), ylim=(len(trials) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    _save(figure, path)


def draw_evaluations(results: Sequence["ModelScore"], title: str, path: Path) -> None:
    """Divergence against size and against speed. The base, which is last, has none, so it is a line."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    panels: dict[str, list[Any]] = {"size, MiB": [result.bytes / 2**20 for result in results]}
    if any(result.decode_speed for result in results):
        panels["decode, tokens a second"] = [result.decode_speed for result in results]
    figure = Figure(figsize=(3.5 + 4 * len(panels), 4.2), dpi=150, layout="constrained")
    row, losses = (
        figure.subplots(1, len(panels), sharey=True, squeeze=False)[0],
        [r.kl_divergence for r in results[:-1]],
    )
    for axes, (label, (*values, base)) in zip(row, panels.items(), strict=True):
        for index, (value, loss) in enumerate(zip(values, losses, strict=True)):
            axes.plot(value or [float("nan")], loss, _MARKERS[index % len(_MARKERS)], markersize=8, alpha=0.85)
        if base:
            axes.axvline(base, color="grey", linestyle="--")
        axes.set(xlabel=label, xlim=(0, 1.1 * max(value or 0 for value in (*values, base))))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    if min(losses, default=0) > 0:
        row[0].set(yscale="log", ylim=(min(losses) / 2, max(losses) * 2))
        row[0].yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        row[0].yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    row[0].set_ylabel("KL divergence (lower is better)")
    figure.suptitle(title, parse_math=False)
    legend = figure.legend(row[0].lines, [result.name for result in results], loc="outside right center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    try:
        figure.savefig(path)
    except OSError as error:
        raise KgenError(f"{path}: cannot be written: {error.strerror}") from None
