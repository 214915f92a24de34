// Trains fashion.mlir in bf16 on Zalando Research's Fashion-MNIST, and prints
// its accuracy on the test images.
//
//   train-fashion fashion.mlir /usr/share/datasets/fashion-mnist

#include <ampc-c/ampc.h>
#include <zlib.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <random>
#include <span>
#include <sstream>
#include <tuple>
#include <vector>

constexpr int64_t kBatch = 100, kPixels = 784, kHidden = 256, kClasses = 10;
constexpr int kEpochs = 5;

[[noreturn]] static void fail(const std::string &message) {
  std::fprintf(stderr, "%s\n", message.c_str());
  std::exit(1);
}

static void check(ampc_error *error) {
  if (error)
    fail(ampc_error_message(error));
}

static std::vector<uint8_t> readIdx(const std::string &path, long header,
                                    size_t count) {
  std::vector<uint8_t> bytes(count);
  gzFile file = gzopen(path.c_str(), "rb");
  if (!file || gzseek(file, header, SEEK_SET) != header ||
      gzread(file, bytes.data(), count) != int(count))
    fail("cannot read " + path);
  gzclose(file);
  return bytes;
}

struct Data {
  Data(const std::string &stem, size_t count)
      : pixels(readIdx(stem + "-images-idx3-ubyte.gz", 16, count * kPixels)),
        labels(readIdx(stem + "-labels-idx1-ubyte.gz", 8, count)),
        order(count) {
    std::iota(order.begin(), order.end(), 0);
  }

  std::vector<uint8_t> pixels, labels;
  std::vector<size_t> order;
};

/// Takes a step on the examples from `first`, and returns how many it got
/// right.
static int step(ampc_trainer *trainer, const ampc_program *program,
                const Data &data, size_t first, float rate) {
  std::vector<float> images, logits(kBatch * kClasses);
  std::vector<int64_t> labels;
  for (size_t example : std::span(data.order).subspan(first, kBatch)) {
    for (uint8_t pixel :
         std::span(data.pixels).subspan(example * kPixels, kPixels))
      images.push_back(float(pixel) / 127.5F - 1);
    labels.push_back(data.labels[example]);
  }
  const int64_t imageShape[] = {kBatch, kPixels},
                logitShape[] = {kBatch, kClasses};
  ampc_tensor inputs[] = {{images.data(), AMPC_F32, 2, imageShape},
                          {labels.data(), AMPC_I64, 1, &kBatch}};
  ampc_tensor outputs[] = {{}, {logits.data(), AMPC_F32, 2, logitShape}};
  check(ampc_trainer_write(trainer, "adam:lr", &rate, sizeof(rate)));
  check(ampc_trainer_step(trainer, program, inputs, 2, outputs, 2));

  int right = 0;
  for (int64_t row = 0; row < kBatch; ++row) {
    std::span scores = std::span(logits).subspan(row * kClasses, kClasses);
    right += std::ranges::max_element(scores) - scores.begin() == labels[row];
  }
  return right;
}

int main(int argc, char **argv) {
  if (argc != 3)
    fail("usage: train-fashion fashion.mlir FOLDER");
  std::ostringstream text;
  if (!(text << std::ifstream(argv[1]).rdbuf()))
    fail(std::string("cannot read ") + argv[1]);
  Data train(std::string(argv[2]) + "/train", 60000);
  Data test(std::string(argv[2]) + "/t10k", 10000);

  ampc_program *program = nullptr;
  ampc_trainer *trainer = nullptr;
  check(ampc_compile(text.str().data(), text.str().size(), argv[1],
                     "dtype=bf16", &program));
  check(ampc_trainer_create("cpu", &trainer));
  check(ampc_trainer_load(trainer, program));
  std::mt19937 random(0); // NOLINT(bugprone-random-generator-seed)
  for (auto [name, rows, columns] :
       {std::tuple("w1", kPixels, kHidden), {"w2", kHidden, kClasses}}) {
    std::normal_distribution<float> normal(0, 1 / std::sqrt(float(rows)));
    std::vector<float> weights(rows * columns);
    std::ranges::generate(weights, [&] { return normal(random); });
    check(ampc_trainer_write(trainer, name, weights.data(),
                             weights.size() * sizeof(float)));
  }

  size_t count = train.order.size();
  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    std::ranges::shuffle(train.order, random);
    for (size_t first = 0; first < count; first += kBatch) {
      float progress = (float(epoch) + float(first) / float(count)) / kEpochs;
      step(trainer, program, train, first, 2e-3F * (1 - progress));
    }
  }
  // At a rate of zero, a step changes no weight.
  int right = 0;
  for (size_t first = 0; first < test.order.size(); first += kBatch)
    right += step(trainer, program, test, first, 0);
  std::printf("test accuracy: %.2f%%\n",
              100.0 * right / double(test.order.size()));
  ampc_trainer_destroy(trainer);
  ampc_program_destroy(program);
}
