"""Programs that JAX exports, against what JAX computes."""

import numpy as np
import pytest
from stablehlo_kit import ran, saved

import kgen

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

RNG = np.random.default_rng(3)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


FILTERS, MATRIX, TABLE = normal(3, 3, 3, 8), normal(8, 8), normal(11, 8)
CODES = RNG.integers(-127, 128, (8, 5), np.int8)


def classifier(x):
    y = lax.conv_general_dilated(x, FILTERS, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    y = lax.reduce_window(jax.nn.relu(y + MATRIX[0]), -jnp.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")
    y = lax.reduce_window(y, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4
    return jax.nn.log_softmax(y.mean((1, 2)) @ MATRIX)


def transformer(tokens):
    x = jnp.asarray(TABLE)[tokens]
    x = x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)
    scores = jnp.where(jnp.tril(jnp.ones((6, 6), bool)), jnp.einsum("bqd,bkd->bqk", x, x @ MATRIX), -1e9)
    x = jax.nn.standardize(jax.nn.softmax(scores) @ x)
    return jax.nn.gelu(x) + jax.nn.gelu(x, approximate=False) + jax.nn.silu(x)


def quantized_by_hand(x):
    scale = jnp.abs(x).max(-1, keepdims=True) / 127
    codes = jnp.clip(jnp.round(x / scale), -127, 127).astype(jnp.int8)
    return lax.dot(codes, CODES, preferred_element_type=jnp.int32) * scale


def shuffled(x):
    y = jnp.concatenate([jnp.pad(x[::-1, 1::2], ((0, 0), (1, 3))), jnp.roll(x, 3, 1)]).T
    best = jnp.argmax(y, 1)
    picked = jnp.take_along_axis(y, best[:, None], 1)
    return jnp.cumsum(y, 0) + picked * best[:, None] + jnp.all(y > -1, 0) + jnp.prod(y, 0)


def in_bfloat16(x):
    return jnp.dot(x.astype(jnp.bfloat16), MATRIX.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


def running(x):
    return lax.cumsum(x, 1, reverse=True) + lax.cummax(x, 1) + lax.cummin(x, 0)


def far_out(x):
    return jnp.sin(x * 2.0**30) + jnp.log(lax.erfc(jnp.abs(x) + 4))


CASES = [
    (running, normal(3, 70)),
    (far_out, normal(3, 8)),
    (classifier, normal(2, 9, 9, 3)),
    (transformer, RNG.integers(0, 11, (2, 6), np.int32)),
    (quantized_by_hand, normal(4, 8)),
    (shuffled, normal(3, 8)),
    (in_bfloat16, normal(4, 8)),
]


def artifact(folder, function, shape, dtype):
    exported = jax.export.export(jax.jit(function))(jax.ShapeDtypeStruct(shape, dtype))
    (folder / "model.mlirbc").write_bytes(exported.mlir_module_serialized)
    return folder / "model.mlirbc"


@pytest.mark.parametrize(("function", "x"), CASES, ids=[function.__name__ for function, _ in CASES])
def test_exported_programs(tmp_path, function, x):
    lowered = jax.jit(function).lower(x)
    want = np.asarray(lowered.compile()(x))
    for path in (saved(tmp_path, lowered.as_text(debug_info=True)), artifact(tmp_path, function, x.shape, x.dtype)):
        np.testing.assert_allclose(ran(path, x), want, rtol=1e-4, atol=1e-5, strict=True)


def test_a_symbolic_batch(tmp_path):
    def function(x):
        return jax.nn.softmax(x.reshape(-1, 8) @ MATRIX + 1)

    path = artifact(tmp_path, function, jax.export.symbolic_shape("2*b, 2, 4"), np.float32)
    model = kgen.compile(path, target="reference")
    for x in (normal(2, 2, 4), normal(6, 2, 4)):
        powers = np.exp(x.reshape(-1, 8) @ MATRIX)
        np.testing.assert_allclose(model.run({"arg0": x})["result0"], powers / powers.sum(1, keepdims=True), rtol=1e-4)
    with pytest.raises(kgen.KgenError, match="remainder 1"):
        model.run({"arg0": normal(3, 2, 4)})


def test_bytecode_names_the_line_of_its_source(tmp_path):
    with pytest.raises(kgen.KgenError, match=r"stablehlo.sort \(line \d+ of .*test_stablehlo_jax.py\)"):
        kgen.compile(artifact(tmp_path, lambda x: lax.sort(x), (4,), np.float32))
