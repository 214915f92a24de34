// A gpu.func for each kernel that is launched alone, and for each batch.

#include "CUDA/Schedules.h"
#include "Common/Lowered.h"
#include "ampc/Analysis/LaunchBatches.h"
#include "ampc/Codegen/Passes.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace ampc {
#define GEN_PASS_DEF_LOWERTOGPU
#include "ampc/Codegen/Passes.h.inc"
} // namespace ampc

using namespace mlir;
using namespace ampc;
using namespace ampc::codegen;
using ampc::runtime::BatchField;

namespace {
/// The record of the launch that this block is part of, in a batch's table.
class Record {
public:
  /// Finds, by binary search, the last record that starts at `block` or before
  /// it.
  Record(CodeBuilder &builder, ValueRange parameters, Term block)
      : table{parameters[0]} {
    Term count(builder, parameters[1]), length(builder, parameters[2]);
    Term bits(builder, parameters[3]), zero = block.like(0),
                                       one = block.like(1);
    auto narrow = [&](Term done, Terms found) {
      Term probe = found[0] + (one << (bits - done - 1));
      probe = probe.apply<arith::MinSIOp>(count - 1);
      start = probe * length;
      return Terms{
          probe.unless(read(BatchField::FirstBlock) > block, found[0])};
    };
    start = emitLoop(zero, bits, one, zero, narrow).front() * length;
  }

  Term read(BatchField field, int64_t after = 0) const {
    return table.load(slotIndex(start + (int64_t(field) + after)));
  }

private:
  Buffer table;
  Term start;
};

class Lowering {
public:
  Lowering(ModuleOp module, gpu::GPUModuleOp code)
      : symbols(module), code(code), builder(module.getLoc(), code),
        sizes(launchSizesOf(module)) {}

  LogicalResult lowerAlone(FlatSymbolRefAttr name);
  void lowerBatch(ArrayAttr names);

private:
  /// One of the gpu dialect's coordinates or sizes, as an i64.
  template <typename Op>
  Term coordinate(gpu::Dimension dimension = gpu::Dimension::x) {
    return Term(builder, Op::create(builder, dimension))
        .template convert<arith::IndexCastOp>(builder.getI64Type());
  }
  KernelOp kernelNamed(Attribute name) {
    return symbols.lookup<KernelOp>(cast<FlatSymbolRefAttr>(name).getAttr());
  }
  void startFunction(const Twine &name, SmallVector<Type> pointers,
                     int64_t threadsX, int64_t threadsY);
  void emitSchedule(const KernelAnalysis &analysis, const ThreadLayout &layout,
                    LaunchView view, Term x, Term y);
  runtime::CudaShares emitMember(Attribute name, const Record &record,
                                 LaunchView view);

  SymbolTable symbols;
  gpu::GPUModuleOp code;
  CodeBuilder builder;
  DenseMap<Attribute, LaunchSizes> sizes;
  gpu::GPUFuncOp function;
};
} // namespace

/// Every function takes this many i64 scalars after its kernel's arguments.
static constexpr unsigned kScalars = 3;

void Lowering::startFunction(const Twine &name, SmallVector<Type> pointers,
                             int64_t threadsX, int64_t threadsY) {
  pointers.append(kScalars, builder.getI64Type());
  builder.setInsertionPointToEnd(code.getBody());
  function = gpu::GPUFuncOp::create(builder, name.str(),
                                    builder.getFunctionType(pointers, {}));
  function->setAttr(gpu::GPUDialect::getKernelFuncAttrName(),
                    builder.getUnitAttr());
  function.setKnownBlockSizeAttr(
      builder.getDenseI32ArrayAttr({int32_t(threadsX), int32_t(threadsY), 1}));
  builder.setInsertionPointToStart(&function.front());
  builder.setInsertionPoint(gpu::ReturnOp::create(builder));
}

void Lowering::emitSchedule(const KernelAnalysis &analysis,
                            const ThreadLayout &layout, LaunchView view, Term x,
                            Term y) {
  if (analysis.columns)
    view.columns = x.like(*analysis.columns);
  int64_t blocks = layout.residentBlocks;
  if (auto others = function->getAttrOfType<IntegerAttr>(kResidentBlocks))
    blocks = std::min(blocks, others.getInt());
  function->setAttr(kResidentBlocks,
                    builder.getI32IntegerAttr(int32_t(blocks)));
  Collectives threads(function, layout, x, y);
  if (layout.sharesDestinations)
    emitScatterSchedule(analysis, threads, view);
  else
    emitGridSchedule(analysis, layout, threads, view);
}

