// The nodes of a graph: compiled through the glue, and run on the modelled core or matrix engine.
#ifndef KGEN_NODES_H
#define KGEN_NODES_H

#include <string>
#include <vector>

#include "core.h"
#include "library.h"
#include "synapse_api.h"

namespace model {

struct Tensor {
    std::string name;
    Graph* graph;
    uint32_t dims;
    int64_t sizes[3];
    synDataType type;
    bool persistent;

    unsigned element_bytes() const;
    uint64_t elements() const { return sizes[0] * sizes[1] * sizes[2]; }
    uint64_t bytes() const { return elements() * element_bytes(); }
};

struct Node {
    std::string guid;
    std::vector<Tensor> tensors;  // the inputs, then the outputs
    uint32_t inputs;
    const Entry* entry;  // null for the matrix engine
    tpc_lib_api::HabanaKernelInstantiation instance;
    std::vector<tpc_lib_api::TensorAccessPattern> patterns;
};

extern const Library* library;  // what GC_KERNEL_PATH would name

void compile(Node& node);
void run(const Node& node, const std::vector<char*>& data);

}  // namespace model

#endif
