// Checks launches, copies and the status on the simulated driver.

#include "Rig.h"

using namespace ampc::runtime;

static Launch addIdleKernel(Program &program) {
  CudaKernel &kernel = program.cudaKernels.emplace_back();
  kernel.ptx = R"(.version 7.0
.target sm_80
.address_size 64
.visible .entry idle(.param .u64 x, .param .u64 y, .param .u64 rows,
                     .param .u64 columns, .param .u64 block)
{
  ret;
})";
  kernel.name = "idle";
  kernel.threads = {32, 4};
  return {0, 70, 9, 5, {{0, 256}, {1, 32}}};
}

static void theStatusComesBeforeLaterWork() {
  Rig rig;
  StepStatus status = {1, 2, 3, 4, 5, 6};
  rig.backend->upload(rig.at({1, 0}), &status, sizeof(status));
  rig.commands = {Copy{{1, 0}, {0, 512}, sizeof(status)}, Publish{{0, 512}},
                  addIdleKernel(rig.program)};
  rig.run();
  EXPECT(rig.backend->awaitStatus() == status);
  EXPECT(sim::variable("kernelsRun") == 0);

  // A replay publishes again.
  status[0] = 7;
  rig.backend->upload(rig.at({1, 0}), &status, sizeof(float));
  rig.executable->run(rig.bases, rig.workspace.get());
  EXPECT(rig.backend->awaitStatus() == status);
  EXPECT(sim::variable("kernelsRun") == 1);
}

static void aLaunchHasItsGeometryAndParameters() {
  Rig rig;
  Launch launch = addIdleKernel(rig.program);
  rig.commands = {launch};
  sim::variable("recordLaunches") = 1;
  rig.run();
  rig.finish();
  const sim::KernelLaunch &seen = sim::launches().at(0);
  auto [x, y] = rig.program.cudaKernels[0].grid(launch);
  EXPECT(seen.name == "idle" && seen.grid == std::array{x, y, 1U});
  EXPECT(seen.threads == std::array{32U, 4U, 1U});
  EXPECT(seen.parameters == std::vector<uint64_t>{uint64_t(rig.at({0, 256})),
                                                  uint64_t(rig.at({1, 32})), 70,
                                                  9, 5});
}

static void aHugeLaunchKeepsItsSizesAndFitsTheGrid() {
  constexpr uint64_t kHuge = (uint64_t(1) << 33) + 1;
  for (auto [rows, columns] : {std::array<uint64_t, 2>{kHuge, 3}, {3, kHuge}}) {
    Rig rig;
    Launch launch = addIdleKernel(rig.program);
    launch.rows = int64_t(rows);
    launch.columns = int64_t(columns);
    rig.program.cudaKernels[0].columnShare = 1;
    rig.program.cudaKernels[0].threads = {1, 1};
    rig.commands = {launch};
    sim::variable("recordLaunches") = 1;
    rig.run();
    rig.finish();
    const sim::KernelLaunch &seen = sim::launches().back();
    EXPECT(seen.parameters[2] == rows && seen.parameters[3] == columns);
    EXPECT(seen.grid[0] * seen.grid[1] > 30000);
  }
}

static void entriesShareOneModule() {
  Rig rig;
  rig.commands = {addIdleKernel(rig.program)};
  auto first = rig.backend->prepare(rig.program, rig.program.train);
  auto second = rig.backend->prepare(rig.program, rig.program.train);
  EXPECT(sim::variable("modulesLoaded") == 1);
}

static void aRejectedModuleShowsTheDriversLog() {
  Rig rig;
  rig.commands = {addIdleKernel(rig.program)};
  std::string &ptx = rig.program.cudaKernels.front().ptx;
  ptx.replace(ptx.find("sm_80"), 5, "sm_99");
  std::string error = errorOf([&] { rig.run(); });
  EXPECT(error.starts_with("cuModuleLoadDataEx failed"));
  EXPECT(error.ends_with("\n" + sim::lastMessage()));
  sim::variable("fail:cuModuleLoadDataEx") = CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  EXPECT(errorOf([&] {
           rig.run();
         }).ends_with("too old for ampc's kernels; update it"));
}

static void uploadsLetGoOfHostMemory() {
  Rig rig;
  for (size_t bytes : {4, 8, 3, 100}) {
    std::vector<uint8_t> sent(bytes), received(bytes);
    std::iota(sent.begin(), sent.end(), uint8_t(bytes));
    std::vector<uint8_t> reused = sent;
    sim::variable("hostWaits") = 0;
    rig.backend->upload(rig.arena.get(), reused.data(), bytes);
    EXPECT(bytes % 4 != 0 || bytes > 8 || sim::variable("hostWaits") == 0);
    reused.assign(bytes, 0);
    rig.backend->download(received.data(), rig.arena.get(), bytes);
    EXPECT(received == sent);
  }
}

int main() {
  runOnSimulator({theStatusComesBeforeLaterWork,
                  aLaunchHasItsGeometryAndParameters,
                  aHugeLaunchKeepsItsSizesAndFitsTheGrid, entriesShareOneModule,
                  aRejectedModuleShowsTheDriversLog, uploadsLetGoOfHostMemory});
}
