#include "kgen_device.h"

namespace kgen {

thread_local std::string last_error;

char* host_pointer(const Block& block) { return reinterpret_cast<char*>(static_cast<uintptr_t>(block.address)); }

bool wait(Status& status, kgen_gaudi_device& device) { return KGEN_CALL(synStreamSynchronize, device.stream); }

void discard(Status& status, kgen_gaudi_device& device, Side side, Block& block)
{
    if (block.bytes && side == HOST)
        KGEN_CALL(synHostFree, device.id, host_pointer(block), 0);
    else if (block.bytes)
        KGEN_CALL(synDeviceFree, device.id, block.address, 0);
    block = Block();
}

bool reserve(Status& status, kgen_gaudi_device& device, Side side, Block& block, uint64_t bytes)
{
    if (bytes <= block.bytes)
        return true;
    if (block.bytes && wait(status, device))
        discard(status, device, side, block);
    void* pointer = nullptr;
    uint64_t address = 0;
    if (!status.ok() || !(side == HOST ? KGEN_CALL(synHostMalloc, device.id, bytes, 0, &pointer)
                                       : KGEN_CALL(synDeviceMalloc, device.id, bytes, 0, 0, &address)))
        return false;
    block.address = side == HOST ? reinterpret_cast<uintptr_t>(pointer) : address;
    block.bytes = bytes;
    return true;
}

static void destroy(Status& status, kgen_gaudi_device* device)
{
    if (device->stream)
        wait(status, *device);
    for (auto& entry : device->recipes)
        KGEN_CALL(synRecipeDestroy, entry.second.handle);
    discard(status, *device, CARD, device->workspace);
    discard(status, *device, CARD, device->arena);
    discard(status, *device, HOST, device->staging);
    if (device->stream)
        KGEN_CALL(synStreamDestroy, device->stream);
    if (device->acquired)
        KGEN_CALL(synDeviceRelease, device->id);
    if (device->initialized)
        status.check(synDestroy(), "synDestroy");
    delete device;
}

}  // namespace kgen

const char* kgen_gaudi_error(void) { return kgen::last_error.c_str(); }

uint32_t kgen_gaudi_device_id(const kgen_gaudi_device* device) { return device->id; }

void* kgen_gaudi_stream(const kgen_gaudi_device* device) { return device->stream; }

int kgen_gaudi_open(kgen_gaudi_device** result)
{
    return kgen::guarded([&](kgen::Status& status) {
        kgen_gaudi_device* device = new kgen_gaudi_device;
        synStreamHandle stream = nullptr;
        device->initialized = status.check(synInitialize(), "synInitialize");
        device->acquired = status.ok() && KGEN_CALL(synDeviceAcquireByDeviceType, &device->id, synDeviceGaudi2);
        if (status.ok() && KGEN_CALL(synStreamCreateGeneric, &stream, device->id, 0))
            device->stream = stream;
        else
            kgen::destroy(status, device);
        *result = status.ok() ? device : nullptr;
    });
}

int kgen_gaudi_close(kgen_gaudi_device* device)
{
    return kgen::guarded([&](kgen::Status& status) {
        if (device && device->layers)
            status.fail("the device still has layers. Release them first");
        else if (device)
            kgen::destroy(status, device);
    });
}
