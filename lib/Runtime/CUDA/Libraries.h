// The CUDA driver and cuBLASLt, loaded on first use so that ampc links neither.

#ifndef AMPC_LIB_RUNTIME_CUDA_LIBRARIES_H
#define AMPC_LIB_RUNTIME_CUDA_LIBRARIES_H

#include <cublasLt.h>
#include <cuda.h>
#include <vector>

namespace ampc::runtime::cuda {

/// Throw an `Error` that names the call and the status, unless it is success.
void check(CUresult status, const char *call);
void check(cublasStatus_t status, const char *call);

struct Library {
  /// Loads the library if need be. Throws if it or the symbol is missing.
  void *find(const char *name) const;

  /// The names to try, best first.
  std::vector<const char *> sonames;
  /// What to say if none can be loaded.
  const char *missing;
};

/// A library function. Calling it checks the status that it returns.
template <typename Pointer>
struct Function {
  Function(const Library &library, const char *name)
      : name(name), unchecked(reinterpret_cast<Pointer>(library.find(name))) {}

  template <typename... Arguments>
  void operator()(Arguments... arguments) const {
    check(unchecked(arguments...), name);
  }

  const char *name;
  Pointer unchecked;
};

// The extra level applies cuda.h's renames, as of cuMemAlloc to cuMemAlloc_v2,
// so that each symbol is the version whose signature is declared.
#define AMPC_QUOTE(name) #name
// NOLINTBEGIN(bugprone-macro-parentheses): `name` is being declared.
#define AMPC_IMPORT(name)                                                      \
  Function<decltype(&::name)> name { library, AMPC_QUOTE(name) }
// NOLINTEND(bugprone-macro-parentheses)

struct Driver {
  Library library;
  AMPC_IMPORT(cuInit);
  AMPC_IMPORT(cuGetErrorString);
  AMPC_IMPORT(cuDeviceGet);
  AMPC_IMPORT(cuDeviceGetAttribute);
  AMPC_IMPORT(cuDeviceGetCount);
  AMPC_IMPORT(cuDevicePrimaryCtxRetain);
  AMPC_IMPORT(cuDevicePrimaryCtxRelease);
  AMPC_IMPORT(cuCtxPushCurrent);
  AMPC_IMPORT(cuCtxPopCurrent);
  AMPC_IMPORT(cuMemAlloc);
  AMPC_IMPORT(cuMemFree);
  AMPC_IMPORT(cuMemAllocHost);
  AMPC_IMPORT(cuMemGetInfo);
  AMPC_IMPORT(cuMemFreeHost);
  AMPC_IMPORT(cuPointerGetAttribute);
  AMPC_IMPORT(cuMemcpyAsync);
  AMPC_IMPORT(cuMemcpyHtoDAsync);
  AMPC_IMPORT(cuMemcpyDtoHAsync);
  AMPC_IMPORT(cuMemsetD32Async);
  AMPC_IMPORT(cuModuleLoadDataEx);
  AMPC_IMPORT(cuModuleUnload);
  AMPC_IMPORT(cuModuleGetFunction);
  AMPC_IMPORT(cuLaunchKernel);
  AMPC_IMPORT(cuEventCreate);
  AMPC_IMPORT(cuEventDestroy);
  AMPC_IMPORT(cuEventRecord);
  AMPC_IMPORT(cuEventRecordWithFlags);
  AMPC_IMPORT(cuEventSynchronize);
  AMPC_IMPORT(cuStreamCreate);
  AMPC_IMPORT(cuStreamDestroy);
  AMPC_IMPORT(cuStreamWaitEvent);
  AMPC_IMPORT(cuStreamSynchronize);
  AMPC_IMPORT(cuStreamBeginCapture);
  AMPC_IMPORT(cuStreamEndCapture);
  AMPC_IMPORT(cuGraphDestroy);
  AMPC_IMPORT(cuGraphInstantiateWithFlags);
  AMPC_IMPORT(cuGraphExecDestroy);
  AMPC_IMPORT(cuGraphLaunch);
  // The header names a _v2 with the same signature, which CUDA 12.8 added.
  Function<decltype(&::cuEventElapsedTime)> elapsedTime{library,
                                                        "cuEventElapsedTime"};
};

struct Blas {
  Library library;
  AMPC_IMPORT(cublasLtGetStatusString);
  AMPC_IMPORT(cublasLtCreate);
  AMPC_IMPORT(cublasLtDestroy);
  AMPC_IMPORT(cublasLtMatrixLayoutCreate);
  AMPC_IMPORT(cublasLtMatrixLayoutDestroy);
  AMPC_IMPORT(cublasLtMatrixLayoutSetAttribute);
  AMPC_IMPORT(cublasLtMatmulDescCreate);
  AMPC_IMPORT(cublasLtMatmulDescDestroy);
  AMPC_IMPORT(cublasLtMatmulDescSetAttribute);
  AMPC_IMPORT(cublasLtMatmulPreferenceCreate);
  AMPC_IMPORT(cublasLtMatmulPreferenceDestroy);
  AMPC_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  AMPC_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  AMPC_IMPORT(cublasLtMatmulAlgoConfigGetAttribute);
  AMPC_IMPORT(cublasLtMatmul);
};

/// Each throws if its library is missing, and tries again at the next call.
const Driver &driver();
const Blas &blas();

} // namespace ampc::runtime::cuda

#endif // AMPC_LIB_RUNTIME_CUDA_LIBRARIES_H
