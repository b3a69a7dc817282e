// The state of the modelled core, between the intrinsics and whatever launches a kernel on it.
#ifndef KGEN_CORE_H
#define KGEN_CORE_H

#include <stdint.h>

namespace model {

// Ends a launch. Nothing like it happens on a card, where the result is just wrong.
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

struct BoundTensor {
    char* data;
    int64_t sizes[3];
    unsigned element_bytes;
    int64_t low[3], high[3];  // what the access pattern allows this call, inclusive
    unsigned char* written;   // a flag for each element of an output; null for an input
};

struct Core {
    int offset[3], size[3];
    BoundTensor tensors[16];
    int tensor_count;
    // What is not documented is tried both ways.
    bool flushes_subnormals, met_subnormal, fuses_mac;
    uint64_t vector_instructions;
};

extern Core core;

// c {n, m} = a {k, m} times b {n, k}, as the matrix engine is taken to do it.
void multiply(const float* a, const float* b, float* c, int64_t m, int64_t n, int64_t k);
unsigned short to_bf16(float value);

}  // namespace model

#endif
