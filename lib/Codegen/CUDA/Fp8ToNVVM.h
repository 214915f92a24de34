// Conversions to and from FP8, which a card makes two at a time.

#ifndef AMPC_CODEGEN_CUDA_FP8TONVVM_H
#define AMPC_CODEGEN_CUDA_FP8TONVVM_H

#include "Common/ToLLVM.h"

namespace ampc::codegen {

void populateFp8Patterns(const KernelTypeConverter &converter,
                         mlir::RewritePatternSet &patterns);

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_CUDA_FP8TONVVM_H
