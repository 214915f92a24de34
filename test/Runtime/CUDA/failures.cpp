// Makes the simulated card fail, and prints the errors for failures.test.

#include "Training.h"

#include <utility>

static void show(const char *label, ampc_error *error) {
  std::printf("%s: %s\n", label, messageOf(error).c_str());
}

static const ProgramHandle &program() {
  static const ProgramHandle compiled = compileLinear(8);
  return compiled;
}

static void refuseCards() {
  ampc_trainer *refused = nullptr;
  show("index", ampc_trainer_create("cuda:2", &refused));
  sim::variable("capability") = 75;
  show("old card", ampc_trainer_create("cuda", &refused));
  sim::variable("capability") = 86;
  show("target",
       ampc_trainer_load(createTrainer("cuda:1").get(), program().get()));
  sim::variable("devices") = 0;
  show("no card", ampc_trainer_create("cuda", &refused));
}

static void refuseMemory() {
  Host host;
  Training training(host);
  check(training.load(program()));
  SentBatch batch(host, 8, 0);
  batch.sentX = static_cast<std::byte *>(batch.sentX) + 8;
  show("alignment", batch.queue(training.trainer, program()));
  batch.sentX = batch.x.data();
  show("host memory", batch.queue(training.trainer, program()));
}

static void refuseAllocators() {
  Host host;
  Training training(host);
  auto loadWith = [&](void *memory) {
    ampc_allocator allocator{memory, [](void *given, size_t) { return given; },
                             [](void *, void *) {}};
    check(ampc_trainer_set_allocator(training.trainer.get(), &allocator));
    return training.load(program());
  };
  alignas(256) std::byte onHost[256];
  show("empty pool", loadWith(nullptr));
  show("pool alignment",
       loadWith(static_cast<std::byte *>(host.allocate(512)) + 16));
  show("pool on host", loadWith(onHost));
  ampc_allocator incomplete{};
  show("no function",
       ampc_trainer_set_allocator(training.trainer.get(), &incomplete));
  EXPECT(training.hasExpectedWeights());
}

/// After each failure the weights are whole, and training goes on.
static void runOutOfMemory() {
  Host host;
  Training training(host);
  SentBatch batch(host, 8, 0);
  sim::variable("largestAllocation") =
      int64_t(ampc_program_arena_bytes(program().get())) - 1;
  show("load", training.load(program()));
  sim::variable("largestAllocation") = INT64_MAX;
  check(training.load(program()));

  for (std::string call : {"cuLaunchKernel", "cuStreamEndCapture",
                           "cuGraphInstantiateWithFlags", "cuGraphLaunch"}) {
    training.rebind();
    sim::variable("fail:" + call) = CUDA_ERROR_OUT_OF_MEMORY;
    show("step", batch.queue(training.trainer, program()));
    sim::variable("fail:" + call) = 0;
    EXPECT(training.hasExpectedWeights());
    training.step(program(), batch);
    EXPECT(training.hasExpectedWeights());
  }
}

/// Fails each call of a load, a step and a profile in turn.
static void anyFailureIsReportedAndTearsNothing() {
  for (int call = 1;; ++call) {
    std::string error = "no error";
    bool failed = false;
    {
      Host host;
      Training training(host);
      SentBatch batch(host, 8, 0);
      ampc_verdict status;
      std::span<const ampc_timing> timings;
      std::function<ampc_error *()> actions[] = {
          [&] { return training.load(program()); },
          [&] { return ampc_trainer_set_stream(training.trainer.get(), {}); },
          [&] { return batch.queue(training.trainer, program()); },
          [&] { return ampc_trainer_verdict(training.trainer.get(), &status); },
          [&] { return batch.queue(training.trainer, program(), &timings); }};
      sim::variable("failIn") = call;
      for (const auto &action : actions)
        if (error == "no error")
          error = messageOf(action());
      failed = std::exchange(sim::variable("failIn"), 0) == 0;

      // Each step has happened whole or not at all.
      check(ampc_trainer_set_stream(training.trainer.get(), host.stream));
      for (int step = 0; step < 2 && !training.hasExpectedWeights(); ++step)
        batch.descend(training.expected, kRate, training.expected);
      EXPECT(training.hasExpectedWeights());
      check(training.load(program()));
      training.step(program(), batch);
      EXPECT(training.hasExpectedWeights());
    }
    expectNothingLeft();
    if (!failed) {
      EXPECT(error == "no error" && call > 50);
      return;
    }
    EXPECT(error.starts_with("cu") &&
           error.find(" failed with status ") != std::string::npos);
  }
}

int main() {
  runOnSimulator({refuseCards, refuseMemory, refuseAllocators, runOutOfMemory,
                  anyFailureIsReportedAndTearsNothing});
}
