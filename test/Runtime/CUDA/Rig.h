// Runs hand-made commands on the CUDA back end.

#ifndef AMPC_TEST_RUNTIME_CUDA_RIG_H
#define AMPC_TEST_RUNTIME_CUDA_RIG_H

#include "Simulated.h"
#include "ampc/Runtime/Backend.h"

#include <dlfcn.h>

/// A back end with an arena as base 0, and a state's memory as base 1.
struct Rig {
  using Memory = std::shared_ptr<std::byte>;
  static constexpr size_t kBytes = 1 << 14;

  Memory allocate(size_t bytes) {
    return {backend->allocate(bytes),
            [this](std::byte *memory) { backend->release(memory); }};
  }

  /// Queues the program's commands.
  void run() {
    executable = backend->prepare(program, program.train);
    workspace = allocate(executable->workspaceBytes() + 1);
    executable->run(bases, workspace.get());
  }

  /// Waits for the card, and throws if it met a fault.
  void finish() {
    std::byte last{};
    backend->upload(arena.get() + kBytes - 1, &last, 1);
  }

  /// The simulated card's memory is the host's too.
  std::byte *at(ampc::runtime::Address address) {
    return bases[address.base] + address.offset;
  }

  std::unique_ptr<ampc::runtime::Backend> backend{
      reinterpret_cast<decltype(&ampc_create_backend)>(dlsym(
          dlopen("libampc-cuda.so", RTLD_NOW), "ampc_create_backend"))(0)};
  Memory arena = allocate(kBytes), state = allocate(kBytes), workspace;
  // State promises no more than 16 bytes of alignment.
  std::array<std::byte *, 2> bases = {arena.get(), state.get() + 16};
  ampc::runtime::Program program = [] {
    ampc::runtime::Program made;
    made.target = {80};
    return made;
  }();
  std::vector<ampc::runtime::Command> &commands = program.train.commands;
  std::unique_ptr<ampc::runtime::Executable> executable;
};

inline std::string errorOf(const std::function<void()> &body) {
  try {
    body();
  } catch (const ampc::runtime::Error &error) {
    return error.what();
  }
  return "no error";
}

#endif // AMPC_TEST_RUNTIME_CUDA_RIG_H
