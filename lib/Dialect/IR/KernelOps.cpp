// Syntax and verifiers of kernels and their launches.

#include "Detail.h"
#include "mlir/IR/Builders.h"

using namespace mlir;
using namespace ampc;

static constexpr int kMostSymbols = 64;

ParseResult
ampc::parseIndex(OpAsmParser &parser, AffineMapAttr &index,
                 SmallVectorImpl<OpAsmParser::UnresolvedOperand> &symbols) {
  static const auto symbolNames =
      llvm::map_to_vector(llvm::seq(kMostSymbols), [](int position) {
        return "s" + std::to_string(position);
      });
  Builder &builder = parser.getBuilder();
  SmallVector<std::pair<StringRef, AffineExpr>> names{
      {"row", builder.getAffineDimExpr(0)},
      {"col", builder.getAffineDimExpr(1)}};
  for (auto [position, name] : llvm::enumerate(symbolNames))
    names.emplace_back(name, builder.getAffineSymbolExpr(position));

  AffineExpr expression;
  if (parser.parseLSquare() || parser.parseAffineExpr(names, expression) ||
      parser.parseRSquare() ||
      parser.parseOperandList(symbols, AsmParser::Delimiter::OptionalParen))
    return failure();
  for (size_t unbound : llvm::seq(symbols.size(), std::size(symbolNames)))
    if (expression.isFunctionOfSymbol(unbound))
      return parser.emitError(parser.getNameLoc(), "no operand is given for s")
             << unbound;
  index = AffineMapAttr::get(AffineMap::get(2, symbols.size(), expression));
  return success();
}

void ampc::printIndex(OpAsmPrinter &printer, Operation *, AffineMapAttr index,
                      ValueRange symbols) {
  std::string text;
  llvm::raw_string_ostream(text) << index.getValue().getResult(0);
  printer << '[';
  for (StringRef rest = text; !rest.empty();) {
    if (rest.consume_front("d0")) {
      printer << "row";
    } else if (rest.consume_front("d1")) {
      printer << "col";
    } else {
      printer << rest.front();
      rest = rest.drop_front();
    }
  }
  printer << ']';
  if (!symbols.empty())
    printer << '(' << symbols << ')';
}

ParseResult KernelOp::parse(OpAsmParser &parser, OperationState &state) {
  StringAttr name;
  if (parser.parseSymbolName(name, getSymNameAttrName(state.name),
                             state.attributes))
    return failure();
  IntegerAttr columns;
  if (succeeded(parser.parseOptionalKeyword("columns")) &&
      parser.parseAttribute(columns, parser.getBuilder().getI64Type(),
                            getColumnsAttrName(state.name), state.attributes))
    return failure();
  SmallVector<OpAsmParser::Argument> buffers;
  Region *body = state.addRegion();
  if (parser.parseArgumentList(buffers, AsmParser::Delimiter::Paren,
                               /*allowType=*/true) ||
      parser.parseOptionalAttrDictWithKeyword(state.attributes) ||
      parser.parseRegion(*body, buffers))
    return failure();
  if (body->empty())
    body->emplaceBlock();
  return success();
}

void KernelOp::print(OpAsmPrinter &printer) {
  printer << ' ';
  printer.printSymbolName(getSymName());
  if (getColumns())
    printer << " columns " << *getColumns();
  printer << " (";
  llvm::interleaveComma(
      getBody()->getArguments(), printer,
      [&](BlockArgument buffer) { printer.printRegionArgument(buffer); });
  printer << ')';
  printer.printOptionalAttrDictWithKeyword(
      (*this)->getAttrs(), {getSymNameAttrName(), getColumnsAttrName()});
  printer << ' ';
  printer.printRegion(getRegion(), /*printEntryBlockArgs=*/false);
}

Block::BlockArgListType KernelOp::getBuffers() {
  return getBody()->getArguments().take_while([](BlockArgument argument) {
    return isa<MemRefType>(argument.getType());
  });
}

Block::BlockArgListType KernelOp::getScalars() {
  return getBody()->getArguments().drop_front(getBuffers().size());
}

