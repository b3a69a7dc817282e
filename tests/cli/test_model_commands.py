"""`kgen explain`, `verify`, `bench` and `autotune` on models."""

import re
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from commands import kgen
from graph.graph_kit import Net
from small_models import convolutional, encoder, stacked_rows

from kgen.runtime import records
from kgen.runtime.c.plan import CpuPlan
from kgen.tuning.model_runs import ModelRun


@pytest.fixture
def save(tmp_path):
    def saved(proto):
        onnx.save(proto, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return saved


def row(out, name):
    return next(re.split(" {2,}", line.strip()) for line in out.splitlines() if f"  {name}  " in line)


def test_explain_lists_each_layer(save):
    out = kgen("explain", save(convolutional().proto), "--shape", "x=2,3,8,8", "--steps").out
    number, _, reads, precision, region, fused, result, kernel, time, _ = row(out, "block")
    assert (number, reads, precision, region, result) == ("3", "2", "int8", "1", "u8[2, 8, 8, 16]")
    assert re.fullmatch("conv.* add .*quantize", fused) and "threads=" in kernel and float(time.split()[0]) > 0
    assert "Nothing stayed in float" in out and "1 region on codes" in out and "\n3: y = " in out


def test_explain_says_why_a_product_is_in_float(save):
    out = kgen("explain", save(stacked_rows().proto), "--target", "reference").out
    assert row(out, "packed")[3] == "int4 weights"
    assert re.search(f"activations are not quantized: layer {row(out, 'packed')[0]}\n", out)


def test_names_stay_text_in_the_table_and_the_drawing(save, tmp_path):
    net, name = Net(), '</text><script>"&[red]'
    x = net.QuantizeLinear(net.input(np.float32([1, 2]), "x\x1b[2J\0"), 0.5, name=name)
    ran = kgen("explain", save(net.model(x)), "--draw", tmp_path / "graph.svg", "--target", "reference")
    assert name in ran.out and "\x1b" not in ran.out
    elements = list(ElementTree.parse(tmp_path / "graph.svg").iter())
    assert {name, r"'x\x1b[2J\x00'", "region 1"} <= {element.text for element in elements}
    assert {element.tag.partition("}")[2] for element in elements} == {"svg", "rect", "text", "circle", "path"}


@pytest.mark.parametrize("make", [convolutional, encoder, stacked_rows])
def test_verify_finds_every_layer_right(save, tmp_path, make):
    sample = make()
    np.savez(tmp_path / "inputs.npz", **sample.feed(2))
    out = kgen("verify", save(sample.proto), "--inputs", tmp_path / "inputs.npz").out
    assert "Every kernel agrees" in out and ("Error first enters" in out) == bool(sample.tolerance)
    assert all(float(error) < 1e-5 for error in re.findall(r"\d\.\de[-+]\d+", out))


def test_verify_names_the_layer_where_error_enters(save, monkeypatch):
    right = CpuPlan.run

    def faulty(plan, tensors, workspace):
        right(plan, tensors, workspace)
        if "in2" in tensors:  # the residual
            tensors["y"][::2] ^= 64

    monkeypatch.setattr(CpuPlan, "run", faulty)
    ran = kgen("verify", save(convolutional().proto), status=1)
    assert row(ran.out, "stem")[3:] == ["right", "0", "0"]
    assert row(ran.out, "block")[3] == "WRONG" and row(ran.out, "block")[5:7] == ["64", "512 of 1,024"]
    assert row(ran.out, "pool")[3:5] == ["right", "0"] and float(row(ran.out, "pool")[5]) > 0.1
    assert "first enters at layer 3 (block)" in ran.out and "with 1 layer:\n  layer 3 (block): y[0] is" in ran.err


def test_verify_fails_on_a_large_own_error_though_the_kernel_is_right(save, tmp_path):
    net = Net()  # fused, the sum keeps the bits that float16 drops
    path = save(net.model(net.Sub(net.Add(net.input(np.float16([0.5, 3])), np.float16(2048)), np.float16(2048))))
    np.save(inputs := tmp_path / "x.npy", net.feed["x"])
    ran = kgen("verify", path, "--inputs", inputs, status=1)
    assert "WRONG" not in ran.out and re.search(
        r"1 layer is above the tolerance of 0.05:\n  layer 1 .*2.8e-01", ran.err
    )
    kgen("verify", path, "--inputs", inputs, "--tolerance", "0.3")
    assert "not nan" in kgen("verify", path, "--tolerance", "nan", status=1).err


def test_bench_prints_time_and_error(save):
    out = kgen("bench", save(encoder().proto), "--shape", "batch=2,seq=5").out
    *_, time, _, error = row(out, "[2, 5]")
    assert float(time.split()[0]) > 0 and 0 < float(error) < 1e-5


def test_a_model_runs_what_autotune_stored(save, monkeypatch, tmp_path):
    monkeypatch.setenv("KGEN_NUM_THREADS", "2")  # the candidates of so few rows differ only in their threads
    monkeypatch.setattr(records, "folder", lambda: tmp_path / "records")
    path = save(stacked_rows().proto)
    assert "matmul packed M=4,N=5,K=64" in kgen("autotune", path, "--shape", "batch=4").out
    [record] = [record for record in records.every_record() if "packed" in record.label]
    loser = next(choice for choice in reversed(record.timed) if choice != record.choice)
    records.store(record.model_copy(update={"choice": loser}))
    assert loser in map(str, ModelRun(path, "c", ["batch=4"], None).plan.run.choices)
    assert "tuned before" in kgen("autotune", path, "--shape", "batch=4", "--no-isolate").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "model.onnx", "linear_w8a8"], "commands of their own"),
        (["bench", "missing.onnx"], "missing.onnx"),
        (["explain", "linear_w8a8", "--draw", "a.svg"], "are for a model"),
        (["explain", "model.onnx", "--draw", "model.onnx"], "ends in .svg"),
        (["verify", "model.onnx", "--inputs", "model.onnx"], "not a .npy or .npz"),
        (["verify", "model.onnx", "--inputs", "missing.npy"], "cannot read missing.npy"),
        (["verify", "model.onnx", "--inputs", "x.npy"], r"float64\[2\]; expected float32\[batch, 64\]"),
        (["verify", "model.onnx", "--inputs", "x.npy", "--shape", "batch=2"], "Leave out --shape"),
    ],
)
def test_a_mistake_is_named(save, monkeypatch, arguments, message):
    monkeypatch.chdir(save(stacked_rows().proto).parent)
    np.save("x.npy", np.zeros(2))
    assert re.search(message, kgen(*arguments, status=1).err)
