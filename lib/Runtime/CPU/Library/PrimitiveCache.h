// Lets the commands of an entry share their oneDNN primitives.

#ifndef AMPC_LIB_RUNTIME_CPU_LIBRARY_PRIMITIVECACHE_H
#define AMPC_LIB_RUNTIME_CPU_LIBRARY_PRIMITIVECACHE_H

#include "Library/Convolution/ConvolutionCall.h"
#include "Library/Matmul/Product.h"

#include <algorithm>
#include <map>

namespace ampc::runtime::cpu {

class PrimitiveCache {
public:
  explicit PrimitiveCache(int workers) : workerCount(workers) {}

  /// The most threads that may run these primitives at once.
  int workers() const { return workerCount; }

  const Product &get(const ProductShape &shape) {
    const Product &product =
        products.try_emplace(shape, shape, workerCount).first->second;
    scratchSize = std::max(scratchSize, product.scratchBytes());
    return product;
  }
  /// The most scratch memory that any product so far needs.
  int64_t scratchBytes() const { return scratchSize; }

  const ConvolutionCall &get(const ConvolutionShape &shape) {
    std::unique_ptr<ConvolutionCall> &call = convolutions[shape];
    if (!call)
      call = prepareIntegerCall(shape);
    if (!call)
      call = prepareLibraryCall(shape, workerCount);
    return *call;
  }

private:
  int workerCount;
  int64_t scratchSize = 0;
  std::map<ProductShape, Product> products;
  std::map<ConvolutionShape, std::unique_ptr<ConvolutionCall>> convolutions;
};

} // namespace ampc::runtime::cpu

#endif // AMPC_LIB_RUNTIME_CPU_LIBRARY_PRIMITIVECACHE_H
