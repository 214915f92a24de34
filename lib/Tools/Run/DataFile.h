// A file of training data, which its owner may save again during the run.

#ifndef AMPC_LIB_TOOLS_RUN_DATAFILE_H
#define AMPC_LIB_TOOLS_RUN_DATAFILE_H

#include "ampc/Storage/TensorFile.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"

namespace ampc::run {

/// Touching a mapped file that has shrunk raises SIGBUS. So data is copied into
/// memory if it is small, and is otherwise read with pread as batches need it.
class DataFile {
public:
  /// Copies the file if it fits in `budget` bytes, and takes its size off that.
  DataFile(std::string path, size_t &budget);
  DataFile(const DataFile &) = delete;

  /// Only `read` may touch the tensors' data.
  const storage::TensorFile &contents() const { return parsed; }
  /// As `StoredTensor::convert`. It throws if the file has changed on disk.
  void read(const storage::StoredTensor &tensor, size_t first, size_t count,
            ampc_type type, std::byte *to) const;

  const std::string path;

private:
  void check(std::error_code problem) const;

  std::unique_ptr<std::FILE, int (*)(std::FILE *)> file;
  llvm::sys::fs::file_status whenOpened;
  std::unique_ptr<llvm::MemoryBuffer> buffer;
  storage::TensorFile parsed;
};

} // namespace ampc::run

#endif // AMPC_LIB_TOOLS_RUN_DATAFILE_H
