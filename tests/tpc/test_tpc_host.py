"""The host library and the glue, against the recording stand-in for Synapse."""

import json
import subprocess
import sys
import zlib
from ctypes import byref, c_uint64, c_void_p

import numpy as np
import pytest
from commands import finish, start

import kgen
from kgen.ops.library import load_op
from kgen.reference.compare import mismatch, poisoned
from kgen.reference.samples import sample_inputs
from kgen.runtime.tpc import libraries, pack
from kgen.runtime.tpc.device import CARD, TpcLayer, buffers, call

N, K = 70, 96


def problem(op, m, seed=0):
    arrays = sample_inputs(op, (m, N, K), seed=seed)
    return arrays, np.frombuffer(pack(op, {"w": arrays["w"]}), np.uint8)


def session(op, packed, inputs):
    """Everything a program does, and the error of each step that failed."""
    model, library = libraries.base(), libraries.op_library(op)
    device, layer, size, errors = c_void_p(), c_void_p(), c_uint64(), []

    def step(function, *arguments):
        if failed := getattr(model, f"kgen_gaudi_{function}")(*arguments):
            errors.append(model.kgen_gaudi_error().decode())
        return not failed

    model.kgen_model_use(library.glue)
    if step("open", byref(device)):
        if step("prepare", device, library.op, 1, N, K, *buffers({"w": packed}), byref(layer)):
            for x in inputs:
                y = np.empty((len(x), N), x.dtype)
                step("run", layer, len(x), None, *buffers({"x": x, "y": y}))
            step("workspace_bytes", layer, len(x), None, byref(size))
            step("release", layer)
        step("close", device)
    calls, fault = model.kgen_model_take_calls().decode().split(), model.kgen_model_take_fault().decode()
    return {"calls": calls, "errors": errors, "fault": fault, "left": model.kgen_model_resources(), "size": size.value}


def sessions():
    """One with no failure, then one for each call in which that call fails."""
    op = load_op("linear_q4_1")
    packed, inputs = problem(op, 1)[1], [np.ones((m, K), np.float32) for m in (1, 9, 9)]
    found = [session(op, packed, inputs)]
    for index in range(len(found[0]["calls"])):
        libraries.base().kgen_model_fail_after(index)
        found.append(session(op, packed, inputs))
    return found


@pytest.fixture(scope="module")
def recorded():
    """In a process of its own, as other tests keep the one modelled card open."""
    script = f"import json, sys; sys.path[:0] = {sys.path}; import {__name__} as t; print(json.dumps(t.sessions()))"
    return json.loads(finish(start("-c", script)))


def test_the_order_of_calls(recorded):
    clean = recorded[0]
    assert (clean["errors"], clean["fault"], clean["left"], clean["size"]) == ([], "", 0, N * K * 4)
    describing = ("synTensorHandle", "synTensorSet", "synTensorAssign", "synTensorDestroy", "synSection")
    calls = [
        name.removeprefix("syn").partition("_q4_1")[0] for name in clean["calls"] if not name.startswith(describing)
    ]
    compiling = "GraphCompile WorkspaceGetSize TensorRetrieveIds GraphDestroy"
    running = "MemCopyAsync Launch MemCopyAsync StreamSynchronize"
    expected = f"""
        Initialize DeviceAcquireByDeviceType StreamCreateGeneric
        HostMalloc DeviceMalloc MemCopyAsync StreamSynchronize HostFree
        GraphCreate NodeCreate:kgen_rows1 {compiling} DeviceMalloc HostMalloc {running}
        GraphCreate NodeCreate:kgen_decode NodeCreate:gemm {compiling} DeviceMalloc
        StreamSynchronize DeviceFree DeviceMalloc StreamSynchronize HostFree HostMalloc {running}
        {running}
        StreamSynchronize DeviceFree
        StreamSynchronize RecipeDestroy RecipeDestroy DeviceFree DeviceFree HostFree StreamDestroy DeviceRelease Destroy
    """
    assert calls == expected.split()


