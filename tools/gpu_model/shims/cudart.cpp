// As much of the CUDA runtime as a model's header calls, on top of the driver. It stands in for the real one, which
// does not start on the CPU model. The program's kernels are main.cubin and main.ptx in the current folder.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>

#include <map>

template <class Function> static Function *driver_call(const char *name) {
    void *address = nullptr, *library = dlopen("libcuda.so.1", RTLD_NOW);
    ((decltype(&cuGetProcAddress))dlsym(library, "cuGetProcAddress_v2"))(name, &address, 12000, 0, nullptr);
    return (Function *)address;
}

static cudaError_t reported(CUresult status) {
    const char *text = "";
    if (status) driver_call<decltype(cuGetErrorString)>("cuGetErrorString")(status, &text), fputs(text, stderr);
    return (cudaError_t)status;
}

#define DRIVER(name, ...) reported(driver_call<decltype(name)>(#name)(__VA_ARGS__))

static std::map<const void *, const char *> &names() {
    static std::map<const void *, const char *> by_host_address;
    return by_host_address;
}

static CUmodule module() {
    static CUmodule loaded;
    CUcontext context;
    if (!loaded) {
        DRIVER(cuInit, 0), DRIVER(cuDevicePrimaryCtxRetain, &context, 0), DRIVER(cuCtxSetCurrent, context);
        DRIVER(cuModuleLoad, &loaded, "main.cubin");
    }
    return loaded;
}

static CUfunction function(const void *host) {
    CUfunction found = nullptr;
    DRIVER(cuModuleGetFunction, &found, module(), names().at(host));
    return found;
}

// The two interfaces lay their attributes out alike.
static CUlaunchConfig converted(const cudaLaunchConfig_t *c) {
    return {c->gridDim.x, 1, 1, c->blockDim.x, 1, 1, (unsigned)c->dynamicSmemBytes, c->stream,
            (CUlaunchAttribute *)c->attrs, c->numAttrs};
}

extern "C" {
void **__cudaRegisterFatBinary(void *) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **) {}
void __cudaRegisterFunction(void **, const char *host, char *, const char *name) { names()[host] = name; }
void __cudaRegisterVar(void **, char *host, char *, const char *name) { names()[host] = name; }

cudaError_t cudaMalloc(void **out, size_t bytes) { return module(), DRIVER(cuMemAlloc, (CUdeviceptr *)out, bytes); }
cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind) {
    return bytes ? DRIVER(cuMemcpy, (CUdeviceptr)to, (CUdeviceptr)from, bytes) : cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    return DRIVER(cuMemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
}
cudaError_t cudaGetSymbolAddress(void **out, const void *host) {
    return DRIVER(cuModuleGetGlobal, (CUdeviceptr *)out, nullptr, module(), names().at(host));
}
cudaError_t cudaGetDevice(int *out) { return *out = 0, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int *out, cudaDeviceAttr attribute, int device) {
    return DRIVER(cuDeviceGetAttribute, out, (CUdevice_attribute)attribute, device);
}
cudaError_t cudaFuncSetAttribute(const void *host, cudaFuncAttribute attribute, int value) {
    return DRIVER(cuFuncSetAttribute, function(host), (CUfunction_attribute)attribute, value);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out, const void *host, int threads,
                                                                   size_t shared_bytes, unsigned) {
    return DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor, out, function(host), threads, shared_bytes);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *out, const void *host, int threads, size_t bytes) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(out, host, threads, bytes, 0);
}
cudaError_t cudaOccupancyMaxActiveClusters(int *out, const void *host, const cudaLaunchConfig_t *given) {
    const CUlaunchConfig config = converted(given);
    return DRIVER(cuOccupancyMaxActiveClusters, out, function(host), &config);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *given, const void *host, void **arguments) {
    const CUlaunchConfig config = converted(given);
    return DRIVER(cuLaunchKernelEx, &config, function(host), arguments, nullptr);
}
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *) {
    return *out = (void *)driver_call<void()>(name), cudaSuccess;
}
}
