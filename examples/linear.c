/* A layer of Q8_0 weights, run from C with no Python:

     kgen build linear_q8_0_a8 -o kernels --target c
     cc linear.c -Ikernels/c/lib -Lkernels/c/lib -lkgen -Wl,-rpath,"$PWD/kernels/c/lib" -o linear
*/

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kgen.h"

enum { M = 2, N = 3, K = 64 };

typedef struct {
    uint16_t scale; /* a float of 16 bits */
    int8_t codes[32];
} q8_0_block;

static void check(kgen_status status) {
    if (status == KGEN_OK) return;
    fprintf(stderr, "kgen: %s %s\n", kgen_status_text(status), kgen_refused_tensor());
    exit(1);
}

int main(void) {
    /* As a GGUF file stores them. Each weight of row n is (n + 1) / 2. */
    q8_0_block w[N][K / 32];
    for (int n = 0; n < N; n++)
        for (int block = 0; block < K / 32; block++) {
            w[n][block].scale = 0x3800;
            memset(w[n][block].codes, n + 1, 32);
        }
    float x[M][K], y[M][N];
    for (int k = 0; k < K; k++) x[0][k] = 1, x[1][k] = -0.25f;

    /* Once for the layer. */
    const kgen_problem problem = {.m = M, .n = N, .k = K, .threads = 2, .x_type = KGEN_F32};
    size_t packed_bytes, pack_room, run_room;
    check(kgen_linear_q8_0_a8_pack_bytes(problem, &packed_bytes, &pack_room));
    check(kgen_linear_q8_0_a8_workspace_bytes(problem, &run_room));
    const size_t room = pack_room > run_room ? pack_room : run_room;
    void *packed = aligned_alloc(KGEN_PACKED_ALIGNMENT, packed_bytes), *workspace = malloc(room);
    const kgen_linear_q8_0_a8_constants constants = {.w = {w, sizeof w}};
    check(kgen_linear_q8_0_a8_pack(problem, &constants, packed, packed_bytes, workspace, room));

    /* For each call. */
    const kgen_linear_q8_0_a8_tensors tensors = {.x = {x, sizeof x}, .y = {y, sizeof y}};
    check(kgen_linear_q8_0_a8_run(problem, packed, packed_bytes, &tensors, workspace, room));
    for (int m = 0; m < M; m++) printf("%.1f %.1f %.1f\n", y[m][0], y[m][1], y[m][2]);

    free(workspace);
    free(packed);
    return 0;
}
