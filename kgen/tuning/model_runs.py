"""A model with one set of inputs, for looking into and timing."""

import os
import time
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kgen.errors import KgenError
from kgen.graph.feeds import read_feeds
from kgen.graph.lowering.placement import PlacedLayer
from kgen.graph.model import Model, ModelPlan, _about, compile, open_source
from kgen.graph.ports import Port
from kgen.graph.shapes import input_shapes
from kgen.runtime import timer


class ModelRun:
    """`shapes` are as `--shape` takes them. With no `data`, a file of inputs, they are made up."""

    def __init__(self, path: str | os.PathLike[str], target: str, shapes: Sequence[str], data: Path | None) -> None:
        if data and shapes:
            raise KgenError(f"the inputs in {data} have their own shapes. Leave out --shape")
        self.path, self.target, start = path, target, time.perf_counter()
        with _about(os.fspath(path)):
            self.source = open_source(path)
            feed = read_feeds(self.source.inputs, _read(data, self.source.inputs)) if data else {}
            self.shapes = {name: x.shape for name, x in feed.items()} or input_shapes(self.source.inputs, shapes)
            self.model: Model = compile(self.source, target=target)
            self.plan: ModelPlan = self.model.plan(self.shapes)
            self.load_seconds = time.perf_counter() - start
            self.feed = feed or self._made_up()
            self.outputs = self.model.run(self.feed)

    def _made_up(self) -> dict[str, np.ndarray]:
        rng, feed = np.random.default_rng(0), {}
        for name, port in self.source.inputs.items():
            shape, kind = self.shapes[name], self.plan.program.graph.inputs[name].dtype.kind
            lengths = [length for index, length in self.plan.tables if index == name]
            values: Any
            if lengths:
                values = rng.integers(0, max(min(lengths), 1), shape)
            elif kind in "iu" and port.dtype.itemsize <= 2:
                values = rng.integers(0, 2**16, shape)  # codes, which the cast wraps into their range
            else:  # wide integers and bools are masks as a rule
                values = np.ones(shape) if kind in "iub" else rng.standard_normal(shape)
            feed[name] = np.asarray(values).astype(port.dtype)
        return feed

    @property
    def held(self) -> dict[str, np.ndarray]:
        return self.plan.held(self.feed)

    @property
    def steps(self) -> list[PlacedLayer]:
        """For each call."""
        return [self.plan.program.steps[call.layer] for call in self.plan.sized.calls]

    def seconds(self) -> float:
        """Of `model.run`, from host arrays to host arrays."""
        return timer.time_calls([lambda: self.model.run(self.feed)])


def _read(path: Path, ports: Mapping[str, Port]) -> dict[str, np.ndarray]:
    """A name may have `in/` before it. Arrays that are no inputs, such as stored outputs, are passed over."""
    try:
        found = np.load(path)
        if isinstance(found, np.ndarray):
            arrays = {next(iter(ports), ""): found}
        else:
            with found:
                keys = {name: key for name in ports for key in (f"in/{name}", name) if key in found}
                arrays = {name: found[key] for name, key in keys.items()}
                if not arrays and len(ports) == len(found) == 1:
                    arrays = dict(zip(ports, found.values(), strict=True))
    except OSError as error:
        raise KgenError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise KgenError(f"{path} is damaged, or is not a .npy or .npz file of numbers") from None
    return arrays
