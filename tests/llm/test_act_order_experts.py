"""GPTQ finds an order of columns for each expert."""

import checkpoints
import numpy as np
import pytest
import tiny_llms
from model_folders import write_folder

import kgen.llm
from kgen.llm.checkpoints import open_model


@pytest.mark.slow
def test_each_expert_takes_the_input_in_its_own_order(tmp_path):
    config = tiny_llms.CONFIG | {"model_type": "qwen3_moe", "num_hidden_layers": 1, "moe_intermediate_size": 64}
    config |= {"num_experts": 3, "num_experts_per_tok": 2}
    rng, block = np.random.default_rng(0), "model.layers.0.mlp"
    floats = {name: array for name, array in tiny_llms.random_weights(config).items() if block not in name}
    floats[f"{block}.gate.weight"] = rng.normal(0, 0.1, (3, 96)).astype(np.float32)
    stored = dict(floats)
    for matrix, shape in {"gate": (64, 96), "up": (64, 96), "down": (96, 64)}.items():
        for expert in range(3):
            arrays = checkpoints.gptq(*shape, group=32)[0]
            arrays["g_idx"] = rng.permutation(arrays["g_idx"])
            stored |= {f"{block}.experts.{expert}.{matrix}_proj.{name}": array for name, array in arrays.items()}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    quantized = write_folder(tmp_path / "gptq", stored, config | {"quantization_config": settings})
    decoded = {name: tensor.values() for name, tensor in open_model(quantized).tensors.items()}
    got, wanted = (
        kgen.llm.load(folder, a8=False, kv_cache="f32").sequence().feed(tiny_llms.random_tokens(9), all_logits=True)
        for folder in (quantized, write_folder(tmp_path / "floats", decoded, config))
    )
    assert tiny_llms.error(got, wanted) < 1e-5
