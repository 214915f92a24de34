// Verifies the attributes in which passes record their decisions.

#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Ops.h"

using namespace mlir;
using namespace ampc;

static std::optional<int64_t> asCount(Attribute attribute) {
  auto number = dyn_cast_if_present<IntegerAttr>(attribute);
  if (!number || !number.getType().isSignlessInteger(64) || number.getInt() < 0)
    return std::nullopt;
  return number.getInt();
}

/// Whether a buffer such as `{result = 0}` is one of those that `end` hands on.
static bool namesOperandOf(Operation *end, DictionaryAttr buffer) {
  std::optional<int64_t> number = asCount(
      buffer.get(isa<YieldOp>(end) ? YieldOp::kPlace : names::kResultPlace));
  return number && *number < end->getNumOperands();
}

static LogicalResult verifyBuffer(OpResult result, Attribute buffer,
                                  int64_t arenaBytes,
                                  const SymbolTable &symbols) {
  Operation *op = result.getOwner();
  if (std::optional<int64_t> offset = asCount(buffer)) {
    if (bytesOf(result) <= arenaBytes - *offset)
      return success();
    return op->emitOpError("has ")
           << bytesOf(result) << " bytes at offset " << *offset
           << ", beyond the arena's " << arenaBytes;
  }
  if (auto name = dyn_cast<FlatSymbolRefAttr>(buffer)) {
    auto state = symbols.lookup<StateOp>(name.getAttr());
    if (state && state.getTypeAttr() == TypeAttr::get(result.getType()))
      return success();
    return op->emitOpError("overwrites ")
           << name << ", which is no state of type " << result.getType();
  }
  if (auto keyed = dyn_cast<DictionaryAttr>(buffer);
      keyed && namesOperandOf(&op->getBlock()->back(), keyed))
    return success();
  return op->emitOpError("expected a buffer to be an offset, a state or a "
                         "result, found ")
         << buffer;
}

/// Checks all buffers at once, since each may need a look at the states. MLIR
/// has yet to verify the module and its ops, so this trusts none of them.
static LogicalResult verifyPlan(ModuleOp module, int64_t arenaBytes) {
  if (module->getNumRegions() != 1 || !module->getRegion(0).hasOneBlock())
    return success();
  SymbolTable symbols(module);
  WalkResult walked = module.walk([&](Operation *op) {
    if (auto buffers = op->getAttrOfType<ArrayAttr>(names::kBufferAssignment))
      for (auto [result, buffer] : llvm::zip(op->getResults(), buffers))
        if (auto type = dyn_cast<RankedTensorType>(result.getType());
            type && type.hasStaticShape() &&
            type.getElementType().isIntOrFloat() &&
            failed(verifyBuffer(result, buffer, arenaBytes, symbols)))
          return WalkResult::interrupt();
    return WalkResult::advance();
  });
  return failure(walked.wasInterrupted());
}

LogicalResult AmpDialect::verifyOperationAttribute(Operation *op,
                                                   NamedAttribute attribute) {
  StringRef name = attribute.getName();
  Attribute value = attribute.getValue();
  auto expect = [&](bool holds, StringRef what) -> LogicalResult {
    if (holds)
      return success();
    return op->emitOpError("expected ")
           << name << " to be " << what << ", found " << value;
  };
  if (name == names::kWidth) {
    auto width = dyn_cast<StringAttr>(value);
    return expect(width && symbolizeWidth(width),
                  "narrow, wide_result or wide");
  }
  if (name == names::kUseFp8)
    return expect(isa<BoolAttr>(value) && isa<MatmulOp>(op),
                  "true or false, on an amp.matmul");
  if (name == names::kOpName || name == names::kReason)
    return expect(isa<StringAttr>(value), "a string");
  if (name == names::kBatchSize)
    return expect(asCount(value) > 1, "a number of launches");
  if (name == names::kBufferAssignment) {
    auto buffers = dyn_cast<ArrayAttr>(value);
    return expect(buffers && buffers.size() == op->getNumResults(),
                  "a list with a buffer for each result");
  }
  if (name == names::kSections) {
    auto sections = dyn_cast<DenseI64ArrayAttr>(value);
    return expect(sections && sections.size() == op->getNumResults(),
                  "an array with a number for each result");
  }
  if (name == names::kArenaBytes) {
    std::optional<int64_t> bytes = asCount(value);
    if (!bytes || !isa<ModuleOp>(op))
      return expect(false, "a module's count of bytes");
    return verifyPlan(cast<ModuleOp>(op), *bytes);
  }
  return success();
}
