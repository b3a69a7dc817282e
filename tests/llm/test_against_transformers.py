"""Each architecture with its options, as transformers saves it and computes it in float32."""

import json
import re

import numpy as np
import pytest
from commands import ROOT
from tiny_llms import error

import kgen.llm

pytestmark = pytest.mark.slow

SIZES = {
    **{"vocab_size": 101, "hidden_size": 72, "intermediate_size": 88, "num_hidden_layers": 3, "pad_token_id": 0},
    **{"num_attention_heads": 3, "num_key_value_heads": 1, "max_position_embeddings": 128, "eos_token_id": 1},
}
ORIGINAL = {"original_max_position_embeddings": 32}
LONG = {"long_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0], "short_factor": [1.0] * 6, "partial_rotary_factor": 0.5}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 9, "sliding_window": 7, "final_logit_softcapping": 2.0}
GEMMA |= {"sliding_window_pattern": 2}


def rope(kind, **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 700.0, **keys}}


LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}
ODD_YARN = rope("yarn", factor=4.0, beta_fast=4.0, truncate=False, mscale=2.0, mscale_all_dim=0.5, **ORIGINAL)
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.5, "logits_scaling": 4.0}
CASES = {
    "llama": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, **rope("linear", factor=3.0)}),
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 40, **rope("dynamic", factor=2.0)}),
    "mixtral": ("mixtral", {"num_local_experts": 3, "num_key_value_heads": 3}),
    "qwen2": ("qwen2", LATE_WINDOW | rope("yarn", factor=4.0, **ORIGINAL)),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True, **ODD_YARN}),
    "qwen3moe": ("qwen3_moe", {**EXPERTS, "mlp_only_layers": [1]}),
    "qwen3moe, stacked": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True, "decoder_sparse_step": 2}),
    "gemma3": ("gemma3_text", {**GEMMA, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "phi3": ("phi3", {"sliding_window": 30, **ORIGINAL, **rope("longrope", **LONG)}),
    "granite, as the manual declares it": ("granite", GRANITE),
}


def saved(folder, model_type, options, is_stacked=False):
    """Returns tokens and their logits."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(SIZES | options)))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    tokens = torch.randint(SIZES["vocab_size"], (1, 70))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(float("norm" in name), 0.3 if weight.ndim == 1 else weight.shape[-1] ** -0.5)
        logits = model(tokens).logits
    model.save_pretrained(folder, save_original_format=not is_stacked)
    return tokens[0].numpy(), logits[0].numpy()


def as_version_4(config):
    parameters = config.pop("rope_parameters")
    if local := parameters.get("sliding_attention"):
        config |= {"rope_local_base_freq": local["rope_theta"], "sliding_window_pattern": 2}
        parameters = parameters["full_attention"]
    config.pop("layer_types", None)
    config |= {key: parameters.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in parameters}
    kind = parameters.pop("rope_type")
    return config | {"rope_scaling": None if kind == "default" else {"type": kind, **parameters}}


def check(folder, tokens, want):
    sequence = kgen.llm.load(folder, a8=False, kv_cache="f32").sequence()
    got = np.concatenate(
        [sequence.feed(tokens[:60], all_logits=True), *(sequence.feed([t])[None] for t in tokens[60:])]
    )
    assert error(got, want) < 2e-5


@pytest.mark.parametrize("name", CASES)
def test_logits(tmp_path, monkeypatch, name):
    [declaration] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/language-models.md").read_text("utf-8"), re.DOTALL)
    (tmp_path / "granite.yaml").write_text(declaration)
    monkeypatch.setenv("KGEN_PATH", str(tmp_path))
    tokens, want = saved(tmp_path, *CASES[name], is_stacked="stacked" in name)
    check(tmp_path, tokens, want)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(as_version_4(json.loads(path.read_text()))))
    check(tmp_path, tokens, want)


def test_the_language_model_of_a_multimodal_gemma(tmp_path):
    from safetensors.numpy import load_file, save_file

    tokens, want = saved(tmp_path, *CASES["gemma3"])
    config = {"model_type": "gemma3", "vision_config": {"hidden_size": 8}, "mm_tokens_per_image": 256}
    config["text_config"] = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = {f"language_model.{name}": array for name, array in load_file(tmp_path / "model.safetensors").items()}
    save_file(weights | {"vision_tower.patch.weight": np.ones(3, np.float32)}, tmp_path / "model.safetensors")
    check(tmp_path, tokens, want)
