// The intrinsics that reach tensors, each held to its access pattern.
#include "lanes.h"

namespace tpc {
namespace {

// The part of `count` elements from `at` that lies in the tensor, after holding it against the access pattern.
struct Span {
    model::BoundTensor& bound;
    int64_t skipped = 0, count = 0, index = 0;

    Span(const int5& at, tensor t, int elements, bool is_store) : bound(core.tensors[t & 15])
    {
        const int* c = at.model_lanes;
        if (t < 0 || t >= core.tensor_count)
            fault("there is no tensor %d", t);
        if (is_store != (bound.written != nullptr))
            fault(is_store ? "a store to tensor %d, an input" : "a load from tensor %d, an output", t);
        if (c[1] < 0 || c[1] >= bound.sizes[1] || c[2] < 0 || c[2] >= bound.sizes[2] || c[3] || c[4])
            return;
        const int64_t start = c[0] < 0 ? 0 : c[0], reach = int64_t(c[0]) + elements;
        const int64_t stop = reach < bound.sizes[0] ? reach : bound.sizes[0];
        if (start >= stop)
            return;
        const int64_t first[] = {start, c[1], c[2]}, last[] = {stop - 1, c[1], c[2]};
        for (int dim = 0; dim < 3; dim++)
            if (first[dim] < bound.low[dim] || last[dim] > bound.high[dim])
                fault("tensor %d is touched at %lld to %lld of dim %d, outside its access pattern, which gives %lld to "
                      "%lld",
                      t, (long long)first[dim], (long long)last[dim], dim, (long long)bound.low[dim],
                      (long long)bound.high[dim]);
        skipped = start - c[0];
        count = stop - start;
        index = (c[2] * bound.sizes[1] + c[1]) * bound.sizes[0] + start;
    }
};

unsigned element_bytes(tensor t) { return t >= 0 && t < core.tensor_count ? core.tensors[t].element_bytes : 1; }

// Lane R * i + j of the interleaved order is element 64 * j + i of the linear one.
template <class T>
uchar256 reordered(const uchar256& bytes, bool to_linear)
{
    const int ratio = 4 / sizeof(T);
    const Vector<T> from = bit_cast<Vector<T>>(bytes);
    Vector<T> to;
    for (int j = 0; j < ratio; j++)
        for (int i = 0; i < 64; i++)
            to.model_lanes[to_linear ? 64 * j + i : ratio * i + j] =
                from.model_lanes[to_linear ? ratio * i + j : 64 * j + i];
    return bit_cast<uchar256>(to);
}

uchar256 reordered(const uchar256& bytes, tensor t, int switches, bool is_store)
{
    if (!switches)
        return bytes;
    if (switches == (is_store ? SW_PACK | SW_PCK_32_TO_8 : SW_UNPACK | SW_UNPCK_8_TO_32) && element_bytes(t) == 1)
        return reordered<unsigned char>(bytes, is_store);
    if (switches == (is_store ? SW_PACK | SW_PCK_32_TO_16 : SW_UNPACK | SW_UNPCK_16_TO_32) && element_bytes(t) == 2)
        return reordered<unsigned short>(bytes, is_store);
    fault("the switches %#x are not modelled for the elements of tensor %d", switches, t);
}

uchar256 load(const int5& at, tensor t, int switches)
{
    const unsigned size = element_bytes(t);
    const Span span(at, t, 256 / size, false);
    uchar256 bytes(0);
    memcpy(bytes.model_lanes + span.skipped * size, span.bound.data + span.index * size, span.count * size);
    core.vector_instructions++;
    return reordered(bytes, t, switches, false);
}

void store(const int5& at, tensor t, const uchar256& bytes, int elements)
{
    const unsigned size = element_bytes(t);
    const Span span(at, t, elements, true);
    if (memchr(span.bound.written + span.index, 1, span.count))
        fault("an element of tensor %d is stored twice", t);
    memset(span.bound.written + span.index, 1, span.count);
    memcpy(span.bound.data + span.index * size, bytes.model_lanes + span.skipped * size, span.count * size);
    core.vector_instructions++;
}

template <class T>
T scalar(Address address)
{
    if (address.model_bytes != sizeof(T))
        fault("a scalar load of another width than the tensor's is unconfirmed");
    T value;
    memcpy(&value, address.model_place, sizeof value);
    return value;
}

}  // namespace

int& int5::operator[](int dim) { return model_lanes[dim]; }
int int5::operator[](int dim) const { return model_lanes[dim]; }
int5 operator+(const int5& a, const int5& b)
{
    return {a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3], a[4] + b[4]};
}
int5 get_index_space_offset() { return {core.offset[0], core.offset[1], core.offset[2], 0, 0}; }
int5 get_index_space_size() { return {core.size[0], core.size[1], core.size[2], 1, 1}; }

Address gen_addr(const int5& at, tensor t)
{
    const Span span(at, t, 1, false);
    if (!span.count)
        fault("the address of {%d, %d, %d}, outside tensor %d, is unconfirmed", at[0], at[1], at[2], t);
    return {span.bound.data + span.index * span.bound.element_bytes, span.bound.element_bytes};
}

float s_f32_ld_g(Address address) { return scalar<float>(address); }
int s_i32_ld_g(Address address) { return scalar<int>(address); }
unsigned short s_u16_ld_g(Address address) { return scalar<unsigned short>(address); }
char s_i8_ld_g(Address address) { return scalar<char>(address); }
unsigned char s_u8_ld_g(Address address) { return scalar<unsigned char>(address); }

float64 v_f32_ld_g(Address address)
{
    core.vector_instructions++;
    return scalar<float>(address);
}

#define KGEN_DEFINE(tag, V) \
    V v_##tag##_ld_tnsr_b(const int5& at, tensor t, int switches) { return bit_cast<V>(load(at, t, switches)); } \
    void v_##tag##_st_tnsr(const int5& at, tensor t, const V& value, int switches) \
    { \
        store(at, t, reordered(bit_cast<uchar256>(value), t, switches, true), 256 / element_bytes(t)); \
    }
KGEN_EACH_TAG(KGEN_DEFINE)
#undef KGEN_DEFINE

void v_f32_st_tnsr_partial(const int5& at, tensor t, const float64& value, char size, char offset)
{
    if (offset || size < 0 || size > 63 || element_bytes(t) != 4)
        fault("a partial store of size %d at offset %d is unconfirmed", size, offset);
    store(at, t, bit_cast<uchar256>(value), size + 1);
}

}  // namespace tpc
