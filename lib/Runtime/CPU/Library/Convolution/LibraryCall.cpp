// A convolution as one of oneDNN's primitives.

#include "ConvolutionCall.h"
#include "ampc/Runtime/Convolution.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

namespace ampc::runtime::cpu {
namespace {

using enum ConvolutionShape::Direction;
using Sizes = std::vector<dnnl_dim_t>;

/// `leading`, and then a size for each axis.
template <typename Size>
Sizes gather(Sizes leading, const ConvolutionShape &shape, Size size) {
  for (const ConvolutionAxis &axis : shape.axes)
    leading.push_back(std::invoke(size, axis));
  return leading;
}

/// A dense tensor, whose dimension `last` is stored innermost.
Owned<dnnl_memory_desc> describe(const Sizes &sizes, size_t last,
                                 ampc_type type) {
  Sizes strides(sizes.size(), 1);
  int64_t stride = sizes[last];
  for (size_t i = sizes.size(); i-- > 0;)
    if (i != last)
      strides[i] = std::exchange(stride, stride * sizes[i]);
  return make(dnnl_memory_desc_create_with_strides, dnnl_memory_desc_destroy,
              sizes.size(), sizes.data(), convertType(type), strides.data());
}

Sizes weightSizes(const ConvolutionShape &shape) {
  Sizes sizes{shape.outputChannels / shape.groups,
              shape.inputChannels / shape.groups};
  if (shape.groups > 1)
    sizes.insert(sizes.begin(), shape.groups);
  return gather(sizes, shape, &ConvolutionAxis::kernel);
}

/// Null if oneDNN has no implementation.
Owned<dnnl_primitive_desc> describe(const ConvolutionShape &shape,
                                    ampc_type type) {
  auto typeOf = [&](ConvolutionShape::Direction writer) {
    return shape.direction == writer ? AMPC_F32 : type;
  };
  auto input = describe(gather({shape.batch, shape.inputChannels}, shape,
                               &ConvolutionAxis::input),
                        1, typeOf(InputGradient));
  auto output = describe(gather({shape.batch, shape.outputChannels}, shape,
                                &ConvolutionAxis::output),
                         1, typeOf(Output));
  Sizes sizes = weightSizes(shape);
  auto weight = make(dnnl_memory_desc_create_with_tag, dnnl_memory_desc_destroy,
                     sizes.size(), sizes.data(),
                     convertType(typeOf(WeightGradient)), dnnl_format_tag_any);
  Sizes strides = gather({}, shape, &ConvolutionAxis::stride);
  Sizes gaps = gather({}, shape, [](const ConvolutionAxis &axis) {
    return axis.kernel > 1 ? axis.dilation - 1 : 0;
  });
  Sizes before = gather({}, shape, &ConvolutionAxis::padding);
  Sizes after = gather({}, shape, paddingAfter);
  auto attributes = createAttributes(/*accumulates=*/false);

  // On a CPU, the gradients need no hint of the forward primitive.
  dnnl_primitive_desc_t made = nullptr;
  dnnl_status_t status = dnnl_success;
  if (shape.direction == Output)
    status = dnnl_convolution_forward_primitive_desc_create(
        &made, engine(), dnnl_forward_training, dnnl_convolution_direct,
        input.get(), weight.get(), /*bias*/ nullptr, output.get(),
        strides.data(), gaps.data(), before.data(), after.data(),
        attributes.get());
  else if (shape.direction == InputGradient)
    status = dnnl_convolution_backward_data_primitive_desc_create(
        &made, engine(), dnnl_convolution_direct, input.get(), weight.get(),
        output.get(), strides.data(), gaps.data(), before.data(), after.data(),
        /*hint*/ nullptr, attributes.get());
  else
    status = dnnl_convolution_backward_weights_primitive_desc_create(
        &made, engine(), dnnl_convolution_direct, input.get(), weight.get(),
        /*bias*/ nullptr, output.get(), strides.data(), gaps.data(),
        before.data(), after.data(), /*hint*/ nullptr, attributes.get());
  if (status != dnnl_unimplemented || type == AMPC_F32)
    check(status);
  return {made, dnnl_primitive_desc_destroy};
}

class LibraryCall final : public ConvolutionCall {
public:
  LibraryCall(const ConvolutionShape &shape, int workers);

  ampc_type type() const override { return operandType; }
  int64_t scratchBytes() const override {
    return std::max(convolution->scratchBytes(), reordering->scratchBytes());
  }
  int64_t packedBytes() const override {
    return dnnl_memory_desc_get_size(packedLayout.get());
  }
  bool packsLike(const ConvolutionCall &call) const override {
    const auto *other = dynamic_cast<const LibraryCall *>(&call);
    return other && dnnl_memory_desc_equal(packedLayout.get(),
                                           other->packedLayout.get());
  }

  void run(Worker worker, std::byte *input, std::byte *packed,
           std::byte *output) const override {
    convolution->run(worker, {input, packed, output});
  }
  void reorder(Worker worker, const std::byte *from,
               std::byte *to) const override {
    reordering->run(worker, {from, to});
  }

private:
  ampc_type operandType;
  Owned<dnnl_memory_desc> packedLayout{nullptr, dnnl_memory_desc_destroy};
  std::optional<Primitive> convolution, reordering;
};

} // namespace

LibraryCall::LibraryCall(const ConvolutionShape &shape, int workers)
    : operandType(computeType(shape.type)) {
  SerialScope serial;
  auto description = describe(shape, operandType);
  if (operandType != AMPC_F32 &&
      (!description ||
       implementationOf(description.get()).starts_with("ref"))) {
    operandType = AMPC_F32;
    description = describe(shape, operandType);
  }

  bool unpacks = shape.direction == WeightGradient;
  int weight = unpacks ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS;
  convolution = Primitive(
      description.get(),
      {shape.direction == InputGradient ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC,
       weight, shape.direction == Output ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST},
      workers);

  packedLayout = make(dnnl_memory_desc_clone, dnnl_memory_desc_destroy,
                      dnnl_primitive_desc_query_md(
                          description.get(), dnnl_query_exec_arg_md, weight));
  auto plain = describe(weightSizes(shape), shape.groups > 1 ? 2 : 1,
                        unpacks ? AMPC_F32 : operandType);
  auto reorder =
      make(dnnl_reorder_primitive_desc_create, dnnl_primitive_desc_destroy,
           (unpacks ? packedLayout : plain).get(), engine(),
           (unpacks ? plain : packedLayout).get(), engine(),
           createAttributes(/*accumulates=*/false).get());
  reordering = Primitive(reorder.get(), {DNNL_ARG_FROM, DNNL_ARG_TO}, workers);
}

std::unique_ptr<ConvolutionCall>
prepareLibraryCall(const ConvolutionShape &shape, int workers) {
  return std::make_unique<LibraryCall>(shape, workers);
}

} // namespace ampc::runtime::cpu
