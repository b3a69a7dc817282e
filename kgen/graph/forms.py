"""`kgen.decompose`: a model's graph in one of its forms, to print or to compile."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from kgen.errors import KgenError
from kgen.graph.ir import Graph
from kgen.graph.model import _about, open_source
from kgen.graph.passes.integer import to_integer
from kgen.graph.passes.qdq import to_qdq
from kgen.graph.ports import Port
from kgen.ir.dims import NeedsSizes, Shape
from kgen.spec.document import suggest


def _as_written(graph: Graph) -> Graph:
    return graph


FORMS: dict[str, Callable[[Graph], Graph]] = {"fused": _as_written, "qdq": to_qdq, "integer": to_integer}


class Decomposed:
    """A model with a pass applied. `print` shows it, and `kgen.compile` takes it."""

    def __init__(self, model: Any, form: str) -> None:
        self.subject = os.fspath(model) if isinstance(model, str | os.PathLike) else "the model"
        self._pass = FORMS[form]
        with _about(self.subject):
            self._source = open_source(model)
        self.inputs: Mapping[str, Port] = self._source.inputs
        self.outputs: Mapping[str, Port] = self._source.outputs

    def graph(self, shapes: Mapping[str, Shape]) -> Graph:
        return self._pass(self._source.graph(shapes))

    def text(self, shapes: Mapping[str, Shape] | None = None) -> str:
        """For the declared shapes, but where `shapes` gives others."""
        known = {name: port.shape for name, port in self.inputs.items() if port.shape is not None} | dict(shapes or {})
        with _about(self.subject):
            try:
                if len(known) < len(self.inputs):
                    raise NeedsSizes
                return str(self.graph(known))
            except NeedsSizes:
                ports = ", ".join(f"{name}: {port}" for name, port in self.inputs.items())
                raise KgenError(f"{self.subject}: its graph depends on the shapes of its inputs, {ports}") from None

    __str__ = text


def decompose(model: Any, form: str) -> Decomposed:
    """A model in the form "qdq" or "integer", or "fused" as it is written. `model` is as for `compile`."""
    if form not in FORMS:
        raise KgenError(f"there is no form {form!r}. {suggest(str(form), FORMS)}")
    return Decomposed(model, form)
