// Decides whether a step's update may be applied, and tells the host.

#ifndef AMPC_LIB_TRANSFORMS_UPDATE_STEPSTATUS_H
#define AMPC_LIB_TRANSFORMS_UPDATE_STEPSTATUS_H

#include "ampc/ABI/Program.h"
#include "ampc/Dialect/Builders/TensorBuilder.h"

namespace ampc {

struct Faults {
  /// The f32 number of the first broken assertion, counted from one, or zero.
  Tensor first;
  llvm::SmallVector<mlir::Attribute> messages;
};

/// Erases the assertions in the current block of `b`, and returns which fails
/// first.
Faults takeAssertions(TensorBuilder &b);

/// Erases the overflow checks in the current block of `b`. Returns whether they
/// all hold.
Tensor takeChecks(TensorBuilder &b);

/// True where a finite element of `old` becomes infinite in `next`, or any
/// number becomes NaN. An infinity that a buffer holds already, such as a
/// running minimum's start, may stay.
Tensor becomesNonFinite(Tensor old, Tensor next);

/// Adds checks that the step makes no element of a buffer non-finite.
void checkBuffers(UpdateOp update);

/// The sum of all the gradients' squares. One NaN or infinity in any of them
/// makes it non-finite too.
Tensor sumOfSquares(TensorBuilder &b, llvm::ArrayRef<Tensor> gradients);

/// Publishes these fields of a status, and zeros for the others.
PublishOp publishFields(
    TensorBuilder &b, const Faults &faults,
    llvm::ArrayRef<std::pair<runtime::StatusField, mlir::Value>> fields);

class StepStatus {
public:
  /// Takes over the function's assertions and checks, and checks the gradients
  /// of its arguments. The insertion point of `b` is at the update.
  StepStatus(TensorBuilder &b, UpdateOp update);

  /// Notes whether the gradients with this `sumOfSquares` are finite, and
  /// returns their norm. The first call also settles whether a loss that is not
  /// finite matters: it does only if a gradient is not finite either.
  Tensor inspect(Tensor squares);

  /// One flag for each kind of failure on this rank so far, as numbers to sum
  /// over all ranks.
  Tensor failureCounts();
  /// Takes the sum of all ranks' `failureCounts`, so that any rank's failure
  /// becomes every rank's.
  void agree(Tensor summed);

  /// Decides on an update with such gradients. Without this call, the step
  /// only accumulates.
  void judge(Tensor squares);

  /// After `judge`, takes over the assertions of update rules. They count only
  /// if the update would otherwise be applied: else the rules see bad
  /// gradients.
  void takeUpdateAssertions();

  /// Whether this micro-batch gives no cause to skip, whatever the earlier ones
  /// of its accumulation window did.
  Tensor isHealthy() const;

  /// Publishes the status, and gives it to the users of the update's results.
  void publish();

  /// True if the forward pass is finite and no assertion failed. Only then may
  /// a gradient that is not finite be the loss scale's fault.
  Tensor sound;
  Tensor areGradientsFinite;
  /// Whether a gradient is not finite, and no earlier micro-batch of the
  /// accumulation window has reported that.
  Tensor hasBadGradient;
  Tensor applied, norm;

private:
  TensorBuilder &b;
  UpdateOp update;
  /// The loss is not finite, and `inspect` has yet to show whether it matters.
  Tensor isLossSuspect;
  Tensor isForwardFinite, skipped, overflowed;
  Faults faults;
};

} // namespace ampc

#endif // AMPC_LIB_TRANSFORMS_UPDATE_STEPSTATUS_H
