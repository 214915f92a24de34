// Fused attention and convolutions, on cuDNN.

#include "CudnnPlan.h"
#include "DropoutMask.h"
#include "Operation.h"

#include <dlfcn.h>

namespace ampc::runtime::cuda {
namespace {

constexpr const char *kSoname = "libcudnn.so.9";

/// Up to 9.15.0, the backward pass of some lengths first copies from a
/// temporary on the host, which a graph cannot replay.
constexpr size_t kOldestForAttention = 91501;

/// The functions that ampc calls itself. cuDNN's front end loads the others.
struct Cudnn {
  Library library{{kSoname}, "it cannot be loaded"};
  AMPC_IMPORT(cudnnGetVersion);
  AMPC_IMPORT(cudnnGetErrorString);
  AMPC_IMPORT(cudnnCreate);
  AMPC_IMPORT(cudnnDestroy);
  AMPC_IMPORT(cudnnSetStream);

  Cudnn() {
    cudnn_frontend::cudnn_dlhandle = dlopen(kSoname, RTLD_NOW | RTLD_NOLOAD);
  }

  template <typename Pointer, typename... Arguments>
  void call(const Function<Pointer> &function, Arguments... arguments) const {
    if (cudnnStatus_t status = function.unchecked(arguments...))
      throw Error(std::string(function.name) + " failed with " +
                  cudnnGetErrorString.unchecked(status));
  }
};

const Cudnn &cudnn() {
  static const Cudnn functions;
  return functions;
}

/// A card's cuDNN handle, and the plans that its programs share.
class Planner {
public:
  explicit Planner(Card &card) : card(card) {
    cudnnHandle_t created = nullptr;
    cudnn().call(cudnn().cudnnCreate, &created);
    library = card.own(created, cudnn().cudnnDestroy);
  }

  template <typename Problem>
  std::shared_ptr<CudnnPlan> getPlan(const Problem &problem) {
    auto &known = std::get<WeakCache<Problem, CudnnPlan>>(plans);
    return known.findOrCreate(problem, [&] {
      // A plan owns its kernels, which may still be running.
      auto destroy = [this](CudnnPlan *plan) {
        card.drain();
        delete plan;
      };
      return std::shared_ptr<CudnnPlan>(
          new CudnnPlan(library.get(), card.capability, problem), destroy);
    });
  }

  void setStream(CUstream stream) {
    cudnn().call(cudnn().cudnnSetStream, library.get(), stream);
  }

private:
  Card &card;
  Owned<cudnnHandle_t> library;
  std::tuple<WeakCache<AttentionProblem, CudnnPlan>,
             WeakCache<ConvolutionShape, CudnnPlan>>
      plans;
};

class CudnnOperation : public Operation {
public:
  size_t workspaceBytes() const override { return plan->workspaceBytes(); }

protected:
  CudnnOperation(Planner &planner, const auto &problem)
      : planner(planner), plan(planner.getPlan(problem)) {}

  void call(std::span<std::byte *const> tensors, std::byte *workspace,
            CUstream stream) {
    planner.setStream(stream);
    plan->queue(tensors, workspace);
  }

private:
  Planner &planner;
  std::shared_ptr<CudnnPlan> plan;
};

class ConvolutionOperation final : public CudnnOperation {
public:
  ConvolutionOperation(Planner &planner, const Convolution &convolution)
      : CudnnOperation(planner,
                       static_cast<const ConvolutionShape &>(convolution)),
        convolution(convolution) {}

  void queue(const Frame &frame) override {
    call(std::array{frame[convolution.output], frame[convolution.input],
                    frame[convolution.weight]},
         frame.workspace, frame.stream);
  }

private:
  const Convolution &convolution;
};

/// A dropout mask takes the front of the workspace.
class AttentionOperation final : public CudnnOperation {
public:
  AttentionOperation(Card &card, Planner &planner, const Attention &attention,
                     AttentionCall sliced)
      : CudnnOperation(planner, sliced.problem), sliced(std::move(sliced)) {
    if (attention.dropout > 0)
      mask.emplace(card, attention, this->sliced.problem);
  }

  size_t workspaceBytes() const override {
    return maskBytes() + CudnnOperation::workspaceBytes();
  }

  void queue(const Frame &frame) override {
    std::array<std::byte *, AttentionProblem::TensorCount> tensors{};
    for (AttentionCall::Slice slice : sliced.slices) {
      for (const auto &[tensor, place] : sliced.places)
        tensors[tensor] = frame[sliced.addressOf(tensor, slice)];
      if (mask)
        tensors[AttentionProblem::DropoutMask] = mask->queue(slice, frame);
      call(tensors, frame.workspace + maskBytes(), frame.stream);
    }
  }

private:
  size_t maskBytes() const { return mask ? mask->bytes() : 0; }

  AttentionCall sliced;
  std::optional<DropoutMask> mask;
};

Planner &plannerForAttention(Card &card) {
  try {
    size_t version = cudnn().cudnnGetVersion.unchecked();
    if (version < kOldestForAttention)
      throw Error("its version, " + std::to_string(version) +
                  ", is older than " + std::to_string(kOldestForAttention));
    return card.part<Planner>();
  } catch (const Error &error) {
    refuseAttention(error.what());
  }
}

Planner &plannerForConvolutions(Card &card) {
  try {
    return card.part<Planner>();
  } catch (const Error &error) {
    throw Error(std::string("a convolution on CUDA needs cuDNN 9, but ") +
                error.what());
  }
}

std::unique_ptr<Operation> prepareCall(Card &card, const Attention &attention,
                                       AttentionCall call) {
  return std::make_unique<AttentionOperation>(card, plannerForAttention(card),
                                              attention, std::move(call));
}

} // namespace

std::unique_ptr<Operation> prepare(Card &card, const Program &,
                                   const Attention &attention) {
  return prepareCall(card, attention, toAttentionCall(attention));
}

std::unique_ptr<Operation> prepare(Card &card, const Program &,
                                   const AttentionGradient &gradient) {
  return prepareCall(card, gradient.forward, toAttentionCall(gradient));
}

std::unique_ptr<Operation> prepare(Card &card, const Program &,
                                   const Convolution &convolution) {
  return std::make_unique<ConvolutionOperation>(plannerForConvolutions(card),
                                                convolution);
}

} // namespace ampc::runtime::cuda
