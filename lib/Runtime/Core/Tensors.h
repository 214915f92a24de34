// Checks and descriptions of the tensors that hosts pass in.

#ifndef AMPC_LIB_RUNTIME_CORE_TENSORS_H
#define AMPC_LIB_RUNTIME_CORE_TENSORS_H

#include "ampc/Runtime/Device.h"

#include <string_view>

namespace ampc::runtime {

/// An element type and a shape, which is borrowed.
struct TensorType {
  ampc_type element;
  std::span<const int64_t> shape;

  bool operator==(const TensorType &other) const;
  /// Throws if the count does not fit in a `size_t`.
  size_t bytes() const;
  /// As MLIR writes it: tensor<4x3xf32>.
  std::string str() const;
};

/// Names a tensor in an error: input "tokens", or state "weight".
std::string describe(ampc_role role, std::string_view name);

/// Throws unless the host filled in a valid element type, rank and shape.
TensorType checkedTypeOf(const ampc_tensor &tensor, ampc_role role,
                         std::string_view name);

/// Throws unless `found` is the type that a program declared.
void checkType(TensorType declared, TensorType found, ampc_role role,
               std::string_view name);

/// Throws unless the host gave as many tensors as a program declared.
void checkCount(size_t declared, size_t found, const char *what);

/// The memory of a tensor that kernels use where it lies, or of its gradient.
std::byte *checkedOperand(Device &device, const Slot &slot,
                          const ampc_tensor &tensor);
std::byte *checkedGradient(Device &device, const Slot &slot,
                           const ampc_tensor &tensor);

} // namespace ampc::runtime

#endif // AMPC_LIB_RUNTIME_CORE_TENSORS_H
