"""`kgen compile`: C headers, built with strict flags and run."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from commands import kgen as command
from graph_kit import Net
from header_programs import AS_C, AS_CPP, SANITIZED, HeaderProgram
from small_models import convolutional, decoder, encoder, recurrent, stacked_rows

import kgen
from kgen.emitters.c.linking import Linker
from kgen.graph.headers.weights import literals
from kgen.graph.model import open_source
from kgen.graph.shapes import input_shapes
from kgen.toolchain import cc

AVX2 = ("-mavx2", "-mfma", "-mf16c")
HOSTILE = ['x */ "; {{ 7 }}\n#include <é> ??/', "int", "INT", "0", "workspace", "size_t", "net_run", "/*\\"]


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"needs {tool}")


def saved(sample, folder, name="model.onnx"):
    onnx.save(sample.proto, folder / name)
    return folder / name


def build(folder, *arguments):
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("make", "compiler", "options"),
    [
        (convolutional, ("cc", *AS_C, *SANITIZED), {}),
        (recurrent, ("cc", *AS_C), {"target": "c:portable"}),
        (encoder, ("cc", *AS_C, "-march=native"), {"weights_apart": True}),
        pytest.param(stacked_rows, ("c++", *AS_CPP, "-O2", "-march=native"), {}, marks=needs("c++")),
        pytest.param(
            stacked_rows,
            ("clang", *AS_C, "-O1", *AVX2),
            {"target": "c:avx2"},
            marks=[needs("clang"), pytest.mark.skipif(bool(cc.missing_features("avx2")), reason="needs AVX2")],
        ),
        pytest.param(
            stacked_rows,
            ("aarch64-linux-gnu-gcc", *AS_C, "-march=armv8.2-a+dotprod+i8mm", "-static"),
            {},
            marks=[needs("aarch64-linux-gnu-gcc"), needs("qemu-aarch64")],
        ),
        pytest.param(
            encoder,
            ("arm-linux-gnueabihf-gcc", *AS_C, "-static"),
            {"target": "c:portable"},
            marks=[needs("arm-linux-gnueabihf-gcc"), needs("qemu-arm")],
        ),
    ],
)
def test_a_header_gives_the_references_answer(tmp_path, make, compiler, options):
    sample = make()
    program = HeaderProgram(sample.proto, feed := sample.feed(3), tmp_path, **options)
    machine = compiler[0].partition("-linux")[0]
    program.build(compiler, ["-lm"] * (machine == "arm"))
    got = program.run(feed, [f"qemu-{machine}"] * (machine != compiler[0]))
    for name, want in kgen.compile(sample.proto, target="reference").run(feed).items():
        np.testing.assert_allclose(got[name], want, rtol=0, atol=sample.tolerance, strict=True)


@needs("c++")
def test_every_path_of_every_kind_of_layer_is_cpp(tmp_path):
    for make in (convolutional, encoder, stacked_rows):
        sample = make()
        HeaderProgram(sample.proto, sample.feed(20), tmp_path, make.__name__)
    (tmp_path / "all.cpp").write_text("".join(f'#include "{path.name}"\n' for path in tmp_path.glob("*.h")))
    on_x86 = "x86" in build(tmp_path, "c++", "-dumpmachine")
    for flags in [(), AVX2, ("-march=icelake-server",)] if on_x86 else [()]:
        build(tmp_path, "c++", *AS_CPP, *flags, "-fsyntax-only", "all.cpp")


@needs("gcc")
@pytest.mark.parametrize("flag", ["-ffast-math", "-funsafe-math-optimizations", "-freciprocal-math"])
def test_a_flag_that_would_change_results_is_refused(tmp_path, flag):
    net = Net()
    program = HeaderProgram(net.model(net.Relu(net.input(np.float32([1])))), net.feed, tmp_path, target="c:portable")
    with pytest.raises(RuntimeError, match="without -ffast-math or its parts"):
        program.build(("gcc", *AS_C, flag, "-E"))


def test_two_models_share_a_program_and_refuse_bad_arguments(tmp_path):
    net = Net()
    onnx.save(net.model(net.Gather(np.float32([1, 4, 9]), net.input(np.int64([0, 0])))), tmp_path / "a.onnx")
    net = Net()
    onnx.save(net.model(net.Mul(net.Sqrt(net.input(np.float32([0, 0]))), np.float32([2, 3]))), tmp_path / "b.onnx")
    command("compile", tmp_path / "a.onnx", "-o", tmp_path)
    command("compile", tmp_path / "b.onnx", "-o", tmp_path, "--name", "root", "--separate-weights")
    (tmp_path / "one.c").write_text('#include "a.h"\n#include "root.h"\n#include "a.h"\n')
    (tmp_path / "two.c").write_text('#include "a.h"\n#define ROOT_DECLARATIONS_ONLY\n#include "root.h"\n')
    build(tmp_path, "cc", *AS_C, "-fPIC", "-c", "one.c", "two.c")
    build(tmp_path, "cc", "-shared", "-Wl,--no-undefined", "one.o", "two.o", "-o", "both.so")
    symbols = [line.split()[-2:] for line in build(tmp_path, "nm", "one.o").splitlines()]
    assert {name for kind, name in symbols if kind not in "trU"} == {"a_run", "root_run"}
    assert not {name for _, name in symbols} & {"malloc", "calloc", "free", "sqrtf"}

    library, workspace = ctypes.CDLL(str(tmp_path / "both.so")), np.empty(1 << 20, np.uint8)
    content = (tmp_path / "root.weights").read_bytes()
    memory = np.empty(len(content) + 256, np.uint8)
    weights = memory[-memory.ctypes.data % 256 :][: len(content)]
    weights[:] = np.frombuffer(content, np.uint8)

    def run(name, *arguments):
        words = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
        return library[f"{name}_run"](*map(ctypes.c_void_p, words))

    picked, roots = np.zeros(2, "f4"), np.zeros(2, "f4")
    assert run("a", np.int64([0, 1]), 0, workspace, workspace.size) == 1
    assert run("a", np.int64([0, 1]), picked, workspace, 8) == 2
    assert run("a", np.int64([0, 3]), picked, workspace, workspace.size) == 3
    assert not picked.any()
    assert run("a", np.int64([-1, 1]), picked, workspace, workspace.size) == 0
    assert run("root", picked, roots, workspace, workspace.size, weights, weights.size - 1) == 4
    assert run("root", picked, roots, workspace, workspace.size, weights, weights.size) == 0
    assert roots.tolist() == [6, 6]
    weights[20] ^= 1  # as another model's would be
    assert run("root", picked, roots, workspace, workspace.size, weights, weights.size) == 4


def test_any_name_is_safe(tmp_path):
    net = Net()
    total = net.Sum(*(net.input(np.float32([2**index]), name) for index, name in enumerate(HOSTILE)), name=HOSTILE[0])
    program = HeaderProgram(proto := net.model(total), net.feed, tmp_path, target="c:portable")
    program.build(("cc", *AS_C))
    assert program.run(net.feed)[total].tolist() == [255]
    assert program.files[0].read_bytes().isascii()
    onnx.save(proto, tmp_path / "2 my-model é.onnx")
    assert "net_2_my_model.h" in command("compile", tmp_path / "2 my-model é.onnx", "-o", tmp_path).out


@pytest.mark.parametrize("name", ["x", "row", "tile", "long", "kgen", "SLOT"])
def test_a_header_may_be_named_like_a_kernels_variables(tmp_path, name):
    sample = convolutional()
    HeaderProgram(sample.proto, sample.feed(1), tmp_path, name, target="c:portable").build(
        ("cc", *AS_C, "-fsyntax-only")
    )


def test_every_pair_of_bytes_survives_as_a_literal(tmp_path):
    content = np.arange(2**16, dtype=">u2").tobytes() + b"??/??=\\"
    (tmp_path / "bytes.c").write_text("const char bytes[] = " + "\n".join(literals(content)) + ";\n")
    build(tmp_path, "cc", *AS_C, "-shared", "bytes.c", "-o", "bytes.so")
    assert (ctypes.c_char * len(content)).in_dll(ctypes.CDLL(str(tmp_path / "bytes.so")), "bytes").raw == content


def test_the_linker_joins_what_is_equal_and_parts_what_is_not():
    unit = "#define N %d\ntypedef struct { int one; } pair;\nstatic int one(void) { return 1; }\n"
    unit += "static int idle(void) { return 0; }\nint kgen_f(pair p) { return p.one + one() + N; }\n"
    linker = Linker("n", {})
    assert [linker.entry(unit % size, "kgen_f") for size in (1, 2, 1)] == ["n_f", "n_f_2", "n_f"]
    assert re.sub("\n+", "\n", linker.text()).splitlines() == [
        "#define N_N 1",
        "typedef struct { int one; } n_pair;",
        "static int n_one(void) { return 1; }",
        "static int n_f(n_pair p) { return p.one + n_one() + N_N; }",
        "#define N_N_2 2",
        "static int n_f_2(n_pair p) { return p.one + n_one() + N_N_2; }",
    ]


@pytest.mark.parametrize(
    "texts",
    [
        ["ids=2,7"],
        ["ids = [2, 7]"],
        ["2x7"],
        ["ids=(2, 7)"],
        ["batch=2,seq=7"],
        ["batch=2 seq=7"],
        ["seq=7", "batch=2"],
    ],
)
def test_a_shape_may_be_typed_in_several_ways(texts):
    assert input_shapes(open_source(encoder().proto).inputs, texts) == {"ids": (2, 7)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], r"int64\[batch, seq\], which leaves its shape open"),
        (["--shape", "idz=1,7"], "no input or dimension 'idz'.*ids"),
        (["--shape", "ids=7"], "does not fit"),
        (["--shape", "ids=1,-7"], "cannot read the shape"),
        (["--shape", "seq=7", "--shape", "seq=8"], "two shapes"),
        (["--shape", "seq=17"], "index.* outside"),
        (["--shape", "seq=7", "--name", "../my net"], "Try my_net"),
        (["--shape", "seq=7", "--target", "reference"], "no header for the target"),
        (["--shape", "seq=7", "--target", "cuda", "--arch", "sm_70"], "needs sm_80"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(tmp_path, options, message):
    assert re.search(message, command("compile", saved(encoder(), tmp_path), "-o", tmp_path, *options, status=1).err)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.parametrize(
    ("make", "options", "flags"),
    [
        (encoder, ["--shape", "batch=1..5,seq=..16"], ["-march=native"]),
        pytest.param(recurrent, ["--shape", "batch=1..40", "--target", "c:portable"], [], marks=pytest.mark.slow),
        pytest.param(convolutional, ["--shape", "batch=1..5"], ["-march=native"], marks=pytest.mark.slow),
        pytest.param(decoder, ["--shape", "batch=1..5", "--target", "c:portable"], [], marks=pytest.mark.slow),
    ],
)
def test_a_header_with_open_sizes_serves_each_and_refuses_others(tmp_path, make, options, flags):
    sample = make()
    command("compile", saved(sample, tmp_path), "-o", tmp_path, "--name", "net", *options)
    build(tmp_path, "cc", *AS_C, "-O1", *flags, "-shared", "-fPIC", "net.h", "-o", "net.so")
    run, model = ctypes.CDLL(str(tmp_path / "net.so")).net_run, kgen.compile(sample.proto, target="reference")
    size = int(re.findall(r"#define NET_WORKSPACE_BYTES (\d+)", (tmp_path / "net.h").read_text())[0])

    def status(x, outputs):
        workspace = np.full(size + 65, 0xA5, np.uint8)
        sizes = map(ctypes.c_size_t, x.shape[: 1 + (make is encoder)])
        found = run(*sizes, *(array.ctypes for array in (x, *outputs, workspace[1:])), ctypes.c_size_t(size))
        assert (workspace[size + 1 :] == 0xA5).all()
        return found

    for batch, length in ((1, 1), (5, 7), (2, 3)):
        [(name, x)] = sample.feed(batch).items()
        x = x[:, :length].copy() if make is encoder else x
        wanted = list(model.run({name: x}).values())
        got = [np.full_like(y, np.nan) for y in wanted]
        assert status(x, got) == 0
        for y, want in zip(got, wanted, strict=True):
            np.testing.assert_allclose(y, want, rtol=0, atol=sample.tolerance)
    assert status(x.repeat(30, 0), got) == 5
    assert make is not encoder or status(x + 30, got) == 3


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (["--shape", "seq=9..2"], "needs one range"),
        (["--shape", "length=1..4"], "'length' is none"),
        (["--shape", "seq=1..4", "--target", "cuda"], "sizes are fixed"),
    ],
)
def test_a_range_that_a_header_cannot_serve_is_refused(tmp_path, options, problem):
    done = command("compile", saved(encoder(), tmp_path), "-o", tmp_path, *options, status=1)
    assert re.search(problem, done.err) and not list(tmp_path.glob("*h"))
