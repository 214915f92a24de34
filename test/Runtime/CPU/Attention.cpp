// Attention and its gradients against loops in double precision.

#include "Harness.h"
#include "ampc/ABI/Random.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

namespace ampc::test {
namespace {

using Index = std::array<int64_t, 4>;

template <typename Visit>
void forEachIndex(Index shape, Visit visit) {
  for (int64_t i = 0; i < shape[0]; ++i)
    for (int64_t j = 0; j < shape[1]; ++j)
      for (int64_t k = 0; k < shape[2]; ++k)
        for (int64_t l = 0; l < shape[3]; ++l)
          visit(Index{i, j, k, l});
}

/// A dense [batch, position, head, feature] tensor of the reference.
struct Tensor {
  Index shape;
  std::vector<double> values =
      std::vector<double>(shape[0] * shape[1] * shape[2] * shape[3]);

  double &operator[](Index i) {
    return values[((i[0] * shape[1] + i[1]) * shape[2] + i[2]) * shape[3] +
                  i[3]];
  }
};

class Case {
public:
  Case(Generator &random, ampc_type type, const Attention &settings)
      : gradient{settings, {}, {}, {}, {}}, random(random), type(type) {
    op.scale = 2 / std::sqrt(op.keyWidth);
    op.query = input(query);
    op.key = input(key);
    op.value = input(value);
    op.out = output(out);
    op.statistics = harness.allocate(op.batch * op.heads * op.queries * 8);
    if (op.dropout > 0) {
      op.randomKey = harness.allocate(sizeof(kRandomKey));
      std::memcpy(harness[*op.randomKey], &kRandomKey, sizeof(kRandomKey));
    }
    gradient.outGradient = input(outGradient);
    gradient.queryGradient = output(queryGradient);
    gradient.keyGradient = output(keyGradient);
    gradient.valueGradient = output(valueGradient);
  }

  /// A mask in a random layout, in which some rows hide every key.
  void addMask() {
    Index shape{op.batch, op.heads, op.queries, op.keys}, strides{};
    int64_t size = 1;
    for (int i : random.coin() ? Index{3, 2, 1, 0} : Index{2, 3, 0, 1})
      if (random.between(0, 3) > 0)
        strides[i] = std::exchange(size, size * shape[i]);
    op.mask = harness.allocate(AMPC_F32, shape, strides);
    double hidden = random.coin() ? -INFINITY : -FLT_MAX;
    forEachIndex(shape, [&](Index i) {
      bool hides = i[2] % 7 == 3 || random.between(0, 3) == 0 ||
                   (i[2] % 7 == 5 && i[3] < op.keys - 2);
      harness.set(*op.mask, i, hides ? hidden : 4 * random.number());
    });
  }

  /// Padding at both ends, and perhaps a window. Some queries see no key.
  void addBands() {
    Index shape{op.batch, op.heads, op.queries, op.keys};
    op.mask = harness.allocate(AMPC_F32, shape,
                               Index{op.queries * op.keys, 0, op.keys, 1});
    double hidden = random.coin() ? -INFINITY : -FLT_MAX;
    int64_t window = random.coin() ? op.keys : random.between(0, op.keys / 4);
    for (int64_t batch = 0; batch < op.batch; ++batch) {
      int64_t begin = random.between(0, op.keys / 2);
      int64_t end = random.between(begin, op.keys);
      forEachIndex({1, 1, op.queries, op.keys}, [&](Index i) {
        bool sees =
            i[3] >= begin && i[3] < end && std::abs(i[2] - i[3]) <= window;
        harness.set(*op.mask, {batch, 0, i[2], i[3]}, sees ? 0 : hidden);
      });
    }
  }

  void run() {
    omp_set_num_threads(random.between(1, 4));
    harness.prepare({op, gradient});
    harness.run();
    std::vector<std::byte> first = harness.snapshot();
    omp_set_num_threads(random.between(1, 4));
    harness.run();
    expect(first == harness.snapshot(), "attention does not repeat");
  }

  void check() {
    run();
    forEachIndex({op.batch, op.heads, op.queries, 1},
                 [&](Index i) { addReferenceRow(i[0], i[1], i[2]); });
    compare("output", op.out, out);
    compare("query gradient", gradient.queryGradient, queryGradient);
    compare("key gradient", gradient.keyGradient, keyGradient);
    compare("value gradient", gradient.valueGradient, valueGradient);
  }

