// Input IR that names symbolic sizes. MLIR's types and the dialect's verifiers
// are static, so such a module stays text until --amp-specialize.

#ifndef AMPC_TRANSFORMS_INPUT_SYMBOLICTEXT_H
#define AMPC_TRANSFORMS_INPUT_SYMBOLICTEXT_H

#include "mlir/IR/BuiltinOps.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/Twine.h"

#include <optional>
#include <string>

namespace ampc {

/// Module attribute: the text that --amp-specialize has yet to read.
inline constexpr llvm::StringLiteral kSymbolicText = "amp.symbolic_text";

/// If `source` names symbolic sizes, returns what to parse in its place: an
/// empty module that carries it.
std::optional<std::string> wrapSymbolicText(llvm::StringRef source);

struct SpecializedText {
  /// With numbers for the formulas. Lines keep their numbers.
  std::string text;
  /// Each product of adjacent dimensions that a tensor type spells as numbers.
  llvm::SmallVector<int64_t> fixedSizes;
  llvm::SmallVector<float> valuesOfFormulas;
};

/// Takes a problem and its offset in the source. One in the sizes has none.
using TextProblemHandler =
    llvm::function_ref<void(std::optional<size_t>, const llvm::Twine &)>;

/// `sizes` is the pipeline option, as in `batch=16,length=9`.
std::optional<SpecializedText> specializeText(llvm::StringRef source,
                                              llvm::StringRef sizes,
                                              TextProblemHandler onProblem);

/// Parses and verifies the text that `carrier` holds, at those sizes. It is
/// null after an error.
mlir::OwningOpRef<mlir::ModuleOp> parseSymbolicText(mlir::ModuleOp carrier,
                                                    llvm::StringRef sizes);

} // namespace ampc

#endif // AMPC_TRANSFORMS_INPUT_SYMBOLICTEXT_H
