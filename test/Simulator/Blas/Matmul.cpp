// D = epilogue(alpha op(A) op(B) + beta C), as plain loops.

#include "Descriptors.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

using namespace sim;
using namespace sim::blas;

namespace {

struct Problem {
  Problem(cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a,
          cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c,
          cublasLtMatrixLayout_t d)
      : operation(as<Operation>(operation)), a(as<Layout>(a)), b(as<Layout>(b)),
        c(as<Layout>(c)), d(as<Layout>(d)) {}

  bool flipsA() const { return operation.transposeA != CUBLAS_OP_N; }
  bool flipsB() const { return operation.transposeB != CUBLAS_OP_N; }
  int64_t depth() const { return flipsA() ? a.rows : a.columns; }
  Layout bias() const { return {d.type, d.rows, 1, d.rows}; }
  Layout auxiliary() const {
    return {d.type, d.rows, d.columns, operation.auxiliaryLeading};
  }

  Operation operation;
  Layout a, b, c, d;
};

/// Takes all that the preference allows, so that a call is held to it.
struct Algorithm {
  uint64_t workspace = 0;
  uint32_t epilogue = 0;
  /// Of A, B, C, D, the bias and the auxiliary matrix.
  std::array<uint32_t, 6> alignments = {1, 1, 1, 1, 1, 1};
  /// Splits the sum in two, and keeps the first half in D's type.
  bool roundsPartialSums = false;
  /// With more than one split, it leaves out the depth's remainder.
  int32_t id = 0, splits = 1;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

/// A call, with a copy of all that the host may change once it returns.
struct Product : Problem {
  void check() const;
  void run() const;