def test_any_failure_is_reported_and_nothing_leaks(recorded):
    clean, *failing = recorded
    for name, run in zip(clean["calls"], failing, strict=True):
        assert run["errors"] == [f"{name.partition(':')[0]} failed with status 26"]
        assert (run["fault"], run["left"]) == ("", 0), name


@pytest.mark.parametrize("route", ["one_row", "few_rows", "matrix_engine"])
def test_a_batch_is_that_many_problems(route):
    op = load_op("linear_q4_1")
    problems = [problem(op, 5, seed) for seed in range(3)]
    layer = TpcLayer(libraries.op_library(op), N, K, {"w": np.concatenate([p[1] for p in problems])}, batch=3)
    x, y = np.stack([p[0]["x"] for p in problems]), poisoned((3, 5, N), np.dtype(np.float32))
    libraries.base().kgen_model_take_calls()
    layer.run(5, route, {"x": x, "y": y})
    assert (b"synNodeCreate:batch_gemm" in libraries.base().kgen_model_take_calls()) == (route == "matrix_engine")
    assert [mismatch(op, arrays, {"y": got}) for (arrays, _), got in zip(problems, y, strict=True)] == [None] * 3


def test_tensors_that_stay_on_the_card():
    op, model = load_op("linear_q4_1"), libraries.base()
    arrays, packed = problem(op, 2)
    library, y = libraries.op_library(op), np.empty((2, N), np.float32)
    layer = TpcLayer(library, N, K, {"w": packed})
    layer.run(2, "few_rows", {"x": arrays["x"], "y": y})
    device, address = model.kgen_gaudi_device_id(CARD.handle), c_uint64()
    assert model.synDeviceMalloc(device, c_uint64(4096), c_uint64(0), 0, byref(address)) == 0
    on_card = (libraries.TpcBuffer * 2)(
        (b"x", None, address.value, 2 * K * 4), (b"y", None, address.value + 1024, y.nbytes)
    )
    model.kgen_model_take_calls()
    call("run", layer.handle, 2, None, on_card, 2)
    assert model.kgen_model_take_calls().split() == [b"synLaunch"]
    layer.run(2, "few_rows", {"x": arrays["x"], "y": y})
    assert model.synDeviceFree(device, address, 0) == 0
    assert mismatch(op, arrays, {"y": y}) is None


def test_bad_arguments_are_named():
    op = load_op("linear_q4_1")
    library, (arrays, packed) = libraries.op_library(op), problem(op, 2)
    later, other = packed.copy(), packed.copy()
    later[8], other[12] = 2, ~other[12]
    for message, k, constants in [
        ("not whole blocks of 32", K + 1, {"w": packed}),
        ("must each be from 1", 0, {"w": packed}),
        ("needs w", K, {}),
        ("w has 10 bytes; expected", K, {"w": packed[:10]}),
        ("of a version that this build reads", K, {"w": later}),
        ("packed for another op or shape", K, {"w": other}),
        ("x is not a constant", K, {"w": packed, "x": arrays["x"][:1]}),
    ]:
        with pytest.raises(kgen.KgenError, match=message):
            TpcLayer(library, N, k, constants)
    layer, y = TpcLayer(library, N, K, {"w": packed}), np.empty((2, N), np.float32)
    for message, route, tensors in [
        ("x is missing", "one_row", {"y": y}),
        ("has no tensor 'z'", "one_row", {"z": y}),
        ("has no route 'fast'", "fast", {"x": arrays["x"], "y": y}),
        ("w is a constant already", "one_row", {"x": arrays["x"], "y": y, "w": packed}),
    ]:
        with pytest.raises(kgen.KgenError, match=message):
            layer.run(2, route, tensors)


def test_packed_weights_keep_their_layout():
    """Users store them. A change here needs a new version, and a reader for the old one."""
    blocks = (np.arange(70 * 2 * 144) * 7 % 251).astype(np.uint8).reshape(70, -1)
    codes = {"w": blocks.view(np.int8), "w_scale": 1.0}
    packed = [pack("linear_q4_k", {"w": blocks}), pack("dequantize_q4_k", {"w": blocks}), pack("linear_w8a8", codes)]
    assert [zlib.crc32(each) for each in packed] == [2906590962, 2011869585, 3699364624]


