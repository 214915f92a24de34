// Checks matrix products on the simulated cuBLASLt against plain loops.

#include "Rig.h"

#include <cmath>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <numbers>
#include <random>

using namespace ampc::runtime;

static float getElement(ampc_type type, const void *data, int64_t index) {
  if (type == AMPC_F16)
    return static_cast<const __half *>(data)[index];
  if (type == AMPC_BF16)
    return static_cast<const __nv_bfloat16 *>(data)[index];
  return static_cast<const float *>(data)[index];
}

static void setElement(ampc_type type, void *data, int64_t index, float value) {
  if (type == AMPC_F16)
    static_cast<__half *>(data)[index] = value;
  else if (type == AMPC_BF16)
    static_cast<__nv_bfloat16 *>(data)[index] = value;
  else
    static_cast<float *>(data)[index] = value;
}

static std::mt19937 seeded() {
  return std::mt19937(0); // NOLINT(bugprone-random-generator-seed)
}

/// Row-major or column-major, perhaps padded, shifted or shared by the batch.
static Strided<3> drawOperand(std::mt19937 &random, uint32_t base,
                              ampc_type type, int64_t rows, int64_t columns) {
  bool rowMajor = random() % 2;
  int64_t leading = (rowMajor ? columns : rows) + random() % 3;
  int64_t matrix = leading * (rowMajor ? rows : columns) + random() % 3;
  Strided<3> operand{{base, int64_t(random() % 5 * byteWidth(type))},
                     type,
                     {random() % 4 ? matrix : 0, rowMajor ? leading : 1,
                      rowMajor ? 1 : leading}};
  if (rows == 1)
    operand.strides[1] = random() % 3;
  if (columns == 1)
    operand.strides[2] = random() % 3;
  return operand;
}

static Matmul drawMatmul(std::mt19937 &random) {
  Matmul matmul;
  for (int64_t *size : {&matmul.batch, &matmul.m, &matmul.n, &matmul.k})
    *size = 1 + random() % 5;
  auto type = ampc_type(random() % 3);
  matmul.lhs = drawOperand(random, 0, type, matmul.m, matmul.k);
  matmul.rhs = drawOperand(random, 1, type, matmul.k, matmul.n);
  matmul.out = {{0, Rig::kBytes / 2},
                random() % 2 ? type : AMPC_F32,
                {matmul.m * matmul.n, matmul.n, 1}};
  return matmul;
}

static Matmul drawWithEpilogue(std::mt19937 &random) {
  Matmul matmul = drawMatmul(random);
  matmul.batch = 1;
  matmul.n = 8 * (1 + random() % 2);
  matmul.rhs = drawOperand(random, 1, matmul.lhs.type, matmul.k, matmul.n);
  matmul.out.strides = {0, matmul.n, 1};
  unsigned parts = 1 + random() % 3;
  if (parts & 1)
    matmul.bias = {uint32_t(random() % 2), int64_t(4096 + random() % 5 * 4)};
  if (parts & 2)
    matmul.beforeGelu = {0, Rig::kBytes * 3 / 4};
  return matmul;
}

/// Fills memory with numbers whose sums are exact in every type.
static void scatter(Rig &rig, Address address, ampc_type type,
                    std::mt19937 &random) {
  constexpr int kCount = 256;
  std::array<float, kCount> host{};
  for (int i = 0; i < kCount; ++i)
    setElement(type, host.data(), i, (float(random() % 11) - 5) / 4);
  rig.backend->upload(rig.at(address), host.data(), kCount * byteWidth(type));
}

static double gelu(double x) {
  double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  return x * (1 + std::tanh(inner)) / 2;
}

static void expectRightProduct(const Matmul &matmul, std::mt19937 &random) {
  Rig rig;
  ampc_type outType = matmul.out.type;
  scatter(rig, matmul.lhs.address, matmul.lhs.type, random);
  scatter(rig, matmul.rhs.address, matmul.rhs.type, random);
  if (matmul.bias)
    scatter(rig, *matmul.bias, outType, random);
  rig.commands = {matmul};
  rig.run();
  rig.finish();

  auto get = [&](const Strided<3> &operand, int64_t b, int64_t i, int64_t j) {
    auto [batch, row, column] = operand.strides;
    return getElement(operand.type, rig.at(operand.address),
                      b * batch + i * row + j * column);
  };
  for (int64_t b = 0; b < matmul.batch; ++b)
    for (int64_t i = 0; i < matmul.m; ++i)
      for (int64_t j = 0; j < matmul.n; ++j) {
        float sum =
            matmul.bias ? getElement(outType, rig.at(*matmul.bias), j) : 0;
        for (int64_t k = 0; k < matmul.k; ++k)
          sum += get(matmul.lhs, b, i, k) * get(matmul.rhs, b, k, j);
        float out = get(matmul.out, b, i, j);
        if (!matmul.beforeGelu) {
          EXPECT(out == sum);
          continue;
        }
        EXPECT(get({*matmul.beforeGelu, outType, matmul.out.strides}, b, i,
                   j) == sum);
        EXPECT(std::abs(out - gelu(sum)) <= std::abs(gelu(sum)) / 256 + 1e-6);
      }
}

