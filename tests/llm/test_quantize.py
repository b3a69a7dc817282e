"""`kgen quantize` and `kgen evaluate` on tiny models, judged by a NumPy forward pass over the decoded weights."""

import json
import re
import struct

import gguf
import numpy as np
import pytest
import tiny_llms
from commands import kgen as command
from safetensors.numpy import load_file, save_file
from test_writers import EMBEDDING, UP, checkpoint
from tiny_tokenizers import TEXTS, byte_level, sentencepiece, write_tokenizer

import kgen.llm
from kgen.errors import KgenError
from kgen.llm.checkpoints import open_model
from kgen.llm.stored_model import open_stored
from kgen.llm.text.windows import text_windows

# Few different tokens, so that the inputs of a model with random weights have a structure to learn.
CALIBRATION, HELD_OUT = np.random.default_rng(0).integers(0, 24, (2, 1024))
TEXT = "\n".join(TEXTS * 12)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_llms.write_checkpoint(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def with_text(tmp_path_factory):
    folder = tiny_llms.write_checkpoint(
        tmp_path_factory.mktemp("text"),
        tiny_llms.random_weights(tiny_llms.CONFIG | {"vocab_size": 320}),
        vocab_size=320,
    )
    (folder.parent / "text.txt").write_text(TEXT, "utf-8")
    return write_tokenizer(folder, byte_level()), folder.parent / "text.txt"


def decoded(path):
    return {name: tensor.values() for name, tensor in open_model(path).tensors.items()}


def predictions(path, tokens=HELD_OUT[:128]):
    logits = tiny_llms.forward(decoded(path), tokens)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def divergence(source, path):
    base = predictions(source)
    return (np.exp(base) * (base - predictions(path))).sum(-1).mean()


def formats_of(report):
    return {matrix.name: matrix.format for matrix in report.matrices}


def test_calibration_lowers_the_divergence_on_other_tokens(source, tmp_path):
    stages, formats = [], {"*": "q4_0", "*embed*": "f32"}
    plain = kgen.llm.quantize(source, tmp_path / "plain", formats)
    report = kgen.llm.quantize(
        source, tmp_path / "fit", formats, calibrate=CALIBRATION, window=128, progress=lambda *step: stages.append(step)
    )
    assert divergence(source, report.path) < 0.6 * divergence(source, plain.path)
    assert (report.tokens, report.notes, report.bytes) == (1024, [], plain.bytes)
    assert stages[-1] == ("Quantizing matrices", 14, 14)


def test_patterns_stand_ins_and_true_sizes(source, tmp_path):
    formats = ["q4_k", "*.mlp.*=q6_k", "model.layers.1.mlp=bf16", "*.1.*up_proj=gptq(group=32)", "*embed*=int8_row"]
    report = kgen.llm.quantize(source, tmp_path / "out", formats)
    found, files = formats_of(report), open_model(report.path)
    assert found == {name: files.tensors[name].encoding.name for name in found}
    assert [found[f"model.layers.{name}_proj.weight"] for name in ("0.self_attn.q", "0.mlp.up", "1.mlp.down")] == [
        *("iq4_nl", "q8_0", "bfloat16")
    ]
    assert found["model.layers.1.mlp.up_proj.weight"].startswith("gptq")
    assert "Rows of 96 are not whole blocks of q4_k, which have 256" in report.notes[0] and "iq4_nl" in report.notes[0]
    stored = (report.path / "model.safetensors").read_bytes()
    weights = sum(array.size for array in tiny_llms.random_weights().values())
    assert report.bits_per_weight == 8 * (len(stored) - 8 - struct.unpack_from("<Q", stored)[0]) / weights


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": ["q4_0", "up_proj=q8_0"]}, r"'up_proj' matches no matrix.*Did you mean '\*up_proj\*'"),
        ({"format": ["q4_0", "*norm*=q8_0"]}, "matches no matrix that can be quantized"),
        ({"format": ["q4_0", "q8_0"]}, "only one format"),
        ({"format": "nf4"}, "GGUF has no format nf4"),
        ({}, "say what to quantize to"),
        ({"bits": 2}, r"too few.*takes 4\.\d+"),
        ({"bits": float("nan")}, "bits is nan"),
        ({"format": "q4_0", "calibrate": [1, 2, 3]}, "too short: it has 3 tokens, and at least 64"),
        ({"format": "q4_0", "calibrate": [77] * 99}, "token 77, which is outside"),
        ({"format": "q4_0", "calibrate": CALIBRATION, "imatrix": "file"}, "not both"),
    ],
)
def test_bad_requests_are_refused_and_write_nothing(source, tmp_path, options, message):
    with pytest.raises(KgenError, match=message):
        kgen.llm.quantize(source, tmp_path / "out.gguf", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{}, {"calibrate": CALIBRATION}])
