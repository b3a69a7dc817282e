// What the handles of the stand-in for Synapse point to.
#ifndef KGEN_SYNAPSE_STATE_H
#define KGEN_SYNAPSE_STATE_H

#include <functional>
#include <map>
#include <set>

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

const uint64_t FIRST_ID = 1000;  // so that a tensor's place is not taken for its id
extern std::set<const void*> handles;

// Records a call and does its work. A call that gives something back does so even when
// it is made to fail: there is no other way to end it.
synStatus call(const char* name, const std::function<void()>& work, bool gives_back = false);
void require(bool condition, const char* rule);

template <class T>
T* made(const T& value)
{
    T* handle = new T(value);
    handles.insert(handle);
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

}  // namespace model

#endif
