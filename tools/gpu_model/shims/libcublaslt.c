/* The stand-in libcublasLt.so.13. The stand-in driver depends on it, so it is loaded before a real one could be. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "forward.h"

#define NO_DEVICE 100

CUBLASLT_CALLS(FORWARD)

uint64_t (*gpu_model_handler)(const char *name, const uint64_t *arguments);

/* Under tools/emulate-gpu nothing has installed the model yet, so the first call asks the process's Python to. */
static void install(void) {
    int (*lock)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Ensure");
    int (*run)(const char *) = dlsym(RTLD_DEFAULT, "PyRun_SimpleString");
    void (*unlock)(int) = dlsym(RTLD_DEFAULT, "PyGILState_Release");
    int state = lock();
    run("__import__('sys').path.append(__import__('os').environ['KGEN_GPU_MODEL_PATH']);"
        "__import__('gpu_model').install()");
    unlock(state);
}

uint64_t gpu_model_forward(const char *name, const uint64_t *arguments) {
    static int (*python_is_running)(void);
    if (!python_is_running) python_is_running = dlsym(RTLD_DEFAULT, "Py_IsInitialized");
    if (!python_is_running) {
        fprintf(stderr, "gpu model: %s was called outside a Python process, where the model has no device\n", name);
        return NO_DEVICE;
    }
    /* Destructors that run as Python shuts down have nothing left to release. */
    if (!python_is_running()) return 0;
    if (!gpu_model_handler) install();
    return gpu_model_handler ? gpu_model_handler(name, arguments) : NO_DEVICE;
}
