// An op with its constants on the card, and its calls.
#include <string.h>

#include "kgen_device.h"

struct kgen_gaudi_layer {
    kgen_gaudi_device* device;
    const kgen_gaudi_op* op;
    kgen::Sizes sizes;
    kgen::Block constants;
    std::map<uint32_t, uint64_t> offsets;  // in `constants`, by the value's place
};

namespace kgen {
namespace {

const uint32_t PACKED_VERSION = 1;
const uint64_t MOST_BYTES = uint64_t(1) << 48;

struct PackedHeader {
    char magic[8];
    uint32_t version, identity;
    uint64_t n, k;
};

typedef std::map<uint32_t, const kgen_gaudi_buffer*> Buffers;  // by the value's place

bool check_sizes(Status& status, const kgen_gaudi_op& op, const Sizes& sizes)
{
    for (uint64_t size : {sizes.batch, sizes.m, sizes.n, sizes.k})
        if (size == 0 || size > MOST_ELEMENTS)
            return status.fail("the batch, M, N and K must each be from 1 to " + std::to_string(MOST_ELEMENTS));
    if (op.packing && sizes.k % op.packing->block != 0)
        return status.fail("K = " + std::to_string(sizes.k) + " is not whole blocks of " +
                           std::to_string(op.packing->block));
    for (uint32_t i = 0; i < op.value_count; i++) {
        const Extent* extents = op.values[i].extents;
        const uint64_t columns = length(extents[0], sizes, op.packing);
        if (columns > MOST_ELEMENTS || columns * length(extents[1], sizes, op.packing) > MOST_BYTES / 4 / sizes.batch)
            return status.fail(std::string(op.values[i].name) + " is too large");
    }
    return true;
}

uint64_t size_in_bytes(const kgen_gaudi_op& op, uint32_t index, const Sizes& sizes)
{
    const Value& value = op.values[index];
    return length(value.extents[0], sizes, op.packing) * length(value.extents[1], sizes, op.packing) * sizes.batch *
           bytes_of(value.type);
}

uint64_t aligned(uint64_t bytes) { return ceil_div(bytes, 256) * 256; }

bool match(Status& status, const kgen_gaudi_op& op, const Sizes& sizes, const kgen_gaudi_buffer* given, uint32_t count,
           Buffers& buffers)
{
    for (uint32_t i = 0; i < count; i++) {
        const std::string name = given && given[i].name ? given[i].name : "";
        uint32_t index = 0;
        while (index < op.value_count && (op.values[index].role == INNER || name != op.values[index].name))
            index++;
        if (index == op.value_count)
            return status.fail(std::string(op.name) + " has no tensor '" + name + "'");
        const uint64_t headers = op.values[index].role == WEIGHTS ? sizes.batch * sizeof(PackedHeader) : 0;
        const uint64_t expected = size_in_bytes(op, index, sizes) + headers;
        if (given[i].bytes != expected)
            return status.fail(name + " has " + std::to_string(given[i].bytes) + " bytes; expected " +
                               std::to_string(expected));
        if (!given[i].host == !given[i].device)
            return status.fail(name + " needs either a host pointer or a device address");
        if (!buffers.insert({index, &given[i]}).second)
            return status.fail(name + " is given twice");
    }
    return true;
}

bool stage_weights(Status& status, const kgen_gaudi_layer& layer, const kgen_gaudi_buffer& buffer, char* into)
{
    const uint64_t each = buffer.bytes / layer.sizes.batch, panels = each - sizeof(PackedHeader);
    for (uint64_t i = 0; i < layer.sizes.batch; i++) {
        const char* packed = static_cast<const char*>(buffer.host) + i * each;
        PackedHeader header;
        memcpy(&header, packed, sizeof header);
        if (memcmp(header.magic, "kgen-tpc", sizeof header.magic) != 0 || header.version != PACKED_VERSION)
            return status.fail(std::string(buffer.name) + " is not packed weights of a version that this build reads");
        if (header.identity != layer.op->packing->identity || header.n != layer.sizes.n || header.k != layer.sizes.k)
            return status.fail(std::string(buffer.name) + " was packed for another op or shape");
        memcpy(into + i * panels, packed + sizeof header, panels);
    }
    return true;
}

void upload(Status& status, kgen_gaudi_layer& layer, const Buffers& buffers)
{
    kgen_gaudi_device& device = *layer.device;
    const kgen_gaudi_op& op = *layer.op;
    uint64_t total = 0;
    for (uint32_t index = 0; index < op.value_count; index++) {
        const Value& value = op.values[index];
        if (!buffers.count(index)) {
            if (value.role == WEIGHTS)
                status.fail(std::string(op.name) + " needs " + value.name + " among its constants");
            continue;
        }
        if (value.role == OUTPUT || value.extents[1] == M || !buffers.at(index)->host)
            status.fail(std::string(value.name) + " is not a constant on the host");
        layer.offsets[index] = total;
        total += aligned(size_in_bytes(op, index, layer.sizes));
    }
    Block staging;
    if (!status.ok() || !total || !reserve(status, device, HOST, staging, total))
        return;
    for (const auto& entry : buffers) {
        char* into = host_pointer(staging) + layer.offsets[entry.first];
        if (op.values[entry.first].role == WEIGHTS)
            stage_weights(status, layer, *entry.second, into);
        else
            memcpy(into, entry.second->host, entry.second->bytes);
    }
    if (status.ok() && reserve(status, device, CARD, layer.constants, total) &&
        KGEN_CALL(synMemCopyAsync, device.stream, staging.address, total, layer.constants.address, HOST_TO_DRAM))
        wait(status, device);
    discard(status, device, HOST, staging);
}

const Recipe* recipe_for(Status& status, kgen_gaudi_layer& layer, const Sizes& sizes, const char* name)
{
    const kgen_gaudi_op& op = *layer.op;
    const Route *route = op.routes, *end = op.routes + op.route_count;
    while (route < end && (name ? strcmp(name, route->name) != 0 : sizes.m > route->most_rows))
        route++;
    if (route == end) {
        status.fail(std::string(op.name) + " has no route '" + (name ? name : "") + "'");
        return nullptr;
    }
    const auto key = std::make_tuple(route, sizes.batch, sizes.m, sizes.n, sizes.k);
    auto& recipes = layer.device->recipes;
    Recipe recipe;
    if (!recipes.count(key) && compile(status, op, *route, sizes, recipe))
        recipes[key] = recipe;
    return status.ok() ? &recipes[key] : nullptr;
}

void launch(Status& status, kgen_gaudi_layer& layer, const Recipe& recipe, const Buffers& buffers)
{
    kgen_gaudi_device& device = *layer.device;
    const Value* values = layer.op->values;
    std::map<uint32_t, uint64_t> staged;
    uint64_t total = 0;
    for (uint32_t index : recipe.values) {
        if (buffers.count(index) == layer.offsets.count(index))
            status.fail(std::string(values[index].name) +
                        (buffers.count(index) ? " is a constant already" : " is missing"));
        else if (buffers.count(index) && buffers.at(index)->host) {
            staged[index] = total;
            total += aligned(buffers.at(index)->bytes);
        }
    }
    if (!status.ok() || !reserve(status, device, CARD, device.workspace, recipe.workspace_bytes) ||
        !reserve(status, device, CARD, device.arena, total) || !reserve(status, device, HOST, device.staging, total))
        return;

    std::vector<synLaunchTensorInfo> infos(recipe.values.size());
    for (size_t i = 0; i < infos.size(); i++) {
        const uint32_t index = recipe.values[i];
        infos[i].tensorName = values[index].name;
        infos[i].tensorType = DATA_TENSOR;
        infos[i].tensorId = recipe.ids[i];
        infos[i].pTensorAddress = staged.count(index)    ? device.arena.address + staged[index]
                                  : buffers.count(index) ? buffers.at(index)->device
                                                         : layer.constants.address + layer.offsets[index];
    }
    for (const auto& entry : staged)
        if (status.ok() && values[entry.first].role != OUTPUT) {
            const kgen_gaudi_buffer& buffer = *buffers.at(entry.first);
            memcpy(host_pointer(device.staging) + entry.second, buffer.host, buffer.bytes);
            KGEN_CALL(synMemCopyAsync, device.stream, device.staging.address + entry.second, buffer.bytes,
                      device.arena.address + entry.second, HOST_TO_DRAM);
        }
    if (status.ok())
        KGEN_CALL(synLaunch, device.stream, infos.data(), uint32_t(infos.size()), device.workspace.address,
                  recipe.handle, 0);
    for (const auto& entry : staged)
        if (status.ok() && values[entry.first].role == OUTPUT)
            KGEN_CALL(synMemCopyAsync, device.stream, device.arena.address + entry.second,
                      buffers.at(entry.first)->bytes, device.staging.address + entry.second, DRAM_TO_HOST);
    // Even after a failure, copies may still be reading the staging buffer.
    if (!staged.empty())
        wait(status, device);
    for (const auto& entry : staged)
        if (status.ok() && values[entry.first].role == OUTPUT)
            memcpy(buffers.at(entry.first)->host, host_pointer(device.staging) + entry.second,
                   buffers.at(entry.first)->bytes);
}

Sizes with_rows(const kgen_gaudi_layer& layer, uint64_t m)
{
    return {m, layer.sizes.n, layer.sizes.k, layer.sizes.batch};
}

}  // namespace
}  // namespace kgen

