// amp-run: trains a module on batches from files.

#include "Place.h"
#include "Progress.h"
#include "Session.h"
#include "ampc/Tools/Tools.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"

#include <cmath>
#include <csignal>

namespace cl = llvm::cl;
namespace fs = llvm::sys::fs;
using namespace ampc::run;
using ampc::storage::Error, ampc::storage::TensorFile;

static constexpr const char *kOverview = R"(Trains a step on batches from files.

  amp-run exported/ images.npy labels.npy --epochs 3 --checkpoint run.safetensors

The model is a folder from step.export(), or an MLIR file. The data is a .npy file
for each input, in order, or safetensors files with a tensor named as each input.
Several files with the same names are shards of one data set.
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
                      cl::desc("A constant learning rate for every optimizer, "
                               "in place of the schedule")};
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
  cl::opt<uint64_t> seed{
      "seed", category, cl::value_desc("N"),
      cl::desc("For shuffling, and for a new run's weights "
               "and dropout (default: as saved, or else 0)")};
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
  if (!(options.rate >= 0) || std::isinf(options.rate))
    throw Error("--lr must be finite, and not negative");
  if (!options.resume && fs::exists(options.checkpoint))
    throw Error(options.checkpoint + " exists. Add --resume to go on from it, "
                                     "or name another file");
}

/// The state that the run starts from, or nothing.
static std::string findState(const Options &options) {
  if (options.resume && fs::exists(options.checkpoint))
    return options.checkpoint;
  if (fs::is_directory(options.model))
    return options.model + "/state.safetensors";
  llvm::SmallString<0> beside(llvm::sys::path::parent_path(options.model));
  llvm::sys::path::append(beside, "state.safetensors");
  bool isExport = llvm::sys::path::filename(options.model) == "model.mlir" &&
                  fs::exists(beside);
  return isExport ? std::string(beside) : "";
}

static Session::Settings chooseSettings(const Options &options,
                                        const std::string &state,
                                        const std::string &sizes) {
  std::string name =
      options.model + (fs::is_directory(options.model) ? "/model.mlir" : "");
  auto source = llvm::MemoryBuffer::getFile(name);
  if (!source)
    throw Error("cannot read " + name + ": " + source.getError().message());
  std::string pipeline;
  if (!state.empty()) {
    char *saved = nullptr;
    check(ampc_checkpoint_options(state.c_str(), &saved));
    pipeline += saved;
    ampc_text_destroy(saved);
  }
  for (const cl::opt<std::string> *option : {&options.dtype, &options.level})
    if (!option->empty())
      pipeline += " " + option->ArgStr.str() + "=" + *option;
  if (!sizes.empty())
    pipeline += " sizes=" + sizes;
  return {(*source)->getBuffer().str(),
          name,
          llvm::StringRef(pipeline).trim().str(),
          options.device,
          !options.noRepair,
          Progress::say};
}

/// For a run with no state and no weights.
static void drawWeights(Session &session, const Options &options) {
  // PyTorch's initial values, such as the ones of a norm, are not in the IR.
  for (const ampc_slot &slot : session.slotsWith(AMPC_ROLE_HYPERPARAMETER))
    if (llvm::StringRef(slot.name).contains("param_groups["))
      throw Error(options.model +
                  " comes from PyTorch, and does not hold its weights. Name "
                  "the folder that step.export() wrote, or give --weights");
  session.randomizeWeights(options.seed);
}

static void requireLearningRate(const Session &session) {
  std::vector<ampc_slot> slots = session.slotsWith(AMPC_ROLE_HYPERPARAMETER);
  std::erase_if(slots, [](const ampc_slot &slot) {
    return !std::string_view(slot.name).ends_with(":lr");
  });
  if (!session.scheduledUpdates() && !slots.empty() &&
      llvm::all_of(slots, [&](const ampc_slot &slot) {
        return session.read(slot.name) == 0;
      }))
    throw Error("the saved learning rate is 0 and has no schedule, so nothing "
                "would be learnt. Give --lr, or export a step that was given "
                "its scheduler");
}

