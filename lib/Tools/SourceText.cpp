#include "SourceText.h"

#include "ampc/Transforms/Input/Limits.h"
#include "ampc/Transforms/Input/SymbolicText.h"
#include "mlir/Bytecode/BytecodeReader.h"

using namespace mlir;

std::unique_ptr<llvm::MemoryBuffer>
ampc::prepareSource(llvm::MemoryBufferRef file) {
  StringRef text = file.getBuffer(), name = file.getBufferIdentifier();
  if (isBytecode(file))
    return llvm::MemoryBuffer::getMemBufferCopy(text, name);
  text.consume_front("\xEF\xBB\xBF");
  MLIRContext scratch(MLIRContext::Threading::DISABLED);
  ScopedDiagnosticHandler print(&scratch, [&](Diagnostic &error) {
    llvm::errs() << name << ':'
                 << cast<FileLineColLoc>(error.getLocation()).getLine()
                 << ": error: " << error << '\n';
  });
  if (failed(checkTextLimits(text, StringAttr::get(&scratch, name))))
    return nullptr;
  std::optional<std::string> wrapped = wrapSymbolicText(text);
  return llvm::MemoryBuffer::getMemBufferCopy(wrapped ? *wrapped : text, name);
}
