#include "KernelLibrary.h"
#include "ModuleUtils.h"
#include "ampc/Analysis/IndexSpace.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Transforms/Passes.h"

#include <bit>
#include <numeric>

using namespace mlir;

namespace ampc {
#define GEN_PASS_DEF_GENERALIZEKERNELS
#include "ampc/Transforms/Passes.h.inc"

namespace {
/// Guesses which of a kernel's constants would be the same for another input
/// shape. A wrong guess costs a compilation or a little speed, and never
/// changes a result.
class FixedNumbers {
public:
  FixedNumbers(ArrayRef<int64_t> sizes, ArrayRef<float> varying)
      : sizes(llvm::from_range, sizes), varying(varying) {
    constexpr int64_t kPadding = 8;
    for (int64_t size : sizes)
      this->sizes.insert(int64_t(llvm::alignTo(size, kPadding)));
  }

  bool hasSize(int64_t size) const {
    // A long sum over a weight is cut into equal pieces, so a large divisor of
    // a fixed size counts as fixed too.
    constexpr int64_t kFew = 4, kShortestPiece = 512;
    size = std::abs(size);
    return size <= kFew || sizes.contains(size) ||
           (size >= kShortestPiece && llvm::any_of(sizes, [&](int64_t whole) {
              return whole > 4 * size && whole % size == 0;
            }));
  }

  /// A very large integer is no size, but a type's limit or a hash's factor.
  bool hasInteger(int64_t number) const {
    constexpr int64_t kLargestSize = 1 << 24;
    return number < -kLargestSize || number > kLargestSize || hasSize(number) ||
           hasSize(number + 1);
  }

  /// A float varies if it, or its reciprocal, is the value of a formula of the
  /// symbolic sizes, or looks like the count by which a mean divides.
  bool hasFloat(float number) const {
    return llvm::none_of(std::array{std::abs(number), 1 / std::abs(number)},
                         [&](float form) { return varies(form); });
  }

private:
  bool varies(float number) const {
    constexpr float kRounding = 1e-6F, kLargestCount = 1 << 24;
    auto isNear = [&](float other) {
      return std::abs(std::abs(other) - number) <= kRounding * number;
    };
    if (!std::isnormal(number) || number == 1)
      return false;
    if (!isNear(std::round(number)))
      return llvm::any_of(varying, isNear);
    bool isPowerOfTen = isNear(std::pow(10.F, std::round(std::log10(number))));
    return number <= kLargestCount && !isPowerOfTen &&
           !hasSize(std::lround(number));
  }

  DenseSet<int64_t> sizes;
  ArrayRef<float> varying;
};

/// Turns the constants of one kernel into its scalar arguments.
class Generalizer {
public:
  Generalizer(KernelOp kernel, const FixedNumbers &fixed, int64_t alignment)
      : kernel(kernel), fixed(fixed), alignment(alignment),
        b(kernel.getLoc(), kernel.getContext()) {}

  /// Returns the values of the scalars.
  SmallVector<int64_t> run(int64_t leastBound);

private:
  void boundColumns(int64_t leastBound);
  void replace(arith::ConstantOp constant);
  template <typename Op>
  void reindex(Op op);
  AffineExpr rewrite(AffineExpr index);
  AffineExpr rewriteRowPart(const LinearForm &part);
  AffineExpr asSymbol(const LinearForm &form);
  Value evaluate(const LinearForm &form);
  Value evaluate(AffineExpr term);
  Value addNumber(int64_t number) {
    scalars.push_back(number);
    return kernel.getBody()->addArgument(b.getI64Type(), kernel.getLoc());
  }