  bool isFinite(const Strided<4> &tensor, Index shape) const {
    bool finite = true;
    forEachIndex(shape, [&](Index i) {
      finite &= std::isfinite(harness.get(tensor, i));
    });
    return finite;
  }

  Harness harness;
  AttentionGradient gradient;
  Attention &op = gradient.forward;

private:
  static constexpr uint64_t kRandomKey = 0x123456789abcdef1;

  Tensor makeTensor(int64_t positions, int64_t width) const {
    return {{op.batch, positions, op.heads, width}};
  }

  /// Random numbers, with gaps, and with heads inside or outside positions.
  Strided<4> input(Tensor &tensor) {
    auto [batch, positions, heads, width] = tensor.shape;
    int64_t line = width + random.between(0, 2),
            size = positions * heads * line;
    Strided<4> operand = harness.allocate(
        type, tensor.shape,
        random.coin() ? Index{size, heads * line, line, 1}
                      : Index{size, line, positions * line, 1});
    forEachIndex(tensor.shape, [&](Index i) {
      tensor[i] = random.number();
      harness.set(operand, i, tensor[i]);
    });
    return operand;
  }

  Strided<4> output(const Tensor &tensor) {
    auto [batch, positions, heads, width] = tensor.shape;
    return harness.allocate(
        random.coin() ? type : AMPC_F32, tensor.shape,
        Index{positions * heads * width, heads * width, width, 1});
  }

  static double dot(const double *lhs, const double *rhs, int64_t size) {
    return std::inner_product(lhs, lhs + size, rhs, 0.0);
  }

  static void addScaled(double *to, double factor, const double *from,
                        int64_t size) {
    for (int64_t i = 0; i < size; ++i)
      to[i] += factor * from[i];
  }

  std::vector<double> referenceWeights(int64_t b, int64_t h, int64_t q) {
    std::vector<double> weights(op.causal ? std::min(q + 1, op.keys) : op.keys);
    for (int64_t k = 0; k < std::ssize(weights); ++k)
      weights[k] = op.scale * dot(&query[{b, q, h, 0}], &key[{b, k, h, 0}],
                                  op.keyWidth) +
                   (op.mask ? harness.get(*op.mask, {b, h, q, k}) : 0);
    double maximum = std::ranges::max(weights), sum = 0;
    if (maximum == -INFINITY)
      return {};
    for (double &weight : weights) {
      weight = std::exp(weight - maximum);
      sum += weight;
    }
    for (double &weight : weights)
      weight /= sum;
    return weights;
  }

  void addReferenceRow(int64_t b, int64_t h, int64_t q) {
    std::vector<double> weights = referenceWeights(b, h, q), gradients;
    Index row{b, q, h, 0};
    for (int64_t k = 0; k < std::ssize(weights); ++k) {
      Index column{b, k, h, 0};
      uint64_t index = ((b * op.heads + h) * op.queries + q) * op.keys + k;
      double kept = (ampc::random::uniform(kRandomKey, index) >= op.dropout) /
                    (1.0 - op.dropout);
      addScaled(&out[row], weights[k] * kept, &value[column], op.valueWidth);
      addScaled(&valueGradient[column], weights[k] * kept, &outGradient[row],
                op.valueWidth);
      gradients.push_back(
          kept * dot(&outGradient[row], &value[column], op.valueWidth));
    }
    double mean = dot(weights.data(), gradients.data(), weights.size());
    for (int64_t k = 0; k < std::ssize(weights); ++k) {
      Index column{b, k, h, 0};
      double slope = weights[k] * (gradients[k] - mean) * op.scale;
      addScaled(&queryGradient[row], slope, &key[column], op.keyWidth);
      addScaled(&keyGradient[column], slope, &query[row], op.keyWidth);
    }
  }

