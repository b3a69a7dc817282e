// A stand-in for Synapse. It records each call, refuses one that is out of order, and can make any one of them fail.
// Work on a stream is done only when the stream is waited for, so a missing wait shows.
#include <stdlib.h>
#include <string.h>

#include <functional>
#include <map>
#include <stdexcept>

#include "nodes.h"

namespace model {

struct Stream { std::vector<std::function<void()>> work; };
struct Section { Graph* graph; bool persistent; };
struct Graph { std::vector<Node> nodes; };
struct Recipe {
    std::vector<Node> nodes;
    std::vector<Tensor> persistent;
    std::map<std::string, uint64_t> inner;  // offsets in the workspace
    uint64_t workspace_bytes;
};

namespace {

const synDeviceId DEVICE = 7;
const uint64_t FIRST_ID = 1000;
const uint64_t CARD_BIT = uint64_t(1) << 62;  // so that the host cannot use a device address as a pointer
const size_t MOST_RECORDED = 1 << 20;

bool initialized, acquired;
std::map<const void*, const char*> handles;
std::map<uint64_t, uint64_t> memory;  // sizes by address, of the card and of the host
uint64_t pending;
std::string calls, last_fault;
int64_t calls_to_failure = -1;

// A call that gives something back does so even when it is made to fail: there is no other way to end it.
synStatus call(const char* name, const std::function<void()>& work, bool gives_back = false)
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

template <class T>
T* made(const char* kind, const T& value)
{
    T* handle = new T(value);
    handles[handle] = kind;
    return handle;
}

template <class T>
T& alive(T* handle)
{
    require(handles.count(handle), "a handle that was never made, or is destroyed");
    return *handle;
}

template <class T>
void unmake(T* handle)
{
    handles.erase(&alive(handle));
    delete handle;
}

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

Recipe compiled(const Graph& graph)
{
    Recipe recipe = {graph.nodes, {}, {}, 0};
    std::map<std::string, bool> seen;
    for (Node& node : recipe.nodes) {
        compile(node);
        for (uint32_t t = 0; t < node.tensors.size(); t++) {
            const Tensor& tensor = node.tensors[t];
            if (seen[tensor.name]) {
                require(t < node.inputs, "a tensor is written after it is used");
            } else if (tensor.persistent) {
                recipe.persistent.push_back(tensor);
            } else {
                require(t >= node.inputs, "an input of the graph has no persistent section");
                recipe.inner[tensor.name] = recipe.workspace_bytes;
                recipe.workspace_bytes += (tensor.bytes() + 255) / 256 * 256;
            }
            seen[tensor.name] = true;
        }
    }
    return recipe;
}

void launch(Stream* stream, const synLaunchTensorInfo* infos, uint32_t count, uint64_t workspace, const Recipe& recipe)
{
    std::map<std::string, char*> places;
    for (uint32_t i = 0; i < count; i++) {
        const uint64_t index = infos[i].tensorId - FIRST_ID;
        require(index < recipe.persistent.size() && recipe.persistent[index].name == infos[i].tensorName, "a wrong tensor id");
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
}  // namespace model

using model::alive;
using model::call;
using model::require;

synStatus synInitialize() { return call(__func__, [] { model::initialized = true; }); }

synStatus synDestroy()
{
    return call(__func__, [] {
        require(!model::acquired && model::handles.empty(), "Synapse ends with a device or a handle");
        model::initialized = false;
    }, true);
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
    return call(__func__, [&] {
        model::require_device(device);
        require(model::memory.empty() && model::handles.empty(), "the device is released with memory or a handle");
        model::acquired = false;
    }, true);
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
        *stream = model::made("stream", model::Stream());
    });
}

synStatus synStreamSynchronize(synStreamHandle stream)
{
    return call(__func__, [&] {
        std::vector<std::function<void()>> work;
        work.swap(alive(stream).work);
        model::pending -= work.size();
        for (const auto& each : work)
            each();
    }, true);
}

synStatus synStreamDestroy(synStreamHandle stream)
{
    return call(__func__, [&] {
        require(alive(stream).work.empty(), "the stream is busy");
        model::unmake(stream);
    }, true);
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

synStatus synGraphCreate(synGraphHandle* graph, synDeviceType)
{
    return call(__func__, [&] { *graph = model::made("graph", model::Graph()); });
}

synStatus synTensorHandleCreate(synTensor* tensor, synGraphHandle graph, synTensorType, const char* name)
{
    return call(__func__, [&] { *tensor = model::made("tensor", model::Tensor{name, &alive(graph), 0, {}, {}, false}); });
}

synStatus synTensorSetGeometry(synTensor tensor, const synTensorGeometry* geometry, synGeometryType)
{
    return call(__func__, [&] {
        require(geometry->dims >= 1 && geometry->dims <= 3, "the model has tensors of 1 to 3 dims");
        alive(tensor).dims = geometry->dims;
        for (uint32_t dim = 0; dim < 3; dim++)
            require(tensor->sizes[dim] = dim < geometry->dims ? geometry->sizes[dim] : 1, "a tensor is empty");
    });
}

synStatus synTensorSetDeviceDataType(synTensor tensor, synDataType type)
{
    return call(__func__, [&] { alive(tensor).type = type; });
}

synStatus synSectionCreate(synSectionHandle* section, uint64_t, synGraphHandle graph)
{
    return call(__func__, [&] { *section = model::made("section", model::Section{&alive(graph), false}); });
}

synStatus synSectionSetPersistent(synSectionHandle section, bool persistent)
{
    return call(__func__, [&] { alive(section).persistent = persistent; });
}

synStatus synTensorAssignToSection(synTensor tensor, synSectionHandle section, uint64_t offset)
{
    return call(__func__, [&] {
        require(alive(tensor).graph == alive(section).graph && offset == 0, "a tensor starts a section of its own graph");
        tensor->persistent = section->persistent;
    });
}

synStatus synNodeCreate(synGraphHandle graph, const synTensor* inputs, const synTensor* outputs, uint32_t input_count,
                        uint32_t output_count, const void* params, unsigned params_size, const char* guid, const char*,
                        const char**, const char**)
{
    const bool is_gemm = strcmp(guid, "gemm") == 0 || strcmp(guid, "batch_gemm") == 0;
    return call((std::string(__func__) + ":" + guid).c_str(), [&] {
        const synGEMMParams* gemm = static_cast<const synGEMMParams*>(params);
        require(!is_gemm || (params_size == sizeof *gemm && !gemm->transpose_a && !gemm->transpose_b),
                "the matrix engine is modelled without transposes");
        model::Node node = {guid, {}, input_count, nullptr, {}, {}};
        for (uint32_t t = 0; t < input_count + output_count; t++) {
            const model::Tensor& tensor = alive(t < input_count ? inputs[t] : outputs[t - input_count]);
            require(tensor.graph == graph && tensor.dims && tensor.type, "a node's tensor is not fully described");
            node.tensors.push_back(tensor);
        }
        alive(graph).nodes.push_back(node);
    });
}

synStatus synGraphCompile(synRecipeHandle* recipe, synGraphHandle graph, const char*, const char*)
{
    return call(__func__, [&] { *recipe = model::made("recipe", model::compiled(alive(graph))); });
}

synStatus synWorkspaceGetSize(uint64_t* bytes, synRecipeHandle recipe)
{
    return call(__func__, [&] { *bytes = alive(recipe).workspace_bytes; });
}

synStatus synTensorRetrieveIds(synRecipeHandle recipe, const char** names, uint64_t* ids, uint32_t count)
{
    return call(__func__, [&] {
        for (uint32_t i = 0; i < count; i++) {
            uint64_t index = 0;
            while (index < alive(recipe).persistent.size() && recipe->persistent[index].name != names[i])
                index++;
            require(index < recipe->persistent.size(), "the recipe has no persistent tensor of that name");
            ids[i] = model::FIRST_ID + index;
        }
    });
}

synStatus synTensorDestroy(synTensor tensor) { return call(__func__, [&] { model::unmake(tensor); }, true); }
synStatus synSectionDestroy(synSectionHandle section) { return call(__func__, [&] { model::unmake(section); }, true); }
synStatus synGraphDestroy(synGraphHandle graph) { return call(__func__, [&] { model::unmake(graph); }, true); }

synStatus synRecipeDestroy(synRecipeHandle recipe)
{
    return call(__func__, [&] {
        require(!model::pending, "a recipe is destroyed while the stream has work");
        model::unmake(recipe);
    }, true);
}

// What only the model has. Each `take` also clears what it returns.
extern "C" {

void kgen_model_use(const model::Library* library) { model::library = library; }
void kgen_model_fail_after(int64_t calls) { model::calls_to_failure = calls; }
void kgen_model_fuse_mac(bool fuses) { model::core.fuses_mac = fuses; }
uint64_t kgen_model_resources() { return model::initialized + model::acquired + model::handles.size() + model::memory.size(); }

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
