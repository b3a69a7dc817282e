"""Draws speed ratios as bars, one panel for each race."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure


def plot_ratios(races: Mapping[str, Mapping[str, float]], caption: str, path: Path) -> None:
    figure = Figure(figsize=(3 * len(races), 3.3), layout="constrained")
    (panels,) = figure.subplots(1, len(races), sharex=True, squeeze=False)
    for panel, (title, ratios) in zip(panels, races.items(), strict=True):
        bars = panel.barh(list(ratios), list(ratios.values()), color="#3b74b8")
        panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        panel.axvline(1, color="#c0392b", linewidth=1)
        panel.set_title(f"{title}\ngeometric mean {statistics.geometric_mean(ratios.values()):.2f}", fontsize=9)
        panel.invert_yaxis()
        panel.margins(x=0.15)
        panel.tick_params(labelsize=8)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(caption, fontsize=9)
    figure.savefig(path, dpi=110)
