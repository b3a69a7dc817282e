import copy
import struct
from pathlib import Path

import check_gguf
import checkpoints
import gguf
import ml_dtypes
import numpy as np
import pytest
from format_samples import gaussian, relative_error, write_gguf

import kgen
from kgen.runtime import dispatch
from kgen.runtime.tensor_files import read_matrix

SLICES = Path(__file__).parents[3] / "shared" / "models" / "slices.gguf"
Q4_0 = gguf.GGMLQuantizationType.Q4_0
BLOCKS = gguf.quantize(gaussian(72, 64), Q4_0)
WEIGHTS = gguf.dequantize(BLOCKS, Q4_0)
NORM = gaussian(1, 64)[0]


@pytest.fixture
def model(tmp_path):
    tensors = {
        "blk.0.ffn_up.weight": (BLOCKS, "Q4_0"),
        "blk.0.ffn_norm.weight": NORM,
        "blk.1.ffn_up_exps.weight": (BLOCKS.reshape(3, 24, -1), "Q4_0"),
        "half": WEIGHTS.astype(np.float16),
        "brain": (WEIGHTS.astype(ml_dtypes.bfloat16).view(np.uint8), "BF16"),
    }
    return write_gguf(tmp_path / "model.gguf", tensors)


def test_matrices_become_prepared_ops_and_the_rest_arrays(model):
    layers, x = kgen.load_gguf(model), gaussian(3, 64, seed=1)
    assert list(layers) == ["blk.0.ffn_up.weight", *(f"blk.1.ffn_up_exps.weight[{i}]" for i in range(3))]
    assert relative_error(dispatch(layers["blk.0.ffn_up.weight"], {"x": x}), x @ WEIGHTS.T) < 1e-5
    assert relative_error(dispatch(layers["blk.1.ffn_up_exps.weight[2]"], {"x": x}), x @ WEIGHTS[48:].T) < 1e-5
    np.testing.assert_array_equal(layers.arrays["blk.0.ffn_norm.weight"], NORM, strict=True)
    np.testing.assert_array_equal(layers.arrays["half"], WEIGHTS.astype(np.float16), strict=True)
    np.testing.assert_array_equal(layers.arrays["brain"], WEIGHTS.astype(ml_dtypes.bfloat16), strict=True)


def test_what_was_loaded_does_not_change_with_its_file_unless_it_is_mapped(model):
    layers, mapped = (kgen.load_gguf(model, "dequantize_F", mmap=mmap) for mmap in (False, True))
    with open(model, "r+b") as file:
        file.write(bytes(Path(model).stat().st_size))
    assert not mapped.arrays["half"].any()
    for loaded in (layers, copy.deepcopy(layers)):
        np.testing.assert_array_equal(loaded.arrays["blk.0.ffn_norm.weight"], NORM)
        np.testing.assert_array_equal(dispatch(loaded["blk.0.ffn_up.weight"], {}), WEIGHTS)


def test_the_op_the_names_and_the_target_can_be_chosen(model):
    layers = kgen.load_gguf(model, "dequantize_F", names="blk.0.*", target="reference")
    (layer,) = layers.values()
    assert (layer.op.name, layer.target, list(layers.arrays)) == (
        "dequantize_q4_0",
        "reference",
        ["blk.0.ffn_norm.weight"],
    )
    np.testing.assert_array_equal(dispatch(layer, {}), WEIGHTS)
    with pytest.raises(kgen.KgenError, match=r"no tensor 'blk.0.ffn_up'. Did you mean 'blk.0.ffn_up.weight'"):
        kgen.load_gguf(model, names=["half", "blk.0.ffn_up"])
    with pytest.raises(kgen.KgenError, match="linear_F"):
        kgen.load_gguf(model, "linear_w8a8")


def test_any_shard_loads_the_whole_model(tmp_path):
    write_gguf(tmp_path / "model.gguf", {name: (BLOCKS, "Q4_0") for name in "abc"}, split_max_tensors=2)
    shard = tmp_path / "model-00002-of-00002.gguf"
    assert list(kgen.load_gguf(shard, target="reference")) == ["a", "b", "c"]
    shard.unlink()
    with pytest.raises(kgen.KgenError, match=f"{shard.name}: cannot be read"):
        kgen.load_gguf(tmp_path / "model-00001-of-00002.gguf")


