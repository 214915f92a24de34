// The JSON that the C API gives. docs/c-api.md describes it.

#ifndef AMPC_LIB_JIT_EXPLAIN_JSON_H
#define AMPC_LIB_JIT_EXPLAIN_JSON_H

#include "Explanation.h"

namespace ampc {

std::string toJson(const Explanation &explanation);

} // namespace ampc

#endif // AMPC_LIB_JIT_EXPLAIN_JSON_H
