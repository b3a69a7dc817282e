"""A model as its layers: what each reads from, and the regions within which tensors stay codes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kgen.graph.ir import Node
from kgen.graph.lowering.placement import PlacedLayer
from kgen.graph.lowering.views import Buffer
from kgen.ir.dims import shape_of
from kgen.spec.dtypes import U8


@dataclass(eq=False)
class OutlineEntry:
    """A layer, or one of the model's inputs."""

    number: int  # from 1 for layers, and 0 for inputs
    name: str
    result: str  # its type and shape
    step: PlacedLayer | None = None
    sources: tuple["OutlineEntry", ...] = ()
    region: int = 0  # from 1; 0 is outside all
    output: str | None = None  # the model's, if it writes one

    @property
    def fused(self) -> str:
        assert self.step is not None
        if not self.step.layer.results:
            return "copy"
        return " ".join(map(_word, self.step.layer.nodes))

    @property
    def is_on_codes(self) -> bool:
        if self.step is None or self.step.layer.reason:
            return False
        step, op = self.step, self.step.op
        has_codes = op.is_gemm or _is_code(step, op.x.name) or _is_code(step, op.output.name)
        return has_codes and step.layer.precision != "float"


def _word(node: Node) -> str:
    kind = node.attrs.get("kind")
    return f"{kind}_{node.op}" if kind and node.op in ("pool", "norm") else kind or node.op


def _is_code(step: PlacedLayer, slot: str) -> bool:
    """A name that is no slot's is that of a tensor in a format."""
    dtype = next((known.dtype for known in (*step.op.input_slots, *step.op.output_slots) if known.name == slot), U8)
    return dtype.is_fp8 or (dtype.is_integer and dtype.size <= 2 and dtype.high > 1)


def outline(steps: Sequence[PlacedLayer], sizes: Mapping[str, int], inputs: dict[str, str]) -> list[OutlineEntry]:
    """The inputs, whose types `inputs` has, and then the layers in the order in which they run."""
    given = {name: OutlineEntry(0, name, kind) for name, kind in inputs.items()}
    writers: dict[Buffer, list[OutlineEntry]] = defaultdict(list)
    layers: list[OutlineEntry] = []
    links: dict[OutlineEntry, list[OutlineEntry]] = defaultdict(list)  # between layers that pass codes
    for number, step in enumerate(dict.fromkeys(steps), 1):
        written, view = {slot.name for slot in step.op.output_slots}, step.views[step.op.output.name]
        result = step.layer.results.get(step.op.output.name)
        shape = shape_of(result.node.shape if result else view.shape, sizes)
        entry = OutlineEntry(number, step.layer.name, f"{step.op.output.dtype}{list(shape)}", step)
        entry.output = view.buffer.name if view.buffer.space == "output" else None
        for slot, read in step.views.items():
            if slot not in written:
                found = [given[read.buffer.name]] if read.buffer.space == "input" else writers[read.buffer]
                entry.sources = tuple(dict.fromkeys([*entry.sources, *found]))
                for source in found if entry.is_on_codes and _is_code(step, slot) else ():
                    links[entry].append(source)
                    links[source].append(entry)
        for slot in written:
            writers[step.views[slot].buffer].append(entry)
        layers.append(entry)
    _number_regions(layers, links)
    return [*given.values(), *layers]


def _number_regions(layers: list[OutlineEntry], links: dict[OutlineEntry, list[OutlineEntry]]) -> None:
    count = 0
    for first in layers:
        if first.is_on_codes and not first.region:
            count, waiting = count + 1, [first]
            while waiting:
                if (entry := waiting.pop()).is_on_codes and not entry.region:
                    entry.region = count
                    waiting += links[entry]
