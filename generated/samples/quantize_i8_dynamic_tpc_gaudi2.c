// kgen_quantize_i8_dynamic_f32_44cf9d: written by kgen for Gaudi2. Tensors, fastest dim first:
//   t_x: f32 {N, M, batch}
//   y: i8 {N, M, batch}
//   t_y_scale: f32 {1, M, batch}

static inline float64 from_int(uint64 whole)
{
    return v_convert_i32_to_f32_b(as_int64(whole));
}

static inline uint64 to_int(float64 value)
{
    return as_uint64(v_convert_f32_to_i32_b(value, SW_RHNE));
}

static inline uint64 magnitude(float64 value)
{
    return as_uint64(value) & 0x7fffffffu;
}

static inline float64 if_nan(float64 value, float64 then, float64 otherwise)
{
    return v_f32_sel_grt_u32_b(magnitude(value), 0x7f800000u, then, otherwise);
}

// A float's bits with 32 added to the exponent, which leaves space to normalize a subnormal.
static inline uint64 normalized(uint64 size)
{
    return v_u32_sel_less_u32_b(size, 1u << 23, as_uint64(from_int(size)) - (117u << 23), size + (32u << 23));
}

// What `divide` needs of a divisor. `special` is 1 / divisor for 0, infinity and NaN, and otherwise 1.
typedef struct {
    uint64 sign, mantissa, power;
    float64 inverse, special;
} Divisor;

static inline Divisor divisor(float64 value)
{
    const uint64 size = magnitude(value);
    const uint64 bits = normalized(size);
    const float64 fraction = as_float64((bits & 0x7fffffu) | 0x3f800000u);
    Divisor d;
    d.sign = as_uint64(value);
    d.mantissa = (bits & 0x7fffffu) | 0x800000u;
    d.power = bits >> 23;
    d.inverse = v_f32_sub_b(1.41176471f, v_f32_mul_b(fraction, 0.470588235f));
    d.inverse = v_f32_mul_b(d.inverse, v_f32_sub_b(2.0f, v_f32_mul_b(fraction, d.inverse)));
    d.inverse = v_f32_mul_b(d.inverse, v_f32_sub_b(2.0f, v_f32_mul_b(fraction, d.inverse)));
    d.inverse = v_f32_mul_b(d.inverse, v_f32_sub_b(2.0f, v_f32_mul_b(fraction, d.inverse)));
    const uint64 flipped = v_u32_sel_grt_u32_b(size, 0x7f800000u, size, size ^ 0x7f800000u);
    d.special = v_f32_sel_less_u32_b(size - 1u, 0x7f7fffffu, 1.0f, as_float64(flipped));
    return d;
}

// IEEE division, which the card lacks: an estimate of the quotient's mantissa is corrected by its exact remainder.
static inline float64 divide(float64 value, Divisor d)
{
    const uint64 size = magnitude(value);
    const uint64 bits = normalized(size);
    uint64 mantissa = (bits & 0x7fffffu) | 0x800000u;
    const uint64 is_less = (mantissa - d.mantissa) >> 31;
    mantissa = mantissa << is_less;
    uint64 quotient = to_int(v_f32_mul_b(from_int(mantissa), d.inverse));
    const uint64 miss = (mantissa << 23) - quotient * d.mantissa;
    const uint64 step = to_int(v_f32_mul_b(v_f32_mul_b(from_int(miss), d.inverse), 1.1920929e-07f));
    const uint64 twice_rest = (miss - step * d.mantissa) << 1;
    quotient = quotient + step + ((d.mantissa - twice_rest) >> 31) - ((d.mantissa + twice_rest) >> 31);
    // The power of two comes in two halves, so that the products overflow and underflow as the quotient does.
    uint64 power = (bits >> 23) + 286u - d.power - is_less;
    power = v_u32_sel_less_u32_b(power, 34u, 34u, v_u32_sel_less_u32_b(power, 540u, power, 540u)) - 32u;
    float64 result = v_f32_mul_b(as_float64(quotient + (126u << 23)), as_float64((power >> 1) << 23));
    result = v_f32_mul_b(result, as_float64(((power + 1u) >> 1) << 23));
    const float64 special = v_f32_mul_b(v_f32_sel_less_u32_b(size - 1u, 0x7f7fffffu, 1.0f, as_float64(size)), d.special);
    result = v_f32_sel_eq_u32_b(as_uint64(special), 0x3f800000u, result, special);
    return as_float64(as_uint64(result) | ((as_uint64(value) ^ d.sign) & 0x80000000u));
}

static inline int5 place(int column, int row, int batch)
{
    int5 at = {column, row, batch, 0, 0};
    return at;
}

static inline float64 load_f32(tensor t, int5 at)
{
    return v_f32_ld_tnsr_b(at, t);
}

static inline void store_f32(tensor t, int5 at, float64 a)
{
    v_f32_st_tnsr(at, t, a);
}

// The values are whole and in range.
static inline void store_i8(tensor t, int5 at, float64 a, float64 b, float64 c, float64 d)
{
    float256 values;
    values.v1 = a;
    values.v2 = b;
    values.v3 = c;
    values.v4 = d;
    v_i8_st_tnsr(at, t, convert_float256_to_char256(values, SW_RHNE | SW_LINEAR));
}

