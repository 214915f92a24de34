// Trains through the C API on the simulated card, and checks what it is asked.

#include "Training.h"

#include <set>
#include <thread>

static void aSteadyStepIsOneGraphAndWaitsForOneStatus() {
  Host host;
  Training training(host);
  auto program = compileLinear(8);
  check(training.load(program));
  training.step(program, SentBatch(host, 8, 0));

  for (int seed = 1; seed < 4; ++seed) {
    SentBatch batch(host, 8, seed);
    Weights before = training.expected;
    std::array counters = {"graphLaunches",  "hostWaits",
                           "allocations",    "graphInstantiations",
                           "kernelLaunches", "matmuls"};
    for (const char *counter : counters)
      sim::variable(counter) = 0;
    int64_t handles = sim::variable("liveHandles");

    ampc_verdict status;
    check(ampc_trainer_verdict(training.trainer.get(), &status));
    check(ampc_trainer_write(training.trainer.get(), "opt:lr", &kRate,
                             sizeof(kRate)));
    training.step(program, batch);
    EXPECT(status.applied && sim::variable("liveHandles") == handles);
    for (size_t i = 0; i < counters.size(); ++i)
      EXPECT(sim::variable(counters[i]) == (i < 2));

    // The card still has the update to do when the host gets the status.
    check(ampc_trainer_verdict(training.trainer.get(), &status));
    EXPECT(isClose({static_cast<float *>(training.weights), before.size()},
                   before, 1e-5));
    EXPECT(isClose(host.receive(batch.sentLogits, batch.logits.size()),
                   batch.expectedLogits(before), 1e-5));
    EXPECT(training.hasExpectedWeights());
  }
}

static void stepsQueueUpWithTheirOwnInputsAndOutputs() {
  Host host;
  Training training(host);
  auto program = compileLinear(8);
  check(training.load(program));
  SentBatch first(host, 8, 1), second(host, 8, 2);
  training.step(program, first);
  training.step(program, second);
  EXPECT(sim::variable("kernelsRun") == 0);
  EXPECT(isClose(host.receive(first.sentLogits, first.logits.size()),
                 first.expectedLogits(someWeights(0)), 1e-5));
  EXPECT(training.hasExpectedWeights());
}

static void movedMemoryIsCapturedAgain() {
  Host host;
  Training training(host);
  auto small = compileLinear(8), large = compileLinear(200);
  check(training.load(small));
  training.step(small, SentBatch(host, 8, 0));

  Weights left = training.expected;
  void *old = training.weights;
  training.rebind();
  training.step(small, SentBatch(host, 8, 1));
  EXPECT(training.hasExpectedWeights());
  EXPECT(isClose(host.receive(old, left.size()), left, 1e-5));

  // The arena and the workspace grow. After that each program keeps its graph.
  check(training.load(large));
  sim::variable("graphInstantiations") = 0;
  for (int seed = 2; seed < 5; ++seed) {
    training.step(small, SentBatch(host, 8, seed));
    check(SentBatch(host, 200, seed).queue(training.trainer, large));
    std::ranges::copy(host.receive(training.weights, left.size()),
                      training.expected.begin());
  }
  training.step(small, SentBatch(host, 8, 5));
  EXPECT(training.hasExpectedWeights());
  EXPECT(sim::variable("graphInstantiations") == 2);
}

static void eachKindOfCallInAWindowHasItsGraph() {
  Host host;
  Training training(host);
  auto program = compileLinear(8, "amp.training {accumulate = 2}");
  check(training.load(program));
  for (int window = 0; window < 3; ++window) {
    Weights before = training.expected;
    for (int seed : {2 * window, 2 * window + 1}) {
      SentBatch batch(host, 8, seed);
      check(batch.queue(training.trainer, program));
      batch.descend(before, kRate / 2, training.expected);
    }
  }
  EXPECT(training.hasExpectedWeights());
  EXPECT(sim::variable("graphInstantiations") == 2);
}

