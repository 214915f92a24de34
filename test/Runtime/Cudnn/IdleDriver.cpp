// A driver that takes the kernels that cuDNN compiles, and runs none. It has no
// cuInit, which would lead NVRTC to expect more of it.

#pragma GCC visibility push(default)
extern "C" {

static int giveHandle(void **handle) {
  static int object;
  *handle = &object;
  return 0;
}

int cuLibraryLoadData(void **library) { return giveHandle(library); }
int cuLibraryGetKernel(void **kernel) { return giveHandle(kernel); }
int cuKernelGetFunction(void **function) { return giveHandle(function); }
int cuModuleLoadData(void **module) { return giveHandle(module); }
int cuModuleGetFunction(void **function) { return giveHandle(function); }

#define SUCCEEDS(name)                                                         \
  int name() { return 0; }

SUCCEEDS(cuCtxGetCurrent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxPopCurrent)
SUCCEEDS(cuCtxPushCurrent)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDeviceGetCount)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuGetErrorName)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuKernelGetAttribute)
SUCCEEDS(cuKernelSetAttribute)
SUCCEEDS(cuLaunchCooperativeKernel)
SUCCEEDS(cuLaunchKernel)
SUCCEEDS(cuLaunchKernelEx)
SUCCEEDS(cuLibraryLoadFromFile)
SUCCEEDS(cuLibraryUnload)
SUCCEEDS(cuLinkAddData)
SUCCEEDS(cuLinkComplete)
SUCCEEDS(cuLinkCreate)
SUCCEEDS(cuLinkDestroy)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuOccupancyMaxPotentialClusterSize)
SUCCEEDS(cuStreamGetCtx)
SUCCEEDS(cuTensorMapEncodeIm2col)
SUCCEEDS(cuTensorMapEncodeTiled)

} // extern "C"
#pragma GCC visibility pop
