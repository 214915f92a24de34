// Arithmetic on symbolic sizes, with Python's syntax and meaning.

#ifndef AMPC_LIB_TRANSFORMS_INPUT_SIZEFORMULA_H
#define AMPC_LIB_TRANSFORMS_INPUT_SIZEFORMULA_H

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <optional>
#include <variant>

namespace ampc {

using SizeNumber = std::variant<int64_t, double>;
using SizeLookup = llvm::function_ref<std::optional<int64_t>(llvm::StringRef)>;

/// Evaluates the formula at the front of `text` and its closing parenthesis,
/// and drops both. A float result is finite.
llvm::Expected<SizeNumber> consumeFormula(llvm::StringRef &text,
                                          SizeLookup lookup);

/// The same for a comparison of two formulas.
llvm::Expected<bool> consumeComparison(llvm::StringRef &text,
                                       SizeLookup lookup);

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_INPUT_SIZEFORMULA_H
