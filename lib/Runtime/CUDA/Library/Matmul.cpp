// Matrix products, on cuBLASLt.

#include "MatmulPlan.h"
#include "Operation.h"

namespace ampc::runtime::cuda {
namespace {

/// A card's cuBLASLt handle, and the plans that its programs share.
class Planner {
public:
  explicit Planner(Card &card) : card(card) {
    cublasLtHandle_t created = nullptr;
    blas().cublasLtCreate(&created);
    library = card.own(created, blas().cublasLtDestroy);
  }

  std::shared_ptr<MatmulPlan> getPlan(const Gemm &gemm) {
    return plans.findOrCreate(gemm, [&] {
      auto plan = std::make_shared<MatmulPlan>(card, library.get(), gemm);
      if (std::optional<std::string> reason = plan->describeFallback())
        card.fallbacks.add(*reason);
      return plan;
    });
  }

private:
  Card &card;
  Owned<cublasLtHandle_t> library;
  WeakCache<Gemm, MatmulPlan> plans;
};

std::byte *resolve(const Frame &frame, std::optional<Address> address) {
  return address ? frame[*address] : nullptr;
}

MatmulPlan::Operands operandsOf(const Matmul &matmul, const Frame &frame) {
  return {.a = frame[matmul.rhs.address],
          .b = frame[matmul.lhs.address],
          .d = frame[matmul.out.address],
          .bias = resolve(frame, matmul.bias),
          .beforeGelu = resolve(frame, matmul.beforeGelu)};
}

MatmulPlan::Operands operandsOf(const ScaledMatmul &matmul,
                                const Frame &frame) {
  return {.a = frame[matmul.rhs.address],
          .b = frame[matmul.lhs.address],
          .d = frame[matmul.out],
          .aScale = resolve(frame, matmul.rhs.scale),
          .bScale = resolve(frame, matmul.lhs.scale)};
}

template <typename Product>
class MatmulOperation final : public Operation {
public:
  MatmulOperation(Card &card, const Product &matmul)
      : matmul(matmul), plan(card.part<Planner>().getPlan(toGemm(matmul))) {}

  size_t workspaceBytes() const override { return plan->workspaceBytes(); }

  void queue(const Frame &frame) override {
    plan->queue(operandsOf(matmul, frame), frame.workspace, frame.stream);
  }

private:
  const Product &matmul;
  std::shared_ptr<MatmulPlan> plan;
};

} // namespace

std::unique_ptr<Operation> prepare(Card &card, const Program &,
                                   const Matmul &matmul) {
  return std::make_unique<MatmulOperation<Matmul>>(card, matmul);
}

std::unique_ptr<Operation> prepare(Card &card, const Program &,
                                   const ScaledMatmul &matmul) {
  return std::make_unique<MatmulOperation<ScaledMatmul>>(card, matmul);
}

} // namespace ampc::runtime::cuda
