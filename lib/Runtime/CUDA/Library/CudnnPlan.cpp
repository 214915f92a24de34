#include "CudnnPlan.h"
#include "ampc/Runtime/Backend.h"
#include "ampc/Runtime/Convolution.h"

#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

void *cudnn_frontend::cudnn_dlhandle = RTLD_DEFAULT;

namespace ampc::runtime::cuda {

namespace frontend = cudnn_frontend;
using frontend::DataType_t;
using frontend::graph::Graph;
using frontend::graph::Tensor_attributes;
using enum AttentionProblem::Tensor;

static int64_t uidOf(size_t tensor) { return int64_t(tensor) + 1; }

static void check(frontend::error_t status) {
  if (status.is_good())
    return;
  // Keep only the first reason. The message goes on with those of every other
  // engine.
  std::string message = status.get_message();
  throw Error(message.substr(0, message.find('\n', message.find("Reason"))));
}

static DataType_t typeOf(ampc_type type) {
  return type == AMPC_F16    ? DataType_t::HALF
         : type == AMPC_I32  ? DataType_t::INT32
         : type == AMPC_BF16 ? DataType_t::BFLOAT16
                             : DataType_t::FLOAT;
}

namespace {
using Node = std::shared_ptr<Tensor_attributes>;
using frontend::PointwiseMode_t;

/// Adds the tensors and the operation of an attention to a graph.
class AttentionGraph {
public:
  AttentionGraph(Graph &graph, const AttentionProblem &problem)
      : graph(graph), problem(problem) {}

  void describeForward();
  void describeBackward();

private:
  void lay(Tensor_attributes &tensor, AttentionProblem::Tensor role) const;
  /// Null if the problem has no such tensor.
  Node input(AttentionProblem::Tensor role);
  template <typename Settings>
  Settings configure();
  Node modifyScores(const std::shared_ptr<Graph> &inner, Node scores);

  /// Whether the graph needs a score modifier. cuDNN's own masks cannot be used
  /// together with one.
  bool modifiesScores() const {
    return problem.softCap != 0 || problem.hasFlatRows;
  }

