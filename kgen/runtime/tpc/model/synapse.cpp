// A stand-in for Synapse. It records each call, refuses one that is out of order, and can make any one of them fail.
// Work on a stream is done only when the stream is waited for, so a missing wait shows.
#include <stdlib.h>
#include <string.h>

#include <stdexcept>

#include "synapse_state.h"

namespace model {

std::set<const void*> handles;

namespace {

const synDeviceId DEVICE = 7;
const uint64_t CARD_BIT = uint64_t(1) << 62;  // so that the host cannot use a device address as a pointer
const size_t MOST_RECORDED = 1 << 20;

bool initialized, acquired;
std::map<uint64_t, uint64_t> memory;  // sizes by address, of the card and of the host
uint64_t pending;
std::string calls, last_fault;
int64_t calls_to_failure = -1;

void require_device(synDeviceId device) { require(acquired && device == DEVICE, "the device is not acquired"); }

char* pointer_of(uint64_t address) { return reinterpret_cast<char*>(address & ~CARD_BIT); }

uint64_t allocate(synDeviceId device, uint64_t bytes, uint64_t side)
{
    require_device(device);
    void* block = bytes ? malloc(bytes) : nullptr;
    require(block, "cannot allocate that many bytes");
    const uint64_t address = reinterpret_cast<uintptr_t>(memset(block, 0xff, bytes)) | side;
    memory[address] = bytes;
    return address;
}

void give_back(synDeviceId device, uint64_t address, uint64_t side)
{
    require_device(device);
    require(!pending, "memory is freed while the stream has work");
    require((address & CARD_BIT) == side && memory.erase(address), "that memory was not allocated");
    free(pointer_of(address));
}

char* mapped(uint64_t address, uint64_t bytes, uint64_t side)
{
    auto block = memory.upper_bound(address);
    require((address & CARD_BIT) == side && block != memory.begin(), "an address is not in memory from Synapse");
    --block;
    require(address + bytes <= block->first + block->second, "a range runs past its allocation");
    return pointer_of(address);
}

void enqueue(Stream* stream, const std::function<void()>& work)
{
    alive(stream).work.push_back(work);
    pending++;
}

void launch(Stream* stream, const synLaunchTensorInfo* infos, uint32_t count, uint64_t workspace, const Recipe& recipe)
{
    std::map<std::string, char*> places;
    for (uint32_t i = 0; i < count; i++) {
        const uint64_t index = infos[i].tensorId - FIRST_ID;
        require(index < recipe.persistent.size() && recipe.persistent[index].name == infos[i].tensorName,
                "a wrong tensor id");
        places[infos[i].tensorName] = mapped(infos[i].pTensorAddress, recipe.persistent[index].bytes(), CARD_BIT);
    }
    require(places.size() == recipe.persistent.size(), "a persistent tensor has no address");
    for (const auto& entry : recipe.inner)
        places[entry.first] = mapped(workspace, recipe.workspace_bytes, CARD_BIT) + entry.second;
    for (const Node& node : recipe.nodes) {
        std::vector<char*> data;
        for (const Tensor& tensor : node.tensors)
            data.push_back(places[tensor.name]);
        enqueue(stream, [&node, data] { run(node, data); });
    }
}

}  // namespace

synStatus call(const char* name, const std::function<void()>& work, bool gives_back)
{
    if (calls.size() < MOST_RECORDED)
        calls += std::string(name) + " ";
    const bool fails = calls_to_failure >= 0 && calls_to_failure-- == 0;
    try {
        if (initialized == (strcmp(name, "synInitialize") == 0))
            fault(initialized ? "Synapse is initialized already" : "Synapse is not initialized");
        if (!fails || gives_back)
            work();
    } catch (const std::exception& error) {
        last_fault = std::string(name) + ": " + error.what();
        return synFail;
    }
    return fails ? synFail : synSuccess;
}

void require(bool condition, const char* rule)
{
    if (!condition)
        fault("%s", rule);
}

}  // namespace model

using model::alive;
using model::call;
using model::require;

synStatus synInitialize()
{
    return call(__func__, [] { model::initialized = true; });
}

