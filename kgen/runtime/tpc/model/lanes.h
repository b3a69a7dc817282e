// What the intrinsics share. A vector load, store or operation counts as one instruction; one that makes or takes
// several vectors counts once for each, and twice that in linear order. Casts and scalar operands are free.
#ifndef KGEN_LANES_H
#define KGEN_LANES_H

#include <string.h>

#include "core.h"
#include "tpc_c.h"

#define LANE(v) (v).model_lanes[i]
#define EACH(V) for (int i = 0; i < V::LANES; i++)

namespace tpc {

using model::core;
using model::fault;

template <class To, class From>
To bit_cast(const From& from)
{
    static_assert(sizeof(To) == sizeof(From), "a cast keeps the bits");
    To to;
    memcpy(static_cast<void*>(&to), &from, sizeof to);
    return to;
}

inline void allow(int switches, int known)
{
    if (switches & ~known)
        fault("the switches %#x are not modelled for this instruction", switches);
}

}  // namespace tpc

#endif
