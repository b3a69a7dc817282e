"""The graph of one pass of a language model: some new tokens of some sequences, by some or all of its layers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kgen.errors import ModelError
from kgen.graph import ops
from kgen.graph.elementwise import F32, I32
from kgen.graph.ir import Graph, Node, label
from kgen.ir.dims import Dim, symbol
from kgen.llm.checkpoints import StoredTensor
from kgen.llm.rope import Rope
from kgen.llm.settings import Settings
from kgen.llm.stored_model import StoredModel, Tensors
from kgen.ops.compute import FP8_BLOCK, compute_blocks
from kgen.spec.format import Format

PAGE = 64  # tokens
TOKENS, SEQUENCES, WANTED, PAGES = map(symbol, ("tokens", "sequences", "wanted", "pages"))

CacheEncoding = Format | np.dtype

_LEAST_HADAMARD = 32  # a smaller block spreads an outlier too little to repay its work


@dataclass(frozen=True)
class PassOptions:
    a8: bool
    kv_cache: tuple[CacheEncoding, CacheEncoding]  # of K and of V
    context: int
    layers: range
    embeds: bool = True  # whether its input is "tokens", and not "hidden"
    predicts: bool = True  # whether its output is "logits" of the wanted rows, and not "hidden" of all
    # If there are any, only these are computed: "<layer>.<role>" is a linear layer's input. See `LayerRange`.
    taps: tuple[str, ...] = ()


class PassGraph(NamedTuple):
    graph: Graph
    ropes: Sequence[Rope]  # number i has the inputs "cos<i>" and "sin<i>", and "wanted_cos<i>" and "wanted_sin<i>"
    state: Sequence[str]  # the inputs that are the KV cache, each [pages * PAGE, ...]
    matrices: Sequence[StoredTensor]


def build_pass(model: StoredModel, options: PassOptions, read: Callable[[StoredTensor], Any]) -> PassGraph:
    """`read` is called for a matrix when it is packed."""
    builder, whole = _PassBuilder(model, options, read), model.config.whole
    if options.embeds:
        x = ops.gather(builder.weights(model.tensors["embedding"]), builder.input("tokens", I32, TOKENS))
        x = label(_scaled(x, whole.embedding_scale), "embedding")
    else:
        x = builder.input("hidden", F32, TOKENS, whole.hidden)
    for number in options.layers:
        x = builder.layer(number, x, is_last=options.predicts and number == options.layers[-1])
    if options.predicts:
        builder.enter("", model.tensors, whole)
        x = _scaled(builder.linear("head", builder.norm("final_norm", x)), whole.logit_scale)
        if cap := whole.logit_softcap:
            x = ops.apply("mul", ops.apply("tanh", ops.apply("div", x, cap)), cap)
    last = "logits" if options.predicts else "hidden"
    found = {last: label(x, "head"), **builder.taps}
    outputs = {"hidden_out" if name == "hidden" else name: found[name] for name in options.taps or [last]}
    outputs |= builder.outputs
    return PassGraph(Graph(builder.inputs, outputs), list(builder.ropes), builder.state, list(builder.matrices))


def _scaled(x: Node, factor: float) -> Node:
    return x if factor == 1 else ops.apply("mul", x, factor)


def _in_order_of(x: Node, columns: Node) -> Node:
    """[T, S, K]: for each of a token's experts, the columns of x [T, K] or [T, S, K] in that expert's order."""
    rows = x.shape[:-1]
    starts = ops.apply("mul", ops.iota(math.prod(rows), I32), ops.sizes(x.shape[-1], I32))
    places = ops.apply("add", columns, ops.reshape(starts, (*rows, 1, 1)[:3]))
    return ops.gather(ops.reshape(x, (math.prod(x.shape),)), places)


def _compute(weights: StoredTensor) -> str | None:
    """The 8-bit type of the activations. Their scales are found for each block at run time, so none is clipped."""
    if weights.format is None or not (blocks := compute_blocks([weights.format])):
        return None
    is_fp8 = weights.activations and weights.activations.dtype == "e4m3" and FP8_BLOCK in blocks
    return "e4m3" if is_fp8 else "i8"


class _PassBuilder:
    def __init__(self, model: StoredModel, options: PassOptions, read: Callable[[StoredTensor], Any]) -> None:
        self.model, self.options, self.read, self.layer_ropes = model, options, read, model.ropes(options.context)
        self.inputs: dict[str, Node] = {}
        self.outputs: dict[str, Node] = {}
        self.taps: dict[str, Node] = {}
        self.state: list[str] = []
        self.ropes: dict[Rope, int] = {}
        self.matrices: dict[StoredTensor, Node] = {}

    def enter(self, prefix: str, tensors: Tensors, settings: Settings) -> None:
        self.prefix, self.tensors, self.settings = prefix, tensors, settings

    def input(self, name: str, dtype: np.dtype, *shape: Dim) -> Node:
        return self.inputs.setdefault(name, label(ops.placeholder(dtype, shape), name))

    def weights(self, tensor: StoredTensor) -> Node:
        if tensor not in self.matrices:
            self.matrices[tensor] = ops.weights(tensor.encoding, tensor.shape, lambda: self.read(tensor))
        return self.matrices[tensor]

    def named(self, x: Node, role: str) -> Node:
        return label(x, self.prefix + role)

    def layer(self, number: int, x: Node, is_last: bool) -> Node:
        """In the last layer, rows whose logits nobody wants give only their keys and values."""
        self.enter(f"{number}.", self.model.layers[number], self.model.config.layers[number])
        rope, normed = self.layer_ropes[number], self.norm("attention_norm", x)
        k = self.cached("k", self.turned("k", self.heads("k", normed), rope), self.options.kv_cache[0])
        v = self.cached("v", self.heads("v", normed), self.options.kv_cache[1])
        rows = "wanted_" if is_last else ""
        if is_last:
            x = self.named(ops.gather(x, self.input("wanted_rows", I32, WANTED)), "wanted")
            normed = self.norm("attention_norm", x)
        q = self.turned("q", self.heads("q", normed), rope, rows)
        x = self.added(x, "output", self.linear("output", self.attention(q, k, v, rows)))
        self.taps[f"{self.prefix}attended"], normed = x, self.norm("mlp_norm", x)
        return self.added(x, "down", self.experts(normed) if self.settings.experts else self.mlp(normed))

    def added(self, residual: Node, role: str, x: Node) -> Node:
        x = self.norm(f"{role}_norm", x) if f"{role}_norm" in self.tensors else x
        return self.named(ops.apply("add", residual, _scaled(x, self.settings.residual_scale)), role)

    def norm(self, role: str, x: Node) -> Node:
        weight = ops.constant(self.tensors[role].values() + np.float32(self.settings.norm_offset))
        return self.named(ops.apply("mul", ops.norm("rms", x, [x.rank - 1], self.settings.epsilon), weight), role)

    def linear(self, role: str, x: Node, ids: Node | None = None) -> Node:
        tensor, self.taps[self.prefix + role] = self.tensors[role], x
        # A router's few rows cost nothing, and an error in them would send a token to other experts.
        w, compute = self.weights(tensor), _compute(tensor) if self.options.a8 and role != "router" else None
        if ids is not None and tensor.columns is not None:
            x = self.named(_in_order_of(x, ops.gather(ops.constant(tensor.columns), ids)), role)
        y = ops.linear(x, w, compute) if ids is None else ops.experts(x, w, ids, compute)
        if bias := self.tensors.get(f"{role}_bias"):
            y = ops.apply("add", y, ops.constant(bias.values()))
        return self.named(y, role)

    def heads(self, role: str, x: Node) -> Node:
        count = self.settings.heads if role == "q" else self.settings.kv_heads
        return ops.reshape(self.linear(role, x), (x.shape[0], count, self.settings.head_size))

    def turned(self, role: str, x: Node, rope: Rope | None, rows: str = "") -> Node:
        x = self.norm(f"{role}_norm", x) if f"{role}_norm" in self.tensors else x
        if rope is None:
            return x
        number, shape = self.ropes.setdefault(rope, len(self.ropes)), (x.shape[0], len(rope.divisors))
        cos, sin = (self.input(f"{rows}{name}{number}", F32, *shape) for name in ("cos", "sin"))
        return self.named(ops.rope(x, cos, sin, interleaved=self.settings.rope_pairs == "adjacent"), f"{role}_rope")

    def rotated(self, x: Node, encoding: CacheEncoding) -> Node:
        """A rotation spreads a head's outliers over its block, so that the others keep their precision in a format.

        It changes no product of a query and a key, and is its own inverse.
        """
        block = math.gcd(self.settings.head_size, 256)
        return ops.hadamard(x, block) if isinstance(encoding, Format) and block >= _LEAST_HADAMARD else x

    def cached(self, role: str, x: Node, encoding: CacheEncoding) -> Node:
        """The pages, with these rows written to them."""
        if isinstance(encoding, Format) and self.settings.head_size % encoding.weights:
            raise ModelError(
                f"a head of {self.settings.head_size} numbers is not whole blocks of {encoding.name}, which have "
                f"{encoding.weights}. Choose another kv_cache"
            )
        before = ops.state(f"{self.prefix}{role}_cache", encoding, (PAGES * PAGE, *x.shape[1:]))
        after = ops.scatter(before, self.input("slots", I32, TOKENS), self.rotated(x, encoding))
        self.inputs |= (arrays := ops.arrays_of(before))
        self.outputs |= ops.arrays_of(before, after)
        self.state += arrays
        return self.named(ops.reshape(after, (PAGES, PAGE, *x.shape[1:])), f"{role}_cache")

    def attention(self, q: Node, k: Node, v: Node, rows: str) -> Node:
        settings, (k_cache, v_cache) = self.settings, self.options.kv_cache
        last_page_len = self.input("last_page_len", I32, SEQUENCES)
        y = ops.paged_attention(
            self.named(self.rotated(q, k_cache), "q_rope"),
            k,
            v,
            self.input(f"{rows}qo_indptr", I32, SEQUENCES + 1),
            self.input("kv_indptr", I32, SEQUENCES + 1),
            self.input("kv_indices", I32, PAGES),
            last_page_len,
            scale=settings.attention_scale,
            window=settings.window if settings.window < self.options.context else 0,
            softcap=settings.attention_softcap,
            a8=self.options.a8 and isinstance(k_cache, Format),
        )
        y = ops.reshape(self.named(y, "attention"), (q.shape[0], settings.heads * settings.head_size))
        return self.rotated(y, v_cache)

    def gated(self, gate: Node, up: Node) -> Node:
        match self.settings.activation:
            case "silu":
                gate = ops.apply("mul", gate, ops.apply("sigmoid", gate))
            case "relu":
                gate = ops.apply("max", gate, 0.0)
            case function:
                gate = ops.apply(function, gate)
        return self.named(ops.apply("mul", gate, up), "gate")

    def mlp(self, x: Node) -> Node:
        return self.linear("down", self.gated(self.linear("gate", x), self.linear("up", x)))

    def experts(self, x: Node) -> Node:
        shares, ids = ops.route(self.linear("router", x), self.settings.active_experts, self.settings.renormalize)
        self.named(ids, "route")
        self.taps |= {f"{self.prefix}experts": ids, f"{self.prefix}shares": shares}
        inner = self.gated(self.linear("expert_gate", x, ids), self.linear("expert_up", x, ids))
        shares = self.named(ops.reshape(shares, (*ids.shape, 1)), "route")
        terms = ops.apply("mul", self.linear("expert_down", inner, ids), shares)
        return ops.reshape(ops.reduce("sum", terms, [1]), x.shape)