def test_shards_must_be_what_their_names_say(tmp_path):
    write_gguf(tmp_path / "m.gguf", {name: (BLOCKS, "Q4_0") for name in "abc"}, split_max_tensors=2)
    write_gguf(tmp_path / "other.gguf", {name: (BLOCKS, "Q4_0") for name in "wxyz"}, split_max_tensors=2)
    first, second = (path.read_bytes() for path in sorted(tmp_path.glob("m-*")))
    other = (tmp_path / "other-00002-of-00002.gguf").read_bytes()
    for files, message in [
        ({"lone.gguf": first}, "is shard 1 of 2"),
        ({"lone.gguf": second}, "is shard 2 of 2"),
        ({"a-00001-of-00001.gguf": first}, "is shard 1 of 2"),
        ({"b-00001-of-00002.gguf": first, "b-00002-of-00002.gguf": first}, "is not shard 2 of 2"),
        ({"c-00001-of-00002.gguf": first, "c-00002-of-00002.gguf": other}, "3 tensors, but its shards hold 4"),
    ]:
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
        with pytest.raises(kgen.KgenError, match=message):
            kgen.load_gguf(tmp_path / next(iter(files)), target="reference")


def test_a_scale_multiplies_its_matrix_or_its_expert(tmp_path):
    scales, stack = np.float32([2e-4, -3, 5]), WEIGHTS.reshape(3, 24, -1)
    tensors = {
        "up.weight": (BLOCKS, "Q4_0"),
        "exps.weight": (BLOCKS.reshape(3, 24, -1), "Q4_0"),
        "half.weight": stack.astype(np.float16),
        "router.weight": WEIGHTS,
        **{"up.scale": scales[:1], "exps.scale": scales, "half.scale": scales, "router.scale": NORM},
        "up.input_scale": scales[:1],
    }
    path, x = write_gguf(tmp_path / "scaled.gguf", tensors, split_max_tensors=3), gaussian(1, 64, seed=1)
    path = path.with_name("scaled-00001-of-00003.gguf")
    layers = kgen.load_gguf(path)
    assert relative_error(dispatch(layers["up.weight"], {"x": x}), x @ WEIGHTS.T * 2e-4) < 1e-5
    for expert, scale in enumerate(scales):
        assert relative_error(dispatch(layers[f"exps.weight[{expert}]"], {"x": x}), x @ stack[expert].T * scale) < 1e-5
    ids, stacked = np.int32([[2, 0]]), kgen.load_gguf(path, experts="experts_F", names="exps.weight")
    expected = np.stack([x @ stack[expert].T * scales[expert] for expert in ids[0]], 1)
    assert relative_error(dispatch(stacked["exps.weight"], {"x": x, "ids": ids}), expected) < 1e-5
    assert list(layers.arrays) == ["half.weight", "router.weight", "router.scale", "up.input_scale"]
    np.testing.assert_array_equal(layers.arrays["half.weight"], tensors["half.weight"] * scales[:, None, None])
    np.testing.assert_array_equal(layers.arrays["router.weight"], WEIGHTS)
    alone = kgen.load_gguf(path, "dequantize_F", names="up.weight", target="reference")
    np.testing.assert_array_equal(dispatch(alone["up.weight"], {}), WEIGHTS * scales[0])
    np.testing.assert_array_equal(read_matrix(path, "exps.weight").values, WEIGHTS * scales.repeat(24)[:, None])


def retyped(path, name, number, k):
    """Gives a matrix of bytes a type that the gguf package cannot write."""
    content = bytearray(path.read_bytes())
    start = content.index(name.encode()) + len(name) + 4
    struct.pack_into("<Q", content, start, k)
    struct.pack_into("<I", content, start + 16, number)
    path.write_bytes(content)


def test_types_that_are_newer_than_the_gguf_package(tmp_path):
    codes = np.random.default_rng(0).integers(0, 4, (5, 64))
    q2_0 = np.hstack([np.full((5, 1), 0.5, np.float16).view(np.uint8), checkpoints.packed(codes, 2)])
    fp8, weights = checkpoints.ggml_fp8(5, 40)
    tensors = {"two": q2_0.view("i1"), "fp8.weight": fp8["blocks"].view("i1"), "fp8.scale": fp8["tensor_scale"][None]}
    path = write_gguf(tmp_path / "newer.gguf", tensors)
    retyped(path, "two", 42, 64)
    retyped(path, "fp8.weight", 43, 40)
    layers = kgen.load_gguf(path, "dequantize_F")
    np.testing.assert_array_equal(dispatch(layers["two"], {}), (codes - 1) / 2)
    np.testing.assert_array_equal(dispatch(layers["fp8.weight"], {}), weights)


