#include "Common/Reduction.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace ampc::codegen {

static arith::AtomicRMWKind kindOf(RowReduceOp reduction) {
  using enum arith::AtomicRMWKind;
  bool isFloat = reduction.getType().isFloat();
  if (reduction.getCombiner() == Combiner::Sum)
    return isFloat ? addf : addi;
  if (reduction.getCombiner() == Combiner::Max)
    return isFloat ? maximumf : maxs;
  return isFloat ? minimumf : mins;
}

Terms identitiesOf(CodeBuilder &builder, ArrayRef<RowReduceOp> reductions,
                   int64_t width) {
  Terms identities;
  for (RowReduceOp reduction : reductions) {
    Value identity = arith::getIdentityValue(
        kindOf(reduction), reduction.getType(), builder, builder.getLoc());
    identities.push_back(Term(builder, identity).spread(width));
  }
  return identities;
}

Term combine(RowReduceOp reduction, Term lhs, Term rhs) {
  CodeBuilder &builder = lhs.builder();
  Value result = arith::getReductionOp(kindOf(reduction), builder,
                                       builder.getLoc(), lhs, rhs);
  // Ignore the sign of zero: ordering -0 below +0 would double the cost of a
  // maximum on x86.
  Operation *op = result.getDefiningOp();
  if (isa<arith::MaximumFOp, arith::MinimumFOp>(op))
    op->setAttr(
        cast<arith::ArithFastMathInterface>(op).getFastMathAttrName(),
        builder.getAttr<arith::FastMathFlagsAttr>(arith::FastMathFlags::nsz));
  return {builder, result};
}

Term combine(AddToOp scatter, Term stored, Term update) {
  if (scatter.getKind() == ScatterKind::Sum)
    return stored + update;
  if (scatter.getKind() == ScatterKind::Product)
    return stored * update;
  if (scatter.getKind() == ScatterKind::Max)
    return stored.isFloat() ? stored.apply<arith::MaximumFOp>(update)
                            : stored.apply<arith::MaxSIOp>(update);
  return stored.isFloat() ? stored.apply<arith::MinimumFOp>(update)
                          : stored.apply<arith::MinSIOp>(update);
}

Term combineLanes(RowReduceOp reduction, Term lanes) {
  CodeBuilder &builder = lanes.builder();
  while (lanes.width() > 1) {
    int64_t half = lanes.width() / 2;
    auto halfFrom = [&](int64_t first) -> Term {
      if (half == 1)
        return lanes.lane(first);
      auto picks = llvm::to_vector(llvm::seq(first, first + half));
      return {builder, vector::ShuffleOp::create(builder, lanes, lanes, picks)};
    };
    Term low = halfFrom(0);
    lanes = combine(reduction, low, halfFrom(half));
  }
  return lanes;
}

} // namespace ampc::codegen
