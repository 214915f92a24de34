// A view of the module as a training step or as a lone forward pass, for the
// passes that extend one.

#ifndef AMPC_LIB_TRANSFORMS_MODULEUTILS_H
#define AMPC_LIB_TRANSFORMS_MODULEUTILS_H

#include "ampc/Dialect/IR/Ops.h"

namespace ampc {

/// The first op of a kind in a block, or null.
template <typename Op>
Op findOp(mlir::Block &block) {
  auto ops = block.getOps<Op>();
  return ops.empty() ? Op() : *ops.begin();
}

/// The function `@train`, or null after an error that says what is amiss.
mlir::func::FuncOp findTrain(mlir::ModuleOp module);

/// The `amp.update` in `@train`, or null after an error.
UpdateOp findUpdate(mlir::ModuleOp module);

/// The function `@forward`, or null if the module is a whole step.
mlir::func::FuncOp findForward(mlir::ModuleOp module);

/// `@forward`, or else as `findTrain`.
mlir::func::FuncOp findEntryPoint(mlir::ModuleOp module);

/// Whether it holds both passes of a region, or its backward pass.
bool takesGradients(mlir::func::FuncOp function);

/// Whether a function is only ever inlined: a callee, a custom gradient or an
/// update rule.
bool isHelper(mlir::func::FuncOp function);

/// The functions that custom optimizers name.
llvm::SetVector<mlir::Operation *> findUpdateRules(mlir::ModuleOp module);

/// Erases the update rules, once they are inlined.
void eraseUpdateRules(mlir::ModuleOp module);

/// For a module that will not update: erases the rules, and the moments that
/// only they use.
void eraseUpdate(mlir::ModuleOp module);

/// Erases the custom gradients, likewise. Their calls keep their values.
void eraseCustomGradients(mlir::ModuleOp module);

/// Adds a last argument, with one attribute.
mlir::Value appendArgument(mlir::func::FuncOp function, mlir::Type type,
                           mlir::Location loc, mlir::NamedAttribute attribute);

struct AddedResult {
  mlir::Value value;
  mlir::NamedAttribute attribute;
};
void returnAlso(mlir::func::FuncOp function,
                llvm::ArrayRef<AddedResult> results);

/// The results that --amp-differentiate added to a step: the gradients of its
/// arguments.
llvm::SmallVector<mlir::OpOperand *> argumentGradientsOf(UpdateOp update);

/// Flips these bits of the stream, if the op draws random numbers.
void changeStream(mlir::Operation *op, uint64_t bits);

/// The module's `names::kLiveLimit`, if it has one.
std::optional<int64_t> liveLimitOf(mlir::ModuleOp module);

/// Tells the user, once for each text, of a slower path that was taken.
void addFallback(mlir::ModuleOp module, const llvm::Twine &text);

/// Erases each op whose results nothing needs.
void eraseDeadOps(mlir::Block &block);

/// Looks up and declares the module's states.
class StateTable {
public:
  explicit StateTable(mlir::ModuleOp module)
      : module(module), symbols(module) {}

  template <typename Op = StateOp>
  Op lookup(const llvm::Twine &name) const {
    return symbols.lookup<Op>(name.str());
  }

  /// Returns the state of this name, which is created if it is new.
  StateOp declare(Role role, const llvm::Twine &name,
                  mlir::RankedTensorType type, mlir::ElementsAttr initial = {});
  StateOp declareScalar(Role role, const llvm::Twine &name,
                        mlir::TypedAttr initial);
  /// An i64 control state that starts at zero.
  StateOp declareCounter(llvm::StringRef name);

private:
  mlir::ModuleOp module;
  mlir::SymbolTable symbols;
};

/// Gives the module a dynamic loss scale with the default settings.
inline LossScaleOp addDefaultLossScale(mlir::ModuleOp module) {
  auto builder = mlir::OpBuilder::atBlockBegin(module.getBody());
  return LossScaleOp::create(builder, module.getLoc(), mlir::TypeRange(),
                             mlir::ValueRange(),
                             llvm::ArrayRef<mlir::NamedAttribute>());
}

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_MODULEUTILS_H
