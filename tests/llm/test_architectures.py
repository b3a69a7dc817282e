"""Declarations, configs and tensors' names: all that is settled before a weight is read."""

import re

import numpy as np
import pytest
from tiny_llms import CONFIG, random_weights, write_checkpoint, write_gguf

import kgen.llm
from kgen.errors import KgenError, KgenWarning, ModelError, SpecError
from kgen.llm.architecture import read_architecture
from kgen.llm.checkpoints import StoredTensor
from kgen.llm.config import read_config
from kgen.llm.formula import formula
from kgen.llm.stored_model import open_stored
from kgen.spec.search import list_specs

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def unread(monkeypatch):
    monkeypatch.setattr(StoredTensor, "read", lambda tensor: pytest.fail(f"{tensor.name} was read"))


def test_every_shipped_declaration_is_named_as_its_file():
    assert [read_architecture(path).name for path in list_specs("model").values()] == list(list_specs("model"))
    assert {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3moe", "gemma3", "phi3"} <= set(list_specs("model"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "unknown architecture 'mamba'. kgen knows .*llama"),
        ({"model_type": None}, "lacks the key model_type"),
        ({"clip_qkv": 8.0}, "'clip_qkv', which is 8.0, changes the arithmetic"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"is_causal": False}, "is_causal is False"),
        ({"hidden_act": "xielu"}, "hidden_act is 'xielu'"),
        ({"hidden_size": None}, "lacks the key hidden_size"),
        ({"hidden_size": "96"}, "hidden_size is '96'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"num_key_value_heads": 4}, "6 query heads cannot share 4"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types is .*linear_attention"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "rope_type is 'spiral'"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}}, "'mrope_section' is unknown"),
        ({"rope_scaling": {"type": "llama3", "factor": 8}}, "needs factor, low_freq_factor"),
        ({"rope_scaling": {"type": "longrope", "long_factor": [1.0], "short_factor": [1.0]}}, "1 numbers, not 16"),
        ({"partial_rotary_factor": 0.1}, "cannot rotate 3 of"),
        ({"intermediate_size": 128}, r"gate_proj.weight' is \[160, 96\], but the config makes it \[128, 96\]"),
        ({"num_hidden_layers": 3}, "lacks the tensor 'model.layers.2"),
        ({"num_hidden_layers": 1}, "no place in 1 layers of qwen3: 'model.layers.1.* and 8 more"),
        ({"tie_word_embeddings": False}, "lacks the tensor 'lm_head.weight'"),
        ({"attention_bias": True}, "lacks the tensor 'model.layers.0.self_attn.q_proj.bias'"),
    ],
)
def test_a_config_is_refused_by_name_before_any_matrix_is_read(tmp_path, unread, changes, message):
    with pytest.raises(ModelError, match=f"^{re.escape(str(tmp_path))}: .*{message}"):
        kgen.llm.load(write_checkpoint(tmp_path, **changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, "lacks the tensor 'model.layers.1.mlp.up_proj.weight'"),
        ({UP: np.zeros((96, 160), np.float32)}, r"is \[96, 160\]"),
        ({UP: np.zeros((160, 96), np.int8)}, "int8"),
        ({"score.weight": np.zeros((2, 96), np.float32)}, "no place .* 'score.weight'"),
        ({"model.norm.bias": np.zeros(96, np.float32)}, "no place .* 'model.norm.bias'"),
        ({UP.replace("weight", "bias"): np.ones(160, np.float32)}, "by its config that layer has no bias"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tmp_path, unread, changes, message):
    weights = {name: array for name, array in (random_weights() | changes).items() if array is not None}
    with pytest.raises(ModelError, match=message):
        kgen.llm.load(write_checkpoint(tmp_path, weights))


@pytest.mark.parametrize(
    "metadata",
    [
        {"attention.clamp_kqv": 8.0},
        {"attention.causal": False},
        {"attention.value_length": 16},
        {"expert_gating_func": 2},
        {"rope.scaling.yarn_log_multiplier": 0.1},
    ],
)
def test_gguf_keys_that_change_the_arithmetic_are_refused(tmp_path, unread, metadata):
    write_gguf(tmp_path / "model.gguf", random_weights(), metadata=metadata)
    with pytest.raises(ModelError, match=next(iter(metadata)).rpartition(".")[2]):
        kgen.llm.load(tmp_path / "model.gguf")


def test_what_tools_leave_in_a_checkpoint_changes_nothing(tmp_path):
    notes = {
        **{"_name_or_path": "x", "unsloth_fixed": True, "unsloth_version": "2025.5", "rope_interleaved": False},
        **{"auto_map": {"AutoModel": "modeling.Model"}, "attention_dropout": 0.1, "pad_token_id": 3, "top_k": 50},
    }
    weights = random_weights()
    weights |= {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32)}
    weights |= {UP.replace("weight", "bias"): np.zeros(160, np.float32)}
    weights |= {"lm_head.weight": weights["model.embed_tokens.weight"].copy()}
    model = open_stored(write_checkpoint(tmp_path, weights, **notes))
    assert model.config == read_config("huggingface", CONFIG)
    assert model.tensors["head"] is model.tensors["embedding"] and "up_bias" not in model.layers[1]
    weights["lm_head.weight"][-1, -1] += 1
    assert open_stored(write_checkpoint(tmp_path / "other", weights)).tensors["head"].name == "lm_head.weight"
    with pytest.warns(KgenWarning, match="'steps', which is 3"):
        read_config("huggingface", CONFIG | {"steps": 3})


