// The entry points by which Gaudi's graph compiler finds kgen's kernels, and learns what each member touches.
#include <string.h>

#include "kgen_tables.h"
#include "tpc_kernel_lib_interface.h"

namespace api = tpc_lib_api;

namespace kgen {
namespace {

const api::TensorDataType DATA_TYPES[] = {api::DATA_U8,  api::DATA_I8,  api::DATA_U16,  api::DATA_I16,
                                          api::DATA_I32, api::DATA_F16, api::DATA_BF16, api::DATA_F32};

const Kernel* find_kernel(const char* guid)
{
    for (uint32_t i = 0; i < kernel_count; i++)
        if (strncmp(kernels[i].guid, guid, api::MAX_NODE_NAME) == 0)
            return &kernels[i];
    return nullptr;
}

const api::Tensor& tensor_of(const api::HabanaKernelParams& params, uint32_t index)
{
    return index < params.inputTensorNr ? params.inputTensors[index]
                                        : params.outputTensors[index - params.inputTensorNr];
}

uint64_t size_of(const api::Tensor& tensor, uint32_t dim)
{
    return dim < tensor.geometry.dims ? tensor.geometry.maxSizes[dim] : 1;
}

// Each size is read from the last tensor that has it, so it is an input that gets the blame for a disagreement.
Sizes read_sizes(const Kernel& kernel, const api::HabanaKernelParams& params)
{
    Sizes sizes = {1, 1, 1, size_of(params.outputTensors[0], 2)};
    for (uint32_t i = 0; i <= kernel.inputs; i++)
        for (uint32_t dim = 0; dim < 2; dim++) {
            const Extent extent = kernel.operands[i].axes[dim].extent;
            if (extent == M || extent == N || extent == K)
                (extent == M ? sizes.m : extent == N ? sizes.n : sizes.k) = size_of(tensor_of(params, i), dim);
        }
    return sizes;
}

bool fits(const Kernel& kernel, const Operand& operand, const api::Tensor& tensor, const Sizes& sizes)
{
    for (uint32_t dim = 0; dim < 3; dim++) {
        const uint64_t expected = dim < 2 ? length(operand.axes[dim].extent, sizes, kernel.packing) : sizes.batch;
        if (size_of(tensor, dim) != expected || expected == 0 || expected > MOST_ELEMENTS)
            return false;
    }
    for (uint32_t dim = 3; dim < tensor.geometry.dims; dim++)
        if (size_of(tensor, dim) != 1)
            return false;
    return true;
}

// The bounds are floats, so a large one is rounded outwards.
api::DimIndexSpaceMapping mapping(uint32_t space_dim, uint32_t stride, uint64_t reach)
{
    api::DimIndexSpaceMapping result = {};
    result.indexSpaceDim = space_dim;
    result.a = static_cast<float>(stride);
    result.start_b = 0;
    result.end_b = static_cast<float>(reach - 1 + (reach >> 24) * 2);
    return result;
}

void describe(const Kernel& kernel, const Sizes& sizes, api::HabanaKernelInstantiation& instance)
{
    instance.indexSpaceRank = 3;
    for (uint32_t dim = 0; dim < 2; dim++)
        instance.indexSpaceGeometry[dim] = ceil_div(length(kernel.space[dim], sizes, kernel.packing), kernel.tile[dim]);
    instance.indexSpaceGeometry[2] = sizes.batch;
    for (uint32_t i = 0; i < kernel.inputs + kernel.outputs; i++) {
        api::TensorAccessPattern& pattern = i < kernel.inputs ? instance.inputTensorAccessPattern[i]
                                                              : instance.outputTensorAccessPattern[i - kernel.inputs];
        pattern.allRequired = 0;
        pattern.memsetBeforeExecution = 0;
        for (uint32_t dim = 0; dim < 2; dim++) {
            const Axis& axis = kernel.operands[i].axes[dim];
            const uint64_t reach = axis.stride ? axis.reach : length(axis.extent, sizes, kernel.packing);
            pattern.mapping[dim] = mapping(axis.space_dim, axis.stride, reach);
        }
        pattern.mapping[2] = mapping(2, 1, 1);
    }
    instance.auxiliaryTensorNr = 0;
    // Sizes go as scalars, since the graph compiler may hand a kernel a slice of a tensor.
    const uint64_t scalars[] = {sizes.m, sizes.n, sizes.k,
                                kernel.packing ? stream_vector(*kernel.packing, sizes.k) : 0};
    instance.kernel.paramsNr = kernel.packing ? 4 : 3;
    for (uint32_t i = 0; i < instance.kernel.paramsNr; i++)
        instance.kernel.scalarParams[i] = static_cast<uint32_t>(scalars[i]);
}

}  // namespace
}  // namespace kgen

