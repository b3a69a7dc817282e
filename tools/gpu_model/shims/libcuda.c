/* The stand-in libcuda.so.1. */
#include <string.h>

#include "forward.h"

#define NOT_FOUND 500
#define NOT_SUPPORTED 801
#define DRIVER_VERSION 13000

DRIVER_CALLS(FORWARD)

int cuGetProcAddress_v2(const char *name, void **address, int version, uint64_t flags, int *symbol_status);

int cuDriverGetVersion(int *version) {
    *version = DRIVER_VERSION;
    return 0;
}

/* NVRTC asks for the driver's private tables, and crashes unless this call exists. */
int cuGetExportTable(const void **table, const void *id) { return NOT_SUPPORTED; }

static const struct {
    const char *name;
    void *address;
} calls[] = {
#define ENTRY(symbol, name) {#symbol, symbol},
    DRIVER_CALLS(ENTRY)
    {"cuDriverGetVersion", cuDriverGetVersion},
    {"cuGetExportTable", cuGetExportTable},
    {"cuGetProcAddress", cuGetProcAddress_v2},
};

int cuGetProcAddress_v2(const char *name, void **address, int version, uint64_t flags, int *symbol_status) {
    /* Of the modelled calls only this one has changed its meaning. */
    if (version >= 13000 && !strcmp(name, "cuCtxGetDevice")) name = "cuCtxGetDevice_v2";
    *address = NULL;
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++)
        if (!strcmp(name, calls[i].name)) *address = calls[i].address;
    if (symbol_status) *symbol_status = !*address;
    return *address || symbol_status ? 0 : NOT_FOUND;
}