static void expectRightProducts(Matmul (*draw)(std::mt19937 &)) {
  std::mt19937 random = seeded();
  for (int i = 0; i < 300; ++i)
    expectRightProduct(draw(random), random);
}

static void productsMatchTheirStrides() { expectRightProducts(drawMatmul); }

static void epiloguesAddTheBiasAndThenGelu() {
  expectRightProducts(drawWithEpilogue);
}

static void aRefusedBatchRunsAMatrixAtATime() {
  sim::variable("largestBatch") = 1;
  expectRightProducts(drawMatmul);
}

static void productsRunWithoutHeuristics() {
  sim::variable("noHeuristics") = 1;
  expectRightProducts(drawMatmul);
}

/// A row of 4 times a 4x8 matrix.
static Matmul denseMatmul(ampc_type type) {
  Matmul matmul;
  matmul.m = 1;
  matmul.n = 8;
  matmul.k = 4;
  matmul.lhs = {{0, 0}, type, {0, 4, 1}};
  matmul.rhs = {{1, 0}, type, {0, 8, 1}};
  matmul.out = {{0, 256}, type, {0, 8, 1}};
  return matmul;
}

static void partialSumsStayInF32() {
  Rig rig;
  Matmul matmul = denseMatmul(AMPC_F16);
  // The first half of the sum is beyond f16's range.
  std::array<__half, 4> lhs = {60000.0F, 60000.0F, -60000.0F, -59968.0F};
  std::vector<__half> ones(32, 1.0F);
  rig.backend->upload(rig.at(matmul.lhs.address), &lhs, sizeof(lhs));
  rig.backend->upload(rig.at(matmul.rhs.address), ones.data(), 64);
  rig.commands = {matmul};
  rig.run();
  rig.finish();
  EXPECT(getElement(AMPC_F16, rig.at(matmul.out.address), 0) == 32);
}

static void equalProductsShareOneQuery() {
  Rig rig;
  Matmul matmul = denseMatmul(AMPC_BF16), moved = matmul;
  moved.out.address.offset += 256;
  rig.commands = {matmul, moved};
  Program other = rig.program;
  auto first = rig.backend->prepare(rig.program, rig.program.train);
  auto second = rig.backend->prepare(other, other.train);
  EXPECT(sim::variable("heuristicQueries") == 1);
}

static void aRefusedEpilogueNamesItsOption() {
  Rig rig;
  Matmul matmul = denseMatmul(AMPC_BF16);
  matmul.bias = {0, 512};
  rig.commands = {matmul};
  sim::variable("refuseEpilogues") = 1;
  std::string option;
  try {
    rig.run();
  } catch (const Refusal &refusal) {
    option = ampc::optionAvoiding(refusal.call);
  }
  EXPECT(option == "epilogues=false");
}

static void impossibleProductsAreExplained() {
  Rig rig;
  Matmul matmul = denseMatmul(AMPC_F32);
  rig.commands = {matmul};
  sim::variable("largestBatch") = 0;
  EXPECT(errorOf([&] { rig.run(); }) ==
         "cuBLASLt has no algorithm on cuda:0 for a 1x4 by 4x8 matrix product");
  matmul.rhs.strides = {0, 16, 2};
  rig.commands = {matmul};
  EXPECT(errorOf([&] {
           rig.run();
         }).ends_with("neither row-major nor column-major"));
}

/// Cut to 32 bits, each of these would fit the rig's memory.
static void hugeSizesReachTheLibraryWhole() {
  constexpr int64_t kWrap = int64_t(1) << 32;
  std::vector<Matmul> huge(3, denseMatmul(AMPC_F32));
  huge[0].m += kWrap;
  huge[1].rhs.strides[1] += kWrap;
  huge[2].batch = 2;
  huge[2].lhs.strides[0] = kWrap;
  huge[2].out.strides[0] = 8;
  for (const Matmul &matmul : huge) {
    Rig rig;
    rig.commands = {matmul};
    EXPECT(errorOf([&] { rig.run(); }).starts_with("cublasLtMatmul failed"));
    EXPECT(sim::lastMessage().ends_with("does not lie within one allocation"));
  }
}

int main() {
  runOnSimulator({productsMatchTheirStrides, epiloguesAddTheBiasAndThenGelu,
                  aRefusedBatchRunsAMatrixAtATime, productsRunWithoutHeuristics,
                  partialSumsStayInF32, equalProductsShareOneQuery,
                  aRefusedEpilogueNamesItsOption,
                  impossibleProductsAreExplained,
                  hugeSizesReachTheLibraryWhole});
}
