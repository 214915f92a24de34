// Runs single commands on the CPU back end, in memory that exposes any stray
// access: gaps and workspace hold NaNs, and each buffer ends at a guard page.

#ifndef AMPC_TEST_RUNTIME_CPU_HARNESS_H
#define AMPC_TEST_RUNTIME_CPU_HARNESS_H

#include "ampc/Runtime/Backend.h"

#include <random>

extern "C" void omp_set_num_threads(int threads);

namespace ampc::test {

using namespace runtime;

constexpr std::array kFloatTypes{AMPC_F32, AMPC_BF16, AMPC_F16};

void expect(bool condition, const std::string &what);
bool isEmulated();
/// Whether to skip the next costly case, as an emulator skips most.
bool isLeftOut();
/// The largest relative error of rounding to `type`.
double roundoff(ampc_type type);

class Generator {
public:
  explicit Generator(uint64_t seed) : engine(seed) {}

  int64_t between(int64_t low, int64_t high) {
    return low + int64_t(engine() % (high - low + 1));
  }
  bool coin() { return between(0, 1); }
  /// Exact in every floating-point type.
  double number() { return between(-128, 128) / 128.0; }

private:
  std::mt19937_64 engine;
};

class Harness {
public:
  Harness();
  ~Harness();

  /// A new base, filled with ones in every bit.
  Address allocate(int64_t bytes);
  std::byte *operator[](Address address) const {
    return bases[address.base] + address.offset;
  }

  template <size_t Rank>
  Strided<Rank> allocate(ampc_type type, std::array<int64_t, Rank> shape,
                         std::array<int64_t, Rank> strides) {
    int64_t elements = 1;
    for (size_t i = 0; i < Rank; ++i)
      elements += (shape[i] - 1) * strides[i];
    return {allocate(elements * byteWidth(type)), type, strides};
  }

  template <size_t Rank>
  double get(const Strided<Rank> &tensor,
             std::array<int64_t, Rank> index) const {
    return read(locate(tensor, index), tensor.type);
  }

  /// `value` must be exact in the tensor's type.
  template <size_t Rank>
  void set(const Strided<Rank> &tensor, std::array<int64_t, Rank> index,
           double value) {
    write(locate(tensor, index), tensor.type, value);
  }

  void prepare(std::vector<Command> commands);
  void run();
  /// The bytes of every base.
  std::vector<std::byte> snapshot() const;

  Program program;
  std::unique_ptr<Backend> backend;
  std::vector<std::byte *> bases;

private:
  template <size_t Rank>
  std::byte *locate(const Strided<Rank> &tensor,
                    std::array<int64_t, Rank> index) const {
    int64_t offset = 0;
    for (size_t i = 0; i < Rank; ++i)
      offset += index[i] * tensor.strides[i];
    return (*this)[tensor.address] + offset * byteWidth(tensor.type);
  }

  static double read(const std::byte *from, ampc_type type);
  static void write(std::byte *to, ampc_type type, double value);
  std::span<std::byte> mapGuarded(size_t bytes);

  std::unique_ptr<Executable> executable;
  std::span<std::byte> workspace;
  std::vector<std::span<std::byte>> buffers, mappings;
};

void testCommands();
void testMatmul();
void testIntegerMatmul();
void testAttention();
void testConvolution();

} // namespace ampc::test

#endif // AMPC_TEST_RUNTIME_CPU_HARNESS_H
