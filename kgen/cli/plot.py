"""The plot that `kgen compare` draws."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from kgen.errors import KgenError
from kgen.tuning.formats import Trial

_SUFFIXES = (".png", ".svg", ".pdf")
_COLOUR = "#3b6ea5"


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
    try:
        figure.savefig(path)
    except OSError as error:
        raise KgenError(f"{path}: cannot be written: {error.strerror}") from None
