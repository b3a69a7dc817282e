// The intrinsics that compute, lane by lane.
#include <math.h>

#include "lanes.h"

namespace model {

Core core;

unsigned short to_bf16(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

void multiply(const float* a, const float* b, float* c, int64_t m, int64_t n, int64_t k)
{
    for (int64_t row = 0; row < m; row++)
        for (int64_t left = 0; left < n; left += 256) {
            const int64_t count = n - left < 256 ? n - left : 256;
            double sums[256] = {};
            for (int64_t depth = 0; depth < k; depth++)
                for (int64_t i = 0; i < count; i++)
                    sums[i] += double(a[row * k + depth]) * b[depth * n + left + i];
            for (int64_t i = 0; i < count; i++)
                c[row * n + left + i] = float(sums[i]);
        }
}

}  // namespace model

namespace tpc {

template <class T>
Vector<T>::Vector(T scalar)
{
    EACH(Vector)
        model_lanes[i] = scalar;
}
template struct Vector<float>;
template struct Vector<int>;
template struct Vector<unsigned>;
template struct Vector<char>;
template struct Vector<unsigned char>;

namespace {

// Every float that an instruction reads or makes passes through here.
float64 normal(const float64& value)
{
    uint64 bits = bit_cast<uint64>(value);
    unsigned found = 0;
    EACH(uint64)
        found |= (LANE(bits) & 0x7fffffff) - 1 < 0x7fffff;
    if (!found)
        return value;
    core.met_subnormal = true;
    EACH(uint64)
        if (core.flushes_subnormals && !(LANE(bits) & 0x7f800000))
            LANE(bits) &= 0x80000000;
    return bit_cast<float64>(bits);
}

template <class V>
const V& normal(const V& value)
{
    return value;
}

template <class Operation>
float64 arithmetic(const float64& left, const float64& right, Operation operation)
{
    const float64 a = normal(left), b = normal(right);
    float64 result;
    EACH(float64)
        LANE(result) = operation(LANE(a), LANE(b));
    core.vector_instructions++;
    return normal(result);
}

struct Floats {
    float lanes[4][64];
};

template <class T>
float256 widened(const Vector<T>& narrow, int options)
{
    allow(options, SW_LINEAR);
    Floats wide;
    for (int j = 0; j < 4; j++)
        for (int i = 0; i < 64; i++)
            wide.lanes[j][i] = narrow.model_lanes[options ? 64 * j + i : 4 * i + j];
    core.vector_instructions += options ? 8 : 4;
    return bit_cast<float256>(wide);
}

float whole(float value, double low, double high)
{
    const float rounded = rintf(value);
    if (!(rounded >= low && rounded <= high))
        fault("the result of converting %g to an integer type that cannot hold it is unconfirmed", value);
    return rounded;
}

template <class T>
Vector<T> narrowed(const float256& values, int options, double low, double high)
{
    allow(options, SW_LINEAR);
    const Floats wide = bit_cast<Floats>(values);
    Vector<T> narrow;
    for (int j = 0; j < 4; j++)
        for (int i = 0; i < 64; i++)
            narrow.model_lanes[options ? 64 * j + i : 4 * i + j] = T(whole(wide.lanes[j][i], low, high));
    core.vector_instructions += options ? 8 : 4;
    return narrow;
}

uint64 shifted(const uint64& a, const uint64& count, bool left)
{
    uint64 result;
    unsigned all = 0;
    EACH(uint64)
        all |= LANE(count);
    if (all > 31)
        fault("a shift by more than 31 is unconfirmed");
    EACH(uint64)
        LANE(result) = left ? LANE(a) << LANE(count) : LANE(a) >> LANE(count);
    core.vector_instructions++;
    return result;
}

}  // namespace

#define KGEN_DEFINE(To, From) \
    To as_##To(const From& value) { return bit_cast<To>(value); }
KGEN_EACH_CAST(KGEN_DEFINE)
#undef KGEN_DEFINE
float as_float(unsigned bits) { return bit_cast<float>(bits); }

#define KGEN_DEFINE(symbol) \
    uint64 operator symbol(const uint64& a, const uint64& b) \
    { \
        uint64 result; \
        EACH(uint64) \
            LANE(result) = LANE(a) symbol LANE(b); \
        core.vector_instructions++; \
        return result; \
    }
KGEN_EACH_OPERATOR(KGEN_DEFINE)
#undef KGEN_DEFINE
uint64 operator<<(const uint64& a, const uint64& count) { return shifted(a, count, true); }
uint64 operator>>(const uint64& a, const uint64& count) { return shifted(a, count, false); }

#define KGEN_DEFINE(name, V, C, relation) \
    V name(const C& left, const C& right, const V& then, const V& otherwise) \
    { \
        const C a = normal(left), b = normal(right); \
        V result; \
        EACH(V) \
            LANE(result) = LANE(a) relation LANE(b) ? LANE(then) : LANE(otherwise); \
        core.vector_instructions++; \
        return normal(result); \
    }
KGEN_EACH_SELECT(KGEN_DEFINE)
#undef KGEN_DEFINE

float64 v_f32_add_b(const float64& a, const float64& b)
{
    return arithmetic(a, b, [](float x, float y) { return x + y; });
}
float64 v_f32_sub_b(const float64& a, const float64& b)
{
    return arithmetic(a, b, [](float x, float y) { return x - y; });
}
float64 v_f32_mul_b(const float64& a, const float64& b)
{
    return arithmetic(a, b, [](float x, float y) { return x * y; });
}

float64 v_f32_mac_b(const float64& left, const float64& right, const float64& sum)
{
    const float64 a = normal(left), b = normal(right), c = normal(sum);
    float64 result;
    if (core.fuses_mac)
        EACH(float64)
            LANE(result) = fmaf(LANE(a), LANE(b), LANE(c));
    else
        EACH(float64)
            LANE(result) = LANE(a) * LANE(b) + LANE(c);
    core.vector_instructions++;
    return normal(result);
}

float64 v_f32_nearbyint_b(const float64& a, int switches)
{
    allow(switches, SW_RHNE);
    return arithmetic(a, a, [](float x, float) { return rintf(x); });
}

float64 v_f32_reduce_max(const float64& values)
{
    const float64 a = normal(values);
    float largest = -INFINITY;
    EACH(float64) {
        if (LANE(a) != LANE(a))
            fault("the maximum of a NaN is unconfirmed");
        largest = LANE(a) > largest ? LANE(a) : largest;
    }
    core.vector_instructions += 12;  // a tree of six moves and six maxima
    return largest;
}

int64 v_i32_add_b(const int64& a, const int64& b, int switches)
{
    allow(switches, SW_SAT);
    int64 result;
    EACH(int64)
        if (__builtin_add_overflow(LANE(a), LANE(b), &LANE(result)) && switches)
            LANE(result) = LANE(a) < 0 ? INT32_MIN : INT32_MAX;
    core.vector_instructions++;
    return result;
}

char256 v_i8_add_b(const char256& a, const char256& b)
{
    char256 result;
    EACH(char256)
        LANE(result) = char(LANE(a) + LANE(b));
    core.vector_instructions++;
    return result;
}

int256 v_i8_mac_b(const char256& a, const char256& b, const int256& sums)
{
    struct Words {
        unsigned lanes[4][64];
    } wide = bit_cast<Words>(sums);
    for (int j = 0; j < 4; j++)
        for (int i = 0; i < 64; i++)
            wide.lanes[j][i] += a.model_lanes[4 * i + j] * b.model_lanes[4 * i + j];
    core.vector_instructions += 4;
    return bit_cast<int256>(wide);
}

uint64 read_lane_id_4b_b()
{
    uint64 result;
    EACH(uint64)
        LANE(result) = i;
    core.vector_instructions++;
    return result;
}

float64 v_convert_i32_to_f32_b(const int64& a)
{
    float64 result;
    EACH(float64)
        LANE(result) = float(LANE(a));
    core.vector_instructions++;
    return result;
}

int64 v_convert_f32_to_i32_b(const float64& a, int switches)
{
    allow(switches, SW_RHNE);
    int64 result;
    EACH(int64)
        LANE(result) = int(whole(LANE(a), INT32_MIN, INT32_MAX));
    core.vector_instructions++;
    return result;
}

bfloat128 v_convert_f32_to_bf16_all_b(const float128& values, int switches)
{
    allow(switches, SW_RHNE);
    const float64 even = normal(values.v1), odd = normal(values.v2);
    bfloat128 result;
    EACH(float64) {
        result.model_lanes[2 * i] = bf16(model::to_bf16(LANE(even)));
        result.model_lanes[2 * i + 1] = bf16(model::to_bf16(LANE(odd)));
    }
    core.vector_instructions += 2;
    return result;
}

float256 v_convert_i8_to_f32_all_b(const char256& a) { return widened(a, 0); }
float256 v_convert_u8_to_f32_all_b(const uchar256& a) { return widened(a, 0); }
float256 convert_char256_to_float256(const char256& a, int options) { return widened(a, options); }
float256 convert_uchar256_to_float256(const uchar256& a, int options) { return widened(a, options); }
char256 convert_float256_to_char256(const float256& a, int options) { return narrowed<char>(a, options, -128, 127); }
uchar256 convert_float256_to_uchar256(const float256& a, int options)
{
    return narrowed<unsigned char>(a, options, 0, 255);
}

uchar256 v_u8_shuffle_b(const uchar256& a, const uchar256& control, int switches, const uchar256& income)
{
    allow(switches, 0);
    uchar256 result;
    EACH(uchar256)
        LANE(result) = LANE(control) & 128 ? a.model_lanes[(i & ~63) | (LANE(control) & 63)] : LANE(income);
    core.vector_instructions++;
    return result;
}

float64 v_f32_mov_dual_group_b(const float64& a, unsigned bytes, int from, int to, GroupMask groups,
                               const float64& income)
{
    if (bytes != 0xffffffff || groups != GroupMask::BOTH || (from | to) & ~3)
        fault("only moves of a whole dual group are modelled");
    float64 result = income;
    memcpy(result.model_lanes + 16 * to, a.model_lanes + 16 * from, 64);
    core.vector_instructions++;
    return result;
}

}  // namespace tpc