  void compare(std::string name, const Strided<4> &found, Tensor &expected) {
    double error = 0, norm = 0;
    forEachIndex(expected.shape, [&](Index i) {
      error += std::pow(harness.get(found, i) - expected[i], 2);
      norm += std::pow(expected[i], 2);
    });
    // With one key the gradients of the scores cancel, and leave only noise.
    double floor =
        0.1 * op.batch * op.heads * op.valueWidth * op.queries / op.keys;
    double tolerance = type == AMPC_F32 ? 1e-5 : 2 * roundoff(type);
    for (int64_t number : {op.queries, op.keys, op.keyWidth, op.valueWidth,
                           int64_t(type), int64_t(op.causal)})
      name += " " + std::to_string(number);
    double relative = std::sqrt(error / (norm + floor));
    expect(relative <= tolerance,
           "attention " + name + " is off by " + std::to_string(relative));
  }

  Generator &random;
  ampc_type type;
  Tensor query = makeTensor(op.queries, op.keyWidth), queryGradient = query;
  Tensor key = makeTensor(op.keys, op.keyWidth), keyGradient = key;
  Tensor value = makeTensor(op.keys, op.valueWidth), valueGradient = value;
  Tensor out = makeTensor(op.queries, op.valueWidth), outGradient = out;
};

void checkRandomCase(Generator &random, ampc_type type, int64_t longest) {
  if (isLeftOut())
    return;
  auto length = [&] {
    return random.between(longest > 100 ? longest / 2 : 1, longest);
  };
  Attention settings;
  settings.batch = random.between(1, 2);
  settings.heads = random.between(1, longest > 100 ? 1 : 3);
  settings.queries = length();
  settings.keys = length();
  settings.keyWidth = random.between(1, 70);
  settings.valueWidth = random.between(1, 70);
  settings.causal = random.coin();
  settings.dropout = random.coin() ? 0.25 : 0;
  Case test(random, type, settings);
  if (int64_t mask = random.between(0, 3); mask == 1)
    test.addMask();
  else if (mask > 1)
    test.addBands();
  test.check();
}

/// The check for overflow looks at gradients, so a bad input must spoil them.
void checkWindowCondition(Generator &random, ampc_type type, int operand,
                          double bad) {
  Attention settings;
  settings.queries = settings.keys = 300;
  settings.keyWidth = settings.valueWidth = 8;
  settings.causal = true;
  Case test(random, type, settings);
  std::array operands{test.op.query, test.op.key, test.op.value,
                      test.gradient.outGradient};
  test.harness.set(operands[operand], {0, 270, 0, 3}, bad);
  test.run();
  Index shape{1, 300, 1, 8};
  expect(operand == 3 || !test.isFinite(test.op.out, shape),
         "a non-finite input did not reach the output");
  expect(!test.isFinite(test.gradient.queryGradient, shape) &&
             !test.isFinite(test.gradient.keyGradient, shape),
         "a non-finite input did not reach the gradients");
}

/// A value that is multiplied at all would spoil the result with its NaN.
void checkHiddenKeysAreSkipped(Generator &random, double hidden) {
  Attention settings;
  settings.queries = 40;
  settings.keys = 300;
  settings.keyWidth = settings.valueWidth = 8;
  Case test(random, AMPC_BF16, settings);
  test.op.mask =
      test.harness.allocate(AMPC_F32, Index{1, 1, 40, 300}, Index{0, 0, 0, 1});
  for (int64_t key = 0; key < 300; ++key) {
    bool sees = key >= 64 && key < 128;
    test.harness.set(*test.op.mask, {0, 0, 0, key}, sees ? 0 : hidden);
    if (!sees)
      test.harness.set(test.op.value, {0, key, 0, 0}, NAN);
  }
  test.run();
  expect(test.isFinite(test.op.out, {1, 40, 1, 8}) &&
             test.isFinite(test.gradient.keyGradient, {1, 300, 1, 8}),
         "a hidden key was multiplied");
}

} // namespace

void testAttention() {
  Generator random(1);
  for (ampc_type type : kFloatTypes) {
    for (int trial = 0; trial < 12; ++trial)
      for (int64_t longest : {3, 100})
        checkRandomCase(random, type, longest);
    for (int trial = 0; trial < 10; ++trial)
      checkRandomCase(random, type, 600);
    for (int operand = 0; operand < 4; ++operand)
      for (double bad : {NAN, INFINITY})
        checkWindowCondition(random, type, operand, bad);
  }
  for (double hidden : {-INFINITY, -FLT_MAX, -1e9F})
    checkHiddenKeysAreSkipped(random, hidden);
}

} // namespace ampc::test
