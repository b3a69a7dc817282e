"""Writing a model again, as GGUF or as a folder, and reading importance matrices."""

import json
import struct

import gguf
import numpy as np
import pytest
import safetensors
import tiny_llms
from model_folders import write_folder
from tiny_tokenizers import TEXTS, byte_level, sentencepiece, write_tokenizer

from kgen.errors import KgenWarning, ModelError
from kgen.formats.definition import random_blocks
from kgen.llm.checkpoints import StoredTensor, open_model
from kgen.llm.imatrix import importance_for
from kgen.llm.stored_model import open_stored
from kgen.llm.text.loading import load_tokenizer
from kgen.llm.writers import write_model
from kgen.spec.format import read_format

UP, EMBEDDING = "model.layers.0.mlp.up_proj.weight", "model.embed_tokens.weight"
ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LONG = {
    "type": "longrope",
    "short_factor": [1.0 + i / 9 for i in range(12)],
    "long_factor": [2.0 + i for i in range(12)],
}
EXPERTS = {"num_experts_per_tok": 2}
ARCHITECTURES = {
    "llama": {"rope_scaling": LLAMA_3, "attention_bias": True, "tie_word_embeddings": False},
    "mixtral": {"num_local_experts": 3, **EXPERTS},
    "qwen2": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 32, "norm_topk_prob": True, **EXPERTS},
    "gemma3_text": {"sliding_window": 8, "sliding_window_pattern": 2, "query_pre_attn_scalar": 32}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": {"rope_scaling": LONG, "partial_rotary_factor": 0.75, "pad_token_id": 0, **ORIGINAL},
}


def checkpoint(folder, model_type="qwen3", **changes):
    """With transformers' names, and random weights."""
    config = tiny_llms.CONFIG | {"model_type": model_type, "vocab_size": 320, "num_attention_heads": 3}
    config |= {"num_key_value_heads": 1} | ARCHITECTURES.get(model_type, {}) | changes
    weights, rng = tiny_llms.random_weights(config), np.random.default_rng(1)
    if model_type not in ("qwen3", "qwen3_moe", "gemma3_text"):
        weights = {
            name: array for name, array in weights.items() if not name.endswith(("q_norm.weight", "k_norm.weight"))
        }
    if not config["tie_word_embeddings"]:
        weights["lm_head.weight"] = weights[EMBEDDING][::-1].copy()
    for layer in ("model.layers.0.", "model.layers.1."):
        for matrix in {"llama": "qkvo", "qwen2": "qkv"}.get(model_type, ""):
            stem = f"{layer}self_attn.{matrix}_proj"
            weights[f"{stem}.bias"] = rng.normal(size=len(weights[f"{stem}.weight"]))
        for norm in ("pre", "post") if model_type == "gemma3_text" else ():
            weights[f"{layer}{norm}_feedforward_layernorm.weight"] = rng.random(96)
        for joined, pieces in (
            (("self_attn.qkv", "qkv"), ("mlp.gate_up", ("gate", "up"))) if model_type == "phi3" else ()
        ):
            stems = [f"{layer}{joined.partition('.')[0]}.{piece}_proj.weight" for piece in pieces]
            weights[f"{layer}{joined}_proj.weight"] = np.vstack([*map(weights.pop, stems)])
        if "num_experts_per_tok" in config:
            is_mixtral, width = model_type == "mixtral", config.get("moe_intermediate_size", 160)
            block = layer + ("block_sparse_moe" if is_mixtral else "mlp")
            weights[f"{block}.gate.weight"] = rng.normal(size=(3, 96))
            for name, own in {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}.items():
                del weights[f"{layer}mlp.{name}.weight"]
                for expert in range(3):
                    values = rng.normal(0, 0.1, (96, width) if own == "w2" else (width, 96))
                    weights[f"{block}.experts.{expert}.{own if is_mixtral else name}.weight"] = values
    return write_folder(folder, {name: np.float32(array) for name, array in weights.items()}, config)


