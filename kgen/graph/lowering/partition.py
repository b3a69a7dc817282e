"""Cuts a graph into layers.

An anchor (a GEMM, pool, reduction or gather) absorbs the elementwise nodes that follow it: bias, batch norm,
activation, residual add and the requantization for the next layer. Elementwise nodes that are left form maps. Only
the last node of a layer is stored, so nothing else in it may be read from outside.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from kgen.errors import ModelError
from kgen.graph.elementwise import ELEMENTWISE
from kgen.graph.ir import Graph, Node, label
from kgen.graph.lowering import anchors, lookups, rows
from kgen.graph.lowering.arithmetic import is_integer, is_widening, must_be_stored
from kgen.graph.lowering.attention import attention_layer
from kgen.graph.lowering.gemms import GemmLowering
from kgen.graph.lowering.joining import joined
from kgen.graph.lowering.layer import FusedLayer, Result
from kgen.graph.lowering.linear import is_linear, linear_layer, shared_operands
from kgen.graph.lowering.loops import LoopLayer
from kgen.graph.lowering.statics import Statics
from kgen.graph.pipeline import optimize
from kgen.graph.refusals import RefusedNode, refusal
from kgen.ir.dims import assume
from kgen.ir.fused import Fuses
from kgen.ir.op import Op
from kgen.ops.rules import Refusal

MAX_MEMBERS = 24
MAX_LOOKUP_KERNELS = 32  # beyond these, a lookup is cut shorter before it gets a kernel of its own

_BUILDERS = {
    **dict.fromkeys(("reduce", "softmax", "norm"), anchors.reduce_layer),
    **{"pool": anchors.pool_layer, "gather": anchors.gather_layer, "attention": attention_layer},
    **{"decode": rows.decode_layer, "shared_rows": rows.shared_rows_layer},
}


def partition(graph: Graph, statics: Statics, has_tables: bool, fuses: Fuses) -> list[FusedLayer | LoopLayer]:
    """The layers in the order in which they run. Raises ModelError with every node that has no kernel."""
    return _Partition(graph, statics, fuses).layers(has_tables)


def _is_read_through(node: Node) -> bool:
    return node.op in ("dequantize", "center") or (node.op == "cast" and is_widening(node))


class _Partition:
    def __init__(self, graph: Graph, statics: Statics, fuses: Fuses) -> None:
        self.graph, self.statics, self.fuses = graph, statics, fuses
        self.nodes = [node for node in graph.nodes if statics.is_live(node)]
        statics.find_parameters(self.nodes)
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                self.readers[source].append(node)
        self.outputs = set(graph.outputs.values())
        self.owners: dict[Node, Any] = {}  # fused layers and loops
        self.problems: list[RefusedNode] = []

    def layers(self, has_tables: bool) -> list[Any]:
        self.claim_loops(has_tables)
        for node in self.nodes:
            if node.op.startswith("dynamic_") and node not in self.owners:
                x = node.inputs[0]
                self.claim(node, [self.readers[x]], partial(anchors.dynamic_layer, x, statics=self.statics, stored=()))
        if has_tables:
            self.claim_lookups()
        for node in self.nodes:  # first, since a selection takes in the softmax after it
            if node.op in rows.SELECTIONS and node not in self.owners:
                self.claim_rows(node)
        # The later of two anchors goes first, so a residual add joins the branch that finishes last.
        for node in reversed(self.nodes):
            if is_linear(node):
                self.claim_linear(node)
            elif node.op in rows.ROW_NODES and node not in self.owners:
                self.claim_rows(node)
            elif node.op in ("dot", "conv", *_BUILDERS) and node not in self.owners:
                self.claim(node, self.followers(node), self.builder(node))
        # A reduction reads its operand once, so it also takes in what no anchor before it took, such as a square.
        for node in self.nodes:
            x, layer = node.inputs[0] if node.inputs else node, self.owners.get(node)
            is_absorbed = x.dtype.itemsize > 1 and self.graph.uses[x] == 1 and not must_be_stored(x, node)
            if layer and node.op == "reduce" and self.is_free(x, x) and is_absorbed:
                runs = [layer.nodes, *([*chain, *layer.nodes] for chain in self.chains(x))]
                self.claim(node, runs, self.builder(node))
        needed, stack = set(), list(self.outputs)
        layers: dict[FusedLayer, None] = {}
        while stack:
            if (node := stack.pop()) in needed or not self.statics.is_live(node):
                continue
            needed.add(node)
            if node.op in ELEMENTWISE and node not in self.owners:
                self.claim(
                    node, self.chains(node), partial(anchors.map_layer, statics=self.statics, stored=self.owners)
                )
            if layer := self.owners.get(node):
                layers[layer] = None
            stack.extend(layer.operands.values() if layer else node.inputs)
        if self.problems:
            raise ModelError(refusal(self.problems))
        end = len(self.nodes)
        order = sorted(layers, key=lambda layer: min(self.position.get(r.node, end) for r in layer.results.values()))
        return joined(order, self.graph, self.statics, self.fuses)

    def claim_linear(self, node: Node) -> None:
        """Together with the others on its x whose sums meet its own in elementwise nodes, as in a gated layer."""
        if node in self.owners:
            return
        shared, own = shared_operands(node), self.downstream(node)
        others = (other for other in self.readers[node.inputs[0]] if is_linear(other) and other not in self.owners)
        alike = (other for other in others if (shared_operands(other), other.shape) == (shared, node.shape))
        gates = [other for other in alike if own & self.downstream(other)]
        runs = list(self.followers(node))
        if len(gates) > 1:
            runs += (members for members in self.followers(*gates) if set(gates) <= set(members))
        self.claim(node, runs, partial(linear_layer, statics=self.statics, stored=self.owners, fuses=self.fuses))

    def downstream(self, anchor: Node) -> set[Node]:
        """Some of the elementwise nodes that an epilogue could reach."""
        found = [anchor]
        for node in itertools.islice(found, MAX_MEMBERS):
            found += (reader for reader in self.readers[node] if self.is_free(reader, anchor) and reader not in found)
        return set(found)

    def claim_loops(self, has_tables: bool) -> None:
        loops: dict[tuple, list[Node]] = defaultdict(list)
        for node in self.nodes:
            if node.op == "loop":
                loops[node["body"], node.inputs].append(node)
        for (body, inputs), nodes in loops.items():
            names = list(body.graph.outputs)
            results = {names[node["result"]]: Result(node, node.shape) for node in nodes}
            wanted = {
                name: label(body.graph.outputs[name], nodes[0].name) for name in (*names[: body.carried], *results)
            }
            graph, statics = optimize(replace(body.graph, outputs=wanted, op_types=self.graph.op_types)), Statics()
            for assumption in graph.assumptions:
                assume(assumption.size, assumption.relation)
            layers = _Partition(graph, statics, self.fuses).layers(has_tables)
            operands = dict(zip(graph.inputs, inputs, strict=True))
            self.owners |= dict.fromkeys(nodes, LoopLayer(tuple(nodes), operands, results, graph, layers, statics))

    def claim_lookups(self) -> None:
        origins = lookups.origins(self.nodes, self.statics)
        kernels: set[Op] = set()
        for node in reversed(origins):
            if lookups.is_byte(node) and node not in self.owners:
                inside = itertools.takewhile(lambda members: members[0] in origins, self.chains(node))
                runs = [members for members in inside if lookups.repays(members, origins)]
                for members in reversed(runs):
                    with suppress(Refusal):
                        build = anchors.lookup_layer if len(kernels) < MAX_LOOKUP_KERNELS else anchors.map_layer
                        layer = build(members, self.statics, self.owners)
                        kernels.add(layer.op)
                        self.owners |= dict.fromkeys(layer.nodes, layer)
                        break

    def builder(self, anchor: Node) -> Callable[[Sequence[Node]], FusedLayer]:
        if anchor.op in _BUILDERS:
            return partial(_BUILDERS[anchor.op], statics=self.statics, stored=self.owners)
        decided = cache(lambda: GemmLowering(anchor, self.statics, self.owners))
        return lambda members: decided().layer(members)

    def claim(self, node: Node, runs: Iterable[Sequence[Node]], build: Callable[[Sequence[Node]], FusedLayer]) -> None:
        """Makes a layer of the longest of `runs` that has a kernel."""
        for members in reversed(list(runs)):
            try:
                layer = build(members)
            except Refusal as declined:
                problem = declined.problem
            else:
                self.owners |= dict.fromkeys(layer.nodes, layer)
                return
        self.problems.append(RefusedNode(node.name or "", self.graph.op_types.get(node.name or "", node.op), problem))

    def followers(self, anchor: Node, *others: Node) -> Iterator[list[Node]]:
        """Ever longer runs from the anchors whose last node alone is read from outside."""
        members: list[Node] = []
        unread: dict[Node, int] = {}
        frontier = sorted(self.position[node] for node in (anchor, *others))
        while frontier and len(members) < MAX_MEMBERS:
            node = self.nodes[heapq.heappop(frontier)]
            if node in unread:
                continue
            sources = [source for source in set(node.inputs) if source in unread]
            if any(must_be_stored(source, node) for source in sources):
                return
            for source in sources:
                unread[source] -= 1
            members.append(node)
            if not any(unread.values()) and self.may_end(node):
                yield list(members)
            unread[node] = self.graph.uses[node]
            readers = self.readers[node]
            if node in self.outputs or not all(self.is_free(reader, anchor) for reader in readers):
                return
            for reader in readers:
                heapq.heappush(frontier, self.position[reader])

    def claim_rows(self, root: Node) -> None:
        self.claim(root, self.row_runs(root), partial(rows.row_layer, statics=self.statics, stored=self.owners))

    def row_runs(self, root: Node) -> list[list[Node]]:
        """Ever longer runs through `root`, in which each node is the only reader of the one before it."""

        def joins(source: Node, reader: Node) -> bool:
            is_rounded = must_be_stored(source, reader) and not (reader.op == "scatter" and not reader["reduction"])
            is_alone = self.graph.uses[source] == 1 and source not in reader.inputs[1:] * (reader.op in rows.ROW_NODES)
            return is_alone and source in self.position and source.op != "scatter" and not is_rounded

        def is_free(node: Node, like: Node) -> bool:
            is_of_rows = node.op in rows.ROW_NODES or rows.is_along_rows(node)
            return node not in self.owners and (is_of_rows or self.is_free(node, like))

        run, after = [root], list[Node]()
        while len(run) < MAX_MEMBERS and joins(x := rows.main_operand(run[0], self.statics), run[0]) and is_free(x, x):
            run.insert(0, x)
        last = root
        while root.op not in rows.STORES and len(after) < MAX_MEMBERS and self.readers[last]:
            reader = self.readers[last][0]
            if not (joins(last, reader) and is_free(reader, last)) or _is_read_through(reader):
                break
            after.append(last := reader)
        starts = [place for place, node in enumerate(run) if node.op not in ELEMENTWISE]
        return [run[start:] + after[:count] for start in reversed(starts) for count in range(len(after) + 1)]

    def may_end(self, node: Node) -> bool:
        """Readers of a dequantize do better to read the codes, and those in a layer already do."""
        if not _is_read_through(node):
            return True
        is_wanted = node.op == "cast" or node in self.outputs
        return is_wanted and not any(reader in self.owners for reader in self.readers[node])

    def is_free(self, node: Node, like: Node) -> bool:
        return node.op in ELEMENTWISE and node not in self.owners and node.shape == like.shape

    def chains(self, root: Node) -> Iterator[list[Node]]:
        """Ever longer runs that end in `root`."""
        members, kinds = [root], {is_integer(root), None}
        yield [root]
        if _is_read_through(root) and self.graph.uses[root] > 1:
            return
        frontier = [-self.position[source] for source in root.inputs if source in self.position]
        heapq.heapify(frontier)
        while frontier and len(members) < MAX_MEMBERS:
            node = self.nodes[-heapq.heappop(frontier)]
            readers = self.readers[node]
            if (
                node in members
                or node in self.outputs
                or not self.is_free(node, root)
                or len(kinds | {is_integer(node)}) > 2
            ):
                continue
            if all(reader in members and not must_be_stored(node, reader) for reader in readers):
                members.insert(0, node)
                kinds.add(is_integer(node))
                yield list(members)
                for source in node.inputs:
                    if source in self.position:
                        heapq.heappush(frontier, -self.position[source])