  Algorithm algorithm;
  float alpha, beta;
  const void *dataA, *dataB, *dataC;
  void *dataD, *workspace;
};

} // namespace

static uintptr_t addressOf(const void *memory) {
  return reinterpret_cast<uintptr_t>(memory);
}

static void checkFp8(const Problem &problem) {
  const auto &[operation, a, b, c, d] = problem;
  auto supported = [](bool condition, const char *rule) {
    require(condition, rule, CUBLAS_STATUS_NOT_SUPPORTED);
  };
  supported(variable("capability") >= 89, "FP8 needs sm_89 or later");
  supported(isFp8(a.type) && isFp8(b.type) &&
                (a.type == CUDA_R_8F_E4M3 || b.type == CUDA_R_8F_E4M3) &&
                c.type == d.type && !isFp8(d.type),
            "no algorithm has these types");
  supported(problem.flipsA() && !problem.flipsB(),
            "for FP8, A must be transposed and B not");
  for (const Layout &layout : {a, b, c, d})
    supported(layout.rows * widthOf(layout.type) % 16 == 0 &&
                  layout.leading * widthOf(layout.type) % 16 == 0,
              "for FP8, columns and leading dimensions must be multiples of 16 "
              "bytes");
  for (const void *scale : {operation.scaleA, operation.scaleB})
    supported(addressOf(scale) % 16 == 0,
              "a scale must be aligned to 16 bytes");
  supported(operation.epilogue == CUBLASLT_EPILOGUE_DEFAULT,
            "epilogues with FP8 are not simulated");
}

static void checkProblem(cublasLtHandle_t library, const Problem &problem) {
  const auto &[operation, a, b, c, d] = problem;
  require(as<Library>(library).device == currentDevice(),
          "the handle's context is not current", CUBLAS_STATUS_NOT_INITIALIZED);
  for (const Layout &layout : {a, b, c, d}) {
    require(layout.rows > 0 && layout.columns > 0 && layout.batch > 0,
            "a matrix is empty");
    require(layout.leading >= layout.rows,
            "a leading dimension is less than the rows");
    require(layout.batch == d.batch, "the batch counts differ");
  }
  require(d.batch == 1 || d.batchStride != 0, "the matrices of D overlap");
  require((problem.flipsA() ? a.columns : a.rows) == d.rows &&
              (problem.flipsB() ? b.rows : b.columns) == d.columns &&
              (problem.flipsB() ? b.columns : b.rows) == problem.depth() &&
              c.rows == d.rows && c.columns == d.columns,
          "the shapes do not match");
  if (isFp8(a.type) || isFp8(b.type))
    return checkFp8(problem);
  require(!operation.scaleA && !operation.scaleB, "only FP8 takes scales",
          CUBLAS_STATUS_NOT_SUPPORTED);
  require(
      (a.type == CUDA_R_16F || a.type == CUDA_R_16BF || a.type == CUDA_R_32F) &&
          b.type == a.type && c.type == d.type &&
          (d.type == a.type || d.type == CUDA_R_32F),
      "no algorithm has these types", CUBLAS_STATUS_NOT_SUPPORTED);

  static constexpr std::array kEpilogues = {
      CUBLASLT_EPILOGUE_DEFAULT,  CUBLASLT_EPILOGUE_BIAS,
      CUBLASLT_EPILOGUE_GELU,     CUBLASLT_EPILOGUE_GELU_BIAS,
      CUBLASLT_EPILOGUE_GELU_AUX, CUBLASLT_EPILOGUE_GELU_AUX_BIAS};
  require(std::ranges::count(kEpilogues, operation.epilogue),
          "the epilogue is not simulated");
  require(!operation.storesAuxiliary() ||
              (operation.auxiliaryLeading % 8 == 0 &&
               operation.auxiliaryLeading >= d.rows),
          "AUX_LD must be a multiple of 8, and at least the rows of D");
}

static bool isRefused(const Problem &problem) {
  return problem.d.batch > variable("largestBatch") ||
         (problem.operation.epilogue != CUBLASLT_EPILOGUE_DEFAULT &&
          variable("refuseEpilogues"));
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t library, cublasLtMatmulDesc_t operation,
    cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
    cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t handle, int requested,
    cublasLtMatmulHeuristicResult_t results[], int *count) {
  return call(__func__, [&] {
    ++variable("heuristicQueries");
    Problem problem(operation, a, b, c, d);
    checkProblem(library, problem);
    require(requested > 0, "no result is requested");
    *count = 0;
    if (isRefused(problem) || variable("noHeuristics"))
      return;

    const auto &preference = as<Preference>(handle);
    Algorithm algorithm{.workspace = preference.workspace / 1024,
                        .epilogue = problem.operation.epilogue,
                        .roundsPartialSums =
                            bool(preference.reductions &
                                 ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)};
    std::ranges::copy(preference.alignments, algorithm.alignments.begin());
    algorithm.alignments[4] = std::gcd(addressOf(problem.operation.bias), 256);
    algorithm.alignments[5] =
        std::gcd(addressOf(problem.operation.auxiliary), 256);
    // Each result has its own state, and the first need not be usable.
    if (requested > 1)
      results[(*count)++] = {.state = CUBLAS_STATUS_NOT_SUPPORTED};
    auto offer = [&](const Algorithm &offered) {
      cublasLtMatmulHeuristicResult_t &result = results[(*count)++];
      result = {.workspaceSize = offered.workspace};
      std::memcpy(&result.algo, &offered, sizeof(offered));
    };
    // The faulty algorithm of some releases of cuBLAS.
    Algorithm splitting = algorithm;
    splitting.id = 66;
    splitting.splits = 3;
    if (requested > 2)
      offer(splitting);
    offer(algorithm);
  });
}

cublasStatus_t
cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t *chosen,
                                     cublasLtMatmulAlgoConfigAttributes_t name,
                                     void *value, size_t bytes,
                                     size_t *written) {
  return call(__func__, [&] {
    Algorithm algorithm;
    std::memcpy(static_cast<void *>(&algorithm), chosen, sizeof(algorithm));
    bool isId = name == CUBLASLT_ALGO_CONFIG_ID;
    require(isId || name == CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
            "the attribute is not simulated");
    require(bytes == sizeof(int32_t), "the attribute has another size");
    std::memcpy(value, isId ? &algorithm.id : &algorithm.splits, bytes);
    *written = bytes;
  });
}

static size_t extentOf(const Layout &layout) {
  return widthOf(layout.type) *
         (layout.index(layout.batch - 1, layout.rows - 1, layout.columns - 1) +
          1);
}

void Product::check() const {
  auto checkOperand = [&](const Layout &layout, const void *data,
                          uint32_t alignment) {
    require(isDeviceMemory(data, extentOf(layout)),
            "an operand does not lie within one allocation");
    require(alignment && addressOf(data) % alignment == 0,
            "an operand is less aligned than its algorithm was promised",
            CUBLAS_STATUS_NOT_SUPPORTED);
    require(!isFp8(a.type) || addressOf(data) % 16 == 0,
            "for FP8, every operand must be aligned to 16 bytes",
            CUBLAS_STATUS_NOT_SUPPORTED);
    bool isApart = addressOf(data) + extentOf(layout) <= addressOf(dataD) ||
                   addressOf(dataD) + extentOf(d) <= addressOf(data);
    require(isApart || &layout == &d ||
                (&layout == &c && data == dataD && c == d),
            "D overlaps another operand");
  };
  // First, or one that is too large would be said to overlap its neighbours.
  checkOperand(d, dataD, algorithm.alignments[3]);
  checkOperand(a, dataA, algorithm.alignments[0]);
  checkOperand(b, dataB, algorithm.alignments[1]);
  if (dataC || beta != 0)
    checkOperand(c, dataC, algorithm.alignments[2]);
  for (const void *scale : {operation.scaleA, operation.scaleB})
    if (scale)
      checkOperand({CUDA_R_32F, 1, 1, 1}, scale, 16);
  if (operation.addsBias())
    checkOperand(bias(), operation.bias, algorithm.alignments[4]);
  if (operation.storesAuxiliary())
    checkOperand(auxiliary(), operation.auxiliary, algorithm.alignments[5]);
  require(algorithm.epilogue == operation.epilogue,
          "the algorithm is for another epilogue", CUBLAS_STATUS_NOT_SUPPORTED);
}

