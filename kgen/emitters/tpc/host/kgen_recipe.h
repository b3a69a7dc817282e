// A route of an op, compiled by Synapse for one shape.
#ifndef KGEN_RECIPE_H
#define KGEN_RECIPE_H

#include <string>
#include <vector>

#include "kgen_tables.h"
#include "synapse_api.h"

namespace kgen {

// Keeps the first failure, so that cleaning up goes on past later ones.
struct Status {
    std::string message;

    bool ok() const { return message.empty(); }

    bool fail(const std::string& why)
    {
        if (ok())
            message = why;
        return false;
    }

    bool check(synStatus result, const char* call)
    {
        return result == synSuccess || fail(std::string(call) + " failed with status " + std::to_string(int(result)));
    }
};

#define KGEN_CALL(function, ...) status.check(function(__VA_ARGS__), #function)

struct Recipe {
    synRecipeHandle handle = nullptr;
    uint64_t workspace_bytes = 0;
    std::vector<uint32_t> values;  // those that a launch gives addresses for
    std::vector<uint64_t> ids;
};

// On failure there is nothing to destroy.
bool compile(Status& status, const kgen_gaudi_op& op, const Route& route, const Sizes& sizes, Recipe& recipe);

}  // namespace kgen

#endif