static void workFollowsTheHostFromStreamToStream() {
  Host host;
  Training training(host);
  auto program = compileLinear(8);
  check(training.load(program));
  SentBatch batch(host, 8, 0);
  for (CUstream stream : {CUstream(), host.stream, CUstream(), host.stream}) {
    check(ampc_trainer_set_stream(training.trainer.get(), stream));
    training.step(program, batch);
  }
  EXPECT(training.hasExpectedWeights());
}

static void aTrainerUsesItsOwnCardWhateverIsCurrent() {
  Host host(1);
  Training training(host);
  auto program = compileLinear(8);
  SentBatch batch(host, 8, 0);
  {
    Host other(0);
    check(training.load(program));
    training.step(program, batch);
    EXPECT(sim::currentDevice() == 0);
    EXPECT(messageOf(SentBatch(other, 8, 0).queue(training.trainer, program)) ==
           "input \"x\" is not in the memory of the device cuda:1");
  }
  // This thread has no context at all.
  std::jthread([&] { training.step(program, batch); }).join();
  EXPECT(training.hasExpectedWeights());
}

static void memoryComesFromTheHostsAllocator() {
  struct Pool {
    Host host;
    std::set<void *> lent;
  } pool;
  ampc_allocator allocator{&pool,
                           [](void *context, size_t bytes) {
                             auto &[host, lent] = *static_cast<Pool *>(context);
                             return *lent.insert(host.allocate(bytes)).first;
                           },
                           [](void *context, void *memory) {
                             // Nothing may be left to run.
                             auto &[host, lent] = *static_cast<Pool *>(context);
                             int64_t run = sim::variable("kernelsRun");
                             EXPECT(!cuStreamSynchronize(host.stream));
                             EXPECT(lent.erase(memory) &&
                                    sim::variable("kernelsRun") == run);
                           }};
  Training training(pool.host);
  check(ampc_trainer_set_allocator(training.trainer.get(), &allocator));
  auto small = compileLinear(8), large = compileLinear(200);
  sim::variable("allocations") = 0;
  check(training.load(small));
  // Only tables of pointers, one for each entry at most, are the driver's.
  EXPECT(pool.lent.size() > 2);
  EXPECT(sim::variable("allocations") <= int64_t(pool.lent.size()) + 1);
  training.step(small, SentBatch(pool.host, 8, 0));
  check(training.load(large));
  training.step(small, SentBatch(pool.host, 8, 1));
  training.trainer.reset();
  EXPECT(pool.lent.empty() && training.hasExpectedWeights());
}

static void aProfileIsAnOrdinaryStep() {
  Host host;
  Training training(host);
  auto program = compileLinear(8);
  check(training.load(program));
  SentBatch batch(host, 8, 0);
  std::span<const ampc_timing> timings;
  check(batch.queue(training.trainer, program, &timings));
  EXPECT(isClose(host.receive(batch.sentLogits, batch.logits.size()),
                 batch.expectedLogits(training.expected), 1e-5));
  batch.descend(training.expected, kRate, training.expected);

  int64_t kernels = 0, flops = 0;
  for (const ampc_timing &timing : timings) {
    kernels += timing.kind == std::string("kernel");
    flops += timing.flops;
    EXPECT(timing.seconds > 0 && timing.bytes > 0);
  }
  EXPECT(kernels == sim::variable("kernelsRun"));
  // The forward product, and that for the weight's gradient.
  EXPECT(flops == 2 * (2 * batch.rows * kFeatures * kClasses));
  training.step(program, batch);
  EXPECT(training.hasExpectedWeights());
}

int main() {
  runOnSimulator(
      {aSteadyStepIsOneGraphAndWaitsForOneStatus,
       stepsQueueUpWithTheirOwnInputsAndOutputs, movedMemoryIsCapturedAgain,
       eachKindOfCallInAWindowHasItsGraph, workFollowsTheHostFromStreamToStream,
       aTrainerUsesItsOwnCardWhateverIsCurrent,
       memoryComesFromTheHostsAllocator, aProfileIsAnOrdinaryStep});
}
