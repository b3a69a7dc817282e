// A card, with the memory and the recipes that its layers share.
#ifndef KGEN_DEVICE_H
#define KGEN_DEVICE_H

#include <exception>
#include <map>
#include <tuple>

#include "kgen_gaudi.h"
#include "kgen_recipe.h"

namespace kgen {

struct Block {
    uint64_t address = 0, bytes = 0;
};

}  // namespace kgen

struct kgen_gaudi_device {
    bool initialized = false, acquired = false;
    synDeviceId id = 0;
    synStreamHandle stream = nullptr;
    uint64_t layers = 0;
    kgen::Block workspace, arena;  // the arena holds a call's host tensors while they are on the card
    kgen::Block staging;           // and this is its mapped twin on the host
    std::map<std::tuple<const kgen::Route*, uint64_t, uint64_t, uint64_t, uint64_t>, kgen::Recipe> recipes;
};

namespace kgen {

enum Side { CARD, HOST };

extern thread_local std::string last_error;

// No exception may cross the C interface.
template <class Work>
int guarded(Work work)
{
    Status status;
    try {
        work(status);
    } catch (const std::exception& error) {
        status.fail(error.what());
    }
    if (!status.ok())
        last_error = status.message;
    return status.ok() ? 0 : 1;
}

char* host_pointer(const Block& block);
bool wait(Status& status, kgen_gaudi_device& device);
void discard(Status& status, kgen_gaudi_device& device, Side side, Block& block);

// Makes the block at least this long. What it held is lost.
bool reserve(Status& status, kgen_gaudi_device& device, Side side, Block& block, uint64_t bytes);

}  // namespace kgen

#endif
