// amp-run: trains a module on batches from files.

#include "Feed.h"
#include "Progress.h"
#include "Session.h"
#include "ampc/Tools/Tools.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"

#include <csignal>

namespace cl = llvm::cl;
namespace fs = llvm::sys::fs;
using namespace ampc::run;
using ampc::storage::Error, ampc::storage::TensorFile;

static constexpr const char *kStepsDone = "amp-run:steps";
static constexpr const char *kOverview = R"(Trains a step on batches from files.

  amp-run exported/ images.npy labels.npy --epochs 3 --checkpoint run.safetensors

The model is a folder from step.export(), or an MLIR file. The data is a .npy file
for each input, in order, or safetensors files with a tensor named as each input.
)";

namespace {
struct Options {
  cl::OptionCategory ours{"amp-run options"};
  cl::cat category{ours};
  cl::opt<std::string> model{cl::Positional, cl::Required, category,
                             cl::desc("MODEL")};
  cl::list<std::string> data{cl::Positional, category, cl::desc("[DATA...]")};
  cl::opt<unsigned> epochs{"epochs", category, cl::init(1), cl::value_desc("N"),
                           cl::desc("Passes over the data (default: 1)")};
  cl::opt<uint64_t> steps{"steps", category, cl::value_desc("N"),
                          cl::desc("Batches in all, in place of --epochs")};
  cl::opt<std::string> checkpoint{
      "checkpoint", category, cl::value_desc("FILE"),
      cl::desc(
          "Where to save the state: now and then, at the end, and on Ctrl-C")};
  cl::opt<unsigned> saveEvery{
      "save-every", category, cl::init(1000), cl::value_desc("N"),
      cl::desc("Batches between checkpoints (default: 1000)")};
  cl::opt<bool> resume{"resume", category,
                       cl::desc("Go on from the checkpoint, if there is one")};
  cl::opt<std::string> weights{"weights", category, cl::value_desc("FILE"),
                               cl::desc("A safetensors file with the first "
                                        "value of each parameter and buffer")};
  cl::opt<float> rate{"lr", category, cl::value_desc("RATE"),
                      cl::desc("The learning rate of every optimizer")};
  cl::opt<std::string> device{"device", category, cl::init("cpu"),
                              cl::value_desc("NAME"),
                              cl::desc("cpu (default), cuda or cuda:N")};
  cl::opt<std::string> dtype{
      "dtype", category, cl::value_desc("TYPE"),
      cl::desc("f16 or bf16 (default: as saved, or else bf16)")};
  cl::opt<std::string> level{
      "opt-level", category, cl::value_desc("LEVEL"),
      cl::desc("O0 to O3 (default: as saved, or else O2)")};
  cl::opt<std::string> sizes{
      "sizes", category, cl::value_desc("LIST"),
      cl::desc("The module's symbolic sizes, as in batch=64,length=9")};
  cl::opt<uint64_t> seed{"seed", category, cl::value_desc("N"),
                         cl::desc("For shuffling, and for a new run's weights "
                                  "and dropout (default: 0)")};
  cl::opt<bool> inOrder{"no-shuffle", category,
                        cl::desc("Take examples in the files' order")};
  cl::opt<bool> noRepair{"no-repair", category,
                         cl::desc("Widen no op that overflows")};
};

volatile std::sig_atomic_t stoppedBy = 0;
} // namespace

static void checkOptions(const Options &options) {
  if (options.steps.getNumOccurrences() && options.epochs.getNumOccurrences())
    throw Error("give --steps or --epochs, but not both");
  if (options.resume && options.checkpoint.empty())
    throw Error("--resume needs --checkpoint");
  if (options.saveEvery == 0)
    throw Error("--save-every must be at least 1");
  if (!(options.rate >= 0))
    throw Error("--lr must not be negative");
  if (!options.resume && fs::exists(options.checkpoint))
    throw Error(options.checkpoint + " exists. Add --resume to go on from it, "
                                     "or name another file");
}

/// The state that the run starts from, or nothing.
static std::string findState(const Options &options) {
  if (options.resume && fs::exists(options.checkpoint))
    return options.checkpoint;
  return fs::is_directory(options.model) ? options.model + "/state.safetensors"
                                         : "";
}

