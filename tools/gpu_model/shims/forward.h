/* Every call of both libraries takes at most 16 integers or pointers, so one signature forwards them all to Python,
 * which ignores the arguments that a call does not have. */
#pragma once
#include <stdint.h>

#include "calls.h" /* generated from the calls that abi.py has registered */

uint64_t gpu_model_forward(const char *name, const uint64_t *arguments);

#define FORWARD(symbol, name)                                                                                      \
    uint64_t symbol(uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f, uint64_t g, uint64_t h, \
                    uint64_t i, uint64_t j, uint64_t k, uint64_t l, uint64_t m, uint64_t n, uint64_t o, uint64_t p) { \
        return gpu_model_forward(#name, (uint64_t[]){a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p});             \
    }