def rewritten(source, out, formats=None):
    """Tensors with a format get random blocks of it. Returns their values."""
    model, values = open_stored(source), {}
    encodings = {name: read_format(fmt) for name, fmt in (formats or {}).items()}
    with write_model(model, out, encodings) as writer:
        for seed, (name, fmt) in enumerate(reversed(encodings.items())):
            shape = model.files.tensors[name].shape
            blocks = random_blocks(fmt, np.prod(shape[:-1]), shape[-1], np.random.default_rng(seed))
            writer.write(name, tensor := StoredTensor(name, shape, fmt, lambda blocks=blocks: blocks))
            values[name] = tensor.values()
    return values


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_checkpoint_comes_back_from_gguf(model_type, tmp_path):
    source = open_stored(checkpoint(tmp_path / "source", model_type))
    names = [name for name, tensor in source.files.tensors.items() if "proj.w" in name or ".experts." in name]
    values = rewritten(source.files, tmp_path / "m.gguf", dict.fromkeys(names, "q5_0"))
    rewritten(tmp_path / "m.gguf", tmp_path / "back")
    back = open_stored(tmp_path / "back")
    assert back.files.config["model_type"] == model_type and back.files.tensors.keys() == source.files.tensors.keys()
    for name, tensor in back.files.tensors.items():
        np.testing.assert_allclose(tensor.values(), values.get(name, source.files.tensors[name].values()), atol=2e-7)
    for context in (16, 4096):
        for ours, theirs in zip(source.ropes(context), back.ropes(context), strict=True):
            np.testing.assert_allclose(
                [*ours.frequencies, ours.magnitude], [*theirs.frequencies, theirs.magnitude], 1e-6
            )


def test_the_gguf_package_reads_what_llama_cpps_converter_would_write(tmp_path):
    source, name = checkpoint(tmp_path / "source", "mixtral"), "model.layers.1.self_attn.q_proj.weight"
    experts = [f"model.layers.0.block_sparse_moe.experts.{expert}.w3.weight" for expert in range(3)]
    values = rewritten(source, tmp_path / "m.gguf", {name: "q4_0", **dict.fromkeys(experts, "q8_0(scaled=1)")})
    reader = gguf.GGUFReader(tmp_path / "m.gguf")
    held = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    np.testing.assert_array_equal(
        held["blk.1.attn_q.weight"], values[name].reshape(3, 2, 16, 96).swapaxes(1, 2).reshape(96, 96)
    )
    scaled = held["blk.0.ffn_up_exps.weight"] * held["blk.0.ffn_up_exps.scale"][:, None, None]
    np.testing.assert_allclose(scaled, [values[expert] for expert in experts], 1e-6)
    keys = {
        "general.architecture": "llama",
        "llama.expert_count": 3,
        "llama.rope.freq_base": 5000,
        "llama.vocab_size": 320,
    }
    assert {key: reader.get_field(key).contents() for key in keys} == keys

    rewritten(tmp_path / "m.gguf", tmp_path / "copy.gguf")
    assert gguf.GGUFReader(tmp_path / "copy.gguf").fields.keys() == reader.fields.keys()
    for name, tensor in open_model(tmp_path / "copy.gguf").tensors.items():
        np.testing.assert_array_equal(tensor.values(), open_model(tmp_path / "m.gguf").tensors[name].values())


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_llama_cpp_gives_the_logits_and_tokens_of_transformers(model_type, tmp_path):
    llama_cpp, transformers = pytest.importorskip("llama_cpp"), pytest.importorskip("transformers")
    torch, backend = pytest.importorskip("torch"), (byte_level if "qwen" in model_type else sentencepiece)()
    source = write_tokenizer(checkpoint(tmp_path / "source", model_type), backend)
    rewritten(source, tmp_path / "m.gguf")
    peer = llama_cpp.Llama(str(tmp_path / "m.gguf"), logits_all=True, type_k=0, type_v=0, n_threads=1, verbose=False)
    for text in TEXTS[:3]:
        assert peer.tokenize(text.encode()) == backend.encode(text).ids
    peer.eval(tokens := tiny_llms.random_tokens(40).tolist())
    wanted = transformers.AutoModelForCausalLM.from_pretrained(source)(torch.tensor([tokens])).logits[0].detach()
    # ggml takes GELU from a table of float16.
    assert tiny_llms.error(peer.scores[:40], wanted.numpy()) < (3e-3 if "gemma" in model_type else 1e-4)


