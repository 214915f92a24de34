// Reads any bytes as a .npy or safetensors file, and converts what it finds.

#include "ampc/Storage/TensorFile.h"

using namespace ampc::storage;

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  try {
    TensorFile file = TensorFile::parse({data, size}, "input");
    for (const StoredTensor &tensor : file.tensors) {
      size_t count = 1;
      for (int64_t length : tensor.shape)
        count *= length;
      auto type = ampc_type(size % (AMPC_BOOL + 1));
      std::vector<std::byte> converted(count * ampc::runtime::byteWidth(type));
      tensor.convert(0, count, type, converted.data());
    }
  } catch (const Error &) {
    return 0;
  }
  return 0;
}