int kgen_gaudi_prepare(kgen_gaudi_device* device, const kgen_gaudi_op* op, uint64_t batch, uint64_t n, uint64_t k,
                       const kgen_gaudi_buffer* constants, uint32_t count, kgen_gaudi_layer** result)
{
    return kgen::guarded([&](kgen::Status& status) {
        *result = nullptr;
        kgen_gaudi_layer layer = {device, op, {1, n, k, batch}, {}, {}};
        kgen::Buffers buffers;
        if (!device || !op)
            status.fail(device ? "there is no such op in this build" : "there is no device");
        else if (kgen::check_sizes(status, *op, layer.sizes) &&
                 kgen::match(status, *op, layer.sizes, constants, count, buffers))
            kgen::upload(status, layer, buffers);
        if (status.ok()) {
            *result = new kgen_gaudi_layer(layer);
            device->layers++;
        } else if (device)
            kgen::discard(status, *device, kgen::CARD, layer.constants);
    });
}

int kgen_gaudi_release(kgen_gaudi_layer* layer)
{
    return kgen::guarded([&](kgen::Status& status) {
        if (!layer)
            return;
        kgen::wait(status, *layer->device);
        kgen::discard(status, *layer->device, kgen::CARD, layer->constants);
        layer->device->layers--;
        delete layer;
    });
}

int kgen_gaudi_workspace_bytes(kgen_gaudi_layer* layer, uint64_t m, const char* route, uint64_t* bytes)
{
    return kgen::guarded([&](kgen::Status& status) {
        if (!layer)
            status.fail("there is no layer");
        else if (kgen::check_sizes(status, *layer->op, kgen::with_rows(*layer, m)))
            if (const kgen::Recipe* recipe = kgen::recipe_for(status, *layer, kgen::with_rows(*layer, m), route))
                *bytes = recipe->workspace_bytes;
    });
}

int kgen_gaudi_run(kgen_gaudi_layer* layer, uint64_t m, const char* route, const kgen_gaudi_buffer* tensors,
                   uint32_t count)
{
    return kgen::guarded([&](kgen::Status& status) {
        if (!layer) {
            status.fail("there is no layer");
            return;
        }
        const kgen::Sizes sizes = kgen::with_rows(*layer, m);
        kgen::Buffers buffers;
        if (kgen::check_sizes(status, *layer->op, sizes) &&
            kgen::match(status, *layer->op, sizes, tensors, count, buffers))
            if (const kgen::Recipe* recipe = kgen::recipe_for(status, *layer, sizes, route))
                kgen::launch(status, *layer, *recipe, buffers);
    });
}