LogicalResult Lowering::lowerAlone(FlatSymbolRefAttr name) {
  // A kernel's parameters may take 4096 bytes.
  constexpr unsigned kMaxBuffers = 4096 / 8 - kScalars;
  KernelOp kernel = kernelNamed(name);
  KernelAnalysis analysis(kernel);
  unsigned buffers = analysis.body.getNumArguments();
  if (buffers > kMaxBuffers)
    return emitError(kernel.getLoc())
           << "expected at most " << kMaxBuffers
           << " buffers in a CUDA kernel, but found " << buffers;

  ThreadLayout layout(analysis, sizes.lookup(name), /*inBatch=*/false);
  builder.setLoc(kernel.getLoc());
  startFunction(name.getValue(),
                llvm::to_vector(analysis.body.getArgumentTypes()),
                layout.threadsX, layout.threadsY);
  function->setAttr(kShares,
                    builder.getDenseI64ArrayAttr(
                        {layout.shares.columnShare, layout.shares.rowShare}));
  using gpu::Dimension::y;
  LaunchView view{
      SmallVector<Value>(function.getArguments().take_front(buffers)),
      {builder, function.getArgument(buffers)},
      {builder, function.getArgument(buffers + 1)},
      {builder, function.getArgument(buffers + 2)},
      coordinate<gpu::BlockIdOp>(),
      coordinate<gpu::BlockIdOp>(y),
      coordinate<gpu::GridDimOp>(),
      coordinate<gpu::GridDimOp>(y)};
  Term threadX = coordinate<gpu::ThreadIdOp>();
  emitSchedule(analysis, layout, view, threadX, coordinate<gpu::ThreadIdOp>(y));
  return success();
}

runtime::CudaShares Lowering::emitMember(Attribute name, const Record &record,
                                         LaunchView view) {
  KernelOp kernel = kernelNamed(name);
  builder.setLoc(kernel.getLoc());
  KernelAnalysis analysis(kernel);
  ThreadLayout layout(analysis, sizes.lookup(name), /*inBatch=*/true);
  auto bufferFrom = [&](Type type, ValueRange address) {
    return UnrealizedConversionCastOp::create(builder, type, address)
        .getResult(0);
  };
  size_t buffers = kernel.getBuffers().size();
  for (auto [index, type] : llvm::enumerate(analysis.body.getArgumentTypes()))
    view.arguments.push_back(
        index < buffers ? bufferFrom(type, {})
                        : record.read(BatchField::Pointers, int64_t(index)));
  Term thread = coordinate<gpu::ThreadIdOp>();
  Term x = thread % layout.threadsX;
  emitSchedule(analysis, layout, view, x, thread / layout.threadsX);

  // Each access loads its buffer's pointer from the table again. A kernel may
  // have a hundred buffers, whose pointers would not fit in registers.
  OpBuilder::InsertionGuard guard(builder);
  for (auto [index, buffer] :
       llvm::enumerate(ArrayRef(view.arguments).take_front(buffers))) {
    for (OpOperand &use : llvm::make_early_inc_range(buffer.getUses())) {
      builder.setInsertionPoint(use.getOwner());
      Value address = record.read(BatchField::Pointers, int64_t(index));
      use.set(bufferFrom(buffer.getType(), address));
    }
    buffer.getDefiningOp()->erase();
  }
  return layout.shares;
}

void Lowering::lowerBatch(ArrayAttr names) {
  builder.setLoc(kernelNamed(names[0]).getLoc());
  startFunction("amp:batch" + Twine(code.getBody()->getOperations().size()),
                {MemRefType::get({ShapedType::kDynamic}, builder.getI64Type())},
                kBlockThreads, 1);
  Term block = coordinate<gpu::BlockIdOp>();
  Record record(builder, function.getArguments(), block);
  block = block - record.read(BatchField::FirstBlock);
  Term gridX = record.read(BatchField::GridX);
  LaunchView view{{},
                  record.read(BatchField::Rows),
                  record.read(BatchField::Columns),
                  record.read(BatchField::BlockRows),
                  block % gridX,
                  block / gridX,
                  gridX,
                  record.read(BatchField::GridY)};

  Term member = record.read(BatchField::Member);
  SmallVector<int64_t> shares;
  for (auto [index, name] : llvm::enumerate(names))
    emitIf(member.equals(index), [&] {
      auto [columns, rows] = emitMember(name, record, view);
      shares.append({columns, rows});
    });
  function->setAttr(kMemberShares, builder.getDenseI64ArrayAttr(shares));
}

namespace {
struct LowerToGPU : ampc::impl::LowerToGPUBase<LowerToGPU> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (!target.isGPU()) {
      emitError(module.getLoc())
          << "expected the target sm_80, sm_89 or sm_90, but found cpu";
      return signalPassFailure();
    }
    startLowering(module, target);
    auto builder = CodeBuilder::atBlockEnd(module.getLoc(), module.getBody());
    Lowering lowering(module, gpu::GPUModuleOp::create(builder, kCode));
    for (Attribute entry : entriesToLower(module)) {
      if (auto batch = dyn_cast<ArrayAttr>(entry))
        lowering.lowerBatch(batch);
      else if (failed(lowering.lowerAlone(cast<FlatSymbolRefAttr>(entry))))
        return signalPassFailure();
    }
  }
};
} // namespace
