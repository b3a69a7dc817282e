"""Contractions with experts, several weights or a prologue, for the tests of every target."""

import yaml
from op_specs import op_from

FLOAT = {"dtype": "f32"}
IDS = {"dtype": "i32", "layout": ["T", "S"], "indexes": "E"}


def tensor(layout, keys=FLOAT, **more):
    """`layout` has a letter for each axis."""
    return {**keys, "layout": list(layout), **more}


def contraction(fusion, output, **inputs):
    spec = {"op": "test", "kind": "contraction", "inputs": inputs, "output": output, "fusion": fusion}
    return op_from(yaml.safe_dump(spec, sort_keys=False))


def mixture(gate, up, **x):
    """A prologue, gated experts, a bias for each expert, a scale for each token and a weighted sum."""
    return contraction(
        "silu(gate + bias) * up * shares * scale",
        {"y": tensor("TN")},
        x=tensor("TK", prologue="rms_norm(x + residual, 1e-6) * norm", **x),
        gate=tensor("ENK", gate),
        up=tensor("ENK", up),
        ids=IDS,
        residual=tensor("TK"),
        norm=tensor("K"),
        bias=tensor("EN"),
        shares=tensor("TS"),
        scale=tensor("T"),
    )


def projections(q, k, x=FLOAT):
    """Two outputs of different widths."""
    inputs = {"x": tensor("TK", x), "wq": tensor("NK", q), "wk": tensor("VK", k), "bias": tensor("V")}
    return contraction({"q": "wq", "k": "wk + bias"}, {"q": tensor("TN"), "k": tensor("TV")}, **inputs)


def experts(w, x=FLOAT, rows="TK", y=FLOAT):
    return contraction("acc", {"y": tensor("TSN", y)}, x=tensor(rows, x), w=tensor("ENK", w), ids=IDS)


def sizes(tokens, k, n=21, slots=3, count=5):
    return {"T": tokens, "S": slots, "E": count, "N": n, "V": 9, "K": k}
