#include "Product.h"
#include "RegisterProduct.h"

namespace ampc::runtime::cpu {

static Owned<dnnl_memory_desc> describe(int64_t rows, int64_t columns,
                                        ampc_type type, Layout layout) {
  dnnl_format_tag_t tag = layout == Layout::ColumnMajor ? dnnl_ba : dnnl_ab;
  if (layout == Layout::Packed)
    tag = type == AMPC_F32 ? dnnl_BA16a64b : dnnl_BA16a64b2a;
  dnnl_dims_t sizes{rows, columns};
  return make(dnnl_memory_desc_create_with_tag, dnnl_memory_desc_destroy, 2,
              sizes, convertType(type), tag);
}

static Owned<dnnl_primitive_desc> describe(const ProductShape &shape) {
  SerialScope serial;
  return make(dnnl_matmul_primitive_desc_create, dnnl_primitive_desc_destroy,
              engine(), describe(shape.m, shape.k, shape.type, shape.lhs).get(),
              describe(shape.k, shape.n, shape.type, shape.rhs).get(),
              /*bias*/ nullptr,
              describe(shape.m, shape.n, shape.outType, Layout::RowMajor).get(),
              createAttributes(shape.accumulates).get());
}

Product::Product(const ProductShape &shape, int workers) : shape(shape) {
  if (!usesRegisterProducts())
    primitive =
        Primitive(describe(shape).get(),
                  {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST}, workers);
}

bool Product::packsRhs() const {
  return shape.rhs == Layout::RowMajor && shape.n % kLanes != 0;
}

int64_t Product::scratchBytes() const {
  if (primitive)
    return primitive->scratchBytes();
  return packsRhs() ? PackedMatrix(shape.k, shape.n, AMPC_F32).bytes() : 0;
}

static Matrix view(const std::byte *data, int64_t rows, int64_t columns,
                   Layout layout) {
  bool isTransposed = layout == Layout::ColumnMajor;
  return {const_cast<std::byte *>(data), AMPC_F32, isTransposed ? 1 : columns,
          isTransposed ? rows : 1};
}

void Product::run(Worker worker, const std::byte *lhs, const std::byte *rhs,
                  std::byte *out) const {
  if (primitive)
    return primitive->run(worker, {lhs, rhs, out});
  Panels panels{reinterpret_cast<const float *>(rhs), kLanes, shape.k * kLanes};
  if (packsRhs()) {
    PackedMatrix(shape.k, shape.n, AMPC_F32)
        .pack(view(rhs, shape.k, shape.n, shape.rhs), worker.scratch);
    panels.data = reinterpret_cast<const float *>(worker.scratch);
  } else if (shape.rhs == Layout::RowMajor) {
    panels = {panels.data, shape.n, kLanes};
  }
  multiplyInRegisters(view(lhs, shape.m, shape.k, shape.lhs), panels,
                      {out, AMPC_F32, shape.n}, {shape.m, shape.n, shape.k},
                      shape.accumulates);
}

} // namespace ampc::runtime::cpu