// The larger of `peak` and `value`, a size, in the lanes below `count`. NaN takes no part.
static inline uint64 raised(uint64 peak, float64 value, int count)
{
    const uint64 size = magnitude(if_nan(value, 0.0f, value));
    const uint64 larger = v_u32_sel_less_u32_b(peak, size, size, peak);
    return v_u32_sel_less_u32_b(read_lane_id_4b_b(), count > 0 ? (unsigned)count : 0u, larger, peak);
}

// Finds each row's scale, and then its codes.
void main(tensor t_x, tensor y, tensor t_y_scale, int m, int n, int k)
{
    const int5 first = get_index_space_offset();
    const int5 end = first + get_index_space_size();
    for (int batch = first[2]; batch < end[2]; batch++) {
        const Divisor s4 = divisor(127.0f);
        for (int row = first[1]; row < end[1]; row++) {
            uint64 peak = 0u;
            for (int column = 0; column < n; column += 256) {
                const float64 p0_0 = load_f32(t_x, place(column, row, batch));
                const float64 p1_0 = as_float64(magnitude(p0_0));
                const float64 p0_1 = load_f32(t_x, place(column + 64, row, batch));
                const float64 p1_1 = as_float64(magnitude(p0_1));
                const float64 p0_2 = load_f32(t_x, place(column + 128, row, batch));
                const float64 p1_2 = as_float64(magnitude(p0_2));
                const float64 p0_3 = load_f32(t_x, place(column + 192, row, batch));
                const float64 p1_3 = as_float64(magnitude(p0_3));
                peak = raised(peak, p1_0, n - column - 0);
                peak = raised(peak, p1_1, n - column - 64);
                peak = raised(peak, p1_2, n - column - 128);
                peak = raised(peak, p1_3, n - column - 192);
            }
            const float64 largest = v_f32_reduce_max(as_float64(peak));
            const float64 s0 = largest;
            const float64 s2 = v_f32_sel_less_f32_b(3.4028235e+38f, s0, 3.4028235e+38f, s0);
            const float64 s5 = divide(s2, s4);
            const float64 s8 = v_f32_sel_less_f32_b(0.0f, s5, s5, 1.0f);
            const float64 scale = s8;
            // The tensor has one column, so the other lanes are dropped.
            store_f32(t_y_scale, place(0, row, batch), scale);
            const float64 v1 = scale;
            const Divisor v2 = divisor(v1);
            for (int column = 0; column < n; column += 256) {
                const float64 v0_0 = load_f32(t_x, place(column, row, batch));
                const float64 v3_0 = divide(v0_0, v2);
                const float64 v5_0 = if_nan(v3_0, 0.0f, v3_0);
                const float64 v7_0 = v_f32_sel_less_f32_b(v5_0, -127.0f, -127.0f, v5_0);
                const float64 v9_0 = v_f32_sel_less_f32_b(127.0f, v7_0, 127.0f, v7_0);
                const float64 v11_0 = v_f32_add_b(v9_0, 1.2582912e+07f);
                const float64 v12_0 = v_f32_sub_b(v11_0, 1.2582912e+07f);
                const float64 v0_1 = load_f32(t_x, place(column + 64, row, batch));
                const float64 v3_1 = divide(v0_1, v2);
                const float64 v5_1 = if_nan(v3_1, 0.0f, v3_1);
                const float64 v7_1 = v_f32_sel_less_f32_b(v5_1, -127.0f, -127.0f, v5_1);
                const float64 v9_1 = v_f32_sel_less_f32_b(127.0f, v7_1, 127.0f, v7_1);
                const float64 v11_1 = v_f32_add_b(v9_1, 1.2582912e+07f);
                const float64 v12_1 = v_f32_sub_b(v11_1, 1.2582912e+07f);
                const float64 v0_2 = load_f32(t_x, place(column + 128, row, batch));
                const float64 v3_2 = divide(v0_2, v2);
                const float64 v5_2 = if_nan(v3_2, 0.0f, v3_2);
                const float64 v7_2 = v_f32_sel_less_f32_b(v5_2, -127.0f, -127.0f, v5_2);
                const float64 v9_2 = v_f32_sel_less_f32_b(127.0f, v7_2, 127.0f, v7_2);
                const float64 v11_2 = v_f32_add_b(v9_2, 1.2582912e+07f);
                const float64 v12_2 = v_f32_sub_b(v11_2, 1.2582912e+07f);
                const float64 v0_3 = load_f32(t_x, place(column + 192, row, batch));
                const float64 v3_3 = divide(v0_3, v2);
                const float64 v5_3 = if_nan(v3_3, 0.0f, v3_3);
                const float64 v7_3 = v_f32_sel_less_f32_b(v5_3, -127.0f, -127.0f, v5_3);
                const float64 v9_3 = v_f32_sel_less_f32_b(127.0f, v7_3, 127.0f, v7_3);
                const float64 v11_3 = v_f32_add_b(v9_3, 1.2582912e+07f);
                const float64 v12_3 = v_f32_sub_b(v11_3, 1.2582912e+07f);
                store_i8(y, place(column, row, batch), v12_0, v12_1, v12_2, v12_3);
            }
        }
    }
}
