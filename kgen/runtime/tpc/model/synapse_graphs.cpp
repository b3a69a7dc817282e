// The calls of the stand-in for Synapse that describe and compile a graph.
#include <string.h>

#include "synapse_state.h"

namespace model {
namespace {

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

}  // namespace
}  // namespace model

using model::alive;
using model::call;
using model::require;

synStatus synGraphCreate(synGraphHandle* graph, synDeviceType)
{
    return call(__func__, [&] { *graph = model::made(model::Graph()); });
}

synStatus synTensorHandleCreate(synTensor* tensor, synGraphHandle graph, synTensorType, const char* name)
{
    return call(__func__, [&] { *tensor = model::made(model::Tensor{name, &alive(graph), 0, {}, {}, false}); });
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
    return call(__func__, [&] { *section = model::made(model::Section{&alive(graph), false}); });
}

synStatus synSectionSetPersistent(synSectionHandle section, bool persistent)
{
    return call(__func__, [&] { alive(section).persistent = persistent; });
}

synStatus synTensorAssignToSection(synTensor tensor, synSectionHandle section, uint64_t offset)
{
    return call(__func__, [&] {
        require(alive(tensor).graph == alive(section).graph && offset == 0,
                "a tensor starts a section of its own graph");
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
    return call(__func__, [&] { *recipe = model::made(model::compiled(alive(graph))); });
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

synStatus synTensorDestroy(synTensor tensor)
{
    return call(__func__, [&] { model::unmake(tensor); }, true);
}
synStatus synSectionDestroy(synSectionHandle section)
{
    return call(__func__, [&] { model::unmake(section); }, true);
}
synStatus synGraphDestroy(synGraphHandle graph)
{
    return call(__func__, [&] { model::unmake(graph); }, true);
}