def test_a_folder_carries_its_formats_and_its_tokenizer(tmp_path):
    spec = tmp_path / "mine.yaml"
    spec.write_text("format: mine\nweights: 8\nlayout:\n  - s: e4m3\n  - q: i3[8]\n  - pad: u8\nvalue: s * q\n")
    source = write_tokenizer(checkpoint(tmp_path / "source", auto_map={"AutoModel": "code.Model"}), sentencepiece())
    (source / "code.py").write_text("")
    formats = {UP: "gptq(group=32, bits=3)", EMBEDDING: spec, UP.replace("0", "1"): "ct_nvfp4"}
    values = rewritten(source, tmp_path / "out", formats)
    spec.unlink()
    rewritten(tmp_path / "out", tmp_path / "copy")
    files = open_model(tmp_path / "copy")
    for name, tensor in open_model(source).tensors.items():
        np.testing.assert_array_equal(files.tensors[name].values(), values.get(name, tensor.values()))
    assert "auto_map" not in files.config and not (tmp_path / "copy" / "code.py").exists()
    assert load_tokenizer(files).encode(TEXTS[0]) == sentencepiece().encode(TEXTS[0]).ids
    with safetensors.safe_open(tmp_path / "copy" / "model.safetensors", "numpy") as file:
        assert file.get_tensor(f"{UP}_qweight").shape == (9, 160)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_a_tokenizer_comes_back_from_gguf(make, tmp_path):
    source = write_tokenizer(checkpoint(tmp_path / "source"), make())
    rewritten(source, tmp_path / "m.gguf")
    rewritten(tmp_path / "m.gguf", tmp_path / "back")
    ours, theirs = (load_tokenizer(open_model(path)) for path in (source, tmp_path / "back"))
    assert [*map(ours.encode, TEXTS)] == [*map(theirs.encode, TEXTS)]
    assert (ours.chat_template, ours.stop_tokens) == (theirs.chat_template, theirs.stop_tokens)


def test_version_1_of_a_folder(tmp_path):
    spec = "format: two\nparameters: {n: 8}\nweights: $n\nstorage: split\nlayout: [q: 'u2[$n]', s: f16]\nvalue: s * q"
    settings = {"quant_method": "kgen", "version": 1, "formats": {"f": {"spec": spec, "arguments": {"n": "4"}}}}
    settings["tensors"] = {"a.weight": {"format": "f", "shape": [2, 1, 4]}}
    arrays = {"a.weight_q": np.uint8([[[0b11100100]], [[0b01010011]]]), "a.weight_s": np.float16([[[2]], [[-1]]])}
    files = open_model(write_folder(tmp_path, arrays, {"quantization_config": settings}))
    assert files.tensors["a.weight"].values().tolist() == [[[0, 2, 4, 6]], [[-3, 0, -1, -1]]]
    for changed, message in [
        ({"version": 2}, "version is 2"),
        ({"formats": {"f": {"spec": "format: ["}}}, r"formats\.f\.spec"),
        ({"tensors": {"a.weight": {"format": "f", "shape": [2, 1, 8]}}}, r"a\.weight_q is uint8 \[2, 1, 1\]"),
    ]:
        with pytest.raises(ModelError, match=message):
            open_model(write_folder(tmp_path, arrays, {"quantization_config": settings | changed}))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", ["m.gguf", "out"])
def test_a_model_is_written_whole_or_not_at_all(name, tmp_path):
    source, out = checkpoint(tmp_path / "source"), tmp_path / name
    for _ in range(2):  # the second time, there is a model to lose
        before = contents(tmp_path)
        with pytest.raises(KeyboardInterrupt), write_model(open_stored(source), out, {}):
            raise KeyboardInterrupt
        with (
            pytest.raises(ModelError, match="not written"),
            write_model(open_stored(source), out, {UP: np.dtype("f2")}),
        ):
            pass
        assert contents(tmp_path) == before
        rewritten(source, out)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted([name, "source"])


