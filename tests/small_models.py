"""Small models with a symbolic batch, for the tests of targets, headers and commands."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx
from graph.graph_kit import Net


class Sample(NamedTuple):
    proto: onnx.ModelProto
    feed: Callable[..., dict[str, np.ndarray]]  # of a batch and a seed
    tolerance: float


def _codes(net, rng, shape, scale, most=127):
    return net.DequantizeLinear(rng.integers(-most, most + 1, shape, np.int8), scale)


def _floats(*shape):
    return lambda batch, seed=0: {"x": np.random.default_rng(seed).standard_normal((batch, *shape), np.float32)}


def convolutional():
    """A residual block on codes, a pool and a classifier. Its scales are powers of two, so every target is exact."""
    net, rng = Net(), np.random.default_rng(0)
    x = net.qdq(net.input(np.zeros((1, 3, 8, 8), "f4"), shape=["batch", 3, 8, 8]), 2**-5, np.uint8(128))
    a = net.Conv(x, _codes(net, rng, (16, 3, 3, 3), 2**-9), pads=[1] * 4, name="stem")
    a = net.qdq(net.Relu(a), 2**-6, np.uint8(0))
    b = net.Conv(a, _codes(net, rng, (16, 16, 3, 3), 2**-10), pads=[1] * 4, name="block")
    b = net.qdq(net.Relu(net.Add(a, b)), 2**-5, np.uint8(0))
    pooled = net.qdq(net.MaxPool(b, kernel_shape=[4, 4], strides=[4, 4], name="pool"), 2**-5, np.uint8(0))
    y = net.MatMul(net.Flatten(pooled), _codes(net, rng, (64, 10), 2**-10), name="classifier")
    return Sample(net.model(y), _floats(3, 8, 8), 0)


def encoder():
    """An embedding, a norm and attention, with positions that depend on the sequence's length."""
    net, rng = Net(), np.random.default_rng(1)
    ids = net.input(np.zeros((1, 1), np.int64), "ids", ["batch", "seq"])
    positions = net.Range(np.int64(0), net.Gather(net.Shape(ids), np.int64(1)), np.int64(1))
    x = net.Add(net.Gather(rng.random((30, 32), "f4"), ids), net.Gather(rng.random((16, 32), "f4"), positions))
    x = net.LayerNormalization(x, rng.random(32, "f4"), name="norm")
    scores = net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]), name="scores"))

    def feed(batch, seed=0):
        return {"ids": np.random.default_rng(seed).integers(0, 30, (batch, 7))}

    return Sample(net.model(x, scores), feed, 1e-4)


def stacked_rows():
    """A product on packed weights, whose rows of 20 bytes follow a first row in a concat."""
    net, rng = Net(), np.random.default_rng(2)
    x = net.input(np.zeros((1, 64), "f4"), shape=["batch", 64])
    y = net.MatMul(x, _codes(net, rng, (64, 5), 2**-4, 7), name="packed")
    return Sample(net.model(net.Concat(rng.random((1, 5), "f4"), y, axis=0)), _floats(64), 1e-3)


def wide_layer():
    """One product of codes, which on Hopper takes the copy engine. They are a slice that starts at an odd address."""
    net, rng = Net(), np.random.default_rng(3)
    x = net.QuantizeLinear(net.input(np.zeros((1, 256), "f4"), shape=["batch", 256]), 2**-5, np.uint8(128))
    flat = net.Concat(np.uint8([9]), net.Reshape(x, np.int64([-1])), axis=0)
    x = net.Reshape(net.Slice(flat, np.int64([1]), np.int64([2**40])), net.Shape(x))
    x = net.DequantizeLinear(x, 2**-5, np.uint8(128))
    return Sample(net.model(net.MatMul(x, _codes(net, rng, (256, 128), 2**-9), name="wide")), _floats(256), 0)


def recurrent():
    """An LSTM over the batch as its steps. Its rows of 20 bytes advance to addresses that are not aligned."""
    net, rng = Net(), np.random.default_rng(4)
    x = net.input(np.zeros((1, 1, 4), "f4"), shape=["batch", 1, 4])
    weights = (rng.standard_normal((1, 20, depth), "f4") for depth in (4, 5))
    return Sample(net.model(*net.LSTM(x, *weights, hidden_size=5, outputs=3, name="lstm")), _floats(1, 4), 1e-5)


def decoder():
    """4-bit weights, GroupQueryAttention, attention that is spelled out, and experts. One row is all masked."""
    net, rng, contrib = Net(23), np.random.default_rng(5), {"domain": "com.microsoft"}

    def floats(*shape, size=1):
        return rng.standard_normal(shape, "f4") * np.float32(size)

    def codes(*shape):
        return rng.integers(0, 256, shape, np.uint8)

    x = net.input(np.zeros((1, 4, 32), "f4"), shape=["batch", 4, 32])
    normed = net.RMSNormalization(x, floats(32))
    qkv = net.MatMulNBits(normed, codes(64, 1, 16), floats(64, 1, size=0.03), K=32, N=64, block_size=32, **contrib)
    inputs = qkv, *[None] * 4, net.Expand(np.int32(3), net.Shape(x, end=1)), np.int32(4), floats(4, 8), floats(4, 8)
    x, *_ = net.GroupQueryAttention(*inputs, num_heads=2, kv_num_heads=1, do_rotary=1, outputs=3, **contrib)
    mask = np.triu(np.full((4, 4), -np.inf, "f4"), 1)
    mask[2] = np.finfo("f4").min
    x = net.MatMul(net.Softmax(net.Add(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1])), mask), axis=-1), x)
    router = net.Reshape(net.MatMul(x, floats(32, 3)), np.int64([-1, 3]))
    weights = [part for _ in "12" for part in (codes(3, 32, 16), floats(3, 32, size=0.03), None)]
    return Sample(net.model(net.QMoE(x, router, *weights, k=2, **contrib)), _floats(4, 32), 2e-4)
