"""NVRTC, drivers, libraries and cards of other ages than the usual ones."""

import os
from unittest import mock

import gpu_model
import numpy as np
import pytest
from commands import finish, kgen, start
from gpu_bench import Case
from gpu_model.cublaslt import descriptors

from kgen import KgenWarning
from kgen.errors import TargetError
from kgen.runtime import dispatch, prepare
from kgen.runtime.cuda import backend, cublaslt, kernels
from kgen.runtime.cuda.device import open_device
from kgen.runtime.cuda.driver import cu
from kgen.toolchain import nvrtc
from kgen.toolchain.manifest import read_manifest

pytestmark = pytest.mark.model_only

SHAPE = (21, 48, 272)


def quantized():
    layer = prepare("quantize_i8", {"y_scale": 2.0, "y_zero_point": 1}, target="cuda")
    return dispatch(layer, {"x": np.float32([[1, 3, -999]])}).tolist()


@pytest.fixture
def driver(monkeypatch):
    return lambda version: monkeypatch.setattr(cu, "cuDriverGetVersion", lambda: (cu.CUresult.CUDA_SUCCESS, version))


@pytest.fixture
def unprobed(monkeypatch):
    monkeypatch.setattr(backend, "check_once", lambda device, steps, find_fault: find_fault())


def test_the_nvrtc_is_the_one_that_this_run_is_meant_to_test():
    assert nvrtc.compiler_version().startswith(f"NVRTC {os.environ.get('KGEN_TEST_NVRTC', '1')}")


def test_a_driver_of_cuda_12_runs_the_kernels_of_that_cuda_alone(driver):
    driver(12020)
    if nvrtc.cuda_major(nvrtc.compiler_version()) == 12:
        assert quantized() == [[1, 3, -128]]
        return
    gpu_model.counters.reset()
    with pytest.raises(TargetError, match=r"driver is for CUDA 12\.2, and cannot load the kernels of NVRTC 13.*cuda12"):
        quantized()
    assert not gpu_model.counters.calls["cuModuleLoad"]
    assert "FAIL CUDA driver    the NVIDIA driver is for CUDA 12.2" in kgen("doctor", status=1).out


def test_a_driver_before_cuda_12_is_refused(driver):
    driver(11080)
    with pytest.raises(TargetError, match=r"driver is for CUDA 11\.8"):
        quantized()


def test_a_build_serves_the_gpu_that_arch_names_unless_the_driver_is_too_old_for_it(tmp_path, monkeypatch):
    def loaded():
        kernels._function.cache_clear()
        with mock.patch.object(cu, "cuModuleLoad", wraps=cu.cuModuleLoad) as load:
            Case("dequantize_q4_0", (1, 16, 256)).check()
        return [os.fsdecode(path).startswith(str(tmp_path)) for (path,), _ in load.call_args_list]

    out = kgen("build", "dequantize_q4_0", "-o", tmp_path, "--target", "cuda", "--arch", "sm_90,sm_90a", "-j", 1).out
    assert " for cuda:sm_90a in " in out
    monkeypatch.setenv("KGEN_PATH", str(tmp_path))
    assert set(loaded()) == {True}
    for kernel in read_manifest(tmp_path).kernels.values():
        kernel.compiler = "NVRTC 14.0"
    assert set(loaded()) == {False}


def test_a_gpu_that_is_newer_than_nvrtc_runs_from_ptx(model):
    model(arch="sm_200")
    assert open_device(None).machine.arch == "sm_120"
    assert nvrtc.arch_for(12, 9) == "sm_120"
    Case("linear_w8a8", SHAPE).check_each_kernel()


@pytest.mark.parametrize("refusal", ["LAUNCH_OUT_OF_RESOURCES", "INVALID_CLUSTER_SIZE", "occupancy"])
def test_a_launch_that_is_refused_gives_way(refusal, unprobed, monkeypatch):
    case = Case("linear_w8a8", SHAPE)
    first = next(choice for choice in case.one_of_each_kernel() if choice.kernel == "mma")
    second = next(choice for choice in case.one_of_each_kernel() if choice.kernel == "wgmma")
    monkeypatch.setattr(case.layer.backend, "candidates", lambda *_: [first, second])
    name, answer = "cuOccupancyMaxActiveBlocksPerMultiprocessor", (cu.CUresult.CUDA_SUCCESS, 0)
    if refusal != "occupancy":
        name, answer = "cuLaunchKernelEx", (getattr(cu.CUresult, f"CUDA_ERROR_{refusal}"),)
    real, answers = getattr(cu, name), [answer]
    monkeypatch.setattr(cu, name, lambda *arguments: answers.pop() if answers else real(*arguments))
    with pytest.warns(KgenWarning, match="passes over mma"):
        y = dispatch(case.layer, case.host_tensors)
    assert case.fault({"y": y}) is None
    assert case.layer.choice(case.host_tensors) == second


def test_an_older_cublaslt_has_no_candidate_with_a_scale_for_each_row(monkeypatch):
    monkeypatch.setattr(descriptors, "VERSION", (12, 8, 4))
    case = Case("linear_fp8_rowwise", (32, 48, 272))
    assert Case("linear_w8a8", SHAPE).choices("cublaslt") and not case.choices("cublaslt")
    case.check()


def test_an_attribute_that_cublaslt_lacks_leaves_the_other_candidates(monkeypatch):
    def lacking(*arguments):
        raise cublaslt._library().cuBLASLtError(7)

    monkeypatch.setattr(cublaslt, "_set", lacking)
    case = Case("linear_fp8_rowwise", (32, 48, 272))
    assert not case.choices("cublaslt")
    case.check()


def test_a_cublaslt_that_is_newer_than_the_driver_is_left_alone(driver):
    driver(12080)
    assert not Case("linear_w8a8", SHAPE).choices("cublaslt")


ON_A_MAC = """
import sys
from kgen.cli.main import main
from kgen.errors import TargetError
from kgen.runtime import prepare
from kgen.toolchain import nvrtc

sys.modules["cuda"] = sys.modules["nvmath"] = None
nvrtc.sys = type("sys", (), {"platform": "darwin"})
try:
    prepare("quantize_i8", {}, target="cuda")
except TargetError as error:
    print(error)
for command in ("build quantize_i8 -o out --target tpc,cuda", "build quantize_i8 -o other --target cuda", "doctor"):
    try:
        main(command.split())
    except SystemExit as exit:
        print("status", exit.code or 0)
"""


def test_with_none_of_nvidias_packages_cuda_is_skipped_with_the_reason(tmp_path):
    out = finish(start("-c", ON_A_MAC, cwd=tmp_path))
    assert "it needs Linux and the package cuda-bindings" in out
    assert "Skipped CUDA: no CUDA compiler: kgen's CUDA target needs Linux" in out
    assert [line for line in out.splitlines() if line.startswith("status")] == ["status 0", "status 1", "status 0"]
    assert list(read_manifest(tmp_path / "out").ops["quantize_i8"]) == ["tpc:gaudi2"]
