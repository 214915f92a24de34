#include "ModuleUtils.h"
#include "Quantize.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/Rules/Adjoints.h"
#include "ampc/Transforms/Passes.h"

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_QUANTIZEPRODUCTS
#include "ampc/Transforms/Passes.h.inc"

namespace {
/// Takes a block's products in order, and rounds each matrix once.
class Quantizer {
public:
  void rewrite(MatmulOp op, bool hasRowScales) {
    TensorBuilder b(op);
    Quantized lhs = quantized(b, {op, 0}, hasRowScales);
    Quantized rhs = quantized(b, {op, 1}, hasRowScales);
    // A weight's gradient is written as the weight lies in memory.
    Value old = op;
    if (op->hasOneUse())
      if (auto view = dyn_cast<TransposeOp>(*op->user_begin());
          view && view.getPermutation().front() == 1) {
        std::swap(lhs, rhs);
        old = view;
      }

    // The sums need bf16's range until they are scaled, and a power of two does
    // not change how they round.
    Type sumType = elementOf(op).isF32() ? b.getF32Type() : b.getBF16Type();
    auto product = ScaledMatmulOp::create(
        b, typeOf(old).clone(sumType), lhs.bytes,
        lhs.hasOneScale() ? lhs.scale : Value(), rhs.bytes,
        rhs.hasOneScale() ? rhs.scale : Value());
    Tensor result = b(product);
    if (!lhs.hasOneScale())
      result = result.widened() * b(lhs.scale);
    if (!rhs.hasOneScale())
      result = result.widened() * b(rhs.scale).reshape({sizeOf(rhs.scale)});
    old.replaceAllUsesWith(result.to(elementOf(op)));
  }

private:
  Quantized quantized(TensorBuilder &b, Fp8Operand operand, bool hasRowScales) {
    Key key{operand.stored, operand.format};
    Tensor stored = b(operand.stored);
    if (operand.isTransposed && hasRowScales) {
      OpBuilder::InsertionGuard guard(b);
      // An activation's copy is made in the forward pass, so that 8 bits are
      // saved.
      if (auto earlier = byRows.find(key);
          earlier != byRows.end() && !Adjoints::isWeight(stored))
        b.setInsertionPointAfterValue(earlier->second.bytes);
      return once(byColumns, key, [&] {
        return quantizeRows(stored.transposeMatrices(), operand.format);
      });
    }
    Quantized rows =
        once(byRows, key, [&] { return quantizeRows(stored, operand.format); });
    if (!operand.isTransposed)
      return rows;
    return once(transposed, key,
                [&] { return transposeWithOneScale(b, rows); });
  }

  using Key = std::pair<Value, Type>;
  using Copies = DenseMap<Key, Quantized>;

  static Quantized once(Copies &copies, Key key,
                        function_ref<Quantized()> make) {
    Quantized &copy = copies[key];
    if (!copy.bytes)
      copy = make();
    return copy;
  }

  Copies byRows, byColumns, transposed;
};

struct QuantizeProductsPass : impl::QuantizeProductsBase<QuantizeProductsPass> {
  void runOnOperation() override {
    if (!getOperation()->hasAttr(names::kFp8Ops))
      return;
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      for (Block &body : function) {
        Quantizer quantizer;
        for (MatmulOp op : llvm::to_vector(body.getOps<MatmulOp>()))
          if (auto recipe = op->getAttrOfType<StringAttr>(names::kFp8);
              recipe && recipe != names::kFp8Off)
            quantizer.rewrite(op, recipe == names::kFp8Rows);
        eraseDeadOps(body);
      }
    }
  }
};
} // namespace
} // namespace ampc
