"""Each tool's layout, decoded by that tool's rule."""

import json

import checkpoints
import ml_dtypes
import numpy as np
import pytest
from checkpoints import packed
from model_folders import BF16, E4M3, write_folder

from kgen.errors import ModelError
from kgen.llm.checkpoints import Activations, open_model, stack
from kgen.ops.library import op_for_format
from kgen.runtime import dispatch, prepare

LAYER = "model.layers.0.mlp.up_proj"
NF4 = [-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635]
NF4 += [-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725]
NF4 += [0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0]
FP4 = np.float32([0, 0.0625, 8, 12, 4, 6, 2, 3, -0, -0.0625, -8, -12, -4, -6, -2, -3]) / np.float32(12)


def rng():
    return np.random.default_rng(0)


def scales_for(shape, block, dtype):
    """Random scales for blocks, and the scale of each weight."""
    grid = [-(-size // (step or size)) for size, step in zip(shape, block, strict=True)]
    scales = rng().uniform(0.01, 1, grid).astype(dtype)
    each = scales.astype(float).repeat(block[0] or shape[0], 0).repeat(block[1] or shape[1], 1)
    return scales, each[: shape[0], : shape[1]]


def gptq(n=32, k=256, bits=4, group=64, label="gptq", order="plain"):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "checkpoint_format": label}
    return config | {"desc_act": order != "plain"}, *checkpoints.gptq(
        n, k, bits, k if group < 0 else group, label, order
    )


def awq(group=64):
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}
    return config, *checkpoints.awq(24, 192, 192 if group < 0 else group)


def compressed(layout, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs, "output_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"g": group},
        "ignore": ["lm_head"],
    }


def ct_packed(bits=4, group=64, symmetric=True, act_order=False, n=20, k=192):
    q, (scales, each) = rng().integers(0, 1 << bits, (n, k)), scales_for((n, k), (1, group), BF16)
    zeros = np.full(scales.shape, 1 << bits - 1) if symmetric else rng().integers(0, 1 << bits, scales.shape)
    g_idx = np.arange(k, dtype=np.int32) // (group or k)
    arrays = {"weight_packed": packed(q, bits, np.int32), "weight_scale": scales, "weight_shape": np.int64([n, k])}
    if not symmetric:
        arrays["weight_zero_point"] = packed(zeros.T, bits, np.int32).T
    if act_order:
        arrays["weight_g_idx"] = g_idx = rng().permutation(g_idx)
        each = scales.astype(float)[:, g_idx]
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    config = compressed(
        "pack-quantized", type="int", num_bits=bits, symmetric=symmetric, actorder=act_order, **strategy
    )
    return config, arrays, each * (q - zeros[:, g_idx])


def scaled(dtype, block, scale_type=np.float32, shape=(40, 176)):
    q, (scales, each) = rng().normal(0, 30, shape).astype(dtype), scales_for(shape, block, scale_type)
    return q, scales, each * q.astype(float)


def ct_bytes(dtype, block, **strategy):
    q, scales, weights = scaled(dtype, block, BF16)
    kind = "int" if dtype == np.int8 else "float"
    inputs = {"type": kind, "num_bits": 8, "strategy": "tensor", "dynamic": False}
    arrays = {"weight": q, "weight_scale": scales[0] if block == (0, 0) else scales, "input_scale": np.float32([0.25])}
    return compressed(f"{kind}-quantized", inputs, type=kind, num_bits=8, **strategy), arrays, weights


def fp4(group, n=12, k=96):
    """Packed codes, their scales, and the weights. Scales for 16 are E4M3, and those for 32 are exponents."""
    q = rng().integers(0, 16, (n, k), np.uint8)
    scales, each = scales_for((n, k), (1, group), E4M3 if group == 16 else ml_dtypes.float8_e8m0fnu)
    levels = q.view(ml_dtypes.float4_e2m1fn).astype(float)
    return packed(q, 4), scales if group == 16 else scales.view(np.uint8), each * levels


def ct_nvfp4():
    q, scales, weights = fp4(16, k=208)
    numbers = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    arrays = {"weight_packed": q, "weight_scale": scales, "weight_global_scale": np.float32([37])}
    config = compressed("nvfp4-pack-quantized", numbers | {"dynamic": "local"}, **numbers)
    return config, arrays | {"input_global_scale": np.float32([8])}, weights / 37


def ct_mxfp4():
    q, scales, weights = fp4(32)
    config = compressed("mxfp4-pack-quantized", type="float", num_bits=4, strategy="group", group_size=32)
    return config, {"weight_packed": q, "weight_scale": scales}, weights


