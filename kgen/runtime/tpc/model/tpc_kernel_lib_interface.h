// Stands in for the SDK's header of this name. It has the fields that kgen's glue uses, and not the real layout.
#ifndef KGEN_GLUE_STAND_IN_H
#define KGEN_GLUE_STAND_IN_H

#include <stdint.h>

namespace tpc_lib_api {

const uint32_t MAX_NODE_NAME = 64, MAX_TENSOR_DIM = 25;

enum DeviceId { DEVICE_ID_GAUDI = 1, DEVICE_ID_GAUDI2 = 3, DEVICE_ID_GAUDI3 };
enum TensorDataType {
    DATA_I8 = 4, DATA_U8 = 8, DATA_I16 = 64, DATA_U16 = 128, DATA_BF16 = 256, DATA_F16 = 512, DATA_I32 = 1024, DATA_F32 = 4096
};
enum GlueCodeReturn {
    GLUE_SUCCESS, GLUE_NODE_NOT_FOUND, GLUE_INCOMPATIBLE_INPUT_COUNT = 3, GLUE_INCOMPATIBLE_INPUT_SIZE,
    GLUE_INCOMPATIBLE_OUTPUT_COUNT, GLUE_INCOMPATIBLE_OUTPUT_SIZE, GLUE_INCOMPATIBLE_DATA_TYPE,
    GLUE_UNSUPPORTED_LAYER_CONFIGURATION, GLUE_INSUFFICIENT_ELF_BUFFER = 18, GLUE_FAILED = 400
};

struct GuidInfo { char name[MAX_NODE_NAME]; };
struct Tensor {
    struct { uint32_t dims; uint64_t maxSizes[MAX_TENSOR_DIM]; TensorDataType dataType; } geometry;
};
struct HabanaKernelParams {
    DeviceId deviceId;
    GuidInfo guid;
    Tensor *inputTensors, *outputTensors;
    uint32_t inputTensorNr, outputTensorNr;
};
struct DimIndexSpaceMapping { uint32_t indexSpaceDim; float a, start_b, end_b; bool allRequired; };
struct TensorAccessPattern {
    uint32_t allRequired : 1, memsetBeforeExecution : 1;
    DimIndexSpaceMapping mapping[MAX_TENSOR_DIM];
};
struct HabanaKernelInstantiation {
    uint32_t indexSpaceRank, auxiliaryTensorNr;
    uint64_t indexSpaceGeometry[5];
    TensorAccessPattern *inputTensorAccessPattern, *outputTensorAccessPattern;
    struct { void* kernelElf; uint32_t elfSize, scalarParams[32], paramsNr; } kernel;
};
struct ShapeInferenceParams;
struct ShapeInferenceOutput;

}  // namespace tpc_lib_api

#endif
