"""Fragment layouts and swizzles, against CuTe's as the tensor-layouts package lists them."""

import gpu_model
import ml_dtypes
import numpy as np
import pytest
from model_harness import DriverError, load, run, tensor_map, upload
from tensor_layouts import Layout, Swizzle, atoms_nv, size

DTYPES = {
    **{"s8": np.int8, "u8": np.uint8, "f16": np.float16, "bf16": ml_dtypes.bfloat16},
    **{"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "s32": np.int32, "f32": np.float32},
}
ATOMS = {1: atoms_nv.SM80_16x8x32_S32S8S8S32_TN, 2: atoms_nv.SM80_16x8x16_F32F16F16F32_TN}
PAIRS = [
    *(("s8", "s8"), ("s8", "u8"), ("u8", "s8"), ("u8", "u8")),
    *(("e4m3", "e4m3"), ("e4m3", "e5m2"), ("e5m2", "e4m3"), ("f16", "f16"), ("bf16", "bf16")),
]


def matrix(name, rows, seed, columns=None):
    """Values whose products and sums are exact in f32."""
    dtype = np.dtype(DTYPES[name])
    low, high = {"s8": (-128, 128), "u8": (0, 256)}.get(name, (-7, 8))
    return np.random.default_rng(seed).integers(low, high, (rows, columns or 32 // dtype.itemsize)).astype(dtype)


def fragments(values, layout, threads=32):
    """A row for each thread. CuTe's layouts give column-major offsets."""
    offsets = [[layout(thread, i) for i in range(size(layout) // threads)] for thread in range(threads)]
    return values.flatten("F")[np.array(offsets)]


def product(a, b, c):
    return (a.astype(np.float64) @ b.astype(np.float64).T + c).astype(c.dtype)


def registers(first, count):
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def swizzled(values, width):
    """Rows of `width` bytes as CuTe's swizzle of that width stores them."""
    flat, swizzle = values.view(np.uint8).ravel(), Swizzle((width // 16).bit_length() - 1, 4, 3)
    stored = np.empty_like(flat)
    stored[[swizzle(offset) for offset in range(flat.size)]] = flat
    return stored


@pytest.mark.parametrize(("a_type", "b_type"), PAIRS)
def test_mma(a_type, b_type):
    result = "s32" if a_type in ("s8", "u8") else "f32"
    a, b, c = matrix(a_type, 16, 1), matrix(b_type, 8, 2), matrix(result, 16, 3, 8)
    atom = ATOMS[a.itemsize]
    kernel = load(f"""KERNEL kernel(uint4 *d, uint4 *a, uint2 *b, uint4 *c) {{
        uint4 x = a[threadIdx.x], z = c[threadIdx.x];
        uint2 y = b[threadIdx.x];
        asm("mma.sync.aligned.m16n8k{a.shape[1]}.row.col.{result}.{a_type}.{b_type}.{result} "
            "{registers(0, 4)}, {registers(4, 4)}, {registers(8, 2)}, {registers(0, 4)};"
            : "+r"(z.x), "+r"(z.y), "+r"(z.z), "+r"(z.w) : "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(y.x), "r"(y.y));
        d[threadIdx.x] = z;
    }}""")
    inputs = fragments(a, atom.a_layout), fragments(b, atom.b_layout), fragments(c, atom.c_layout)
    np.testing.assert_array_equal(run(kernel, (32, 4), c.dtype, *inputs), fragments(product(a, b, c), atom.c_layout))


SMALL_FLOATS = {"e2m1": ml_dtypes.float4_e2m1fn, "e2m3": ml_dtypes.float6_e2m3fn, "e3m2": ml_dtypes.float6_e3m2fn}
SCALE_TYPES = {"ue4m3": ml_dtypes.float8_e4m3fn, "ue8m0": ml_dtypes.float8_e8m0fnu}
# The package has no layouts for scales. These give a lane's row, as in CuTe's SFALayout and SFBLayout.
SCALE_ROWS = Layout((2, 2, 8), (8, 0, 1)), Layout((4, 8), (0, 1))


@pytest.mark.parametrize(
    ("arch", "kind", "a_type", "b_type", "scale_type", "count"),
    [
        ("sm_120a", "mxf4nvf4", "e2m1", "e2m1", "ue4m3", 4),
        ("sm_121a", "mxf4nvf4", "e2m1", "e2m1", "ue8m0", 2),
        ("sm_120a", "mxf8f6f4", "e2m1", "e4m3", "ue8m0", 1),
        ("sm_120a", "mxf8f6f4", "e3m2", "e2m3", "ue8m0", 1),
    ],
)
def test_block_scaled_mma(arch, kind, a_type, b_type, scale_type, count):
    """The scales are in the last bytes of the last lanes that may hold them. All other bytes are NaN."""
    depth, rng = 32 if count == 1 else 64, np.random.default_rng(count)
    atom = getattr(atoms_nv, f"SM120_16x8x{depth}_F32E4M3E4M3F32_TN")
    inputs, values = [], []
    for name, rows, layout, scale_rows in zip(
        (a_type, b_type), (16, 8), (atom.a_layout, atom.b_layout), SCALE_ROWS, strict=True
    ):
        codes = (rng.integers(-12, 13, (rows, depth)) / 2).astype((DTYPES | SMALL_FLOATS)[name])
        scales = rng.choice([0.5, 1, 1.5, 2, 4], (rows, count)).astype(SCALE_TYPES[scale_type])
        values.append(codes.astype(np.float64) * scales.astype(np.float64).repeat(depth // count, axis=1))
        bits = fragments(codes, layout).view(np.uint8)
        held = np.full((32, 4), 0xFF, np.uint8)
        for lane in (lane for lane in range(32) if lane % 4 >= 4 - rows // 8):
            held[lane, 4 - count :] = scales[scale_rows(lane)].view(np.uint8)
        inputs += [bits[:, ::2] | bits[:, 1::2] << 4 if depth == 64 else bits << 2 * (name == "e2m1"), held]
    c = matrix("f32", 16, 3, 8)
    with gpu_model.configured(arch=arch):
        kernel = load(f"""KERNEL kernel(uint4 *d, uint4 *a, u32 *a_scales, uint2 *b, u32 *b_scales, uint4 *c) {{
            uint4 x = a[threadIdx.x], z = c[threadIdx.x];
            uint2 y = b[threadIdx.x];
            asm("mma.sync.aligned.kind::{kind}.block_scale.scale_vec::{count}X.m16n8k{depth}.row.col"
                ".f32.{a_type}.{b_type}.f32.{scale_type} {registers(0, 4)}, {registers(4, 4)}, {registers(8, 2)},"
                " {registers(0, 4)}, %10, {{{4 - count}, 1}}, %11, {{{4 - count}, 3}};"
                : "+r"(z.x), "+r"(z.y), "+r"(z.z), "+r"(z.w)
                : "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(y.x), "r"(y.y),
                  "r"(a_scales[threadIdx.x]), "r"(b_scales[threadIdx.x]));
            d[threadIdx.x] = z;
        }}""")
        got = run(kernel, (32, 4), c.dtype, *inputs, fragments(c, atom.c_layout))
    np.testing.assert_array_equal(got, fragments(product(*values, c), atom.c_layout))


def run_wgmma(a_type, b_type, width, a_in_registers, fence=True):
    """Multiplies the last 32 bytes of each row of 64 x 24 tiles; returns the result and what it should be."""
    result = "s32" if a_type in ("s8", "u8") else "f32"
    itemsize = np.dtype(DTYPES[a_type]).itemsize
    a, b = (matrix(name, rows, rows, max(width, 32) // itemsize) for name, rows in ((a_type, 64), (b_type, 24)))
    c, depth = matrix(result, 64, 3, 24), 32 // itemsize
    if width == 16:  # no swizzle: each 8 rows by 16 bytes are stored together
        image = np.concatenate([x.view(np.uint8).reshape(-1, 8, 2, 16).swapaxes(1, 2).ravel() for x in (a, b)])
    else:
        image = np.concatenate([swizzled(a, width), swizzled(b, width)])
    row_bytes = max(width, 32)
    fields = (row_bytes - 32) // 16 | 8 << 16 | row_bytes // 2 << 32 | {16: 0, 128: 1, 64: 2, 32: 3}[width] << 62
    tail = "" if result == "s32" else ", 1, 1" + ("" if itemsize == 1 else ", 0" if a_in_registers else ", 0, 0")
    kernel = load(f"""KERNEL kernel(u32 *out, u8 *image, uint4 *a, u32 *c) {{
        __shared__ __align__(1024) u8 tile[{image.size}];
        for (int i = threadIdx.x; i < {image.size}; i += 128) tile[i] = image[i];
        if ({int(fence)}) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncthreads();
        u32 d[12];
        for (int i = 0; i < 12; i++) d[i] = c[threadIdx.x * 12 + i];
        uint4 x = a[threadIdx.x];
        u64 descriptor = {fields}ull + shared_address(tile) / 16;
        asm volatile("wgmma.fence.sync.aligned;"
            "wgmma.mma_async.sync.aligned.m64n24k{depth}.{result}.{a_type}.{b_type} {registers(0, 12)}, "
            "{registers(14, 4) if a_in_registers else "%12"}, %13, 1{tail};"
            "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
            : {", ".join(f'"+r"(d[{i}])' for i in range(12))}
            : "l"(descriptor), "l"(descriptor + {4 * row_bytes}), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
        for (int i = 0; i < 12; i++) out[threadIdx.x * 12 + i] = d[i];
    }}""")
    a, b, layout = a[:, -depth:], b[:, -depth:], atoms_nv.gmma_c_layout(24)
    a_fragments = np.concatenate([fragments(rows, ATOMS[itemsize].a_layout) for rows in np.split(a, 4)])
    got = run(kernel, (128, 12), c.dtype, image, a_fragments, fragments(c, layout, 128), block=128)
    return got, fragments(product(a, b, c), layout, 128)


@pytest.mark.parametrize("a_in_registers", [False, True])
@pytest.mark.parametrize(("a_type", "b_type"), PAIRS)
def test_wgmma(a_type, b_type, a_in_registers):
    np.testing.assert_array_equal(*run_wgmma(a_type, b_type, 128, a_in_registers))


@pytest.mark.parametrize("width", [16, 32, 64])
def test_wgmma_with_narrower_swizzles(width):
    np.testing.assert_array_equal(*run_wgmma("s8", "s8", width, False))


@pytest.mark.parametrize("width", [32, 128])
def test_wgmma_with_b_transposed(width):
    """CuTe's MN-major layout is ((8, W / 16, m), (8, k)) : ((1, 8, LBO), (W / 2, SBO)) in halves, then swizzled."""
    a, b, stride, leading = matrix("f16", 64, 64, 16), matrix("f16", 72, 72, 16), 1024, 2048
    n, k = np.indices(b.shape)
    address = n % (width // 2) * 2 + n // (width // 2) * leading + k % 8 * width + k // 8 * stride
    image = np.zeros(5 * leading // 2, np.float16)
    image[(address ^ (address >> 7 & width // 16 - 1) << 4) // 2] = b
    fields = leading // 16 << 16 | stride // 16 << 32 | {128: 1, 32: 3}[width] << 62
    kernel = load(f"""KERNEL kernel(u32 *out, u8 *image, uint4 *a) {{
        __shared__ __align__(1024) u8 tile[{image.nbytes}];
        for (int i = threadIdx.x; i < {image.nbytes}; i += 128) tile[i] = image[i];
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncthreads();
        u32 d[36] = {{}};
        uint4 x = a[threadIdx.x];
        asm volatile("wgmma.fence.sync.aligned;"
            "wgmma.mma_async.sync.aligned.m64n72k16.f32.f16.f16 {registers(0, 36)}, "
            "{registers(37, 4)}, %36, 1, 1, 1, 1;"
            "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
            : {", ".join(f'"+r"(d[{i}])' for i in range(36))}
            : "l"({fields}ull + shared_address(tile) / 16), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
        for (int i = 0; i < 36; i++) out[threadIdx.x * 36 + i] = d[i];
    }}""")
    a_fragments = np.concatenate([fragments(rows, ATOMS[2].a_layout) for rows in np.split(a, 4)])
    got, want = (
        run(kernel, (128, 36), np.float32, image, a_fragments, block=128),
        product(a, b, np.zeros((64, 72), "f4")),
    )
    np.testing.assert_array_equal(got, fragments(want, atoms_nv.gmma_c_layout(72), 128))


def test_wgmma_needs_a_proxy_fence_after_ordinary_stores():
    with pytest.raises(DriverError, match=r"no fence\.proxy\.async"):
        run_wgmma("s8", "s8", 128, False, fence=False)


@pytest.mark.parametrize(("mode", "width"), [(0, 48), (1, 32), (2, 64), (3, 128)])
def test_tensor_copies_swizzle_and_fill_with_zeros(mode, width):
    kernel = load("""KERNEL kernel(u8 *out, const __grid_constant__ TensorMap map, int bytes) {
        __shared__ __align__(1024) u8 tile[2048];
        __shared__ u64 barrier;
        mbarrier_init(shared_address(&barrier), 1);
        mbarrier_expect(shared_address(&barrier), bytes);
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {16, -3}], [%2];"
                     :: "r"(shared_address(tile)), "l"(&map), "r"(shared_address(&barrier)) : "memory");
        mbarrier_wait(shared_address(&barrier), 0);
        for (int i = 0; i < bytes; i++) out[i] = tile[i];
    }""")
    source, box = matrix("u8", 10, 0, 48), np.zeros((16, width), np.uint8)
    box[3:13, :25] = source[:, 16:41]
    got = run(kernel, box.size, np.uint8, tensor_map(upload(source), 10, 41, box.shape, mode, 48), box.size, block=1)
    np.testing.assert_array_equal(got, swizzled(box, width) if mode else box.ravel())


def test_transposing_matrix_moves():
    kernel = load("""KERNEL kernel(u16 *out, u32 *in) {
        __shared__ __align__(16) u32 tile[32];
        u32 fragment, row = shared_address(tile) + threadIdx.x % 8 * 16;
        tile[threadIdx.x] = in[threadIdx.x];
        __syncwarp();
        asm volatile("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%0}, [%1];"
                     : "=r"(fragment) : "r"(row) : "memory");
        ((u32 *)out)[threadIdx.x] = fragment;
        asm volatile("stmatrix.sync.aligned.m8n8.x1.shared.b16 [%1], {%0};" :: "r"(fragment), "r"(row) : "memory");
        ((u32 *)out)[32 + threadIdx.x] = tile[threadIdx.x];
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
        ((u32 *)out)[64 + threadIdx.x] = fragment;
    }""")
    values = np.arange(64, dtype=np.uint16).reshape(8, 8)
    np.testing.assert_array_equal(run(kernel, (3, 8, 8), np.uint16, values), [values.T, values.T, values])
