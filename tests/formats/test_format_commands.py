"""`kgen explain FORMAT` and `kgen compare`."""

import re

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from format_samples import SHIPPED, gaussian, round_trip_error, write_format, write_gguf
from random_formats import draw_format

import kgen
from kgen.cli.main import main
from kgen.spec.format import read_format
from kgen.spec.format_map import bit_map
from kgen.tuning import formats

VALUES = gaussian(16, 256).astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main([*map(str, arguments)])
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.fixture
def npy(tmp_path):
    np.save(tmp_path / "w.npy", VALUES)
    return tmp_path / "w.npy"


def table(text):
    return {words[0]: words[1:] for words in map(str.split, text.splitlines()) if words and words[-1][-1] in "%s"}


def test_explain(run):
    text = " ".join(run("explain", "q4_k").split())
    for expected in (
        "q4_k: 4.5 bits per weight, 256 weights in 144 bytes",
        "4-7 4 x 1 bits 0-5: sc_first[i], bits 6-7: sc_hi[i]",
        "48-79 32 x 1 bits 0-3: q[i + 64], bits 4-7: q[i + 96]",
        "w = d * sc * level[code] - dmin * m",
        "sc: an integer from 0 to 63, shared by 32 weights",
    ):
        assert expected in text
    assert re.search(r"Strategy on c: \w.* Strategy on cuda: \w", text)


def test_every_format_can_be_explained(run, tmp_path):
    for name in [*SHIPPED, "gptq(bits=3)", *(draw_format(seed, tmp_path) for seed in range(20))]:
        assert "Normal form: w = " in run("explain", name)


@pytest.mark.parametrize("seed", range(40))
def test_the_bit_map_places_every_entry_once(seed, tmp_path):
    fmt = read_format(draw_format(seed, tmp_path))
    fields = [field for field in fmt.fields if (field.part, field.place) == (fmt.parts[0].name, "block")]
    placed = [
        (
            field.name,
            entry + i * step + j,
            8 * (run.first + i * run.size) + start + j * (field.type == "trit" or field.bits),
        )
        for run in bit_map(fields)
        for (field, start, count), entry, step in zip(run.fragments, run.entries, run.steps, strict=True)
        for i, j in np.ndindex(run.repeats, count)
    ]
    assert sorted(placed) == sorted((f.name, i, place) for f in fields for i, place in enumerate(f.positions))


def test_compare_prints_size_error_and_speed_and_draws_them(run, npy, tmp_path):
    mine, plot = write_format(tmp_path, "d * q", "d: f16", "q: i3[32]"), tmp_path / "plot.svg"
    text = run("compare", npy, "q8_0", mine, "q4_0", "--plot", plot)
    rows = table(text)
    assert list(rows) == ["mine", "q4_0", "q8_0"]
    error = round_trip_error(kgen.load_format("q4_0"), VALUES)
    assert rows["q4_0"][:3] == ["4.500", "2,304", f"{error:.2%}"]
    assert float(rows["q4_0"][4]) > 0
    assert all(label in plot.read_text() for label in ("mine", "q8_0", "microseconds"))


def test_every_kind_of_file_gives_the_same_figures(run, npy, tmp_path):
    tensors = {"w": VALUES.astype(ml_dtypes.bfloat16), "small": VALUES[:1], "long": np.ones(9999, np.float32)}
    safetensors.numpy.save_file(tensors, tmp_path / "w.safetensors")
    write_gguf(tmp_path / "W.GGUF", {"w": VALUES, "large": gaussian(99, 256)})
    np.save(tmp_path / "columns.npy", VALUES.T.astype(">f8"))
    np.save(tmp_path / "stack.npy", VALUES.reshape(2, 8, 256))
    expected = table(run("compare", npy, "q4_k", "--rows", 0))
    assert len(expected) == 1
    for name, *options in (
        ["w.safetensors"],
        ["W.GGUF", "--tensor", "w"],
        ["columns.npy", "--transpose"],
        ["stack.npy"],
    ):
        assert table(run("compare", tmp_path / name, "q4_k", "--rows", 0, *options)) == expected


def test_a_tensor_that_is_quantized_already_is_said_to_be(run, tmp_path):
    path = write_gguf(tmp_path / "w.gguf", {"w": (kgen.load_format("q4_0").quantize(VALUES), "Q4_0")})
    text = run("compare", path, "q4_0", "--rows", 0)
    assert table(text)["q4_0"][2] == "0.00%" and "Q4_0 already" in text


def test_formats_that_do_not_fit_are_named_and_a_large_tensor_is_sampled(run, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_SAMPLED_WEIGHTS", 960)
    np.save(tmp_path / "w.npy", gaussian(100, 96))
    text = run("compare", tmp_path / "w.npy", "--rows", 0)
    assert table(text)["int8_row"][:2] == ["8.333", "10,000"] and "on 10 of the rows" in text
    assert re.search(r"Left out .*q4_k.*: a row of 96", text)


def test_bad_requests(run, npy, tmp_path):
    np.save(tmp_path / "nan.npy", np.where(np.arange(256) == 7, np.nan, VALUES))
    np.save(tmp_path / "codes.npy", np.zeros((4, 32), np.int8))
    np.save(tmp_path / "odd.npy", gaussian(4, 7))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    (tmp_path / "cut.npy").write_bytes(npy.read_bytes()[:-1])
    (tmp_path / "cut.safetensors").write_bytes(safetensors.numpy.save({"w": VALUES})[:-1])
    for name, options, message in [
        ("nan.npy", [], "values[0, 7] is nan"),
        ("codes.npy", [], "expected a matrix of floats"),
        ("odd.npy", [], "no format can hold odd"),
        ("objects.npy", [], "not a whole .npy file of numbers"),
        ("cut.npy", [], "not a whole .npy file"),
        ("cut.safetensors", [], "cut.safetensors is truncated"),
        ("missing.safetensors", [], "cannot be read"),
        ("w.pt", [], ".npy, .safetensors, .gguf"),
        ("w.npy", ["--tensor", "v"], "has no tensor 'v'"),
        ("w.npy", ["q4"], "unknown format 'q4'"),
        ("w.npy", ["--target", "gpu"], "there is no target 'gpu'"),
        ("w.npy", ["--plot", tmp_path / "plot.doc"], ".png, .svg, .pdf"),
    ]:
        assert message in run("compare", tmp_path / name, "q4_0", *options, status=1)