def test_damaged_weights_are_named(tmp_path, options):
    weights = tiny_llms.random_weights()
    weights[UP][3, 5] = np.nan
    with pytest.raises(KgenError, match=r"up_proj.weight: values\[3, 5\] is nan|layer 0 gives numbers that are not"):
        kgen.llm.quantize(tiny_llms.write_checkpoint(tmp_path / "in", weights), tmp_path / "out", "q4_0", **options)
    assert not (tmp_path / "out").exists()


def test_one_repeated_token_gives_a_singular_hessian_and_a_sound_model(source, tmp_path):
    plain = kgen.llm.quantize(source, tmp_path / "plain", "q4_0")
    report = kgen.llm.quantize(source, tmp_path / "out", "q4_0", calibrate=[5] * 64)
    assert divergence(source, report.path) < 2 * divergence(source, plain.path)
    assert "only 64 tokens" in report.notes[0]


def test_an_imatrix_weights_the_columns(source, tmp_path):
    importance = np.where(np.arange(96) % 8, 1e-3, 1).astype("<f4")
    name = b"blk.0.ffn_up.weight"
    (file := tmp_path / "imatrix.dat").write_bytes(
        struct.pack(f"<II{len(name)}sII", 1, len(name), name, 1, 96) + importance.tobytes()
    )
    plain = kgen.llm.quantize(source, tmp_path / "plain", "q4_0")
    report = kgen.llm.quantize(source, tmp_path / "out", "q4_0", imatrix=file)
    errors = [np.square(decoded(each.path)[UP] - decoded(source)[UP]).sum(0) @ importance for each in (report, plain)]
    assert errors[0] < 0.7 * errors[1]
    assert "has nothing for model.layers.0.self_attn.q_proj.weight and 11 more" in report.notes[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_text_is_read_however_it_was_saved(with_text, tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    tokens = byte_level().encode(TEXT).ids
    assert text_windows(open_stored(with_text[0]), tmp_path / "text", 200, 64, 50).ravel().tolist() == tokens[:200]


def test_windows_start_as_the_models_texts_do_and_other_files_are_refused(tmp_path):
    model = open_stored(write_tokenizer(checkpoint(tmp_path / "model"), sentencepiece()))
    (file := tmp_path / "text").write_text(TEXT, "utf-8")
    windows = text_windows(model, file, 120, 64, 41)
    assert windows.shape == (3, 41) and (windows[:, 0] == 1).all() and 1 not in windows[:, 1:]
    for content, message in {b"caf\xe9 " * 99: "Save it as UTF-8", b"GGUF\3\0\0\0": "imatrix", b"": "0 tokens"}.items():
        file.write_bytes(content)
        with pytest.raises(KgenError, match=message):
            text_windows(model, file, 120, 64)


def test_the_commands(with_text, tmp_path):
    (folder, text), out = with_text, tmp_path / "out.gguf"
    shown = command("quantize", folder, "-o", out, "--format", "q4_0", "--format", "*embed*=q8_0", "--calibrate", text)
    assert "embedding q8_0 1 8.500 32,640" in " ".join(shown.out.split()) and "15 of 15" in shown.err
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(out).tensors}
    assert (types["token_embd.weight"], types["blk.1.ffn_down.weight"]) == ("Q8_0", "Q4_0")
    options = "--against", folder, "--text", text, "--tokens", 64, "--plot", tmp_path / "plot.svg", "--no-speed"
    assert " 0.0000 100.0%" in " ".join(command("evaluate", out, *options).out.split())
    assert "KL divergence" in (tmp_path / "plot.svg").read_text()


def test_evaluate_agrees_with_numpy(source, tmp_path):
    out, tokens = kgen.llm.quantize(source, tmp_path / "out", "q4_0"), HELD_OUT[:128]
    ours, base = kgen.llm.evaluate(out.path, source, tokens, a8=False, speed=False)
    exact, own = predictions(source), predictions(out.path)
    for result, logs in ((ours, own), (base, exact)):
        assert result.perplexity == pytest.approx(np.exp(-logs[np.arange(127), tokens[1:]].mean()), 1e-3)
    assert ours.kl_divergence == pytest.approx(divergence(source, out.path), 1e-2)
    assert ours.agreement == pytest.approx(np.mean(own.argmax(1) == exact.argmax(1)), abs=0.02)
    assert (ours.bytes, ours.bits_per_weight) == (out.bytes, out.bits_per_weight)
    assert (base.kl_divergence, base.agreement, base.bits_per_weight) == (0, 1, 32)
    with pytest.raises(KgenError, match="has 320 tokens, and the base 77"):
        kgen.llm.evaluate(checkpoint(tmp_path / "other"), source, tokens)


@pytest.mark.slow
def test_speeds_are_measured_and_drawn(with_text, tmp_path):
    (folder, text), plot = with_text, tmp_path / "plot.svg"
    shown = command("evaluate", folder, "--against", folder, "--text", text, "--tokens", 64, "--plot", plot).out
    assert len(re.findall(r"100\.0% +[\d,.]+ +[\d,.]+", shown)) == 2 and "tokens a second" in plot.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("text", [CALIBRATION, None])
def test_bits_go_to_the_matrices_that_matter(tmp_path, text):
    weights = tiny_llms.random_weights()
    for name in ("0.mlp.down", "1.mlp.down"):  # the MLPs add almost nothing
        weights[f"model.layers.{name}_proj.weight"] *= 0.01
    source = tiny_llms.write_checkpoint(tmp_path / "source", weights)
    report = kgen.llm.quantize(source, tmp_path / "out", {"*embed*": "q8_0"}, bits=6, calibrate=text, window=128)
    assert 5.9 < report.bits_per_weight <= 6 and formats_of(report)[EMBEDDING] == "q8_0"
    assert all(each.bits_per_weight == 4.5 for each in report.matrices if ".mlp." in each.name)
    even = kgen.llm.quantize(source, tmp_path / "even", {"*": "q5_1", "*embed*": "q8_0"}, calibrate=text, window=128)
    assert divergence(source, report.path) < 0.7 * divergence(source, even.path)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "phi3", "qwen3_moe"])
