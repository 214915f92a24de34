// Keeps one of each kernel in a module, named by a hash of its text.

#ifndef AMPC_LIB_TRANSFORMS_FUSION_KERNELLIBRARY_H
#define AMPC_LIB_TRANSFORMS_FUSION_KERNELLIBRARY_H

#include "ampc/Dialect/IR/Ops.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/xxhash.h"

namespace ampc {

class KernelLibrary {
public:
  explicit KernelLibrary(mlir::Operation *firstFunction)
      : builder(firstFunction) {}

  /// Takes a kernel whose name is only its kind, such as "rows", and returns
  /// its name in the module.
  llvm::StringRef add(mlir::OwningOpRef<KernelOp> kernel) {
    std::string text;
    llvm::raw_string_ostream stream(text);
    kernel->print(stream, mlir::OpPrintingFlags()
                              .assumeVerified()
                              .useLocalScope()
                              .enableDebugInfo(false));
    auto [entry, isNew] = kernels.try_emplace(text);
    if (isNew) {
      kernel->setSymName(
          (kernel->getSymName() + "_" +
           llvm::utohexstr(llvm::xxh3_64bits(text), /*LowerCase=*/true))
              .str());
      entry->second = llvm::cast<KernelOp>(builder.insert(kernel.release()));
    }
    return entry->second.getSymName();
  }

private:
  mlir::OpBuilder builder;
  llvm::StringMap<KernelOp> kernels;
};

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_FUSION_KERNELLIBRARY_H
