/* Runs kgen's ops on a Gaudi2 through Synapse. GC_KERNEL_PATH must name libkgen_kernels.so.
 *
 * A function that returns int gives 0 for success; otherwise kgen_gaudi_error says what failed, and nothing has
 * leaked. One thread at a time may use a device and its layers.
 */
#ifndef KGEN_GAUDI_H
#define KGEN_GAUDI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kgen_gaudi_op kgen_gaudi_op;
typedef struct kgen_gaudi_device kgen_gaudi_device;
typedef struct kgen_gaudi_layer kgen_gaudi_layer;

/* A tensor, by its name in the spec: contiguous, with M before N before K, and one copy for each of the batch. */
typedef struct {
    const char* name;
    void* host;      /* or null, and then... */
    uint64_t device; /* ...an address from synDeviceMalloc */
    uint64_t bytes;
} kgen_gaudi_buffer;

/* Of this thread's last failure. */
const char* kgen_gaudi_error(void);

/* A built op, for one type of x, such as "bf16". Null for `x_type` takes the first. Gives null if there is none. */
const kgen_gaudi_op* kgen_gaudi_find(const char* name, const char* x_type);

/* Initializes Synapse, and takes a card and a stream. */
int kgen_gaudi_open(kgen_gaudi_device** device);

/* Refuses while the device has layers. Otherwise the device is gone, even if this fails. */
int kgen_gaudi_close(kgen_gaudi_device* device);

/* The synDeviceId and the synStreamHandle, for callers that keep tensors on the card. */
uint32_t kgen_gaudi_device_id(const kgen_gaudi_device* device);
void* kgen_gaudi_stream(const kgen_gaudi_device* device);

/* Uploads the constants from the host, once: the weights as kgen.runtime.tpc.pack gives them, and any other input
 * that does not vary along M. A batch above 1 is that many separate problems, and runs on batch_gemm. An elementwise
 * op has a k of 1.
 */
int kgen_gaudi_prepare(kgen_gaudi_device* device, const kgen_gaudi_op* op, uint64_t batch, uint64_t n, uint64_t k,
                       const kgen_gaudi_buffer* constants, uint32_t count, kgen_gaudi_layer** layer);

/* The layer is gone, even if this fails. */
int kgen_gaudi_release(kgen_gaudi_layer* layer);

/* Compiles the recipe for m rows, unless the device has it, and gives the size of its workspace. All layers of a
 * device share one workspace, which grows as needed. `route` is null, or a name that `kgen explain` lists.
 */
int kgen_gaudi_workspace_bytes(kgen_gaudi_layer* layer, uint64_t m, const char* route, uint64_t* bytes);

/* `tensors` are the outputs, and the inputs that are not constants. A dequantize has an m of 1. If any is on the
 * host, this waits for the result. If all are on the card, it returns once the work is on the stream.
 */
int kgen_gaudi_run(kgen_gaudi_layer* layer, uint64_t m, const char* route, const kgen_gaudi_buffer* tensors,
                   uint32_t count);

#ifdef __cplusplus
}
#endif

#endif
