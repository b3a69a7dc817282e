// Stands in for the SDK's header of this name, with the calls that kgen's host code makes.
#ifndef KGEN_SYNAPSE_STAND_IN_H
#define KGEN_SYNAPSE_STAND_IN_H

#include <stdint.h>

namespace model {
struct Stream;
struct Graph;
struct Tensor;
struct Section;
struct Recipe;
}  // namespace model

typedef uint32_t synDeviceId;
typedef model::Stream* synStreamHandle;
typedef model::Graph* synGraphHandle;
typedef model::Tensor* synTensor;
typedef model::Section* synSectionHandle;
typedef model::Recipe* synRecipeHandle;

enum synStatus { synSuccess, synFail = 26 };
enum synDeviceType { synDeviceGaudi2 = 4 };
enum synDmaDir { HOST_TO_DRAM, DRAM_TO_HOST };
enum synTensorType { DATA_TENSOR };
enum synGeometryType { synGeometrySizes = 1 };
enum synDataType {
    syn_type_int8 = 1, syn_type_bf16 = 2, syn_type_single = 4, syn_type_int16 = 8, syn_type_int32 = 16,
    syn_type_uint8 = 32, syn_type_fp16 = 256, syn_type_uint16 = 512
};

struct synTensorGeometry { uint64_t sizes[25]; uint32_t dims; };
struct synGEMMParams { bool transpose_a, transpose_b; };
struct synLaunchTensorInfo { const char* tensorName; uint64_t pTensorAddress; synTensorType tensorType; uint64_t tensorId; };

extern "C" {
synStatus synInitialize();
synStatus synDestroy();
synStatus synDeviceAcquireByDeviceType(synDeviceId* device, synDeviceType type);
synStatus synDeviceRelease(synDeviceId device);
synStatus synDeviceMalloc(synDeviceId device, uint64_t bytes, uint64_t wanted, uint32_t flags, uint64_t* address);
synStatus synDeviceFree(synDeviceId device, uint64_t address, uint32_t flags);
synStatus synHostMalloc(synDeviceId device, uint64_t bytes, uint32_t flags, void** pointer);
synStatus synHostFree(synDeviceId device, const void* pointer, uint32_t flags);
synStatus synStreamCreateGeneric(synStreamHandle* stream, synDeviceId device, uint32_t flags);
synStatus synStreamSynchronize(synStreamHandle stream);
synStatus synStreamDestroy(synStreamHandle stream);
synStatus synMemCopyAsync(synStreamHandle stream, uint64_t from, uint64_t bytes, uint64_t to, synDmaDir direction);
synStatus synLaunch(synStreamHandle stream, const synLaunchTensorInfo* tensors, uint32_t count, uint64_t workspace,
                    synRecipeHandle recipe, uint32_t flags);
synStatus synGraphCreate(synGraphHandle* graph, synDeviceType type);
synStatus synGraphDestroy(synGraphHandle graph);
synStatus synTensorHandleCreate(synTensor* tensor, synGraphHandle graph, synTensorType type, const char* name);
synStatus synTensorSetGeometry(synTensor tensor, const synTensorGeometry* geometry, synGeometryType type);
synStatus synTensorSetDeviceDataType(synTensor tensor, synDataType type);
synStatus synTensorAssignToSection(synTensor tensor, synSectionHandle section, uint64_t offset);
synStatus synTensorDestroy(synTensor tensor);
synStatus synSectionCreate(synSectionHandle* section, uint64_t descriptor, synGraphHandle graph);
synStatus synSectionSetPersistent(synSectionHandle section, bool persistent);
synStatus synSectionDestroy(synSectionHandle section);
synStatus synNodeCreate(synGraphHandle graph, const synTensor* inputs, const synTensor* outputs, uint32_t input_count,
                        uint32_t output_count, const void* params, unsigned params_size, const char* guid,
                        const char* name, const char** input_layouts, const char** output_layouts);
synStatus synGraphCompile(synRecipeHandle* recipe, synGraphHandle graph, const char* name, const char* log);
synStatus synWorkspaceGetSize(uint64_t* bytes, synRecipeHandle recipe);
synStatus synTensorRetrieveIds(synRecipeHandle recipe, const char** names, uint64_t* ids, uint32_t count);
synStatus synRecipeDestroy(synRecipeHandle recipe);
}

#endif
