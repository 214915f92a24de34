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

class MatmulOperation final : public Operation {
public:
  MatmulOperation(Card &card, const Matmul &matmul)
      : matmul(matmul), plan(card.part<Planner>().getPlan(toGemm(matmul))) {}

  size_t workspaceBytes() const override { return plan->workspaceBytes(); }

  void queue(const Frame &frame) override {
    auto resolve = [&](std::optional<Address> address) {
      return address ? frame[*address] : nullptr;
    };
    plan->queue({.a = frame[matmul.rhs.address],
                 .b = frame[matmul.lhs.address],
                 .d = frame[matmul.out.address],
                 .bias = resolve(matmul.bias),
                 .beforeGelu = resolve(matmul.beforeGelu)},
                frame.workspace, frame.stream);
  }

private:
  const Matmul &matmul;
  std::shared_ptr<MatmulPlan> plan;
};

} // namespace

std::unique_ptr<Operation> prepare(Card &card, const Program &,
                                   const Matmul &matmul) {
  return std::make_unique<MatmulOperation>(card, matmul);
}

} // namespace ampc::runtime::cuda
