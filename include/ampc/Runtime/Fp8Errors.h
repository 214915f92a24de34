// Finds the products that FP8 harms, from probes of a live batch.

#ifndef AMPC_RUNTIME_FP8ERRORS_H
#define AMPC_RUNTIME_FP8ERRORS_H

#include "ampc/Runtime/QuietErrors.h"

namespace ampc::runtime {

/// The names of the program's products that are FP8 now.
std::set<std::string> findFp8Ops(const Program &program);

/// For a probe that has failed: takes every product out of FP8 that may leave
/// it.
std::vector<Finding> distrustFp8(const Program &program);

/// Each product's error under the recipe that it has, or the last that it had.
Fp8Errors measureFp8Errors(const RunProbes &run);

/// The products that err too much, each with the least repair that mends it.
/// `widened` are the repairs that the same probe has found so far.
std::vector<Finding> findFp8Errors(const Program &program, const RunProbes &run,
                                   const Repairs &widened,
                                   bool searchesForward);

} // namespace ampc::runtime

#endif // AMPC_RUNTIME_FP8ERRORS_H