  KernelOp kernel;
  const FixedNumbers &fixed;
  int64_t alignment;
  ImplicitLocOpBuilder b;
  SmallVector<int64_t> scalars;
  /// The symbols of the index that is being rewritten.
  SmallVector<Value> symbols;
  /// The value of each term that has no symbols. All indices share these.
  DenseMap<AffineExpr, Value> evaluated;
};
} // namespace

static bool hasSymbol(AffineExpr term) {
  bool found = false;
  term.walk([&](AffineExpr part) { found |= isa<AffineSymbolExpr>(part); });
  return found;
}

static int64_t divisorOf(AffineBinaryOpExpr division) {
  return cast<AffineConstantExpr>(division.getRHS()).getValue();
}

Value Generalizer::evaluate(AffineExpr term) {
  if (auto symbol = dyn_cast<AffineSymbolExpr>(term))
    return symbols[symbol.getPosition()];
  if (Value known = evaluated.lookup(term))
    return known;
  Value value;
  if (auto division = dyn_cast<AffineBinaryOpExpr>(term)) {
    int64_t size = divisorOf(division);
    Value dividend = evaluate(LinearForm(division.getLHS()));
    Value divisor = fixed.hasSize(size)
                        ? arith::ConstantIntOp::create(b, size, 64)
                        : addNumber(size);
    Value quotient = evaluated.lookup(division.getLHS().floorDiv(size));
    if (!quotient)
      quotient = arith::FloorDivSIOp::create(b, dividend, divisor);
    value = quotient;
    if (term.getKind() == AffineExprKind::Mod)
      value = arith::SubIOp::create(
          b, dividend, arith::MulIOp::create(b, quotient, divisor));
  } else {
    value = PositionOp::create(b, AffineMap::get(2, 0, term), ValueRange());
  }
  if (!hasSymbol(term))
    evaluated[term] = value;
  return value;
}

Value Generalizer::evaluate(const LinearForm &form) {
  Value sum;
  if (form.constant != 0 || form.terms.empty())
    sum = addNumber(form.constant);
  for (auto [term, factor] : form.terms) {
    Value product = evaluate(term);
    if (factor != 1)
      product = arith::MulIOp::create(b, product, addNumber(factor));
    sum = sum ? arith::AddIOp::create(b, sum, product) : product;
  }
  return sum;
}

/// Replaces `form` with a new symbol. If the form is a multiple of the
/// alignment, that factor stays in the index, where the schedules look for it.
AffineExpr Generalizer::asSymbol(const LinearForm &form) {
  int64_t multiple = std::gcd(alignment, form.constant);
  for (auto [term, factor] : form.terms)
    multiple = std::gcd(multiple, factor);
  if (multiple != alignment)
    multiple = 1;
  LinearForm reduced = form;
  reduced.constant /= multiple;
  for (auto &[term, factor] : reduced.terms)
    factor /= multiple;
  Value value = evaluate(reduced);
  symbols.push_back(value);
  return b.getAffineSymbolExpr(symbols.size() - 1) * multiple;
}

/// Rewrites the part of an index that depends only on the row. It is computed
/// once for each row, so a symbol costs little. The part stays affine only if
/// it is `row * factor + constant` with fixed sizes.
AffineExpr Generalizer::rewriteRowPart(const LinearForm &part) {
  AffineExpr row = b.getAffineDimExpr(0);
  int64_t factor = part.factorOf(row);
  bool isPlain = part.terms.size() == size_t(factor != 0) &&
                 fixed.hasSize(factor) &&
                 (fixed.hasSize(part.constant) ||
                  std::abs(part.constant) < std::abs(factor));
  return isPlain ? row * factor + part.constant : asSymbol(part);
}

AffineExpr Generalizer::rewrite(AffineExpr index) {
  LinearForm form(index), rowPart;
  rowPart.constant = form.constant;
  AffineExpr kept = b.getAffineConstantExpr(0);
  for (auto [term, factor] : form.terms) {
    auto division = dyn_cast<AffineBinaryOpExpr>(term);
    if (!term.isFunctionOfDim(1) && !hasSymbol(term)) {
      rowPart.add(term, factor);
    } else if (!fixed.hasSize(factor) ||
               (division && !fixed.hasSize(divisorOf(division)))) {
      kept = kept + asSymbol(LinearForm(term * factor));
    } else if (division) {
      kept = kept + getAffineBinaryOpExpr(term.getKind(),
                                          rewrite(division.getLHS()),
                                          division.getRHS()) *
                        factor;
    } else {
      kept = kept + term * factor;
    }
  }
  return rewriteRowPart(rowPart) + kept;
}

template <typename Op>
void Generalizer::reindex(Op op) {
  // Writes stay last in the body.
  Operation *place = op;
  while (isa_and_present<PutOp, AddToOp, ColumnSumOp>(place->getPrevNode()))
    place = place->getPrevNode();
  b.setInsertionPoint(place);
  symbols = op.getSymbols();
  AffineExpr index = rewrite(op.getIndex().getResult(0));
  if (symbols.size() == op.getSymbols().size())
    return;
  op.setIndex(AffineMap::get(2, symbols.size(), index));
  op.getSymbolsMutable().assign(symbols);
}

void Generalizer::replace(arith::ConstantOp constant) {
  b.setInsertionPoint(constant);
  Type type = constant.getType();
  Value number;
  if (auto real = dyn_cast<FloatAttr>(constant.getValue())) {
    auto value = float(real.getValueAsDouble());
    if (!type.isF32() || fixed.hasFloat(value))
      return;
    Value bits = arith::TruncIOp::create(
        b, b.getI32Type(), addNumber(std::bit_cast<uint32_t>(value)));
    number = arith::BitcastOp::create(b, type, bits);
  } else {
    int64_t value = cast<IntegerAttr>(constant.getValue()).getInt();
    if (fixed.hasInteger(value) ||
        llvm::any_of(constant->getUsers(),
                     llvm::IsaPred<arith::ShLIOp, arith::ShRUIOp,
                                   arith::ShRSIOp, arith::AndIOp>))
      return;
    number = addNumber(value);
    if (!type.isInteger(64))
      number = arith::TruncIOp::create(b, type, number);
  }
  constant.replaceAllUsesWith(number);
  constant.erase();
}

void Generalizer::boundColumns(int64_t leastBound) {
  auto columns = int64_t(kernel.getColumns().value_or(1));
  if (fixed.hasSize(columns))
    return;
  int64_t multiple = columns % alignment == 0 ? alignment : 1;
  kernel.removeColumnsAttr();
  kernel.setMostColumns(
      std::max<uint64_t>(llvm::PowerOf2Ceil(columns), leastBound));
  kernel.setColumnMultiple(multiple);
  addNumber(columns / multiple);
}

SmallVector<int64_t> Generalizer::run(int64_t leastBound) {
  boundColumns(leastBound);
  for (Operation *op :
       llvm::to_vector(llvm::make_pointer_range(*kernel.getBody())))
    TypeSwitch<Operation *>(op)
        .Case([&](arith::ConstantOp constant) { replace(constant); })
        .Case<GetOp, PutOp, AddToOp, PositionOp>(
            [&](auto indexed) { reindex(indexed); });
  return scalars;
}

namespace {
struct GeneralizeKernelsPass
    : impl::GeneralizeKernelsBase<GeneralizeKernelsPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto sizes = module->getAttrOfType<DenseI64ArrayAttr>(names::kFixedSizes);
    auto varying =
        module->getAttrOfType<DenseF32ArrayAttr>(names::kVaryingNumbers);
    auto function = findOp<func::FuncOp>(*module.getBody());
    if (!sizes || !varying || !function)
      return markAllAnalysesPreserved();
    // A GPU's accesses must be aligned, and its threads are laid out for the
    // bound. A CPU's bound only sizes buffers on the stack.
    int64_t alignment = target.isGPU() ? 8 : 1;
    int64_t leastBound = target.isGPU() ? 64 : 1024;

    FixedNumbers fixed(sizes, varying);
    KernelLibrary library(function);
    DenseMap<StringRef, std::pair<StringRef, SmallVector<int64_t>>> general;
    for (KernelOp kernel : llvm::to_vector(module.getOps<KernelOp>())) {
      if (!kernel.getScalars().empty())
        continue;
      StringRef name = kernel.getSymName();
      SmallVector<int64_t> scalars =
          Generalizer(kernel, fixed, alignment).run(leastBound);
      if (scalars.empty())
        continue;
      kernel->remove();
      kernel.setSymName(name.rsplit('_').first);
      general[name] = {library.add(kernel), scalars};
    }
    module.walk([&](LaunchOp launch) {
      if (auto found = general.find(launch.getKernel());
          found != general.end()) {
        launch.setKernel(found->second.first);
        launch.setScalars(found->second.second);
      }
    });
  }
};
} // namespace
} // namespace ampc