def test_other_architectures_gain_too(tmp_path, model_type):
    source = checkpoint(tmp_path / "source", model_type)
    plain = kgen.llm.quantize(source, tmp_path / "plain", "q4_0")
    fitted = kgen.llm.quantize(source, tmp_path / "out.gguf", "q4_0", calibrate=CALIBRATION, window=128)
    worse, better, _ = kgen.llm.evaluate([plain.path, fitted.path], source, HELD_OUT, window=128, speed=False)
    assert better.kl_divergence < 0.8 * worse.kl_divergence


@pytest.mark.slow
def test_an_expert_that_no_token_reached_is_reported_and_sound(tmp_path):
    source = checkpoint(tmp_path / "source", "qwen3_moe")
    weights = load_file(source / "model.safetensors")
    weights["model.layers.0.mlp.gate.weight"][:] = 0  # ties go to the first two
    save_file(weights, source / "model.safetensors")
    report = kgen.llm.quantize(source, tmp_path / "out", "q4_0", calibrate=CALIBRATION, window=128)
    assert "No token reached 1 of the experts, such as number 2 of layer 0" in report.notes[0]
    for name in (f"model.layers.0.mlp.experts.2.{role}_proj.weight" for role in ("up", "down")):
        assert np.linalg.norm(decoded(report.path)[name] - weights[name]) < 0.2 * np.linalg.norm(weights[name])
    assert (
        "model.layers.0.mlp.gate.weight"
        not in json.loads((report.path / "config.json").read_text())["quantization_config"]["tensors"]
    )
    with pytest.raises(KgenError, match="Write \\* for the expert's number"):
        kgen.llm.quantize(source, tmp_path / "out", ["q4_0", "*experts.1.*=q8_0"])
