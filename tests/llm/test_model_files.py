"""Opening GGUF files, folders and names on the hub."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
from model_folders import BF16, write_folder

from kgen.errors import ModelError
from kgen.llm.checkpoints import open_model

Q8_0 = gguf.GGMLQuantizationType.Q8_0
VALUES = np.random.default_rng(0).normal(size=(3, 8, 64)).astype(np.float32)
ARRAYS = {"odd": np.ones(3, np.uint8), "a.weight": VALUES[0], "b.weight": VALUES[1].astype(BF16)}


def write_gguf(path, fill=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    fill(writer)
    writer.add_tensor("experts.weight", gguf.quantize(VALUES, Q8_0), raw_dtype=Q8_0)
    writer.add_tensor("experts.scale", np.float32([1, 2, 4]))
    writer.add_tensor("norm.weight", VALUES[0, 0])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_split_gguf_model_has_its_first_files_metadata(tmp_path):
    def fill(writer):
        writer.add_block_count(7)
        writer.add_token_list(["a", "é" * 300, "\n"])
        writer.add_token_scores([0.5, 1.0, 2.0])
        writer.add_string("uploader.note", "a text under an unknown name")

    write_gguf(tmp_path / "m.gguf", fill, split_max_tensors=1)
    files = open_model(tmp_path / "m-00003-of-00003.gguf")
    assert (files.kind, files.config["llama.block_count"]) == ("gguf", 7)
    assert list(files.config["tokenizer.ggml.tokens"]) == ["a", "é" * 300, "\n"]
    assert files.config["tokenizer.ggml.scores"].tolist() == [0.5, 1, 2]
    assert files.nbytes == sum(path.stat().st_size for path in tmp_path.iterdir())
    assert list(files.tensors) == ["experts.weight", "norm.weight"]
    expected = gguf.dequantize(gguf.quantize(VALUES, Q8_0), Q8_0) * np.float32([1, 2, 4])[:, None, None]
    np.testing.assert_array_equal(files.tensor("experts.weight").rows(slice(4, 8)).values(), expected[:, 4:])
    np.testing.assert_array_equal(files.tensor("norm.weight").rows(slice(3)).read(), VALUES[0, 0, :3])
    with pytest.raises(ModelError, match=r"norm\.weight has the shape \[64\]; expected \[32\]"):
        files.tensor("norm.weight", (32,))
    with pytest.raises(ModelError, match=r"no tensor norms\.weight. Did you mean 'norm.weight'"):
        files.tensor("norms.weight")


def test_a_large_vocabulary_with_odd_tokens(tmp_path):
    rng, odd = np.random.default_rng(0), ["\0", "x" * 256, "x" * 257, "\1" + "\0" * 7 + "a", "a\0"]
    tokens = [odd[rng.integers(len(odd))] if rng.random() < 0.001 else "é" * rng.integers(1, 9) for _ in range(20000)]
    path = write_gguf(tmp_path / "m.gguf", lambda writer: (writer.add_token_list(tokens), writer.add_block_count(7)))
    config = open_model(path).config
    assert list(config["tokenizer.ggml.tokens"]) == tokens and config["llama.block_count"] == 7
    cut(path, 100_000)
    with pytest.raises(ModelError, match="truncated"):
        open_model(path)


@pytest.mark.parametrize(
    ("key", "value"), [("prism.hadamard.transform", "sylvester"), ("vendor.clip_qkv", 8), ("general.type", "adapter")]
)
def test_gguf_keys_that_may_change_the_arithmetic_are_refused(key, value, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", lambda w: w.add_key_value(key, value, gguf.GGUFValueType.get_type(value)))
    with pytest.raises(ModelError, match=key):
        open_model(path)


@pytest.mark.parametrize("shards", [1, 3])
def test_floats_keep_their_type(shards, tmp_path):
    files = open_model(write_folder(tmp_path, ARRAYS, {"hidden_size": 64}, shards))
    assert (files.kind, files.config["hidden_size"]) == ("huggingface", 64)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(files.tensor(name).read(), array, strict=True)
        assert files.tensor(name).read().flags.aligned


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pages_are_read_when_touched_and_let_go_when_released(tmp_path):
    def resident():
        after = Path("/proc/self/smaps").read_text().partition(str(tmp_path))[2]
        return int(re.search(r"Rss: *(\d+)", after)[1]) << 10

    path = tmp_path / "m.gguf"
    write_gguf(path, lambda writer: writer.add_tensor("large", np.ones((4096, 1024), np.float32)))
    tensor = open_model(path).tensor("large")
    array = tensor.read()
    assert resident() < tensor.nbytes / 3
    assert array.sum() == array.size and resident() >= tensor.nbytes
    tensor.release()
    assert resident() < tensor.nbytes / 3 and array.sum() == array.size


def index(folder, **places):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def only_a_pickle(folder):
    (folder / "model.safetensors.index.json").unlink()
    for number, path in enumerate(sorted(folder.glob("*.safetensors"))):
        path.rename(folder / f"pytorch_model-{number}.bin")


SHARD = "model-2-of-2.safetensors"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / SHARD).unlink(), f"lacks the shard {SHARD}"),
        (lambda folder: cut(folder / SHARD, -1), f"{SHARD} is truncated"),
        (lambda folder: cut(folder / SHARD, 0), f"{SHARD} is truncated"),
        (lambda folder: (folder / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda folder: index(folder, absent=SHARD), f"{SHARD} lacks 'absent'"),
        (lambda folder: index(folder, odd=f"../{folder.name}/{SHARD}"), "not inside the folder"),
        (lambda folder: index(folder, odd=str(folder / SHARD)), "not inside the folder"),
        (lambda folder: index(folder, odd="model.bin"), "reads only .safetensors"),
        (lambda folder: index(folder), "expected a weight_map"),
        (only_a_pickle, "pytorch_model-0.bin is a pickle"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: cut(folder / "config.json", 5), "config.json is not JSON"),
    ],
)
def test_a_damaged_folder_is_refused_when_it_is_opened(damage, message, tmp_path):
    damage(write_folder(tmp_path, ARRAYS, shards=2))
    with pytest.raises(ModelError, match=message):
        open_model(tmp_path)


def test_a_damaged_safetensors_header_never_crashes(tmp_path):
    path = write_folder(tmp_path, ARRAYS) / "model.safetensors"
    content, refused = path.read_bytes(), 0
    for place in range(8 + int.from_bytes(content[:8], "little")):
        path.write_bytes(content[:place] + b"9" + content[place + 1 :])
        try:
            [tensor.read() for tensor in open_model(tmp_path).tensors.values()]
        except ModelError:
            refused += 1
    assert refused > 200


def test_the_hub_gives_weights_only_when_they_are_needed_and_never_code(tmp_path, monkeypatch):
    remote, local = write_folder(tmp_path / "remote", ARRAYS, shards=2), tmp_path / "commit"
    for name in ("modeling.py", "consolidated.safetensors"):
        (remote / name).write_text("")
    write_gguf(remote / "m.gguf", split_max_tensors=2)
    local.mkdir()

    def snapshot_download(repository, revision, allow_patterns):
        if repository != "owner/name":
            raise OSError("404")
        assert revision in (None, "commit")
        for path in (path for pattern in allow_patterns for path in remote.glob(pattern)):
            shutil.copy(path, local)
        return local

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    files = open_model("owner/name")
    assert not list(local.glob("*.safetensors"))
    assert sorted(files.tensors) == sorted(ARRAYS)
    assert len(list(local.iterdir())) == 4
    assert "norm.weight" in open_model("owner/name/m-00001-of-00002.gguf").tensors
    with pytest.raises(ModelError, match="owner/other is no file or folder here, and the hub did not give it: 404"):
        open_model("owner/other")
    for path in ("models/absent.gguf", "./a/b", tmp_path / "absent"):
        with pytest.raises(ModelError, match="no such file or folder"):
            open_model(path)


def test_opening_imports_no_large_library(tmp_path):
    code = "import sys, kgen.llm.checkpoints as c; c.open_model(sys.argv[1]); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, write_folder(tmp_path, ARRAYS)], capture_output=True, text=True)
    assert "numpy" in done.stdout.split() and not {"torch", "transformers", "huggingface_hub"} & {*done.stdout.split()}
