"""What `kgen explain` and `kgen bench` print for a model."""

from collections import Counter, defaultdict
from pathlib import Path

from kgen.cli.drawing import check_drawing, draw
from kgen.cli.terminal import counted, duration, plain, print_table, shortened, size
from kgen.graph.outline import OutlineEntry, outline
from kgen.spec.dtypes import BY_NUMPY
from kgen.tuning.layer_errors import output_errors
from kgen.tuning.layers import call_seconds
from kgen.tuning.model_runs import ModelRun

_MOST_LISTED = 12


def heading(run: ModelRun) -> str:
    inputs = ", ".join(f"{shortened(name)} {list(shape)}" for name, shape in run.shapes.items())
    stage = ". These layers are those before the first size that a run decides" if run.plan.graph.counts else ""
    return f"{plain(str(run.path))} on {run.target}" + (f", for {inputs}" if inputs else "") + stage


def print_layers(run: ModelRun, list_steps: bool) -> tuple[list[OutlineEntry], dict[OutlineEntry, float]]:
    """Returns the outline, and each layer's seconds."""
    entries = outline(
        run.steps,
        run.plan.sized.sizes,
        {name: f"{BY_NUMPY.get(x.dtype, x.dtype)}{list(x.shape)}" for name, x in run.feed.items()},
    )
    layers = {entry.step: entry for entry in entries if entry.step}
    seconds: dict[OutlineEntry, float] = defaultdict(float)
    kernels: dict[OutlineEntry, str] = {}
    for step, choice, time in zip(run.steps, run.plan.run.choices, call_seconds(run), strict=True):
        seconds[layers[step]] += time
        kernels.setdefault(layers[step], str(choice or step.op.kind))
    total = sum(seconds.values()) or 1

    rows = [
        (
            *(entry.number, shortened(entry.name), _numbers(entry.sources), step.layer.precision, entry.region or ""),
            *(entry.fused, entry.result, kernels[entry], duration(seconds[entry]), f"{seconds[entry] / total:.1%}"),
        )
        for step, entry in layers.items()
    ]
    headings = ("#", "layer", "reads", "precision", "region", "fuses", "result", "kernel", "time", "share")
    print_table(headings, rows, ("#", "region", "time", "share"))
    if list_steps:
        print()
        for step, entry in layers.items():
            print(f"{entry.number}: {step.op.output.name} = {step.op.fusion}")
    return entries, seconds


def explain_model(
    path: str, target: str, shapes: list[str], data: Path | None, drawing: Path | None, list_steps: bool
) -> None:
    if drawing:
        check_drawing(drawing)
    run = ModelRun(path, target, shapes, data)
    print(f"{heading(run)}\n")
    entries, seconds = print_layers(run, list_steps)
    plan, total = run.plan.sized, sum(seconds.values()) or 1
    layers = {entry.step: entry for entry in entries if entry.step}
    reasons: dict[str, list[OutlineEntry]] = defaultdict(list)
    shares: dict[str, float] = defaultdict(float)
    for step, entry in layers.items():
        reasons[step.layer.reason].append(entry)
        shares[step.layer.precision] += seconds[entry] / total
    reasons.pop("", None)
    print("\nIn float, since:" if reasons else "\nNothing stayed in float.")
    for reason, found in reasons.items():
        print(f"  {reason}: {'layer' if len(found) == 1 else 'layers'} {_numbers(found, len(found))}")
    counts = Counter(step.layer.precision for step in layers)
    parts = [f"{counts[kind]} {kind} ({shares[kind]:.0%})" for kind in sorted(shares, key=lambda kind: -shares[kind])]
    print(f"\n{counted(len(layers), 'layer')} in {duration(sum(seconds.values()))}: {', '.join(parts) or 'no work'}")
    regions = counted(max((entry.region for entry in entries), default=0), "region")
    print(f"{regions} on codes. The arena is {size(plan.arena_bytes)}, for {size(plan.live_bytes)} of live tensors")
    if drawing:
        draw(entries, seconds, heading(run), drawing)
    print(f"The drawing is in {plain(str(drawing))}" if drawing else "For a drawing, add --draw FILE.svg")


def _numbers(entries: tuple[OutlineEntry, ...] | list[OutlineEntry], most: int = _MOST_LISTED) -> str:
    words = list(dict.fromkeys(str(entry.number or "input") for entry in entries))
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


def bench_models(paths: list[str], target: str, shapes: list[str], data: Path | None) -> None:
    rows = []
    for path in paths:
        run = ModelRun(path, target, shapes, data)
        seconds, plan = run.seconds(), run.plan.sized
        error = max((found.relative for found in output_errors(run).values()), default=0)
        inputs = " ".join(str(list(shape)) for shape in run.shapes.values())
        figures = duration(run.load_seconds), duration(seconds), size(plan.arena_bytes), f"{error:.1e}" if error else 0
        rows.append((plain(path), inputs, len(plan.calls), *figures))
    headings = ("model", "inputs", "calls", "load", "time", "arena", "error")
    print_table(headings, rows, headings[2:])
    print(
        f"\nOn {target}. Error is relative, against the model's nodes run one by one; `kgen verify` shows its source."
    )
