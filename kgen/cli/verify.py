"""`kgen verify`."""

from typing import Annotated

import typer

from kgen.cli.models import heading
from kgen.cli.options import Inputs, ModelShapes, Target
from kgen.cli.terminal import counted, print_table, progress, shortened
from kgen.errors import KgenError, TargetError
from kgen.tuning.layer_errors import Difference, layer_errors, output_errors
from kgen.tuning.model_runs import ModelRun

_HEADINGS = ("#", "layer", "precision", "kernel is", "own error", "largest", "differing", "error so far")


def verify(
    model: Annotated[str, typer.Argument(help="A model's file.")],
    shape: ModelShapes = None,
    inputs: Inputs = None,
    target: Target = "c",
    tolerance: Annotated[float, typer.Option(help="The largest own error that a layer may have.")] = 0.05,
) -> None:
    """Compares each layer of a model with the reference, and fails if one is wrong or adds a large error."""
    if not tolerance >= 0:
        raise KgenError(f"--tolerance is a relative error, such as 0.01, not {tolerance}")
    run, layers = ModelRun(model, target, shape or [], inputs), []
    count = len(set(run.steps))
    with progress(logged=False) as show:
        for layer in layer_errors(run):
            layers.append(layer)
            show("Checking", len(layers), count)
    names = [f"layer {number} ({shortened(found.step.layer.name)})" for number, found in enumerate(layers, 1)]

    print(f"{heading(run)}\n")
    rows = [
        (number, shortened(step.layer.name), step.layer.precision, "WRONG" if fault else "right", *_figures(own, total))
        for number, (step, fault, own, total) in enumerate(layers, 1)
    ]
    print_table(_HEADINGS, rows, ("#", *_HEADINGS[4:]))
    print()
    for name, found in output_errors(run).items():
        detail = f"has an error of {found.relative:.1e}, and is off by at most {found.largest:.3g}"
        print(
            f"The output {shortened(name)} {detail if found.differing else 'equals that of the nodes run one by one'}"
        )
    entering = {
        name: found.own.relative for name, found in zip(names, layers, strict=True) if found.own and found.own.differing
    }
    if entering:
        print(f"Error first enters at {next(iter(entering))}, and most at {max(entering, key=entering.__getitem__)}")
    if faults := [f"{name}: {found.fault}" for name, found in zip(names, layers, strict=True) if found.fault]:
        raise TargetError("\n  ".join([f"the reference disagrees with {counted(len(faults), 'layer')}:", *faults]))
    print("Every kernel agrees with the reference on the inputs that it had")
    if large := [f"{name}: {error:.1e}" for name, error in entering.items() if not error <= tolerance]:
        problem = f"the own error of {counted(len(large), 'layer')} is above the tolerance of {tolerance:g}:"
        raise KgenError("\n  ".join([problem, *large]))


def _figures(own: Difference | None, total: Difference | None) -> tuple[str, ...]:
    if own is None or total is None:
        return "", "", "", ""
    mine = (
        (f"{own.relative:.1e}", f"{own.largest:.3g}", f"{own.differing:,} of {own.size:,}")
        if own.differing
        else ("0", "", "")
    )
    return *mine, f"{total.relative:.1e}" if total.differing else "0"