static Session::Settings chooseSettings(const Options &options,
                                        const std::string &state) {
  std::string name =
      options.model + (fs::is_directory(options.model) ? "/model.mlir" : "");
  auto source = llvm::MemoryBuffer::getFile(name);
  if (!source)
    throw Error("cannot read " + name + ": " + source.getError().message());
  // A later card runs that target too.
  std::string pipeline =
      options.device.starts_with("cuda") ? "target=sm_80 " : "";
  if (!state.empty()) {
    char *saved = nullptr;
    check(ampc_checkpoint_options(state.c_str(), &saved));
    pipeline += saved;
    ampc_text_destroy(saved);
  }
  for (const cl::opt<std::string> *option :
       {&options.dtype, &options.level, &options.sizes})
    if (!option->empty())
      pipeline += " " + option->ArgStr.str() + "=" + *option;
  return {(*source)->getBuffer().str(),
          name,
          llvm::StringRef(pipeline).trim().str(),
          options.device,
          !options.noRepair,
          Progress::say};
}

static int train(const Options &options) {
  checkOptions(options);
  std::vector<TensorFile> files;
  for (const std::string &path : options.data)
    files.push_back(TensorFile::open(path));
  std::string statePath = findState(options);
  bool resumes = !statePath.empty() && statePath == options.checkpoint;
  Session session(chooseSettings(options, statePath));
  std::optional<TensorFile> state;
  if (!statePath.empty()) {
    session.restore(statePath);
    state = TensorFile::open(statePath);
  }
  if (!resumes && !options.weights.empty())
    session.loadWeights(TensorFile::open(options.weights), options.weights);
  else if (!state)
    session.randomizeWeights(options.seed);
  if (options.rate.getNumOccurrences())
    session.setLearningRate(options.rate);

  Feed feed(
      session.slotsWith(AMPC_ROLE_INPUT), files, state ? &*state : nullptr,
      options.inOrder ? std::nullopt : std::optional<uint64_t>(options.seed));
  int64_t done = 0;
  if (const auto *saved = resumes ? state->find(kStepsDone) : nullptr;
      saved && !saved->data.empty())
    saved->convert(0, 1, AMPC_I64, reinterpret_cast<std::byte *>(&done));
  done = std::max<int64_t>(done, 0);
  auto total = int64_t(options.steps.getNumOccurrences()
                           ? options.steps
                           : uint64_t(options.epochs) * feed.batchesPerEpoch());
  auto save = [&] {
    std::vector<ampc_named_tensor> extras = feed.inputsFromState();
    extras.push_back({kStepsDone, {&done, AMPC_I64, 0, nullptr}});
    if (!options.checkpoint.empty())
      session.save(options.checkpoint, extras);
  };

  for (int signal : {SIGINT, SIGTERM})
    std::signal(signal, [](int number) { stoppedBy = number; });
  // A file that cannot be written shows now, and not after hours of work.
  save();
  Progress progress(done, total);
  try {
    while (done < total && !stoppedBy) {
      progress.note(session.step(done, feed.batchAt(done)));
      if (++done % options.saveEvery == 0)
        save();
    }
  } catch (const Error &error) {
    // A bad batch has changed no weight, so the work before it is worth
    // keeping.
    save();
    throw Error("step " + std::to_string(done) + ": " + error.what());
  }
  save();
  Progress::say("");
  llvm::outs() << progress.summary() << '\n';
  if (stoppedBy)
    return 128 + stoppedBy;
  if (!progress.hasApplied() && progress.skips() > 0)
    throw Error("every update was skipped");
  return 0;
}

int ampc_run_main(int argc, char **argv) {
  Options options;
  cl::HideUnrelatedOptions(options.ours);
  if (!cl::ParseCommandLineOptions(argc, argv, kOverview, &llvm::errs()))
    return 2;
  try {
    return train(options);
  } catch (const std::exception &error) {
    Progress::say(std::string("amp-run: ") + error.what());
    return 1;
  }
}
