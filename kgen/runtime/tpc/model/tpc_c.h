// The part of TPC-C that kgen's kernels use, as C++. What is not declared here does not compile on the model.
#ifndef KGEN_TPC_C_H
#define KGEN_TPC_C_H

namespace tpc {

// It has no subscript, and converts from nothing but its own scalar, which fills every lane.
template <class T>
struct __attribute__((warn_unused)) Vector {
    enum { LANES = 256 / sizeof(T) };
    T model_lanes[LANES];
    Vector() = default;
    Vector(T scalar);
};

enum class bf16 : unsigned short {};
typedef Vector<float> float64;
typedef Vector<int> int64;
typedef Vector<unsigned> uint64;
typedef Vector<bf16> bfloat128;
typedef Vector<unsigned short> ushort128;
typedef Vector<char> char256;
typedef Vector<unsigned char> uchar256;
struct float128 { float64 v1, v2; };
struct float256 { float64 v1, v2, v3, v4; };
struct int256 { int64 v1, v2, v3, v4; };

struct int5 {
    int model_lanes[5];
    int& operator[](int dim);
    int operator[](int dim) const;
};
int5 operator+(const int5& a, const int5& b);
typedef int tensor;

enum {
    SW_SAT = 1,
    SW_RHNE = 0,
    SW_LINEAR = 1 << 24,
    SW_UNPACK = 16, SW_UNPCK_16_TO_32 = 0, SW_UNPCK_8_TO_32 = 4,
    SW_PACK = 4, SW_PCK_32_TO_16 = 0, SW_PCK_32_TO_8 = 32,
};
enum class GroupMask { NEITHER, LOWER, UPPER, BOTH };
constexpr GroupMask MkWr(int lower, int upper) { return GroupMask(lower | upper << 1); }

int5 get_index_space_offset();
int5 get_index_space_size();

// A global pointer has no arithmetic.
struct Address { const char* model_place; unsigned model_bytes; };
Address gen_addr(const int5& at, tensor t);
float64 v_f32_ld_g(Address address);
float s_f32_ld_g(Address address);
int s_i32_ld_g(Address address);
unsigned short s_u16_ld_g(Address address);
char s_i8_ld_g(Address address);
unsigned char s_u8_ld_g(Address address);

#define KGEN_EACH_TAG(X) X(f32, float64) X(i32, int64) X(bf16, bfloat128) X(u16, ushort128) X(i8, char256) X(u8, uchar256)
#define KGEN_DECLARE(tag, V) \
    V v_##tag##_ld_tnsr_b(const int5& at, tensor t, int switches = 0); \
    void v_##tag##_st_tnsr(const int5& at, tensor t, const V& value, int switches = 0);
KGEN_EACH_TAG(KGEN_DECLARE)
#undef KGEN_DECLARE
void v_f32_st_tnsr_partial(const int5& at, tensor t, const float64& value, char size, char offset);

#define KGEN_EACH_CAST(X) \
    X(float64, uint64) X(uint64, float64) X(int64, uint64) X(uint64, int64) X(uchar256, uint64) X(uint64, uchar256) \
    X(uchar256, float64) X(float64, uchar256) X(char256, uint64) X(char256, uchar256) X(ushort128, uint64) \
    X(uint64, ushort128)
#define KGEN_DECLARE(To, From) To as_##To(const From& value);
KGEN_EACH_CAST(KGEN_DECLARE)
#undef KGEN_DECLARE
float as_float(unsigned bits);

// Floats have no operators here: whether the compiler fuses them is not documented.
#define KGEN_EACH_OPERATOR(X) X(+) X(-) X(*) X(&) X(|) X(^)
#define KGEN_DECLARE(symbol) uint64 operator symbol(const uint64& a, const uint64& b);
KGEN_EACH_OPERATOR(KGEN_DECLARE) KGEN_DECLARE(<<) KGEN_DECLARE(>>)
#undef KGEN_DECLARE

float64 v_f32_add_b(const float64& a, const float64& b);
float64 v_f32_sub_b(const float64& a, const float64& b);
float64 v_f32_mul_b(const float64& a, const float64& b);
float64 v_f32_mac_b(const float64& a, const float64& b, const float64& sum);
float64 v_f32_nearbyint_b(const float64& a, int switches);
float64 v_f32_reduce_max(const float64& a);
int64 v_i32_add_b(const int64& a, const int64& b, int switches = 0);
char256 v_i8_add_b(const char256& a, const char256& b);
int256 v_i8_mac_b(const char256& a, const char256& b, const int256& sums);
uint64 read_lane_id_4b_b();

// The name, the result's type, the compared type, and the relation.
#define KGEN_EACH_SELECT(X) \
    X(v_f32_sel_less_f32_b, float64, float64, <) X(v_f32_sel_less_u32_b, float64, uint64, <) \
    X(v_f32_sel_grt_u32_b, float64, uint64, >) X(v_f32_sel_eq_u32_b, float64, uint64, ==) \
    X(v_u32_sel_less_u32_b, uint64, uint64, <) X(v_u32_sel_grt_u32_b, uint64, uint64, >) \
    X(v_u32_sel_eq_u32_b, uint64, uint64, ==) X(v_u8_sel_eq_u8_b, uchar256, uchar256, ==)
#define KGEN_DECLARE(name, V, C, relation) V name(const C& a, const C& b, const V& then, const V& otherwise);
KGEN_EACH_SELECT(KGEN_DECLARE)
#undef KGEN_DECLARE

float64 v_convert_i32_to_f32_b(const int64& a);
int64 v_convert_f32_to_i32_b(const float64& a, int switches);
float256 v_convert_i8_to_f32_all_b(const char256& a);
float256 v_convert_u8_to_f32_all_b(const uchar256& a);
bfloat128 v_convert_f32_to_bf16_all_b(const float128& a, int switches);
float256 convert_char256_to_float256(const char256& a, int options);
float256 convert_uchar256_to_float256(const uchar256& a, int options);
char256 convert_float256_to_char256(const float256& a, int options);
uchar256 convert_float256_to_uchar256(const float256& a, int options);

uchar256 v_u8_shuffle_b(const uchar256& a, const uchar256& control, int switches, const uchar256& income);
float64 v_f32_mov_dual_group_b(const float64& a, unsigned bytes, int from, int to, GroupMask groups, const float64& income);

}  // namespace tpc

#define __local__ static

#endif
