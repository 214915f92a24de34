// From planned IR to the slots and commands of a runtime program.

#ifndef AMPC_LIB_JIT_PROGRAM_PROGRAMBUILDER_H
#define AMPC_LIB_JIT_PROGRAM_PROGRAMBUILDER_H

#include "ampc/ABI/Program.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"
#include "llvm/ADT/StringMap.h"

namespace ampc {

/// Fills in all of `program` but its target and its kernels.
mlir::LogicalResult buildProgram(mlir::ModuleOp module,
                                 runtime::Program &program);

/// The numbers by which commands refer to a module's symbols.
struct Numbering {
  /// The `Address::base` of each state, constants included.
  llvm::StringMap<uint32_t> states;
  /// The place of each in `listEntries`.
  llvm::DenseMap<mlir::Attribute, uint32_t> kernels;
  /// Where the function that is being translated finds and puts these.
  std::vector<runtime::Address> arguments, results;
};

/// For each base, the position of the first command that writes it, and the
/// position after the last that reads it.
struct BaseLives {
  llvm::DenseMap<uint32_t, size_t> begin, end;
};

/// Translates the body of one entry point.
mlir::FailureOr<BaseLives> buildEntry(mlir::func::FuncOp function,
                                      const Numbering &numbering,
                                      runtime::Entry &entry);

/// `numbering` has the addresses of the inputs and the outputs. `backward` may
/// be null.
mlir::LogicalResult buildRegion(mlir::func::FuncOp forward,
                                mlir::func::FuncOp backward,
                                const Numbering &numbering,
                                runtime::Program &program);

/// The integer of this name among the attributes, which may be null.
std::optional<int64_t> numberIn(mlir::DictionaryAttr attributes,
                                llvm::StringRef name);

/// What a profile says of a command that `op` gave rise to.
runtime::Note describeCommand(const runtime::Command &command,
                              mlir::Operation *op, mlir::SymbolTable &symbols);

/// The runtime's name for an element type of the amp dialect.
std::optional<ampc_type> convertElementType(mlir::Type type);

} // namespace ampc

#endif // AMPC_LIB_JIT_PROGRAM_PROGRAMBUILDER_H
