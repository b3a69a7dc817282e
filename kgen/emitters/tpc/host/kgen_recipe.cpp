#include "kgen_recipe.h"

namespace kgen {
namespace {

const synDataType SYNAPSE_TYPES[] = {syn_type_uint8, syn_type_int8, syn_type_uint16, syn_type_int16,
                                     syn_type_int32, syn_type_fp16, syn_type_bf16,   syn_type_single};

class Graph {
public:
    Graph(Status& status, const kgen_gaudi_op& op, const Sizes& sizes)
        : status(status), op(op), sizes(sizes), tensors(op.value_count), sections(op.value_count)
    {
        if (!KGEN_CALL(synGraphCreate, &handle, synDeviceGaudi2))
            handle = nullptr;
    }

    ~Graph()
    {
        for (synTensor tensor : tensors)
            if (tensor)
                KGEN_CALL(synTensorDestroy, tensor);
        for (synSectionHandle section : sections)
            if (section)
                KGEN_CALL(synSectionDestroy, section);
        if (handle)
            KGEN_CALL(synGraphDestroy, handle);
    }

    bool add(const Node& node, const std::string& name)
    {
        synTensor operands[16];
        for (uint32_t i = 0; i < node.inputs + node.outputs; i++) {
            if (!tensors[node.values[i]] && !declare(node.values[i]))
                return false;
            operands[i] = tensors[node.values[i]];
        }
        // The decoded weights are {N, K}, which is how the matrix engine takes them untransposed.
        synGEMMParams gemm;
        gemm.transpose_a = gemm.transpose_b = false;
        const char* guid = node.guid ? node.guid : sizes.batch > 1 ? "batch_gemm" : "gemm";
        const unsigned params_size = node.guid ? 0 : sizeof gemm;
        return KGEN_CALL(synNodeCreate, handle, operands, operands + node.inputs, node.inputs, node.outputs,
                         node.guid ? nullptr : &gemm, params_size, guid, name.c_str(), nullptr, nullptr);
    }

    bool compile(const std::string& name, Recipe& recipe)
    {
        synRecipeHandle compiled = nullptr;
        if (!KGEN_CALL(synGraphCompile, &compiled, handle, name.c_str(), nullptr))
            return false;
        recipe.handle = compiled;
        std::vector<const char*> names;
        for (uint32_t index = 0; index < op.value_count; index++)
            if (sections[index]) {
                recipe.values.push_back(index);
                names.push_back(op.values[index].name);
            }
        recipe.ids.resize(names.size());
        return KGEN_CALL(synWorkspaceGetSize, &recipe.workspace_bytes, compiled) &&
               KGEN_CALL(synTensorRetrieveIds, compiled, names.data(), recipe.ids.data(), uint32_t(names.size()));
    }

private:
    bool declare(uint32_t index)
    {
        const Value& value = op.values[index];
        synTensorGeometry geometry = {};
        geometry.dims = sizes.batch > 1 ? 3 : 2;
        for (uint32_t dim = 0; dim < geometry.dims; dim++)
            geometry.sizes[dim] = dim < 2 ? length(value.extents[dim], sizes, op.packing) : sizes.batch;
        synTensor tensor = nullptr;
        if (!KGEN_CALL(synTensorHandleCreate, &tensor, handle, DATA_TENSOR, value.name))
            return false;
        tensors[index] = tensor;
        if (!KGEN_CALL(synTensorSetGeometry, tensor, &geometry, synGeometrySizes) ||
            !KGEN_CALL(synTensorSetDeviceDataType, tensor, SYNAPSE_TYPES[value.type]))
            return false;
        if (value.role == INNER)
            return true;
        synSectionHandle section = nullptr;
        if (!KGEN_CALL(synSectionCreate, &section, 0, handle))
            return false;
        sections[index] = section;
        return KGEN_CALL(synSectionSetPersistent, section, true) &&
               KGEN_CALL(synTensorAssignToSection, tensor, section, 0);
    }

    Status& status;
    const kgen_gaudi_op& op;
    const Sizes sizes;
    synGraphHandle handle = nullptr;
    std::vector<synTensor> tensors;
    std::vector<synSectionHandle> sections;
};

}  // namespace

bool compile(Status& status, const kgen_gaudi_op& op, const Route& route, const Sizes& sizes, Recipe& recipe)
{
    std::string name = std::string(op.name) + "_" + op.x_type + "_" + route.name;
    for (uint64_t size : {sizes.batch, sizes.m, sizes.n, sizes.k})
        name += "_" + std::to_string(size);
    {
        Graph graph(status, op, sizes);
        for (uint32_t i = 0; i < route.node_count && status.ok(); i++)
            graph.add(route.nodes[i], "kgen.node" + std::to_string(i));
        if (status.ok())
            graph.compile(name, recipe);
    }
    if (!status.ok() && recipe.handle)
        KGEN_CALL(synRecipeDestroy, recipe.handle);
    return status.ok();
}

}  // namespace kgen