def fp8(block=(128, 128), scale_type=np.float32):
    q, scales, weights = scaled(E4M3, block, scale_type, (200, 272))
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(block)}
    return config, {"weight": q, "weight_scale_inv": scales}, weights


def fp8_static():
    q, scales, weights = scaled(E4M3, (0, 0))
    arrays = {"weight": q, "weight_scale": scales[0, 0], "input_scale": np.float32(0.5)}
    return {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}, arrays, weights


def modelopt():
    arrays, weights = checkpoints.modelopt(12, 80)
    return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, arrays | {"input_scale": np.float32(2)}, weights


def bnb(levels="nf4", nested=True, n=96, k=320):
    q, table, count = rng().integers(0, 16, n * k), np.float32(NF4 if levels == "nf4" else FP4), -(-n * k // 64)
    state, absmax = {"quant_type": levels, "blocksize": 64, "shape": [n, k]}, rng().random(count, np.float32)
    arrays = {"weight": np.uint8(q[::2] << 4 | q[1::2])[:, None], "weight.quant_map": table, "weight.absmax": absmax}
    if nested:
        codes, inner = rng().integers(0, 256, count, np.uint8), np.linspace(-1, 1, 256, dtype=np.float32) ** 3
        outer = absmax[: -(-count // 256)]
        arrays |= {"weight.absmax": codes, "weight.nested_absmax": outer, "weight.nested_quant_map": inner}
        state |= {"nested_blocksize": 256, "nested_offset": 1.1}
        absmax = inner[codes] * outer[np.arange(count) // 256] + np.float32(1.1)
    arrays[f"weight.quant_state.bitsandbytes__{levels}"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": levels}
    return config, arrays, (table[q] * absmax[np.arange(n * k) // 64]).reshape(n, k)


def mlx(bits=4, group=64, n=10, k=128):
    q, (scales, each) = rng().integers(0, 1 << bits, (n, k)), scales_for((n, k), (1, group), np.float16)
    arrays = {"weight": packed(q, bits, np.uint32), "scales": -scales, "biases": scales[::-1]}
    return {"group_size": group, "bits": bits}, arrays, each[::-1] - each * q


def mlx_fp4(mode, group):
    q, scales, weights = fp4(group)
    arrays = {"weight": q.view(np.uint32), "scales": scales.view(np.uint8)}
    return {"group_size": group, "bits": 4, "mode": mode}, arrays, weights


CASES = {
    "gptq": gptq,
    "gptq v2, 3 bits": lambda: gptq(bits=3, label="gptq_v2"),
    "gptq act-order": lambda: gptq(order="act"),
    "gptq by rows": lambda: gptq(k=416, bits=8, group=-1),
    "awq": awq,
    "awq by rows": lambda: awq(-1),
    "w4a16": ct_packed,
    "w4a16 with zero points and act-order": lambda: ct_packed(symmetric=False, act_order=True),
    "w3a16 with zero points": lambda: ct_packed(3, symmetric=False),
    "w8a16 by rows": lambda: ct_packed(8, 0, symmetric=False, k=200),
    "w8a8": lambda: ct_bytes(np.int8, (1, 0), strategy="channel"),
    "w8a8 in groups": lambda: ct_bytes(np.int8, (1, 32), strategy="group", group_size=32),
    "fp8 by tensor": lambda: ct_bytes(E4M3, (0, 0), strategy="tensor"),
    "fp8 by block": lambda: ct_bytes(E4M3, (16, 64), strategy="block", block_structure=[16, 64]),
    "nvfp4": ct_nvfp4,
    "mxfp4": ct_mxfp4,
    "block fp8": fp8,
    "block fp8 with exponents": lambda: fp8(scale_type=ml_dtypes.float8_e8m0fnu),
    "static fp8": fp8_static,
    "modelopt": modelopt,
    "nf4": bnb,
    "nf4 across rows": lambda: bnb(n=7, k=96),
    "fp4": lambda: bnb("fp4", nested=False),
    **{f"mlx {bits}": lambda bits=bits: mlx(bits) for bits in (2, 3, 4, 5, 6, 8)},
    "mlx mxfp4": lambda: mlx_fp4("mxfp4", 32),
    "mlx nvfp4": lambda: mlx_fp4("nvfp4", 16),
}


def named(arrays, layer=LAYER):
    return {f"{layer}.{name}": array for name, array in arrays.items()}


def opened(folder, config, arrays, shards=1):
    key = "quantization_config" if "quant_method" in config else "quantization"
    return open_model(write_folder(folder, arrays, {key: config}, shards))


@pytest.mark.parametrize("case", CASES)
def test_a_layer_is_one_tensor_with_its_tools_values(case, tmp_path):
    config, arrays, weights = CASES[case]()
    files = opened(tmp_path, config, named(arrays) | {f"{LAYER}.bias": np.ones(3, BF16)}, shards=2)
    assert sorted(files.tensors) == [f"{LAYER}.bias", f"{LAYER}.weight"] and list(files.config) == ["model_type"]
    tensor, weights = files.tensor(f"{LAYER}.weight", weights.shape), weights.astype(np.float32)
    np.testing.assert_array_equal(tensor.values(), weights)
    assert tensor.nbytes < 1.7 * sum(np.asarray(array).nbytes for array in arrays.values())
    both = stack("both", [tensor.rows(slice(1, 4)), tensor.rows(np.array([6, 0, 5]))])
    np.testing.assert_array_equal(both.values(), weights[[[1, 2, 3], [6, 0, 5]]])
    op = op_for_format("dequantize_F", tensor.format)
    np.testing.assert_array_equal(dispatch(op, {"w": both.matrix(1).read()}, target="reference"), weights[[6, 0, 5]])


@pytest.mark.parametrize("case", ["block fp8", "nf4 across rows", "w4a16 with zero points and act-order"])
def test_kernels_take_what_is_read(case, tmp_path):
    config, arrays, weights = CASES[case]()
    tensor = opened(tmp_path, config, named(arrays)).tensors[f"{LAYER}.weight"]
    x = rng().normal(size=(1, weights.shape[1])).astype(np.float32)
    y = dispatch(prepare(op_for_format("linear_F", tensor.format), {"w": tensor.read()}), {"x": x})
    assert np.linalg.norm(y - x @ weights.T) < 1e-5 * np.linalg.norm(y)


@pytest.mark.parametrize("case", CASES)
def test_an_array_that_is_missing_or_misshapen_is_named_at_once(case, tmp_path):
    config, arrays, _ = CASES[case]()
    for name, array in arrays.items():
        longer = np.concatenate([np.atleast_1d(array)] * 3)
        with pytest.raises(ModelError, match=LAYER):
            opened(tmp_path, config, named(arrays | {name: longer})).tensor(f"{LAYER}.weight", _.shape)
        if ("act-order" in case or name != "g_idx") and case != "modelopt":
            with pytest.raises(ModelError, match=LAYER):
                rest = {key: value for key, value in arrays.items() if key != name}
                opened(tmp_path, config, named(rest)).tensor(f"{LAYER}.weight")


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("gptq", None),
        ("w8a8", Activations("i8", None, 0.25)),
        ("nvfp4", Activations("e2m1", 16, 0.125)),
        ("block fp8", Activations("e4m3", 128)),
        ("static fp8", Activations("e4m3", None, 0.5)),
        ("modelopt", Activations("e2m1", 16, 2)),
    ],
)
def test_declared_activations(case, expected, tmp_path):
    config, arrays, _ = CASES[case]()
    assert opened(tmp_path, config, named(arrays)).tensors[f"{LAYER}.weight"].activations == expected


def assert_layers(folder, config, layers):
    arrays = {key: array for name, (_, own, _) in layers.items() for key, array in named(own, name).items()}
    tensors = opened(folder, config, arrays).tensors
    assert len(tensors) == len(layers)
    for name, (_, _, weights) in layers.items():
        np.testing.assert_array_equal(tensors[f"{name}.weight"].values(), weights.astype(np.float32))


def test_layers_of_one_checkpoint_may_differ(tmp_path):
    floats = {}, {"weight": np.ones((2, 8), BF16)}, np.ones((2, 8))
    layers = {"m.0.up": gptq(), "m.1.up": gptq(bits=8, group=32), "m.1.down": gptq(bits=2), "m.2.up": floats}
    dynamic = {r"-:m\.2": {}, r"+:.*\.down": {"bits": 2}, r"m\.1\.": {"bits": 8, "group_size": 32}}
    assert_layers(tmp_path, gptq()[0] | {"dynamic": dynamic}, layers)

    layers = {"m.0.up": ct_packed(), "m.0.down": ct_nvfp4(), "m.1.down": CASES["w8a8"](), "lm_head": floats}
    groups = {
        target: config["config_groups"]["g"] | {"targets": [target], "format": config["format"]}
        for target, (config, _, _) in zip(["Linear", "re:.*down$", "m.1.down"], layers.values(), strict=False)
    }
    assert_layers(tmp_path, ct_packed()[0] | {"format": "mixed-precision", "config_groups": groups}, layers)

    layers = {"m.up": mlx(), "m.down": mlx(6, 32), "lm_head": floats}
    assert_layers(tmp_path, mlx()[0] | {"m.up": True, "m.down": mlx(6, 32)[0], "lm_head": False}, layers)


def test_mlxs_stacked_experts_get_their_usual_names(tmp_path):
    own, arrays, weights = mlx(8)
    stacked = {name: array.reshape(2, 5, -1) for name, array in arrays.items()}
    name = "m.block_sparse_moe.switch_mlp.down_proj"
    tensors = opened(tmp_path, mlx()[0] | {name: own}, named(stacked, name)).tensors
    np.testing.assert_array_equal(tensors["m.block_sparse_moe.experts.1.w2.weight"].values(), np.float32(weights[5:]))


@pytest.mark.parametrize(
    ("file", "case", "settings"),
    [
        ("quantize_config.json", "gptq v2, 3 bits", {"bits": 3, "group_size": 64, "format": "gptq_v2"}),
        ("quant_config.json", "awq", {"w_bit": 4, "q_group_size": 64, "version": "GEMM", "zero_point": True}),
        ("hf_quant_config.json", "modelopt", {"producer": {}, "quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_settings_in_a_file_of_their_own(file, case, settings, tmp_path):
    _, arrays, weights = CASES[case]()
    (write_folder(tmp_path, named(arrays)) / file).write_text(json.dumps(settings))
    np.testing.assert_array_equal(open_model(tmp_path).tensors[f"{LAYER}.weight"].values(), weights)


def with_weights(config, **changed):
    group = config["config_groups"]["g"]
    return {"config_groups": {"g": group | {"weights": group["weights"] | changed}}}


@pytest.mark.parametrize(
    ("case", "changed", "message"),
    [
        ("gptq", {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"rotation": "hadamard"}, "rotation is 'hadamard'"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("gptq", {"bits": "4"}, "bits is '4'"),
        ("gptq", {"group_size": 0}, "group_size is 0"),
        ("gptq", {"dynamic": {".*": {"adapter": {"rank": 8}}}}, "adapter"),
        ("gptq", {"outlier_columns": 8}, "outlier_columns is 8. kgen does not know this key"),
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("w4a16", {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        ("w4a16", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        ("w4a16", {"format": "marlin-24"}, "format is 'marlin-24'"),
        ("w8a8", with_weights(CASES["w8a8"]()[0], symmetric=False), r"config_groups\.g\.weights\.symmetric"),
        ("nvfp4", with_weights(ct_nvfp4()[0], group_size=32), "group_size is 32"),
        ("block fp8", {"expert_dtype": "fp4"}, "expert_dtype"),
        ("block fp8", {"weight_block_size": [128]}, "weight_block_size"),
        ("modelopt", {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("nf4", {"load_in_8bit": True}, "load_in_8bit"),
        ("mlx 4", {"mode": "dwq"}, "mode is 'dwq'"),
    ],
)
def test_what_changes_the_arithmetic_is_refused_before_the_weights_are_opened(case, changed, message, tmp_path):
    config = CASES[case]()[0] | changed
    key = "quantization_config" if "quant_method" in config else "quantization"
    (tmp_path / "config.json").write_text(json.dumps({key: config}))
    with pytest.raises(ModelError, match=message):
        open_model(tmp_path)


def test_codes_are_never_taken_for_floats(tmp_path):
    with pytest.raises(
        ModelError, match=r"up_proj\.weight is float8_e4m3fn, but config\.json declares no quantization"
    ):
        open_model(write_folder(tmp_path, named(fp8()[1])))


def test_a_pattern_that_is_wrong_is_named(tmp_path):
    config, arrays, _ = gptq()
    with pytest.raises(ModelError, match=r"cannot use the pattern '\('"):
        opened(tmp_path, config | {"dynamic": {"(": {"bits": 8}}}, named(arrays))


def test_experts_are_stacked_only_if_they_are_alike(tmp_path):
    config, arrays, _ = gptq(k=224, order="act")
    layers = named(arrays, "a") | named(arrays | {"g_idx": arrays["g_idx"][::-1]}, "b") | named(gptq(64, 224)[1], "c")
    a, b, c = opened(tmp_path, config, layers).tensors.values()
    np.testing.assert_array_equal(stack("experts", [a, b]).values(), [a.values(), b.values()])
    np.testing.assert_array_equal(stack("experts", [a, b]).matrix(1).values(), b.values())
    with pytest.raises(ModelError, match=r"c\.weight is gptq_group64 \[64, 224\]"):
        stack("experts", [a, c])
