"""`save` and `load` on the CPU."""

import copy
import gc
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from commands import ROOT
from layers import Sample

import kgen
from kgen.ir.attributes import read_attributes
from kgen.ops.library import load_op
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, load, prepare, save
from kgen.runtime.c import backend

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "layer.kgen"


def assert_same(layer, other, tensors):
    assert dispatch(layer, tensors).tobytes() == dispatch(other, tensors).tobytes()


def check_both_ways(path, op, constants, tensors, monkeypatch, **attributes):
    save(path, op, constants, **attributes)
    fresh = prepare(op, constants, **attributes)
    with monkeypatch.context() as patch:
        patch.setattr(backend.CBackend, "pack", lambda *_: pytest.fail("packed again"))
        read, mapped = load(path), load(path, mmap=True)
    packed = mapped.layers[0].packed
    assert packed.facts == fresh.layers[0].packed.facts
    assert not any(array.flags.writeable or array.flags.owndata for array in packed.arrays.values())
    assert_same(mapped, fresh, tensors)
    assert_same(read, fresh, tensors)
    monkeypatch.setattr(kgen, "__version__", "9")
    with pytest.warns(kgen.KgenWarning, match="by other code"):
        assert_same(load(path), fresh, tensors)


@pytest.mark.parametrize("name", ["linear_w8a8", "linear_fp8", "linear_gptq_a8", "dequantize_awq", "requantize_u8"])
def test_a_layer_is_mapped_or_packed_again(name, path, monkeypatch):
    sample = Sample(name, (1, 20, 256))
    check_both_ways(path, name, sample.constants, sample.tensors, monkeypatch)


def test_a_convolution_keeps_its_attributes(path, monkeypatch):
    op, attributes = load_op("conv2d_w8a8"), {"padding": [(1, 0), (0, 2)], "stride": np.array([2, 1])}
    arrays = sample_inputs(op, dict(B=1, H=6, W=5, C=8, O=20, KH=3, KW=3), read_attributes(op, attributes), 0, False)
    tensors = {"x": arrays.pop("x")}
    check_both_ways(path, op, arrays, tensors, monkeypatch, **attributes)


def test_a_file_brings_its_specs_and_opens_on_any_target(path, tmp_path):
    sample = Sample(shutil.copytree(ROOT / "examples", tmp_path / "specs") / "ffn_up.yaml")
    save(path, sample.op, sample.constants, target="c:portable")
    shutil.rmtree(tmp_path / "specs")
    assert load(path).target == "c:portable"
    np.testing.assert_allclose(dispatch(load(path, target="reference"), sample.tensors), sample.expected, atol=1e-6)


def test_another_processor_packs_again(path, monkeypatch):
    sample = Sample("linear_w8a8")
    save(path, sample.op, sample.constants, target=(best := sample.prepare().target))
    if best == "c:portable":
        pytest.skip("there is no lesser instruction set")
    monkeypatch.setattr("kgen.toolchain.features.present", set)
    with pytest.warns(kgen.KgenWarning, match=f"for {best}, not c:portable"):
        np.testing.assert_array_equal(dispatch(load(path), sample.tensors), sample.expected)


def test_damage_is_named(path):
    sample = Sample("linear_w8a8", (1, 64, 256))
    save(path, sample.op, sample.constants)
    whole = path.read_bytes()

    def flipped(at):
        return whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :]

    weights = whole.index(sample.prepare().layers[0].packed.arrays["w"].tobytes())
    for content, message in [
        *((whole[:length], "cut short") for length in (3, 20, 100, len(whole) // 2, len(whole) - 1)),
        (b"", "is empty"),
        (b"GGUF" + whole, "not a layer"),
        (flipped(8), "version 3.*Upgrade"),
        (flipped(60), "index has changed"),
        (flipped(weights + 5000), "packed w have changed"),
    ]:
        path.write_bytes(content)
        for mmap in (False, True):
            with pytest.raises(kgen.KgenError, match=message):
                load(path, mmap=mmap)
    with pytest.raises(kgen.KgenError, match="cannot read"):
        load(path.parent)


def test_a_file_is_replaced_whole_or_not_at_all(path, monkeypatch):
    sample, other = Sample("linear_w8a8"), Sample("linear_w8a8", (1, 8, 16))
    save(path, sample.op, sample.constants)
    before = path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(kgen.KgenError, match="cannot write"):
        patch.setattr(os, "fsync", lambda _: os.close(-1))
        save(path, other.op, other.constants)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
    running = load(path, mmap=True)
    save(path, other.op, other.constants)
    gc.collect()
    np.testing.assert_array_equal(dispatch(running, sample.tensors), sample.expected)


def test_a_layer_and_a_copy_of_a_mapped_one_outlive_their_file(path):
    sample = Sample("linear_w8a8")
    save(path, sample.op, sample.constants)
    layers = [load(path), copy.deepcopy(load(path, mmap=True))]
    path.write_bytes(bytes(path.stat().st_size))
    for layer in layers:
        np.testing.assert_array_equal(dispatch(layer, sample.tensors), sample.expected)


def test_a_file_holds_the_format_that_was_loaded(path, tmp_path):
    text = "format: five\nweights: 32\nlayout:\n  - scale: f16\n  - q: u5[32]\nvalue: scale * (q - 16)\n"
    (spec := tmp_path / "five.yaml").write_text(text, "utf-16")
    fmt = kgen.load_format(spec)
    w = fmt.quantize(values := np.arange(-16, 16, dtype=np.float32)[None])
    spec.write_text(text.replace("- 16", "- 12"))
    save(path, fmt.op("dequantize_F"), {"w": w})
    spec.unlink()
    save(path, load(path).op, {"w": w})
    np.testing.assert_array_equal(dispatch(load(path, target="reference"), {}), values)


def test_a_file_keeps_its_permissions_and_its_links(path, tmp_path):
    sample, other = Sample("linear_w8a8"), Sample("linear_w8a8", (1, 8, 16))
    save(path, sample.op, sample.constants)
    (plain := tmp_path / "plain").touch()
    assert path.stat().st_mode == plain.stat().st_mode
    (link := tmp_path / "link.kgen").symlink_to(path)
    for mode in (0o600, 0o664, 0o440):
        path.chmod(mode)
        os.utime(path, (0, 0))
        save(link, other.op, other.constants)
        assert (stat.S_IMODE(path.stat().st_mode), link.is_symlink()) == (mode, True) and path.stat().st_mtime
    np.testing.assert_array_equal(dispatch(load(path), other.tensors), other.expected)
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(kgen.KgenError, match="not a regular file"):
        save(pipe, sample.op, sample.constants)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_a_mapped_layer_holds_a_mapping_and_no_descriptor(path):
    sample = Sample("linear_w8a8")
    save(path, sample.op, sample.constants)
    descriptors, layer = len(os.listdir("/proc/self/fd")), load(path, mmap=True)
    gc.collect()
    assert str(path) in Path("/proc/self/maps").read_text() and len(os.listdir("/proc/self/fd")) <= descriptors
    del layer
    gc.collect()
    assert str(path) not in Path("/proc/self/maps").read_text()