def test_a_tensor_that_cannot_be_read_blocks_only_itself(tmp_path):
    tensors = {
        "odd": np.zeros((2, 8), np.int8),
        "plain": (BLOCKS, "Q4_0"),
        "sums": (np.zeros((2, 2, 292), np.uint8), "Q8_K"),
        "up.weight": (BLOCKS, "Q4_0"),
        "up.scale": NORM,
    }
    path = write_gguf(tmp_path / "mixed.gguf", tensors)
    retyped(path, "odd", 133, 32)
    with pytest.warns(kgen.errors.KgenWarning, match="odd has ggml's type 133.* leaves out 3"):
        layers = kgen.load_gguf(path, target="reference")
    assert (list(layers), list(layers.unread)) == (["plain"], ["odd", "sums", "up.weight"])
    for name, reason in [("odd", "type 133"), ("sums[1]", "Q8_K, which has no format"), ("up.weight", "up.scale")]:
        with pytest.raises(kgen.KgenError, match=reason):
            layers[name]
        with pytest.raises(kgen.KgenError, match=reason):
            kgen.load_gguf(path, names=["plain", name.partition("[")[0]], target="reference")
    with pytest.raises(KeyError):
        layers["absent"]


def test_a_file_cut_short_anywhere_is_refused(model, tmp_path):
    content, cut = model.read_bytes(), tmp_path / "cut.gguf"
    for size in [*range(0, 400, 7), len(content) // 2, len(content) - 1]:
        cut.write_bytes(content[:size])
        with pytest.raises(kgen.KgenError, match=r"cut\.gguf is (truncated|not a GGUF file)"):
            kgen.load_gguf(cut, target="reference")


@pytest.mark.filterwarnings("ignore:.*leaves out")
def test_a_damaged_header_never_crashes(model, tmp_path):
    content, damaged, refused = model.read_bytes(), tmp_path / "damaged.gguf", 0
    for place in range(gguf.GGUFReader(model).data_offset):
        damaged.write_bytes(content[:place] + b"\xff" + content[place + 1 :])
        try:
            kgen.load_gguf(damaged, target="reference")
        except kgen.KgenError as error:
            refused += "damaged.gguf" in str(error)
    assert refused > 300


def test_files_that_cannot_be_used_say_why(tmp_path):
    pointer = tmp_path / "pointer.gguf"
    pointer.write_text("version https://git-lfs.github.com/spec/v1\n")
    swapped = write_gguf(tmp_path / "swapped.gguf", {"norm": NORM.copy()}, endianess=gguf.GGUFEndian.BIG)
    unknown = write_gguf(tmp_path / "unknown.gguf", {"w": (np.zeros((2, 292), np.uint8), "Q8_K")})
    for path, message in [
        (pointer, "not a GGUF file"),
        (swapped, "big-endian"),
        (unknown, "w is Q8_K, which has no format"),
        (tmp_path, "cannot be read"),
        (None, "expected the path"),
    ]:
        with pytest.raises(kgen.KgenError, match=message):
            kgen.load_gguf(path)


def test_the_check_passes_a_model_and_fails_a_wrong_decoder(model, capsys, monkeypatch):
    assert check_gguf.main([str(model), "--target", "reference"]) == 0
    assert "4 of 4 matrices pass" in capsys.readouterr().out
    right = gguf.dequantize
    monkeypatch.setattr(gguf, "dequantize", lambda *arguments: np.nextafter(right(*arguments), 9))
    assert check_gguf.main([str(model), "--target", "reference"]) == 1


@pytest.mark.skipif(not SLICES.exists(), reason="needs the shared material beside the repository")
def test_slices_of_real_models():
    results = list(check_gguf.check_file(SLICES))
    assert {result.type for result in results} == {"Q4_K", "Q6_K", "Q5_0", "Q8_0"}
    assert [result for result in results if not result.passed] == []
