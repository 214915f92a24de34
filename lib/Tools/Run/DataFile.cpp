#include "DataFile.h"

namespace fs = llvm::sys::fs;

namespace ampc::run {

using storage::Error;

void DataFile::check(std::error_code problem) const {
  if (problem)
    throw Error("cannot read " + path + ": " + problem.message());
}

DataFile::DataFile(std::string name, size_t &budget)
    : path(std::move(name)), file(std::fopen(path.c_str(), "rb"), std::fclose) {
  check(file ? fs::status(fileno(file.get()), whenOpened)
             : llvm::errnoAsErrorCode());
  bool copies = whenOpened.getSize() <= budget;
  // With a null terminator required, LLVM never maps a volatile file.
  auto opened = llvm::MemoryBuffer::getOpenFile(
      fileno(file.get()), path, /*FileSize=*/-1,
      /*RequiresNullTerminator=*/copies, /*IsVolatile=*/copies);
  check(opened.getError());
  buffer = std::move(*opened);
  parsed = storage::TensorFile::parse(buffer->getBuffer(), path);
  if (copies)
    budget -= whenOpened.getSize();
  // The parser has already copied an array that it had to reorder.
  if (copies || !parsed.owners.empty())
    file.reset();
}

void DataFile::read(const storage::StoredTensor &tensor, size_t first,
                    size_t count, ampc_type type, std::byte *to) const {
  if (!file)
    return tensor.convert(first, count, type, to);
  size_t width = tensor.element.bytes;
  size_t start = tensor.data.data() - buffer->getBufferStart() + first * width;
  std::string bytes(count * width, '\0');
  size_t filled = 0;
  for (size_t got = 1; got > 0 && filled < bytes.size(); filled += got)
    check(errorToErrorCode(
        fs::readNativeFileSlice(fileno(file.get()),
                                {&bytes[filled], bytes.size() - filled},
                                start + filled)
            .moveInto(got)));
  fs::file_status now;
  check(fs::status(fileno(file.get()), now));
  if (filled < bytes.size() || now.getSize() != whenOpened.getSize() ||
      now.getLastModificationTime() != whenOpened.getLastModificationTime())
    throw Error(path + " has changed since the run began");
  tensor.convertCopy(bytes, first, type, to);
}

} // namespace ampc::run
