// A glue library as the model loads it. Each kernel's "ELF" is its place in `entries`, written in its last byte.
#ifndef KGEN_LIBRARY_H
#define KGEN_LIBRARY_H

#include "tpc_kernel_lib_interface.h"

namespace model {

struct Entry {
    uint32_t tensors, scalars;
    void (*run)(const uint32_t* scalars);
};

struct Library {
    tpc_lib_api::GlueCodeReturn (*guids)(tpc_lib_api::DeviceId, uint32_t*, tpc_lib_api::GuidInfo*);
    tpc_lib_api::GlueCodeReturn (*instantiate)(const tpc_lib_api::HabanaKernelParams*, tpc_lib_api::HabanaKernelInstantiation*);
    const Entry* entries;
};

}  // namespace model

#endif
