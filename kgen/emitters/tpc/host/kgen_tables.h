// What the generated tables say of each kernel and each op. Every tensor has two dims, fastest first, and a batch.
#ifndef KGEN_TABLES_H
#define KGEN_TABLES_H

#include <stdint.h>

namespace kgen {

// Kernels count in 32 bits, after rounding up to a tile.
const uint64_t MOST_ELEMENTS = 0x7fff0000;

// FP8 codes travel as U8, since the card's own E4M3 is another format.
enum Type { U8, I8, U16, I16, I32, F16, BF16, F32 };
enum Extent { ONE, M, N, K, PANELS, PANEL_BYTES };

struct Sizes {
    uint64_t m, n, k, batch;
};

// A panel of packed weights is fixed vectors, then codes, then the factor stream.
struct Packing {
    uint32_t identity, channels, block, step, step_vectors, fixed_vectors, row_bits, block_bits;
};

inline uint64_t ceil_div(uint64_t total, uint64_t size) { return (total + size - 1) / size; }

inline uint64_t bytes_of(Type type) { return type <= I8 ? 1 : type == I32 || type == F32 ? 4 : 2; }

inline uint64_t stream_vector(const Packing& packing, uint64_t k)
{
    return packing.fixed_vectors + ceil_div(k, packing.step) * packing.step_vectors;
}

inline uint64_t length(Extent extent, const Sizes& sizes, const Packing* packing)
{
    if (extent == PANELS)
        return ceil_div(sizes.n, packing->channels);
    if (extent == PANEL_BYTES) {
        const uint64_t bits = packing->row_bits + sizes.k / packing->block * packing->block_bits;
        return 256 * (stream_vector(*packing, sizes.k) + ceil_div(bits, 32));
    }
    return extent == M ? sizes.m : extent == N ? sizes.n : extent == K ? sizes.k : 1;
}

// Member i along `space_dim` touches `reach` elements from i * stride. With a stride of 0 it may touch all.
struct Axis {
    Extent extent;
    uint32_t space_dim, stride, reach;
};

struct Operand {
    Type type;
    Axis axes[2];
};

struct Kernel {
    const char* guid;
    const Packing* packing;
    Extent space[2];
    uint32_t tile[2];
    uint32_t inputs, outputs;
    const Operand* operands;
    const unsigned char* elf;
    uint32_t elf_size;
};

extern const Kernel kernels[];
extern const uint32_t kernel_count;

enum Role { INPUT, WEIGHTS, OUTPUT, INNER };

struct Value {
    const char* name;
    Role role;
    Type type;
    Extent extents[2];
};

struct Node {
    const char* guid;  // null for the matrix engine
    uint32_t inputs, outputs;
    unsigned char values[16];  // places in the op's values
};

struct Route {
    const char* name;
    uint64_t most_rows;  // up to which it is preferred to the routes after it
    uint32_t node_count;
    Node nodes[4];
};

}  // namespace kgen

struct kgen_gaudi_op {
    const char* name;
    const char* x_type;
    const kgen::Packing* packing;
    const kgen::Value* values;
    uint32_t value_count;
    const kgen::Route* routes;
    uint32_t route_count;
};

#endif