  Graph &graph;
  const AttentionProblem &problem;
  Node bias = input(Bias), queryLengths = input(QueryLengths),
       keyLengths = input(KeyLengths), dropoutMask = input(DropoutMask);
  /// The soft cap's tanh.
  Node squashed;
};
} // namespace

static Node number(float value) {
  return std::make_shared<Tensor_attributes>(value);
}

static Node apply(Graph &graph, PointwiseMode_t mode, const auto &...operands) {
  return graph.pointwise(
      operands..., frontend::graph::Pointwise_attributes().set_mode(mode));
}

void AttentionGraph::lay(Tensor_attributes &tensor,
                         AttentionProblem::Tensor role) const {
  const auto &[type, sizes, strides, alignment] = problem.layouts.at(role);
  tensor.set_uid(uidOf(role))
      .set_data_type(typeOf(type))
      .set_dim({sizes.begin(), sizes.end()})
      .set_stride({strides.begin(), strides.end()})
      .set_alignment(alignment);
}

Node AttentionGraph::input(AttentionProblem::Tensor role) {
  if (!problem.layouts.contains(role))
    return nullptr;
  Tensor_attributes tensor;
  lay(tensor, role);
  return graph.tensor(tensor);
}

/// cuDNN's left bound counts the query's own position.
static std::optional<int64_t> leftBoundOf(const AttentionProblem &problem) {
  return problem.lookback ? std::optional(*problem.lookback + 1) : std::nullopt;
}

Node AttentionGraph::modifyScores(const std::shared_ptr<Graph> &inner,
                                  Node scores) {
  using enum PointwiseMode_t;
  namespace modifiers = frontend::graph::attn::score_modifiers;
  if (problem.softCap != 0) {
    squashed = apply(*inner, TANH_FWD,
                     apply(*inner, MUL, scores, number(1 / problem.softCap)));
    scores = apply(*inner, MUL, squashed, number(problem.softCap));
  }
  if (bias)
    scores = apply(*inner, ADD, scores, bias);
  if (problem.hasFlatRows) {
    // Adding a bias of `kFlat` has rounded the score away, so the sum equals
    // `kFlat`. The sum is tested, since cuDNN cannot compare the bias itself.
    Node counts = apply(*inner, CMP_NEQ, scores, number(Attention::kFlat));
    counts->set_data_type(DataType_t::BOOLEAN);
    scores = apply(*inner, BINARY_SELECT, scores, number(0), counts);
  }
  if (keyLengths)
    scores = modifiers::padding_mask(inner, scores, keyLengths, queryLengths);
  return modifiers::sliding_window_mask(
      inner, scores, frontend::DiagonalAlignment_t::TOP_LEFT,
      leftBoundOf(problem), problem.lookahead,
      problem.layouts.at(Query).sizes[2], problem.layouts.at(Key).sizes[2],
      nullptr, nullptr);
}

template <typename Settings>
Settings AttentionGraph::configure() {
  graph.set_io_data_type(typeOf(problem.layouts.at(Query).type))
      .set_intermediate_data_type(DataType_t::FLOAT)
      .set_compute_data_type(DataType_t::FLOAT);
  Settings settings;
  settings.set_attn_scale(problem.scale);
  if (keyLengths)
    settings.set_seq_len_q(queryLengths).set_seq_len_kv(keyLengths);
  if (modifiesScores())
    return settings.set_score_mod(
        std::bind_front(&AttentionGraph::modifyScores, this));

  settings.set_padding_mask(keyLengths != nullptr);
  if (bias)
    settings.set_bias(bias);
  if (std::optional<int64_t> bound = leftBoundOf(problem))
    settings.set_diagonal_band_left_bound(int(*bound));
  if (problem.lookahead)
    settings.set_diagonal_band_right_bound(int(*problem.lookahead));
  return settings;
}

void AttentionGraph::describeForward() {
  auto settings = configure<frontend::graph::SDPA_attributes>();
  settings.set_generate_stats(true);
  // The other implementation, which newer versions of cuDNN prefer, accepts no
  // sequence lengths in a score modifier.
  if (modifiesScores())
    settings.set_implementation(frontend::AttentionImplementation_t::COMPOSITE);
  if (dropoutMask)
    settings.set_dropout(dropoutMask, number(1 / (1 - problem.dropout)));
  auto [out, statistics] =
      graph.sdpa(input(Query), input(Key), input(Value), settings);
  lay(out->set_output(true), Out);
  lay(statistics->set_output(true), Statistics);
}

void AttentionGraph::describeBackward() {
  using enum PointwiseMode_t;
  auto settings = configure<frontend::graph::SDPA_backward_attributes>();
  // The default adds up the query's gradient with atomics, in any order.
  settings.set_deterministic_algorithm(true);
  if (dropoutMask)
    settings.set_dropout(dropoutMask, number(1 / (1 - problem.dropout)),
                         number(1 - problem.dropout));
  if (Node gradient = input(BiasGradient)) {
    gradient->set_output(true);
    settings.set_dbias(gradient);
  }
  // cuDNN's own derivative of tanh does not build for sm_80.
  if (problem.softCap != 0)
    settings.set_score_mod_bprop([this](const std::shared_ptr<Graph> &inner,
                                        const Node &gradient) {
      Node lost =
          apply(*inner, MUL, apply(*inner, MUL, gradient, squashed), squashed);
      return apply(*inner, SUB, gradient, lost);
    });
  auto [query, key, value] =
      graph.sdpa_backward(input(Query), input(Key), input(Value), input(Out),
                          input(OutGradient), input(Statistics), settings);
  lay(query->set_output(true), QueryGradient);
  lay(key->set_output(true), KeyGradient);
  lay(value->set_output(true), ValueGradient);
}

CudnnPlan::CudnnPlan(cudnnHandle_t library, int capability,
                     const AttentionProblem &problem)
    : library(library), graph(std::make_shared<Graph>()) {
  // The front end both returns errors and throws them.
  try {
    // Without this, the front end would load CUDA's runtime library to ask for
    // the version.
    graph->set_sm_version(capability);
    // The front end calls its modifiers while it builds.
    AttentionGraph attention(*graph, problem);
    if (problem.isBackward())
      attention.describeBackward();
    else
      attention.describeForward();
    check(graph->validate());
    check(graph->build_operation_graph(library));
    check(graph->create_execution_plans({frontend::HeurMode_t::A}));
    check(graph->check_support());
    check(graph->build_plans());
    check(graph->get_workspace_size(scratchBytes));
  } catch (const std::runtime_error &error) {
    refuseAttention(error.what());
  }
}

/// The padding at the end of an axis. cuDNN takes no negative padding, and has
/// the most kernels for equal padding at both ends.
static int64_t endPaddingOf(const ConvolutionAxis &axis) {
  int64_t least = std::max<int64_t>(paddingAfter(axis), 0);
  int64_t most = paddingAfter(axis) + axis.stride - 1;
  if (most < least)
    throw Error("it leaves a whole stride of the input unread");
  return std::clamp(axis.padding, least, most);
}

/// The dimensions are given channels first, and lie channels last.
static void layChannelsLast(Tensor_attributes &tensor, int64_t outer,
                            int64_t channels,
                            const std::vector<int64_t> &axes) {
  std::vector<int64_t> sizes{outer, channels};
  sizes.insert(sizes.end(), axes.begin(), axes.end());
  std::vector<int64_t> strides(sizes.size(), 1);
  strides[0] = channels;
  for (size_t dim = sizes.size() - 1; dim >= 2; --dim) {
    strides[dim] = strides[0];
    strides[0] *= sizes[dim];
  }
  tensor.set_dim(sizes).set_stride(strides);
}

static void describe(Graph &graph, const ConvolutionShape &shape) {
  using Direction = ConvolutionShape::Direction;
  if (shape.resultType != shape.type)
    throw Error("its result is wider than its operands");
  graph.set_io_data_type(typeOf(shape.type))
      .set_intermediate_data_type(DataType_t::FLOAT)
      .set_compute_data_type(DataType_t::FLOAT);
  // cuDNN takes only two or three spatial axes, so a 1-D convolution gets
  // another of size one.
  std::vector<ConvolutionAxis> axes = shape.axes;
  if (axes.size() == 1)
    axes.emplace(axes.begin());
  auto each = [&](auto size) {
    std::vector<int64_t> sizes;
    std::ranges::transform(axes, std::back_inserter(sizes), size);
    return sizes;
  };
  auto field = [&](int64_t ConvolutionAxis::*size) {
    return each(std::mem_fn(size));
  };

  auto lay = [&](Tensor_attributes &tensor, Direction which) {
    tensor.set_uid(uidOf(size_t(which))).set_data_type(typeOf(shape.type));
    if (which == Direction::Output)
      layChannelsLast(tensor, shape.batch, shape.outputChannels,
                      field(&ConvolutionAxis::output));
    else if (which == Direction::InputGradient)
      layChannelsLast(tensor, shape.batch, shape.inputChannels,
                      field(&ConvolutionAxis::input));
    else
      layChannelsLast(tensor, shape.outputChannels,
                      shape.inputChannels / shape.groups,
                      field(&ConvolutionAxis::kernel));
  };
  auto operand = [&](Direction which) {
    Tensor_attributes tensor;
    lay(tensor, which);
    return graph.tensor(tensor);
  };
  auto configure = [&](auto settings) {
    return settings.set_pre_padding(field(&ConvolutionAxis::padding))
        .set_post_padding(each(endPaddingOf))
        .set_stride(field(&ConvolutionAxis::stride))
        .set_dilation(field(&ConvolutionAxis::dilation));
  };

  using namespace frontend::graph;
  constexpr Direction kOutput = Direction::Output,
                      kInput = Direction::InputGradient,
                      kWeight = Direction::WeightGradient;
  auto result = shape.direction == kOutput
                    ? graph.conv_fprop(operand(kInput), operand(kWeight),
                                       configure(Conv_fprop_attributes()))
                : shape.direction == kInput
                    ? graph.conv_dgrad(operand(kOutput), operand(kWeight),
                                       configure(Conv_dgrad_attributes()))
                    : graph.conv_wgrad(operand(kOutput), operand(kInput),
                                       configure(Conv_wgrad_attributes()));
  lay(result->set_output(true), shape.direction);
}

CudnnPlan::CudnnPlan(cudnnHandle_t library, int capability,
                     const ConvolutionShape &shape)
    : library(library), graph(std::make_shared<Graph>()) {
  using enum frontend::NumericalNote_t;
  std::vector unwanted{NONDETERMINISTIC, DOWN_CONVERT_INPUTS,
                       REDUCED_PRECISION_REDUCTION};
  // Tensor cores would round f32 operands to TF32.
  if (shape.type == AMPC_F32)
    unwanted.push_back(TENSOR_CORE);
  try {
    graph->set_sm_version(capability);
    describe(*graph, shape);
    check(graph->validate());
    check(graph->build_operation_graph(library));
    check(graph->create_execution_plans(
        {frontend::HeurMode_t::A, frontend::HeurMode_t::FALLBACK}));
    graph->deselect_numeric_notes(unwanted);
    check(graph->check_support());
    check(graph->build_plans());
    check(graph->get_workspace_size(scratchBytes));
  } catch (const std::runtime_error &error) {
    throw Error(std::string("cuDNN cannot run this convolution: ") +
                error.what());
  }
}

void CudnnPlan::queue(std::span<std::byte *const> tensors,
                      std::byte *workspace) const {
  std::unordered_map<int64_t, void *> pointers;
  for (size_t i = 0; i < tensors.size(); ++i)
    if (tensors[i])
      pointers[uidOf(i)] = tensors[i];
  frontend::error_t status = graph->execute(library, pointers, workspace);
  if (status.is_bad())
    throw Error("a call of cuDNN failed: " + status.get_message());
}

} // namespace ampc::runtime::cuda
