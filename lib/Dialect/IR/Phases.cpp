#include "ampc/Dialect/IR/Ops.h"

using namespace mlir;
using namespace ampc;

/// Upstream's ops cannot carry our traits. Those that take part in a gradient
/// are known by their rule, and the others are named here.
static bool isUpstreamInput(Operation *op) {
  using namespace arith;
  return isa<Differentiable, ConstantOp, CmpFOp, AddIOp, SubIOp, MulIOp,
             DivSIOp, FloorDivSIOp, RemSIOp, MaxSIOp, MinSIOp, AndIOp, OrIOp,
             XOrIOp, ShLIOp, ShRSIOp, ShRUIOp, CmpIOp, ExtSIOp, ExtUIOp,
             TruncIOp, SIToFPOp, UIToFPOp, FPToSIOp, BitcastOp, math::AbsIOp>(
      op);
}

static bool isLegalized(Operation *op) {
  if (!llvm::all_of(op->getResultTypes(), llvm::IsaPred<RankedTensorType>))
    return false;
  if (auto reduce = dyn_cast<ReduceOp>(op))
    return shapeOf(reduce.getSource()).size() == 2 &&
           reduce.getDims() == ArrayRef<int64_t>(1);
  if (isa<MatmulOp>(op))
    return shapeOf(op->getResult(0)).size() == 3;
  if (isa_and_present<AmpDialect>(op->getDialect()))
    return op->hasTrait<LegalizedPhase>();
  return op->hasTrait<OpTrait::Elementwise>() || isa<arith::ConstantOp>(op);
}

bool ampc::isLegalIn(Phase phase, Operation *op) {
  if (isa<func::ReturnOp>(op))
    return true;
  if (phase == Phase::Legalized)
    return isLegalized(op);
  if (phase == Phase::Fused)
    return op->hasTrait<FusedPhase>();
  return isa_and_present<AmpDialect>(op->getDialect())
             ? op->hasTrait<InputPhase>()
             : isUpstreamInput(op);
}

static StringRef complaintOf(Phase phase) {
  if (phase == Phase::Input)
    return " is not an op of the input format";
  return phase == Phase::Legalized
             ? " is not legalized; run the passes up to --amp-decompose first"
             : " is not fused; run --amp-fuse first";
}

LogicalResult ampc::verifyPhase(Phase phase, Block &body) {
  for (Operation &op : body) {
    if (!isLegalIn(phase, &op))
      return emitError(op.getLoc()) << op.getName() << complaintOf(phase);
    if (auto loop = dyn_cast<LoopOp>(op);
        loop && failed(verifyPhase(phase, *loop.getBody())))
      return failure();
  }
  return success();
}
