"""Random graphs, lowered and run, against the evaluator.

Values stay small multiples of powers of two, so that float arithmetic is exact and no rounding can tip over.
"""

import numpy as np
from graph.graph_kit import graph_of, grid, lowered, qdq

from kgen.graph import ops
from kgen.graph.ops import apply
from kgen.ir import dims


def coarse(rng, shape):
    return (rng.integers(-8, 9, shape) / 4).astype(np.float32)


def grown(rng, x, pool):
    """One more node on `x`, whose first axis stays the batch."""

    def pick(*options):
        return options[rng.integers(len(options))]

    def codes(shape, axis):
        scales = 2.0 ** rng.integers(-2, 0, ops.put((1,) * len(shape), axis, pick(1, shape[axis])))
        w = ops.constant(rng.integers(-2, 3, shape), np.int8)
        return pick(ops.dequantize(w, *grid(scales, pick(0, 1), np.int8)), ops.constant(coarse(rng, shape)))

    def snapped(y):
        return qdq(y, pick(0.25, 0.5, 0.5, -0.5), pick(0, 7, 128))

    axis = int(rng.integers(1, x.rank))
    size, order = x.shape[axis], (0, *map(int, 1 + rng.permutation(x.rank - 1)))
    twin = pick(*(node for node in pool if node.shape == x.shape))
    match rng.integers(19):
        case 0 | 1:
            return ops.transpose(x, order)
        case 2:
            return ops.reshape(x, (x.shape[0], *(x.shape[a] for a in order[1:])))
        case 3 if x.rank > 2:
            return ops.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))
        case 4 if x.rank < 5:
            return ops.reshape(
                x, (*x.shape[:axis], *((2, size // 2) if size % 2 == 0 else (1, size)), *x.shape[axis + 1 :])
            )
        case 5:
            return pick(ops.narrow(x, axis, size - 1, size, -1), ops.narrow(x, axis, 0, (size + 1) // 2, 2))
        case 6 if size < 8:
            return ops.concat([x, twin], axis)
        case 7 if size < 8:
            padding, holes = (
                ops.put([(0, 0)] * x.rank, axis, (1, pick(0, 2, -1))),
                ops.put([0] * x.rank, axis, pick(0, 0, 1)),
            )
            return ops.pad(x, ops.constant(pick(0, 0, 1.5), np.float32), padding, holes)
        case 8 | 9:
            return apply(pick("add", "sub", "max"), x, twin)
        case 10:
            shape = [1, *(pick(1, n) for n in x.shape[1:])]
            return apply(pick("add", "min"), ops.constant(coarse(rng, shape)), x)
        case 11:
            axes = [a for a in range(1, x.rank) if a == axis or pick(0, 1)]
            return pick(lambda y: y, lambda y: apply("sub", x, y))(ops.reduce(pick("sum", "max"), x, axes))
        case 12:
            return ops.gather(x, ops.constant(rng.integers(-size, size, 3)), axis)
        case 13:
            letters = "abcde"[: x.rank]
            formula = f"{letters},{letters[axis]}n->{letters.replace(letters[axis], 'n')}"
            return snapped(ops.dot(pick(x, snapped(x)), codes((size, pick(1, 4)), pick(0, 1)), formula))
        case 14 if x.rank > 2:
            w = codes((pick(1, 4), *(3,) * (x.rank - 2), x.shape[-1]), 0)
            return ops.conv(snapped(x), w, [pick(1, 2)] * (x.rank - 2), [(1, 1)] * (x.rank - 2))
        case 15 if x.rank > 2:
            return ops.pool("max", x, (2,) * (x.rank - 2), padding=[(1, 0)] * (x.rank - 2))
        case 16:
            return pick(
                apply("max", x, 0),
                apply("where", apply("less", x, twin), x, 1),
                ops.broadcast(ops.narrow(x, axis, 0, 1), x.shape),
            )
        case 17 if x.rank == 3:
            return snapped(ops.dot(snapped(x), snapped(twin), pick("bmk,bnk->bmn", "bkm,bkn->bnm")))
    return snapped(x)


def check_random_graph(seed, targets):
    rng = np.random.default_rng(seed)
    shape = [int(n) for n in rng.integers(1, 5, rng.integers(1, 4))]
    x = ops.placeholder(np.float32, ([1, 2, dims.symbol("batch")][seed % 3], *shape))
    pool = [x]
    for _ in range(rng.integers(2, 14)):
        pool.append(grown(rng, pool[-min(rng.geometric(0.75), len(pool))], pool))
    graph = graph_of(pool[-1], *(node for node in pool if rng.random() < 0.1), x=x)
    try:
        lowered(graph, {"x": coarse(rng, dims.shape_of(x.shape, {"batch": seed % 4}))}, 0, targets)
    except Exception as error:
        error.add_note(f"seed {seed}:\n{graph}")
        raise