/// One matrix, with the elements that are summed over side by side.
static std::vector<float> gather(const Layout &layout, const void *data,
                                 int64_t matrix, bool sumsOverRows) {
  std::vector<float> values(layout.rows * layout.columns);
  for (int64_t column = 0; column < layout.columns; ++column)
    for (int64_t row = 0; row < layout.rows; ++row)
      values[sumsOverRows ? column * layout.rows + row
                          : row * layout.columns + column] =
          readElement(layout.type, data, layout.index(matrix, row, column));
  return values;
}

static float gelu(double x) {
  double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  return float(0.5 * x * (1 + std::tanh(inner)));
}

void Product::run() const {
  clobber(workspace, algorithm.workspace);
  float factor = alpha;
  for (const void *scale : {operation.scaleA, operation.scaleB})
    factor *= scale ? readElement(CUDA_R_32F, scale, 0) : 1;
  int64_t split = algorithm.roundsPartialSums ? depth() / 2 : 0;
  int64_t summed = depth() - depth() % algorithm.splits;
  for (int64_t matrix = 0; matrix < d.batch; ++matrix) {
    std::vector<float> left = gather(a, dataA, matrix, flipsA());
    std::vector<float> right = gather(b, dataB, matrix, !flipsB());
    for (int64_t column = 0; column < d.columns; ++column)
      for (int64_t row = 0; row < d.rows; ++row) {
        const float *x = &left[row * depth()], *y = &right[column * depth()];
        int64_t index = d.index(matrix, row, column);
        float value = 0;
        if (beta != 0)
          value =
              beta * readElement(c.type, dataC, c.index(matrix, row, column));
        if (split) {
          value += factor * std::inner_product(x, x + split, y, 0.0F);
          writeElement(d.type, dataD, index, value);
          value = readElement(d.type, dataD, index);
        }
        value +=
            factor * std::inner_product(x + split, x + summed, y + split, 0.0F);
        if (operation.addsBias())
          value += readElement(d.type, operation.bias, row);
        if (operation.storesAuxiliary())
          writeElement(d.type, operation.auxiliary,
                       auxiliary().index(matrix, row, column), value);
        writeElement(d.type, dataD, index,
                     operation.appliesGelu() ? gelu(value) : value);
      }
  }
}

/// Makes the mistakes that tests ask for, as if the caller had.
static void sabotage(Problem &problem) {
  int64_t number = ++variable("matmuls");
  if (number == variable("swapLeadingDimensions"))
    std::swap(problem.a.leading, problem.b.leading);
  if (number == variable("transposeOperand"))
    problem.operation.transposeA = problem.flipsA() ? CUBLAS_OP_N : CUBLAS_OP_T;
}

cublasStatus_t
cublasLtMatmul(cublasLtHandle_t library, cublasLtMatmulDesc_t operation,
               const void *alpha, const void *dataA, cublasLtMatrixLayout_t a,
               const void *dataB, cublasLtMatrixLayout_t b, const void *beta,
               const void *dataC, cublasLtMatrixLayout_t c, void *dataD,
               cublasLtMatrixLayout_t d, const cublasLtMatmulAlgo_t *chosen,
               void *workspace, size_t workspaceBytes, cudaStream_t stream) {
  return call(__func__, [&] {
    Problem problem(operation, a, b, c, d);
    sabotage(problem);
    checkProblem(library, problem);
    require(!isRefused(problem), "no algorithm takes the problem",
            CUBLAS_STATUS_NOT_SUPPORTED);

    // Given none, the library finds an algorithm that suits the pointers.
    Algorithm algorithm{.epilogue = problem.operation.epilogue};
    if (chosen)
      std::memcpy(static_cast<void *>(&algorithm), chosen, sizeof(algorithm));
    require(workspaceBytes >= algorithm.workspace,
            "the workspace is too small for the algorithm");
    require(!workspaceBytes || (isDeviceMemory(workspace, workspaceBytes) &&
                                addressOf(workspace) % 256 == 0),
            "the workspace must be device memory, aligned to 256 bytes");

    Product product{problem,
                    algorithm,
                    *static_cast<const float *>(alpha),
                    *static_cast<const float *>(beta),
                    dataA,
                    dataB,
                    dataC,
                    dataD,
                    workspace};
    product.check();
    require(!enqueue(stream, "cublasLtMatmul", [product] { product.run(); }),
            "the driver refused the work", CUBLAS_STATUS_EXECUTION_FAILED);
  });
}