extern "C" api::GlueCodeReturn GetKernelGuids(api::DeviceId device, uint32_t* count, api::GuidInfo* guids)
{
    if (!count)
        return api::GLUE_FAILED;
    const uint32_t capacity = guids ? *count : 0;
    *count = device == api::DEVICE_ID_GAUDI2 ? kgen::kernel_count : 0;
    for (uint32_t i = 0; i < capacity && i < *count; i++)
        memcpy(guids[i].name, kgen::kernels[i].guid, strlen(kgen::kernels[i].guid) + 1);
    return api::GLUE_SUCCESS;
}

extern "C" api::GlueCodeReturn InstantiateTpcKernel(const api::HabanaKernelParams* params,
                                                    api::HabanaKernelInstantiation* instance)
{
    if (!params || !instance)
        return api::GLUE_FAILED;
    const kgen::Kernel* kernel = kgen::find_kernel(params->guid.name);
    if (!kernel || params->deviceId != api::DEVICE_ID_GAUDI2)
        return api::GLUE_NODE_NOT_FOUND;
    if (params->inputTensorNr != kernel->inputs)
        return api::GLUE_INCOMPATIBLE_INPUT_COUNT;
    if (params->outputTensorNr != kernel->outputs)
        return api::GLUE_INCOMPATIBLE_OUTPUT_COUNT;
    const kgen::Sizes sizes = kgen::read_sizes(*kernel, *params);
    if (kernel->packing && sizes.k % kernel->packing->block != 0)
        return api::GLUE_UNSUPPORTED_LAYER_CONFIGURATION;
    for (uint32_t i = 0; i < kernel->inputs + kernel->outputs; i++) {
        const api::Tensor& tensor = kgen::tensor_of(*params, i);
        if (tensor.geometry.dataType != kgen::DATA_TYPES[kernel->operands[i].type])
            return api::GLUE_INCOMPATIBLE_DATA_TYPE;
        if (!kgen::fits(*kernel, kernel->operands[i], tensor, sizes))
            return i < kernel->inputs ? api::GLUE_INCOMPATIBLE_INPUT_SIZE : api::GLUE_INCOMPATIBLE_OUTPUT_SIZE;
    }
    kgen::describe(*kernel, sizes, *instance);

    const uint32_t capacity = instance->kernel.elfSize;
    instance->kernel.elfSize = kernel->elf_size;
    if (capacity < kernel->elf_size)
        return api::GLUE_INSUFFICIENT_ELF_BUFFER;
    memcpy(instance->kernel.kernelElf, kernel->elf, kernel->elf_size);
    return api::GLUE_SUCCESS;
}

// No kernel claims dynamic shapes, so there is nothing to infer.
extern "C" api::GlueCodeReturn GetShapeInference(api::DeviceId, const api::ShapeInferenceParams*,
                                                 api::ShapeInferenceOutput*)
{
    return api::GLUE_SUCCESS;
}

// The graph compiler calls this without looking whether a library has it. On failure it leaves the tensors as they are.
extern "C" api::GlueCodeReturn GetSuggestedManipulation(const api::HabanaKernelParams*, void* /* suggestion */)
{
    return api::GLUE_FAILED;
}