synStatus synDestroy()
{
    return call(
        __func__,
        [] {
            require(!model::acquired && model::handles.empty(), "Synapse ends with a device or a handle");
            model::initialized = false;
        },
        true);
}

synStatus synDeviceAcquireByDeviceType(synDeviceId* device, synDeviceType)
{
    return call(__func__, [&] {
        require(!model::acquired, "the device is acquired already");
        model::acquired = true;
        *device = model::DEVICE;
    });
}

synStatus synDeviceRelease(synDeviceId device)
{
    return call(
        __func__,
        [&] {
            model::require_device(device);
            require(model::memory.empty() && model::handles.empty(), "the device is released with memory or a handle");
            model::acquired = false;
        },
        true);
}

synStatus synDeviceMalloc(synDeviceId device, uint64_t bytes, uint64_t, uint32_t, uint64_t* address)
{
    return call(__func__, [&] { *address = model::allocate(device, bytes, model::CARD_BIT); });
}

synStatus synHostMalloc(synDeviceId device, uint64_t bytes, uint32_t, void** pointer)
{
    return call(__func__, [&] { *pointer = model::pointer_of(model::allocate(device, bytes, 0)); });
}

synStatus synDeviceFree(synDeviceId device, uint64_t address, uint32_t)
{
    return call(__func__, [&] { model::give_back(device, address, model::CARD_BIT); }, true);
}

synStatus synHostFree(synDeviceId device, const void* pointer, uint32_t)
{
    return call(__func__, [&] { model::give_back(device, reinterpret_cast<uintptr_t>(pointer), 0); }, true);
}

synStatus synStreamCreateGeneric(synStreamHandle* stream, synDeviceId device, uint32_t)
{
    return call(__func__, [&] {
        model::require_device(device);
        *stream = model::made(model::Stream());
    });
}

synStatus synStreamSynchronize(synStreamHandle stream)
{
    return call(
        __func__,
        [&] {
            std::vector<std::function<void()>> work;
            work.swap(alive(stream).work);
            model::pending -= work.size();
            for (const auto& each : work)
                each();
        },
        true);
}

synStatus synStreamDestroy(synStreamHandle stream)
{
    return call(
        __func__,
        [&] {
            require(alive(stream).work.empty(), "the stream is busy");
            model::unmake(stream);
        },
        true);
}

synStatus synMemCopyAsync(synStreamHandle stream, uint64_t from, uint64_t bytes, uint64_t to, synDmaDir direction)
{
    return call(__func__, [&] {
        const char* source = model::mapped(from, bytes, direction == HOST_TO_DRAM ? 0 : model::CARD_BIT);
        char* target = model::mapped(to, bytes, direction == HOST_TO_DRAM ? model::CARD_BIT : 0);
        model::enqueue(stream, [=] { memcpy(target, source, bytes); });
    });
}

synStatus synLaunch(synStreamHandle stream, const synLaunchTensorInfo* infos, uint32_t count, uint64_t workspace,
                    synRecipeHandle recipe, uint32_t)
{
    return call(__func__, [&] { model::launch(stream, infos, count, workspace, alive(recipe)); });
}

synStatus synRecipeDestroy(synRecipeHandle recipe)
{
    return call(
        __func__,
        [&] {
            require(!model::pending, "a recipe is destroyed while the stream has work");
            model::unmake(recipe);
        },
        true);
}

// What only the model has. Each `take` also clears what it returns.
extern "C" {

void kgen_model_use(const model::Library* library) { model::library = library; }
void kgen_model_fail_after(int64_t calls) { model::calls_to_failure = calls; }
void kgen_model_fuse_mac(bool fuses) { model::core.fuses_mac = fuses; }
uint64_t kgen_model_resources()
{
    return model::initialized + model::acquired + model::handles.size() + model::memory.size();
}

uint64_t kgen_model_take_instructions()
{
    const uint64_t count = model::core.vector_instructions;
    model::core.vector_instructions = 0;
    return count;
}

static const char* take(std::string& text)
{
    static std::string taken;
    taken.swap(text);
    text.clear();
    return taken.c_str();
}

const char* kgen_model_take_calls() { return take(model::calls); }
const char* kgen_model_take_fault() { return take(model::last_fault); }
}
