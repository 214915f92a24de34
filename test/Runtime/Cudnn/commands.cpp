// Runs attention commands on the CUDA back end, against the simulated cuDNN.

#include "Commands.h"
#include "../../CAPI/Support.h"
#include "Floats.h"
#include "Simulator.h"
#include "ampc/ABI/Random.h"
#include "ampc/Runtime/Backend.h"

#include <cmath>
#include <cstring>
#include <dlfcn.h>
#include <random>

using namespace ampc::runtime;
using Index = std::array<int64_t, 4>;

namespace {

/// Both directions of a layer, over an arena of random numbers.
struct Rig {
  explicit Rig(const Layer &layer)
      : layer(layer), elements(layer.arenaBytes / 2) {
    program.target = {80};
    program.train.commands = {layer.backward.forward, layer.backward};
    arena = backend->allocate(layer.arenaBytes);
    std::mt19937 random(layer.arenaBytes);
    auto *narrow = isHalf() ? sim::roundToHalf : sim::roundToBrain;
    for (uint16_t &element : elements)
      element = narrow(double(random() % 257) / 64 - 2);
    backend->upload(arena, elements.data(), layer.arenaBytes);
  }

  ~Rig() {
    executable.reset();
    backend->release(arena);
    if (workspace)
      backend->release(workspace);
  }

  void run() {
    executable = backend->prepare(program, program.train);
    workspace = backend->allocate(executable->workspaceBytes());
    executable->run({&arena, 1}, workspace);
    backend->download(elements.data(), arena, layer.arenaBytes);
  }

  bool isHalf() const { return layer.backward.forward.query.type == AMPC_F16; }

  double get(const Strided<4> &tensor, const Index &index) const {
    uint16_t bits = elements.at(std::inner_product(index.begin(), index.end(),
                                                   tensor.strides.begin(),
                                                   tensor.address.offset / 2));
    return isHalf() ? sim::widenHalf(bits) : sim::widenBrain(bits);
  }

  /// What dropout multiplies a weight by.
  double dropoutAt(int64_t index) const {
    const Attention &f = layer.backward.forward;
    if (!f.randomKey)
      return 1;
    uint64_t key = 0;
    std::memcpy(&key, &elements[f.randomKey->offset / 2], sizeof(key));
    return ampc::random::uniform(key, index) < f.dropout ? 0
                                                         : 1 / (1 - f.dropout);
  }

  double errorOfHead(int64_t b, int64_t h) const;
  bool isRight() const;

  Layer layer;
  /// The host's copy of the arena.
  std::vector<uint16_t> elements;
  std::unique_ptr<Backend> backend{
      reinterpret_cast<decltype(&ampc_create_backend)>(
          dlsym(dlopen(BACKEND, RTLD_NOW), "ampc_create_backend"))(1)};
  Program program;
  std::unique_ptr<Executable> executable;
  std::byte *arena, *workspace = nullptr;
};

} // namespace

using Matrix = std::vector<std::vector<double>>;

static Matrix transpose(const Matrix &a) {
  Matrix out(a[0].size(), std::vector<double>(a.size()));
  for (size_t i = 0; i < a.size(); ++i)
    for (size_t j = 0; j < a[0].size(); ++j)
      out[j][i] = a[i][j];
  return out;
}

