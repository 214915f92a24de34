// The readers behind `TensorFile::parse`. Their errors lack the file's name.

#ifndef AMPC_LIB_STORAGE_FORMATS_H
#define AMPC_LIB_STORAGE_FORMATS_H

#include "ampc/Storage/TensorFile.h"

namespace ampc::storage {

inline constexpr std::string_view kNumPyMagic = "\x93NUMPY";

TensorFile parseNumPy(std::string_view content);
TensorFile parseSafetensors(std::string_view content);

/// Throws if a size is negative, or the product is beyond any file.
size_t bytesOf(const StoredTensor &tensor);

} // namespace ampc::storage

#endif // AMPC_LIB_STORAGE_FORMATS_H
