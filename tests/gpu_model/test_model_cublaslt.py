"""The cuBLASLt stand-in, through nvmath's bindings."""

import gpu_model
import ml_dtypes
import numpy as np
import pytest
from model_harness import DriverError, download, launch, load, upload
from nvmath import CudaDataType
from nvmath.bindings import cublas
from nvmath.bindings import cublasLt as lt

TYPES = {
    "s8": (np.int8, CudaDataType.CUDA_R_8I),
    "s32": (np.int32, CudaDataType.CUDA_R_32I),
    "e4m3": (ml_dtypes.float8_e4m3fn, CudaDataType.CUDA_R_8F_E4M3),
    "e5m2": (ml_dtypes.float8_e5m2, CudaDataType.CUDA_R_8F_E5M2),
    "f16": (np.float16, CudaDataType.CUDA_R_16F),
    "bf16": (ml_dtypes.bfloat16, CudaDataType.CUDA_R_16BF),
    "f32": (np.float32, CudaDataType.CUDA_R_32F),
}
OUTER_VECTOR = lt.MatmulMatrixScale.OUTER_VEC_32F


class Matmul:
    """y = x @ w.T, with w as the library's A and x as its B."""

    def __init__(self, inputs="s8", output="s32", m=5, n=16, k=32, **attributes):
        (dtype, code), (self.dtype, output_code) = TYPES[inputs], TYPES[output]
        x, w = (np.random.default_rng(rows).integers(-3, 4, (rows, k)) for rows in (m, n))
        self.product, self.handle = x @ w.T, lt.create()
        self.x, self.w, self.y = upload(x.astype(dtype)), upload(w.astype(dtype)), upload(np.ones((m, n), self.dtype))
        compute = cublas.ComputeType.COMPUTE_32I if inputs == "s8" else cublas.ComputeType.COMPUTE_32F
        self.scale_dtype, scale_code = TYPES["s32" if inputs == "s8" else "f32"]
        self.operation = lt.matmul_desc_create(compute, scale_code)
        shapes = [(code, k, n, k), (code, k, m, k), *[(output_code, n, m, n)] * 2]
        self.layouts = [lt.matrix_layout_create(*shape) for shape in shapes]
        for name, value in ({"transa": cublas.Operation.T} | attributes).items():
            attribute = lt.MatmulDescAttribute[name.upper()]
            held = np.array(value, lt.get_matmul_desc_attribute_dtype(attribute))
            lt.matmul_desc_set_attribute(self.operation, attribute, held.ctypes.data, held.nbytes)

    def algorithms(self, **wishes):
        preference = lt.matmul_preference_create()
        for name, value in wishes.items():
            attribute = lt.MatmulPreferenceAttribute[name.upper()]
            held = np.array(value, lt.get_matmul_preference_attribute_dtype(attribute))
            lt.matmul_preference_set_attribute(preference, attribute, held.ctypes.data, held.nbytes)
        results, count = np.zeros(8, lt.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
        lt.matmul_algo_get_heuristic(
            self.handle, self.operation, *self.layouts, preference, 8, results.ctypes.data, count.ctypes.data
        )
        return [results[i : i + 1] for i in range(count[0])]

    def run(self, algorithm=None, workspace=0, size=0):
        alpha, beta = (np.array(factor, self.scale_dtype) for factor in (1, 0))
        (a, b, c, d), chosen = self.layouts, (self.algorithms()[0] if algorithm is None else algorithm).ctypes.data
        operands = (alpha.ctypes.data, self.w, a, self.x, b, beta.ctypes.data, self.y, c, self.y, d)
        lt.matmul(self.handle, self.operation, *operands, chosen, workspace, size, 0)

    def result(self, *arguments):
        self.run(*arguments)
        return download(self.y, self.product.shape, self.dtype).astype(np.float64)


@pytest.mark.parametrize(
    "types", [("s8", "s32"), ("e4m3", "bf16"), ("e4m3", "f32"), ("f16", "f16"), ("bf16", "f32"), ("f32", "f32")]
)
def test_every_offered_algorithm_multiplies(types):
    algorithms = Matmul(*types).algorithms(max_workspace_bytes=4096)
    assert len(algorithms) > 1
    for algorithm in algorithms:
        matmul = Matmul(*types)
        np.testing.assert_array_equal(matmul.result(algorithm, upload(np.zeros(4096, np.uint8)), 4096), matmul.product)


def test_fp8_with_vector_scales_bias_and_relu():
    channels, tokens, bias = np.arange(16, dtype=np.float32), np.arange(5, dtype=np.float32), np.arange(16) - 8
    matmul = Matmul(
        *("e4m3", "f32"),
        a_scale_pointer=upload(channels),
        b_scale_pointer=upload(tokens),
        a_scale_mode=OUTER_VECTOR,
        b_scale_mode=OUTER_VECTOR,
        epilogue=lt.Epilogue.RELU_BIAS,
        bias_pointer=upload(bias.astype(ml_dtypes.bfloat16)),
    )
    np.testing.assert_array_equal(matmul.result(), (matmul.product * channels * tokens[:, None] + bias).clip(0))


FP8 = {"inputs": "e4m3", "output": "f16"}


@pytest.mark.parametrize(
    ("arch", "problem", "cause"),
    [
        ("sm_90a", {"k": 30}, "multiples of 4"),
        ("sm_90a", {"n": 18}, "multiples of 4"),
        ("sm_90a", {"n": 32, "transa": cublas.Operation.N}, "A transposed"),
        ("sm_90a", {"output": "f16"}, "s8 x s8 -> s32"),
        ("sm_90a", {"epilogue": lt.Epilogue.RELU}, "takes no epilogue"),
        ("sm_80", FP8, "sm_89 or later"),
        ("sm_90a", FP8 | {"k": 24}, "multiples of 16 bytes"),
        ("sm_90a", FP8 | {"inputs": "e5m2"}, "e4m3 on one side"),
        ("sm_90a", FP8 | {"a_scale_mode": OUTER_VECTOR}, "both outer vectors"),
        ("sm_120", FP8 | {"a_scale_mode": OUTER_VECTOR, "b_scale_mode": OUTER_VECTOR}, "need sm_90"),
        ("sm_90a", FP8 | {"epilogue": lt.Epilogue.BIAS, "bias_data_type": TYPES["f32"][1]}, "bias must be float16"),
    ],
)
def test_the_heuristic_refuses_what_the_manual_excludes(arch, problem, cause):
    gpu_model.configure(arch=arch)
    with pytest.raises(lt.cuBLASLtError, match="NOT_SUPPORTED"):
        Matmul(**problem).algorithms()
    assert cause in gpu_model.last_error()


def test_a_misaligned_operand_needs_an_algorithm_chosen_for_it():
    matmul = Matmul()
    matmul.x = upload(np.concatenate([np.zeros(4, np.int8), download(matmul.x, 5 * 32, np.int8)])) + 4
    with pytest.raises(lt.cuBLASLtError, match="NOT_SUPPORTED"):
        matmul.run()
    np.testing.assert_array_equal(matmul.result(matmul.algorithms(min_alignment_b_bytes=4)[0]), matmul.product)
    with pytest.raises(lt.cuBLASLtError, match="NOT_SUPPORTED"):
        matmul.algorithms(min_alignment_b_bytes=2)


@pytest.mark.parametrize(
    ("offset", "claimed", "cause"), [(16, 4096, "256 bytes"), (0, 16, "of workspace"), (3840, 4096, "not within")]
)
def test_the_workspace_is_checked(offset, claimed, cause):
    matmul = Matmul()
    with pytest.raises(lt.cuBLASLtError):
        matmul.run(matmul.algorithms(max_workspace_bytes=4096)[0], upload(np.zeros(4096, np.uint8)) + offset, claimed)
    assert cause in gpu_model.last_error()


def test_an_algorithm_belongs_to_its_architecture():
    algorithm = Matmul().algorithms()[0]
    gpu_model.configure(arch="sm_80")
    with pytest.raises(lt.cuBLASLtError, match="NOT_SUPPORTED"):
        Matmul().run(algorithm)


def test_an_overlapping_launch_must_wait_for_the_result():
    matmul, kernel = Matmul(), load("KERNEL __launch_bounds__(128) kernel(int *out) { out[threadIdx.x] += 1; }")
    matmul.run()
    with pytest.raises(DriverError, match=r"before griddepcontrol\.wait"):
        launch(kernel, matmul.y, programmatic=True)
