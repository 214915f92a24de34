#include "Graph.h"

namespace ampc::runtime::cuda {

Owned<CUgraphExec> captureGraph(Card &card,
                                const std::function<void()> &queue) {
  if (!card.usesGraphs)
    return {};
  // A library may allocate in its first call, which only the relaxed capture
  // mode allows.
  driver().cuStreamBeginCapture(card.capturing.get(),
                                CU_STREAM_CAPTURE_MODE_RELAXED);
  std::exception_ptr failure;
  try {
    queue();
  } catch (...) {
    failure = std::current_exception();
  }
  CUgraph captured = nullptr;
  const auto &end = driver().cuStreamEndCapture;
  CUresult status = end.unchecked(card.capturing.get(), &captured);
  auto graph = ownDescriptor(captured, driver().cuGraphDestroy);
  if (status == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED ||
      status == CUDA_ERROR_STREAM_CAPTURE_UNJOINED) {
    card.usesGraphs = false;
    card.fallbacks.add("a library made a call that no CUDA graph can hold. So "
                       "kernels are launched one by one, which is slower");
    return {};
  }
  if (failure)
    std::rethrow_exception(failure);
  check(status, end.name);

  CUgraphExec instance = nullptr;
  driver().cuGraphInstantiateWithFlags(&instance, graph.get(), 0ULL);
  return card.own(instance, driver().cuGraphExecDestroy);
}

} // namespace ampc::runtime::cuda
