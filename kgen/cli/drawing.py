"""A model's graph as SVG: a row for each layer in the order of a run, with its tensors as lines beside them."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

from kgen.cli.terminal import duration, shortened
from kgen.errors import KgenError
from kgen.graph.outline import OutlineEntry

_ROW, _LANE, _MARGIN, _TOP = 24, 14, 16, 64
_LETTER = 7.3  # the width of one, in the font below
_BAR = 120
_CODES, _WEIGHTS, _OTHER = "#2a7f62", "#b7791f", "#5a6270"
_REGION_FILLS = ("#dff1ea", "#dcebf7")  # neighbouring regions differ


def check_drawing(path: Path) -> None:
    if path.suffix.lower() != ".svg":
        raise KgenError(f"{path}: the name of a drawing ends in .svg")
    if not path.parent.is_dir():
        raise KgenError(f"{path}: there is no folder {path.parent}")


def draw(entries: Sequence[OutlineEntry], seconds: Mapping[OutlineEntry, float], title: str, path: Path) -> None:
    lanes, cells = _lanes(entries), [_cells(entry, seconds.get(entry)) for entry in entries]
    widths = [_LETTER * (2 + max(map(len, column))) for column in zip(*cells, strict=True)]
    starts = list(itertools.accumulate(widths, initial=_MARGIN + _LANE * (max(lanes.values(), default=0) + 1)))
    width, height = max(starts[-1] + _BAR + _MARGIN, 760), _TOP + _ROW * len(entries) + _MARGIN
    style = "font: 12px 'DejaVu Sans Mono', Menlo, Consolas, monospace"
    svg = ElementTree.Element(
        "svg", xmlns="http://www.w3.org/2000/svg", width=f"{width:.0f}", height=f"{height}", style=style
    )

    def add(tag: str, text: str | None = None, **attributes: object) -> ElementTree.Element:
        rendered = {
            key.replace("_", "-"): f"{v:.1f}" if isinstance(v, float) else str(v) for key, v in attributes.items()
        }
        element = ElementTree.SubElement(svg, tag, rendered)
        element.text = text
        return element

    add("rect", width="100%", height="100%", fill="white")
    add("text", title, x=_MARGIN, y=22, font_weight="bold")
    legend = {_CODES: "on codes; a shade is a region", _WEIGHTS: "floats by packed weights", _OTHER: "other"}
    for place, (colour, meaning) in enumerate(legend.items()):
        add("circle", cx=_MARGIN + 5 + 250 * place, cy=40, r=5, fill=colour)
        add("text", meaning, x=_MARGIN + 16 + 250 * place, y=44)

    places = {e: (_MARGIN + _LANE * lanes[e], _TOP + _ROW * row + _ROW // 2) for row, e in enumerate(entries)}
    for entry, (_, y) in places.items():
        if entry.region:
            add("rect", x=0, y=y - _ROW // 2, width="100%", height=_ROW, fill=_REGION_FILLS[entry.region % 2])
    for entry, (x, y) in places.items():
        for source in entry.sources:
            (from_x, from_y), bend = places[source], y - _ROW // 2
            line = f"M{from_x} {from_y}V{y - _ROW}C{from_x} {bend} {x} {bend} {x} {y}"
            add("path", d=line, fill="none", stroke=_colour(source), stroke_width=1.5)
    longest = max(seconds.values(), default=0) or 1
    for (entry, (x, y)), row in zip(places.items(), cells, strict=True):
        dot = add("circle", cx=x, cy=y, r=5, fill=_colour(entry) if entry.step else "white", stroke=_colour(entry))
        if entry.step and entry.step.layer.reason:
            ElementTree.SubElement(dot, "title").text = f"In float: {entry.step.layer.reason}"
        for text, start in zip(row, starts, strict=False):
            if text:
                add("text", text, x=float(start), y=y + 4)
        if entry in seconds:
            add("rect", x=starts[-1], y=y - 5, width=_BAR * seconds[entry] / longest, height=10, fill=_colour(entry))
    ElementTree.indent(svg)
    try:
        ElementTree.ElementTree(svg).write(path, encoding="utf-8")
    except OSError as error:
        raise KgenError(f"{path}: cannot be written: {error.strerror}") from None


def _colour(entry: OutlineEntry) -> str:
    return _CODES if entry.region else _WEIGHTS if entry.step and entry.step.op.format else _OTHER


def _cells(entry: OutlineEntry, seconds: float | None) -> tuple[str, ...]:
    name = shortened(entry.name)
    if entry.step is None:
        return "", name, "input", "", entry.result, "", ""
    result = entry.result + (f" = {shortened(entry.output)}" if entry.output is not None else "")
    region, time = f"region {entry.region}" if entry.region else "", duration(seconds) if seconds is not None else ""
    return str(entry.number), name, shortened(entry.fused), entry.step.layer.precision, result, region, time


def _lanes(entries: Sequence[OutlineEntry]) -> dict[OutlineEntry, int]:
    """A result keeps its lane down to its last reader."""
    last = {source: row for row, entry in enumerate(entries) for source in entry.sources}
    busy_until: list[int] = []
    lanes = {}
    for row, entry in enumerate(entries):
        lanes[entry] = next((lane for lane, end in enumerate(busy_until) if end <= row), len(busy_until))
        busy_until[lanes[entry] : lanes[entry] + 1] = [last.get(entry, row)]
    return lanes
