// Products of small dense matrices, each run on the calling thread.

#ifndef AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_PRODUCT_H
#define AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_PRODUCT_H

#include "Library/Primitive.h"

#include <compare>
#include <optional>

namespace ampc::runtime::cpu {

/// `Packed` is the layout of `PackedMatrix`.
enum class Layout { RowMajor, ColumnMajor, Packed };

/// out[m, n] = lhs[m, k] x rhs[k, n], with no gap between rows or columns.
struct ProductShape {
  int64_t m, n, k;
  ampc_type type, outType = AMPC_F32;
  /// `lhs` is not packed, and `rhs` is not column-major.
  Layout lhs = Layout::RowMajor, rhs = Layout::RowMajor;
  /// Adds to `out` instead of overwriting it.
  bool accumulates = false;

  auto operator<=>(const ProductShape &) const = default;
};

class Product {
public:
  Product(const ProductShape &shape, int workers);

  int64_t scratchBytes() const;
  void run(Worker worker, const std::byte *lhs, const std::byte *rhs,
           std::byte *out) const;

private:
  bool packsRhs() const;

  ProductShape shape;
  /// Empty for a register product.
  std::optional<Primitive> primitive;
};

} // namespace ampc::runtime::cpu

#endif // AMPC_LIB_RUNTIME_CPU_LIBRARY_MATMUL_PRODUCT_H
