"""Tiny Qwen3 models with random weights, as checkpoints or GGUF files, and their logits in float64 NumPy."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file

CONFIG = {
    **{"model_type": "qwen3", "vocab_size": 77, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2},
    **{"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 4096},
    **{"rms_norm_eps": 1e-5, "rope_theta": 5000.0, "tie_word_embeddings": True},
}


def random_weights(config=CONFIG, seed=0):
    rng, hidden, head, width = (
        np.random.default_rng(seed),
        config["hidden_size"],
        config["head_dim"],
        config["intermediate_size"],
    )
    q, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        **{"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)},
        **{"self_attn.q_proj": (q, hidden), "self_attn.k_proj": (kv, hidden), "self_attn.v_proj": (kv, hidden)},
        **{"self_attn.q_norm": (head,), "self_attn.k_norm": (head,), "self_attn.o_proj": (hidden, q)},
        **{"mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden), "mlp.down_proj": (hidden, width)},
    }
    shapes = {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in layer.items()}
    return {
        f"model.{name}.weight": np.float32(
            rng.normal(0, shape[1] ** -0.5, shape) if shape[1:] else rng.uniform(0.5, 1.5, shape)
        )
        for name, shape in shapes.items()
    }


def write_checkpoint(folder, weights=None, **changes):
    config = CONFIG | changes
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(random_weights() if weights is None else weights, folder / "model.safetensors")
    return folder


def write_gguf(path, weights, kind="Q8_0", metadata=None):
    """Returns the weights as the file holds them."""
    writer, kind = gguf.GGUFWriter(path, "qwen3"), gguf.GGMLQuantizationType[kind]
    keys = {
        **{"block_count": "num_hidden_layers", "context_length": "max_position_embeddings"},
        **{"embedding_length": "hidden_size", "feed_forward_length": "intermediate_size"},
        **{"attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads"},
        **{"attention.key_length": "head_dim", "attention.value_length": "head_dim"},
        **{"attention.layer_norm_rms_epsilon": "rms_norm_eps", "rope.freq_base": "rope_theta"},
    }
    for key, value in ({key: CONFIG[own] for key, own in keys.items()} | (metadata or {})).items():
        writer.add_key_value(f"qwen3.{key}", value, gguf.GGUFValueType.get_type(value))
    names, held = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, CONFIG["num_hidden_layers"]), dict(weights)
    for name, array in weights.items():
        stored = gguf.quantize(array, kind) if array.ndim == 2 else array
        writer.add_tensor(names.get_name(name, (".weight",)), stored, raw_dtype=kind if array.ndim == 2 else None)
        held[name] = gguf.dequantize(stored, kind) if array.ndim == 2 else array
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return held


def forward(weights, tokens, seen=None):
    """The logits after each token. `seen` gets the input of each matrix."""
    count, size, seen = len(tokens), CONFIG["head_dim"], {} if seen is None else seen
    turns = np.exp(1j * np.outer(np.arange(count), CONFIG["rope_theta"] ** -(np.arange(0, size, 2) / size)))[:, None]

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + CONFIG["rms_norm_eps"]) * weights[f"model.{name}.weight"]

    def linear(x, name):
        seen[name] = x
        return x @ weights[f"model.{name}.weight"].T

    def rope(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    x = weights["model.embed_tokens.weight"][tokens].astype(np.float64)
    for at in (f"layers.{i}." for i in range(CONFIG["num_hidden_layers"])):
        normed = norm(x, at + "input_layernorm")
        q, k, v = (linear(normed, f"{at}self_attn.{name}_proj").reshape(count, -1, size) for name in "qkv")
        q, k = rope(norm(q, at + "self_attn.q_norm")), rope(norm(k, at + "self_attn.k_norm"))
        k, v = (each.repeat(q.shape[1] // each.shape[1], 1).swapaxes(0, 1) for each in (k, v))
        shares = np.tril(np.exp(q.swapaxes(0, 1) @ k.swapaxes(1, 2) / size**0.5))
        mixed = (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1)
        x = x + linear(mixed.reshape(count, -1), at + "self_attn.o_proj")
        normed = norm(x, at + "post_attention_layernorm")
        gate, up = linear(normed, at + "mlp.gate_proj"), linear(normed, at + "mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, at + "mlp.down_proj")
    return linear(norm(x, "norm"), "embed_tokens")


def error(got, want):
    """The worst row's, relative to its norm."""
    assert got.shape == want.shape
    return np.nan_to_num(np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1), nan=np.inf).max()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, CONFIG["vocab_size"], count)