GLUE_CHECKS = """
#include <assert.h>
#include "kgen_glue.cpp"
#include "kgen_kernel_table.cpp"
using namespace tpc_lib_api;

int main()
{
    uint32_t count = 0;
    GuidInfo guids[1] = {};
    assert(GetKernelGuids(DEVICE_ID_GAUDI2, &count, guids) == GLUE_SUCCESS && count == 1 && !guids[0].name[0]);
    assert(GetKernelGuids(DEVICE_ID_GAUDI3, &count, guids) == GLUE_SUCCESS && count == 0 && !guids[0].name[0]);
    assert(GetKernelGuids(DEVICE_ID_GAUDI2, &count, nullptr) == GLUE_SUCCESS && count == 1);
    assert(GetKernelGuids(DEVICE_ID_GAUDI2, &count, guids) == GLUE_SUCCESS && guids[0].name[0]);
    assert(GetShapeInference(DEVICE_ID_GAUDI2, nullptr, nullptr) == GLUE_SUCCESS);

    Tensor w = {{2, {144 * 64 * 3, 2}, DATA_U8}}, y = {{2, {768, 70}, DATA_F32}};
    HabanaKernelParams params = {DEVICE_ID_GAUDI2, guids[0], &w, &y, 1, 1};
    TensorAccessPattern in, out;
    char elf[8] = {};
    HabanaKernelInstantiation instance = {0, 16, {}, &in, &out, {elf, 4, {}, 0}};
    assert(InstantiateTpcKernel(&params, &instance) == GLUE_INSUFFICIENT_ELF_BUFFER);
    assert(instance.kernel.elfSize == 5 && !elf[0]);
    instance.kernel.elfSize = 8;
    assert(InstantiateTpcKernel(&params, &instance) == GLUE_SUCCESS && instance.kernel.elfSize == 5 && elf[1] == 'E');
    assert(instance.indexSpaceGeometry[0] == 2 && instance.indexSpaceGeometry[1] == 2);
    assert(instance.indexSpaceGeometry[2] == 1);
    assert(out.mapping[1].indexSpaceDim == 1 && out.mapping[1].a == 64 && out.mapping[1].end_b == 63);
    assert(in.mapping[0].a == 0 && in.mapping[0].end_b == 144 * 64 * 3 - 1);

#define REFUSES(place, value, code) \\
    { auto kept = place; place = value; assert(InstantiateTpcKernel(&params, &instance) == code); place = kept; }
    REFUSES(params.guid.name[0], 'x', GLUE_NODE_NOT_FOUND)
    REFUSES(params.deviceId, DEVICE_ID_GAUDI, GLUE_NODE_NOT_FOUND)
    REFUSES(params.inputTensorNr, 0, GLUE_INCOMPATIBLE_INPUT_COUNT)
    REFUSES(params.outputTensorNr, 2, GLUE_INCOMPATIBLE_OUTPUT_COUNT)
    REFUSES(y.geometry.dataType, DATA_BF16, GLUE_INCOMPATIBLE_DATA_TYPE)
    REFUSES(y.geometry.maxSizes[0], 700, GLUE_UNSUPPORTED_LAYER_CONFIGURATION)
    REFUSES(y.geometry.maxSizes[1], 129, GLUE_INCOMPATIBLE_INPUT_SIZE)
    REFUSES(y.geometry.dims, 4, GLUE_INCOMPATIBLE_INPUT_SIZE)
}
"""


def test_the_glue_by_itself(tmp_path):
    files = libraries.op_files(load_op("dequantize_q4_k")) | libraries.stand_in_files() | {"main.cpp": GLUE_CHECKS}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    subprocess.run(
        ["c++", "-std=c++11", "-Wall", "-Wextra", "-Werror", "main.cpp", "-o", "main"], cwd=tmp_path, check=True
    )
    subprocess.run([tmp_path / "main"], check=True)
