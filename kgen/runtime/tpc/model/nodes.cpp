#include "nodes.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <stdexcept>

namespace model {

namespace api = tpc_lib_api;

const Library* library;

void fault(const char* format, ...)
{
    char message[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    throw std::runtime_error(message);
}

namespace {

const char SUBNORMAL[] = "the result depends on whether subnormal floats are flushed to zero, which is unconfirmed";

struct TypeFacts {
    synDataType type;
    api::TensorDataType in_glue;
    unsigned bytes;
};

const TypeFacts& facts(synDataType type)
{
    static const TypeFacts all[] = {{syn_type_int8, api::DATA_I8, 1},   {syn_type_uint8, api::DATA_U8, 1},
                                    {syn_type_int16, api::DATA_I16, 2}, {syn_type_uint16, api::DATA_U16, 2},
                                    {syn_type_bf16, api::DATA_BF16, 2}, {syn_type_fp16, api::DATA_F16, 2},
                                    {syn_type_int32, api::DATA_I32, 4}, {syn_type_single, api::DATA_F32, 4}};
    for (const TypeFacts& each : all)
        if (each.type == type)
            return each;
    fault("a tensor has no data type");
}

void check_gemm(const Node& node)
{
    if (node.inputs != 2 || node.tensors.size() != 3)
        fault("%s has two inputs and one output", node.guid.c_str());
    const Tensor &a = node.tensors[0], &b = node.tensors[1], &c = node.tensors[2];
    for (const Tensor& tensor : node.tensors)
        if (tensor.dims != (node.guid == "gemm" ? 2 : 3) || tensor.sizes[2] != c.sizes[2])
            fault("%s has the wrong rank or batch for %s", tensor.name.c_str(), node.guid.c_str());
    if (a.sizes[0] != b.sizes[1] || b.sizes[0] != c.sizes[0] || a.sizes[1] != c.sizes[1])
        fault("%s takes {K, M} and {N, K}, and gives {N, M}", node.guid.c_str());
    if (a.type != b.type || (a.type != syn_type_single && a.type != syn_type_bf16) ||
        (c.type != syn_type_single && c.type != a.type))
        fault("the matrix engine is modelled for f32 and bf16 only");
}

bool has_guid(const std::string& guid)
{
    uint32_t count = 0;
    if (!library || library->guids(api::DEVICE_ID_GAUDI2, &count, nullptr) != api::GLUE_SUCCESS)
        return false;
    std::vector<api::GuidInfo> guids(count);
    library->guids(api::DEVICE_ID_GAUDI2, &count, guids.data());
    for (const api::GuidInfo& each : guids)
        if (guid == each.name)
            return true;
    return false;
}

std::vector<float> as_floats(const Tensor& tensor, const char* data)
{
    std::vector<float> values(tensor.elements());
    const unsigned size = tensor.element_bytes();
    for (uint64_t i = 0, count = values.size(); i < count; i++) {
        uint32_t bits = 0;
        memcpy(reinterpret_cast<char*>(&bits) + 4 - size, data + i * size, size);
        if ((bits & 0x7fffffff) - 1 < 0x7fffff) {
            core.met_subnormal = true;
            bits = core.flushes_subnormals ? 0 : bits;
        }
        memcpy(values.data() + i, &bits, 4);
    }
    return values;
}

void multiply_tensors(const Node& node, const std::vector<char*>& data)
{
    const Tensor& result = node.tensors[2];
    const std::vector<float> a = as_floats(node.tensors[0], data[0]), b = as_floats(node.tensors[1], data[1]);
    std::vector<float> c(result.elements());
    const int64_t n = result.sizes[0], m = result.sizes[1], k = node.tensors[0].sizes[0];
    for (int64_t batch = 0; batch < result.sizes[2]; batch++)
        multiply(&a[batch * m * k], &b[batch * k * n], &c[batch * m * n], m, n, k);
    if (result.type == syn_type_single)
        memcpy(data[2], c.data(), result.bytes());
    else
        for (size_t i = 0; i < c.size(); i++)
            reinterpret_cast<unsigned short*>(data[2])[i] = to_bf16(c[i]);
    as_floats(result, data[2]);  // notes a subnormal result
}

void run_gemm(const Node& node, const std::vector<char*>& data)
{
    core.flushes_subnormals = core.met_subnormal = false;
    multiply_tensors(node, data);
    if (!core.met_subnormal)
        return;
    const std::vector<float> kept = as_floats(node.tensors[2], data[2]);
    core.flushes_subnormals = true;
    multiply_tensors(node, data);
    if (memcmp(as_floats(node.tensors[2], data[2]).data(), kept.data(), kept.size() * 4) != 0)
        fault("%s", SUBNORMAL);
}

// One call of the kernel's `main`, on the box in `core`.
void run_box(const Node& node)
{
    for (int t = 0; t < core.tensor_count; t++)
        for (uint32_t dim = 0; dim < 3; dim++) {
            const api::DimIndexSpaceMapping& map = node.patterns[t].mapping[dim];
            const bool is_all = node.patterns[t].allRequired || map.allRequired || dim >= node.tensors[t].dims;
            if (!is_all && map.indexSpaceDim >= 3)
                fault("tensor %d is mapped to a dim that the index space lacks", t);
            const double first = is_all ? 0 : core.offset[map.indexSpaceDim];
            const double last = is_all ? 0 : first + core.size[map.indexSpaceDim] - 1;
            core.tensors[t].low[dim] = is_all ? 0 : int64_t(map.a * first + map.start_b);
            core.tensors[t].high[dim] = is_all ? INT64_MAX : int64_t(map.a * last + map.end_b);
        }
    node.entry->run(node.instance.kernel.scalarParams);
}

// Runs the index space in at most `cuts` ranges a dim, last first, and returns the bytes of all outputs.
std::string run_split(const Node& node, const std::vector<char*>& data, const uint64_t (&cuts)[3])
{
    std::vector<std::vector<unsigned char>> written(node.tensors.size());
    core.tensor_count = int(node.tensors.size());
    for (uint32_t t = 0; t < node.tensors.size(); t++) {
        const Tensor& tensor = node.tensors[t];
        written[t].resize(t < node.inputs ? 0 : tensor.elements());
        core.tensors[t] = {data[t], {tensor.sizes[0], tensor.sizes[1], tensor.sizes[2]}, tensor.element_bytes(), {},
                           {},      t < node.inputs ? nullptr : written[t].data()};
    }
    const uint64_t* space = node.instance.indexSpaceGeometry;
    uint64_t counts[3], boxes = 1;
    for (int dim = 0; dim < 3; dim++)
        boxes *= counts[dim] = cuts[dim] < space[dim] ? cuts[dim] : space[dim];
    while (boxes--) {
        uint64_t rest = boxes;
        for (int dim = 0; dim < 3; rest /= counts[dim++]) {
            const uint64_t range = rest % counts[dim];
            core.offset[dim] = int(space[dim] * range / counts[dim]);
            core.size[dim] = int(space[dim] * (range + 1) / counts[dim]) - core.offset[dim];
        }
        run_box(node);
    }
    std::string outputs;
    for (uint32_t t = node.inputs; t < node.tensors.size(); t++) {
        if (memchr(written[t].data(), 0, written[t].size()))
            fault("an element of tensor %u is never stored", t);
        outputs.append(data[t], node.tensors[t].bytes());
    }
    return outputs;
}

void run_kernel(const Node& node, const std::vector<char*>& data)
{
    const uint64_t whole[] = {1, 1, 1}, cores[] = {3, 4, 2}, members[] = {UINT64_MAX, UINT64_MAX, UINT64_MAX};
    core.flushes_subnormals = core.met_subnormal = false;
    const std::string outputs = run_split(node, data, members);
    const uint64_t counted = core.vector_instructions;
    if (core.met_subnormal) {
        core.flushes_subnormals = true;
        if (run_split(node, data, whole) != outputs)
            fault("%s", SUBNORMAL);
        core.flushes_subnormals = false;
    }
    if (run_split(node, data, cores) != outputs || run_split(node, data, whole) != outputs)
        fault("the result depends on how the index space is split");
    core.vector_instructions = counted;
}

}  // namespace

unsigned Tensor::element_bytes() const { return facts(type).bytes; }

void compile(Node& node)
{
    if (node.guid == "gemm" || node.guid == "batch_gemm")
        return check_gemm(node);
    if (!has_guid(node.guid) || node.tensors.size() > 16)
        fault("the glue library has no kernel %s of %zu tensors", node.guid.c_str(), node.tensors.size());
    std::vector<api::Tensor> tensors(node.tensors.size());
    for (size_t t = 0; t < tensors.size(); t++) {
        tensors[t].geometry.dims = node.tensors[t].dims;
        tensors[t].geometry.dataType = facts(node.tensors[t].type).in_glue;
        for (uint32_t dim = 0; dim < node.tensors[t].dims; dim++)
            tensors[t].geometry.maxSizes[dim] = node.tensors[t].sizes[dim];
    }
    const uint32_t outputs = uint32_t(tensors.size()) - node.inputs;
    api::HabanaKernelParams params = {api::DEVICE_ID_GAUDI2, {},          tensors.data(),
                                      &tensors[node.inputs], node.inputs, outputs};
    memcpy(params.guid.name, node.guid.c_str(), node.guid.size());
    node.patterns.resize(tensors.size());
    api::HabanaKernelInstantiation& instance = node.instance = {};
    instance.auxiliaryTensorNr = 16;
    instance.inputTensorAccessPattern = node.patterns.data();
    instance.outputTensorAccessPattern = &node.patterns[node.inputs];

    api::GlueCodeReturn result = library->instantiate(&params, &instance);
    if (result != api::GLUE_INSUFFICIENT_ELF_BUFFER)
        fault("with no space for an ELF, the glue gives %d for %s", int(result), node.guid.c_str());
    std::vector<unsigned char> elf(instance.kernel.elfSize);
    instance.kernel.kernelElf = elf.data();
    result = library->instantiate(&params, &instance);
    if (result != api::GLUE_SUCCESS || elf.size() != 5 || memcmp(elf.data(), "\177ELF", 4) != 0)
        fault("with space for its ELF, the glue gives %d for %s", int(result), node.guid.c_str());
    node.entry = &library->entries[elf.back()];
    if (node.entry->tensors != tensors.size() || node.entry->scalars != instance.kernel.paramsNr ||
        instance.auxiliaryTensorNr != 0 || instance.indexSpaceRank != 3)
        fault("the glue and the source of %s disagree on its parameters", node.guid.c_str());
}

void run(const Node& node, const std::vector<char*>& data)
{
    try {
        node.entry ? run_kernel(node, data) : run_gemm(node, data);
    } catch (const std::runtime_error& error) {
        fault("%s: %s", node.guid.c_str(), error.what());
    }
}

}  // namespace model