static int64_t readCount(const TensorFile &state, const char *name) {
  int64_t count = 0;
  if (const auto *saved = state.find(name); saved && !saved->data.empty())
    saved->convert(0, 1, AMPC_I64, reinterpret_cast<std::byte *>(&count));
  return std::max<int64_t>(count, 0);
}

/// The updates that so many more batches give, if none is skipped.
static int64_t updatesIn(int64_t batches, TensorFile &state) {
  uint64_t window = 1;
  llvm::to_integer(state.metadata["accumulate"], window);
  uint64_t held = readCount(state, "amp:window");
  return int64_t((std::max<int64_t>(batches, 0) + held) /
                 std::max<uint64_t>(window, 1));
}

static void requireSchedule(const Session &session, int64_t updates) {
  if (auto left = session.scheduledUpdates(); left && updates > *left)
    throw Error(llvm::formatv(
        "the run has {0} updates to go, but the exported schedule has only {1} "
        "left. Run fewer steps, export a longer schedule with "
        "step.export(..., updates=N), or give a constant --lr",
        updates, *left));
}

/// The count of steps at which the run ends.
static int64_t findEnd(const Options &options, const Place &place) {
  bool countsSteps = options.steps.getNumOccurrences();
  uint64_t asked = countsSteps ? options.steps : uint64_t(options.epochs);
  uint64_t begun = countsSteps ? place.stepsDone() : place.epochsBegun();
  if (begun > asked)
    throw Error(llvm::formatv(
        "the checkpoint has reached {0} {1}, but the run ends with {0} {2}. "
        "--{0}s counts from the start of the first run",
        countsSteps ? "step" : "epoch", begun, asked));
  return countsSteps ? int64_t(asked) : place.stepsAfter(int64_t(asked));
}

static int train(const Options &options) {
  checkOptions(options);
  Dataset dataset(std::vector(options.data.begin(), options.data.end()));
  std::string statePath = findState(options);
  bool resumes = !statePath.empty() && statePath == options.checkpoint;
  std::optional<TensorFile> state;
  if (!statePath.empty())
    state = TensorFile::open(statePath);
  Place place = resumes ? Place(*state) : Place();
  std::optional<uint64_t> seed = place.chooseOrder(
      options.seed.getNumOccurrences() ? std::optional<uint64_t>(options.seed)
                                       : std::nullopt,
      options.inOrder.getNumOccurrences() ? std::optional(!options.inOrder)
                                          : std::nullopt);
  Session session(
      chooseSettings(options, statePath, place.chooseSizes(options.sizes)));
  if (state)
    session.restore(statePath);
  if (!resumes && !options.weights.empty())
    session.loadWeights(TensorFile::open(options.weights), options.weights);
  else if (!state)
    drawWeights(session, options);
  if (options.rate.getNumOccurrences())
    session.setLearningRate(options.rate);
  else if (state)
    requireLearningRate(session);

  std::vector<ampc_slot> inputs = session.slotsWith(AMPC_ROLE_INPUT);
  Feed feed(inputs, dataset.arraysFor(inputs, state ? &*state : nullptr), seed);
  place.enter(feed);
  int64_t total = findEnd(options, place);
  if (state)
    requireSchedule(session, updatesIn(total - place.stepsDone(), *state));
  auto save = [&] {
    std::vector<ampc_named_tensor> extras;
    if (state)
      extras = feed.inputsReplacing(*state);
    place.addTo(extras);
    if (!options.checkpoint.empty())
      session.save(options.checkpoint, extras);
  };

  for (int signal : {SIGINT, SIGTERM})
    std::signal(signal, [](int number) { stoppedBy = number; });
  // A file that cannot be written shows now, and not after hours of work.
  save();
  Progress progress(place.stepsDone(), total);
  try {
    while (place.stepsDone() < total && !stoppedBy) {
      progress.note(session.step(place.stepsDone(), place.nextBatch(feed)));
      place.advance();
      if (place.stepsDone() % options.saveEvery == 0)
        save();
    }
  } catch (const Error &error) {
    // A bad batch has changed no weight, so the work before it is worth
    // keeping.
    save();
    throw Error("step " + std::to_string(place.stepsDone()) + ": " +
                error.what());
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