def test_gguf_and_config_json_give_the_same_rope(tmp_path):
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 2048, "yarn_beta_fast": 16.0}
    write_gguf(tmp_path / "m.gguf", random_weights(), metadata={f"rope.scaling.{key}": keys[key] for key in keys})
    scaling = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 2048, "beta_fast": 16}
    ours, theirs = open_stored(tmp_path / "m.gguf"), open_stored(write_checkpoint(tmp_path, rope_scaling=scaling))
    assert ours.trained_context == theirs.trained_context == 8192
    assert ours.ropes(100) == theirs.ropes(100) and ours.ropes(100)[0].divisors[-1] == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kv_cache": "q8"}, "kv_cache is .*unknown format 'q8'"),
        ({"kv_cache": "i8"}, "kv_cache is"),
        ({"kv_cache": "q4_k"}, "a head of 32 numbers is not whole blocks of q4_k"),
        ({"context": 0}, "context is a number"),
        ({"context": 2.5}, "context is a number"),
        ({"target": "gpu"}, "gpu"),
    ],
)
def test_bad_arguments(tmp_path, unread, arguments, message):
    with pytest.raises(KgenError, match=message):
        kgen.llm.load(write_checkpoint(tmp_path), **arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("like: lama\ngguf: {names: [a]}", "unknown model 'lama'. Did you mean 'llama'"),
        ("like: mine\ngguf: {names: [a]}", ":2: like: this leads back to itself"),
        ("like: llama", "needs the key `huggingface` or `gguf`"),
        ("version: 2", "reads version 1"),
        ("gguf: {names: [a]}", "gguf.settings: this lacks layers, hidden"),
        ("like: llama\ngguf: {names: [a], settings: {windw: a}}", ":3: gguf.settings.windw: .* 'window'"),
        ("like: llama\ngguf: {names: [a], settings: {hidden: layer}}", "same in all layers"),
        ("like: llama\ngguf: {names: [a], settings: {window: \"open('x')\"}}", "is not allowed"),
        ("like: llama\ngguf: {names: [a], settings: {window: 1 +}}", "cannot parse"),
        ("like: llama\ngguf: {names: [a], tensors: {qnorm: a}}", "Did you mean 'q_norm'"),
        ("like: llama\ngguf: {names: [a], tensors: {q: attn_q}}", "'attn_q' must have {layer}"),
    ],
)
def test_a_bad_declaration_is_refused_with_its_place(tmp_path, monkeypatch, text, message):
    (tmp_path / "mine.yaml").write_text(f"model: mine\n{text}\n")
    monkeypatch.setenv("KGEN_PATH", str(tmp_path))
    with pytest.raises(SpecError, match=message):
        read_architecture("mine")


def test_an_unreadable_spec_stands_in_no_other_models_way(tmp_path, monkeypatch):
    (tmp_path / "draft.yaml").write_text("op: [")
    monkeypatch.setenv("KGEN_PATH", str(tmp_path))
    assert read_config("huggingface", CONFIG).architecture.name == "qwen3"


def test_formulas():
    config = {"a": 6, "b": {"c": [1, 2]}, "d.e": 0.5, "text": "x"}
    values = {"a // 4 + b.c[1] ** 2": 5, "f or -d.e": -0.5, "d": {"e": 0.5}, "1 if a in (5, 6) and not f else 2": 1}
    assert {text: formula(text)(config) for text in values} == values
    for text, message in {"a * f": "f is not given", "text * 10": "text is 'x'", "9 ** 9 ** 9": "no value"}.items():
        with pytest.raises(ValueError, match=message):
            formula(text)(config)