LogicalResult KernelOp::verifyRegions() {
  for (BlockArgument number : getScalars())
    if (!number.getType().isInteger(64))
      return emitOpError("expected buffers and then i64 scalars, found ")
             << number.getType();
  if (getMostColumns() && (getColumns() || getScalars().empty() ||
                           !llvm::isPowerOf2_64(getColumnMultiple())))
    return emitOpError("expected the bounded columns to be its first number "
                       "times a power of two");
  bool hasWritten = false;
  for (Operation &op : *getBody()) {
    if (isa<RowReduceOp, ColumnSumOp>(op) && !getColumns() && !getMostColumns())
      return op.emitOpError("needs a kernel with a fixed number of columns");
    bool writes = isa<PutOp, AddToOp, ColumnSumOp>(op);
    if (hasWritten && !writes)
      return op.emitOpError("must come before the kernel's writes");
    hasWritten = writes;
  }
  return success();
}

/// Whether a part of an index is one that the schedules can lower.
static bool isSupported(AffineExpr part) {
  auto operation = dyn_cast<AffineBinaryOpExpr>(part);
  if (!operation || part.getKind() == AffineExprKind::Add)
    return true;
  auto constant = dyn_cast<AffineConstantExpr>(operation.getRHS());
  return constant && part.getKind() != AffineExprKind::CeilDiv &&
         (part.getKind() == AffineExprKind::Mul || constant.getValue() > 0);
}

template <typename Op>
static LogicalResult verifyIndex(Op op) {
  AffineMap index = op.getIndex();
  if (index.getNumDims() != 2 || index.getNumResults() != 1 ||
      index.getNumSymbols() != op.getSymbols().size())
    return op.emitOpError("expected one index of the row, the column and ")
           << op.getSymbols().size() << " symbols";
  bool supported = true;
  index.getResult(0).walk(
      [&](AffineExpr part) { supported &= isSupported(part); });
  if (supported)
    return success();
  return op.emitOpError("expected an index of sums, constant multiples, and "
                        "floordiv and mod by positive constants");
}

LogicalResult GetOp::verify() { return verifyIndex(*this); }
LogicalResult PositionOp::verify() { return verifyIndex(*this); }
LogicalResult PutOp::verify() { return verifyIndex(*this); }
LogicalResult AddToOp::verify() { return verifyIndex(*this); }

LogicalResult LaunchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto kernel =
      symbols.lookupNearestSymbolFrom<KernelOp>(*this, getKernelAttr());
  if (!kernel)
    return emitOpError("no amp.kernel is named ") << getKernelAttr();
  size_t given = getInputs().size() + getNumResults();
  if (given != kernel.getBuffers().size())
    return emitOpError("expected ")
           << kernel.getBuffers().size() << " inputs and results in all, found "
           << given;
  if (getScalars().size() != kernel.getScalars().size())
    return emitOpError("expected ")
           << kernel.getScalars().size() << " scalars, found "
           << getScalars().size();
  if (kernel.getMostColumns() &&
      (getColumns() > kernel.getMostColumns() || getScalars().empty() ||
       getColumns() != getScalars().front() * kernel.getColumnMultiple()))
    return emitOpError("expected at most ")
           << kernel.getMostColumns() << " columns, and "
           << kernel.getColumnMultiple() << " times the first scalar, found "
           << getColumns();
  if (kernel.getColumns() && *kernel.getColumns() != getColumns())
    return emitOpError("expected the kernel's ")
           << *kernel.getColumns() << " columns, found " << getColumns();
  return success();
}

LogicalResult StridedOp::verify() {
  if (getStrides().size() != shapeOf(getResult()).size())
    return emitOpError("expected a stride for each dimension of the result");
  if (Type from = elementOf(getSource()), to = elementOf(getResult());
      from != to) {
    auto isPacked = [](OpOperand &use) {
      return isa<MatmulOp>(use.getOwner()) && use.getOperandNumber() == 1;
    };
    if (!from.isF32() || !isa<Float16Type, BFloat16Type>(to) ||
        !llvm::all_of(getResult().getUses(), isPacked))
      return emitOpError("expected elements of ")
             << from << ", found " << to
             << "; only a matmul's right operand may narrow f32";
  }
  int64_t last = getOffset();
  for (auto [size, stride] : llvm::zip(shapeOf(getResult()), getStrides()))
    last += (size - 1) * stride;
  if (last < sizeOf(getSource()))
    return success();
  return emitOpError("reaches element ")
         << last << " of a source of " << sizeOf(getSource());
}