static double dot(const std::vector<double> &a, const std::vector<double> &b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

static Matrix multiply(const Matrix &a, const Matrix &b) {
  Matrix out(a.size());
  for (const auto &column : transpose(b))
    for (size_t i = 0; i < a.size(); ++i)
      out[i].push_back(dot(a[i], column));
  return out;
}

/// The largest difference from attention and its gradients in doubles.
double Rig::errorOfHead(int64_t b, int64_t h) const {
  const AttentionGradient &g = layer.backward;
  const Attention &f = g.forward;
  auto read = [&](const Strided<4> &tensor, size_t rows, size_t width) {
    Matrix matrix(rows);
    for (size_t i = 0; i < rows; ++i)
      for (size_t j = 0; j < width; ++j)
        matrix[i].push_back(get(tensor, {b, int64_t(i), h, int64_t(j)}));
    return matrix;
  };
  Matrix q = read(f.query, f.queries, f.keyWidth);
  Matrix k = read(f.key, f.keys, f.keyWidth);
  Matrix v = read(f.value, f.keys, f.valueWidth);
  Matrix dOut = read(g.outGradient, f.queries, f.valueWidth);

  Matrix weights = multiply(q, transpose(k));
  Matrix dScores = multiply(dOut, transpose(v));
  for (int64_t i = 0; i < f.queries; ++i) {
    std::vector<double> &row = weights[i];
    int64_t first = ((b * f.heads + h) * f.queries + i) * f.keys;
    for (int64_t j = 0; j < f.keys; ++j) {
      double bias = f.mask ? get(*f.mask, {b, h, i, j}) : 0;
      row[j] = f.causal && j > i ? 0 : std::exp(row[j] * f.scale + bias);
      dScores[i][j] *= dropoutAt(first + j);
    }
    double sum = std::reduce(row.begin(), row.end());
    double mean = dot(row, dScores[i]) / sum;
    for (int64_t j = 0; j < f.keys; ++j) {
      dScores[i][j] = f.scale * row[j] / sum * (dScores[i][j] - mean);
      row[j] *= dropoutAt(first + j) / sum;
    }
  }

  double error = 0;
  for (const auto &[tensor, expected] :
       {std::pair(f.out, multiply(weights, v)),
        std::pair(g.queryGradient, multiply(dScores, k)),
        std::pair(g.keyGradient, multiply(transpose(dScores), q)),
        std::pair(g.valueGradient, multiply(transpose(weights), dOut))}) {
    Matrix found = read(tensor, expected.size(), expected[0].size());
    for (size_t i = 0; i < found.size(); ++i)
      for (size_t j = 0; j < found[0].size(); ++j) {
        double difference = std::abs(found[i][j] - expected[i][j]);
        error = std::isnan(difference) ? INFINITY : std::max(error, difference);
      }
  }
  return error;
}

bool Rig::isRight() const {
  // One spacing of the type at 8, which few of the gradients exceed.
  double tolerance = isHalf() ? 0x1p-7 : 0x1p-4;
  for (int64_t b = 0; b < layer.backward.forward.batch; ++b)
    for (int64_t h = 0; h < layer.backward.forward.heads; ++h)
      if (errorOfHead(b, h) > tolerance)
        return false;
  return true;
}

static const Layer kPlain({}, AMPC_BF16, Arrangement::Packed, /*causal=*/true);

static void testNumbers() {
  std::mt19937 random(0); // NOLINT(bugprone-random-generator-seed)
  auto upTo = [&](int64_t most) { return int64_t(1 + random() % most); };
  for (int i = 0; i < 36; ++i) {
    Sizes sizes{upTo(2),     upTo(3),     1 + upTo(8),
                1 + upTo(8), 8 * upTo(3), 8 * upTo(3)};
    Rig rig({sizes, i % 2 ? AMPC_F16 : AMPC_BF16, Arrangement(i % 3),
             /*causal=*/i % 4 < 2});
    rig.run();
    EXPECT(rig.isRight());
  }
}

/// A head counts as at least 128 by 128 scores, so each of these takes two
/// slices. They overlap, and the second starts within a group of random
/// numbers.
static void testSlices() {
  for (auto [batch, heads] : {std::pair(5463, 3), {1, 16387}}) {
    sim::reset();
    Rig rig(
        Layer({batch, heads, 3, 5, 8, 8}, AMPC_F16, Arrangement::Packed, false)
            .withMask(AMPC_F16, {true, true, false})
            .withDropout());
    rig.run();
    EXPECT(sim::variable("cudnnPlans") == 2);
    EXPECT(sim::variable("cudnnRuns") == 4);
    EXPECT(rig.isRight());
  }
}

/// The simulated library must go by the strides that it is given.
static void testWrongStrides() {
  for (auto wrong : {&Attention::query, &Attention::key, &Attention::value}) {
    Rig rig(kPlain);
    auto &gradient = std::get<AttentionGradient>(rig.program.train.commands[1]);
    (gradient.forward.*wrong).strides[1] -= 8;
    rig.run();
    EXPECT(!rig.isRight());
  }
}

static void testStridesOfSingleItems() {
  Layer layer({.batch = 1, .heads = 1}, AMPC_F16, Arrangement::Packed, true);
  layer.backward.forward.key.strides[0] = 3;
  layer.backward.forward.key.strides[2] = 1;
  Rig rig(layer);
  rig.run();
  EXPECT(rig.isRight());
}

static void testSharedPlansAndReplay() {
  sim::reset();
  Rig rig(kPlain);
  std::vector<Command> &commands = rig.program.train.commands;
  commands = {commands[0], commands[0], commands[1], commands[1]};
  rig.run();
  rig.executable->run({&rig.arena, 1}, rig.workspace);
  rig.backend->drain();
  EXPECT(sim::variable("cudnnPlans") == 2);
  EXPECT(sim::variable("calls:cudnnCreate") == 1);
  EXPECT(sim::variable("calls:cudnnBackendExecute") == 4);
  EXPECT(sim::variable("cudnnRuns") == 8);
  EXPECT(rig.isRight());
}

/// Runs a changed layer, with a setting of the simulator.
static void expectOutcome(const std::string &expected,
                          void (*change)(AttentionGradient &),
                          const char *setting = "none", int64_t value = 1) {
  sim::reset();
  sim::variable(setting) = value;
  Layer layer = kPlain;
  if (change)
    change(layer.backward);
  std::string found = "no error";
  try {
    Rig(layer).run();
  } catch (const Refusal &refusal) {
    found = ampc::optionAvoiding(refusal.call) + std::string(", as ") +
            refusal.what();
  } catch (const Error &error) {
    found = error.what();
  }
  bool refused = found.starts_with("attention=generated, as ");
  if (found.find(expected) == std::string::npos ||
      refused == expected.ends_with(" failed"))
    fail(__FILE__, __LINE__, found.c_str());
  EXPECT(sim::variable("liveHandles") == 0);
}

static void testRefusals() {
  using G = AttentionGradient;
  expectOutcome("scale", [](G &g) { g.forward.scale = 0; });
  expectOutcome("bf16", [](G &g) { g.forward.out.type = AMPC_F32; });
  expectOutcome("bf16", [](G &g) { g.keyGradient.type = AMPC_F32; });
  expectOutcome("aligned", [](G &g) { g.forward.key.address.offset += 8; });
  expectOutcome("aligned", [](G &g) { g.outGradient.strides[1] += 4; });
  expectOutcome("aligned", [](G &g) { g.forward.valueWidth = 4; });
  expectOutcome(
      "equal to 128", [](G &g) { g.forward.keyWidth = 136; }, "capability", 80);

  expectOutcome("is older than", nullptr, "cudnnVersion", 91500);
  expectOutcome("No valid engine", nullptr, "cudnnRefuseIn", 1);
  expectOutcome("No valid engine", nullptr, "cudnnRefuseIn", 2);
  expectOutcome("cudnnCreate failed with", nullptr, "fail:cudnnCreate", 1001);
  expectOutcome("plans", nullptr, "fail:cudnnBackendFinalize", 4000);
}

/// Once a program is loaded, a failure is an error.
static void testFailures() {
  expectOutcome("cudnnSetStream failed", nullptr, "fail:cudnnSetStream", 4000);
  expectOutcome("a call of cuDNN failed", nullptr, "fail:cudnnBackendExecute",
                5000);
}

int main() {
  testNumbers();
  testSlices();
  testWrongStrides();
  testStridesOfSingleItems();
  testSharedPlansAndReplay();
  testRefusals();
  testFailures();
}