def test_nothing_that_kgen_did_not_write_is_replaced(tmp_path):
    source = checkpoint(tmp_path / "source")
    rewritten(source, tmp_path / "m.gguf"), rewritten(source, tmp_path / "ours"), rewritten(source, tmp_path / "noted")
    (tmp_path / "noted" / "README.md").write_text("mine")
    (tmp_path / "link.gguf").symlink_to("m.gguf")
    (tmp_path / "text.gguf").write_text("mine")
    before = contents(tmp_path)
    for model, out, message in [
        ("m.gguf", "link.gguf", "is being read"),
        ("ours", "ours", "is being read"),
        ("m.gguf", ".", "is being read"),
        ("m.gguf", "source", "did not write"),
        ("source", "noted", "did not write"),
        ("source", "text.gguf", "not a GGUF file"),
        ("source", "text.gguf/inner.gguf", "cannot be written"),
    ]:
        with pytest.raises(ModelError, match=message):
            rewritten(tmp_path / model, tmp_path / out)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("model_type", "changes", "formats", "message"),
    [
        ("qwen3", {}, {UP: "nf4(group=32)"}, "nf4_group32, which GGUF lacks"),
        ("qwen3", {}, {UP: "q4_k"}, "not rows of whole blocks of q4_k"),
        ("qwen3", {}, {"absent": "q4_0"}, "no tensor absent"),
        ("qwen3_moe", {}, {"model.layers.0.mlp.experts.1.up_proj.weight": "q4_0"}, "beside it is float32"),
        ("qwen3_moe", {"norm_topk_prob": False}, {}, "no key for its renormalize"),
        ("gemma3_text", {"query_pre_attn_scalar": 48}, {}, "no key for its attention_scale"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, "beta_fast": 8.0}}, {}, "no key for its RoPE"),
    ],
)
def test_what_gguf_cannot_hold_is_refused_at_the_start(model_type, changes, formats, message, tmp_path):
    model = open_stored(checkpoint(tmp_path / "source", model_type, **changes))
    encodings = {name: read_format(fmt) for name, fmt in formats.items()}
    with pytest.raises(ModelError, match=message), write_model(model, tmp_path / "m.gguf", encodings):
        pytest.fail("the block was entered")


def test_a_window_that_gguf_lacks_becomes_the_context(tmp_path):
    with pytest.warns(KgenWarning, match="100 tokens"):
        rewritten(checkpoint(tmp_path / "source", "mistral", sliding_window=100), tmp_path / "m.gguf")
    assert open_stored(tmp_path / "m.gguf").trained_context == 100


@pytest.mark.parametrize("kind", ["gguf", "legacy"])
def test_importance_matrices(kind, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "imatrix"
    means = {
        "blk.0.attn_qkv.weight": rng.random((1, 96), "f4"),
        "blk.1.ffn_down_exps.weight": rng.random((3, 32), "f4"),
    }
    means["blk.1.ffn_down_exps.weight"][1] = 0
    if kind == "gguf":
        writer = gguf.GGUFWriter(path, "")
        for name, values in means.items():
            writer.add_tensor(f"{name}.in_sum2", 4 * values)
            writer.add_tensor(f"{name}.counts", np.float32(4 * values.any(1, keepdims=True)))
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    else:
        entries = (
            struct.pack(f"<i{len(n)}sii", len(n), n.encode(), 4, v.size) + (4 * v).tobytes() for n, v in means.items()
        )
        path.write_bytes(struct.pack("<i", 2) + b"".join(entries) + struct.pack("<ii", 4, 0))
    source = checkpoint(tmp_path / "source", "qwen3_moe")
    rewritten(source, tmp_path / "m.gguf")
    found = importance_for(open_stored(source), path)
    assert len(found) == 6 and not found["model.layers.1.mlp.experts.1.down_proj.weight"].any()
    np.testing.assert_array_equal(found["model.layers.0.self_attn.k_proj.weight"], means["blk.0.attn_qkv.weight"][0])
    found = importance_for(open_stored(tmp_path / "m.gguf"), path)
    np.testing.assert_array_equal(found["blk.1.ffn_down_exps.weight"], means["blk.1.ffn_down_exps.weight"])

    with pytest.raises(ModelError, match="Was it made from another model"):
        importance_for(open_stored(checkpoint(tmp_path / "other", "mixtral")), path)
    path.write_bytes(path.read_bytes()[:-200])
    (tmp_path / "text").write_text(json.dumps({"no": "imatrix"}))
    for name, message in [
        ("imatrix", "truncated"),
        ("m.gguf", "not an importance matrix"),
        ("text", "not a llama.cpp"),
    ]:
        with pytest.raises(ModelError, match=message):
            importance_for(open_stored(source), tmp_path / name)
