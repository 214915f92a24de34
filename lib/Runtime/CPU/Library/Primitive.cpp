#include "Primitive.h"
#include "Simd.h"

#include <csignal>
#include <oneapi/dnnl/dnnl_debug.h>

namespace ampc::runtime::cpu {

ampc_type computeType(ampc_type type) {
  bool native = type == AMPC_BF16 && supports(dnnl_cpu_isa_avx512_core_bf16);
  return native ? AMPC_BF16 : AMPC_F32;
}

void check(dnnl_status_t status) {
  if (status != dnnl_success)
    throw Error(std::string("oneDNN failed: ") + dnnl_status2str(status));
}

dnnl_engine_t engine() {
  // Never destroyed, since a trainer may outlive static objects.
  static dnnl_engine_t shared =
      make(dnnl_engine_create, dnnl_engine_destroy, dnnl_cpu, 0).release();
  return shared;
}

Owned<dnnl_primitive_attr> createAttributes(bool accumulates) {
  auto attributes =
      make(dnnl_primitive_attr_create, dnnl_primitive_attr_destroy);
  check(dnnl_primitive_attr_set_scratchpad_mode(attributes.get(),
                                                dnnl_scratchpad_mode_user));
  // Insist on exact f32, as the host may have allowed oneDNN to round f32
  // operands.
  check(dnnl_primitive_attr_set_fpmath_mode(attributes.get(),
                                            dnnl_fpmath_mode_strict));
  if (accumulates) {
    auto sum = make(dnnl_post_ops_create, dnnl_post_ops_destroy);
    check(dnnl_post_ops_append_sum(sum.get(), 1, 0, dnnl_data_type_undef));
    check(dnnl_primitive_attr_set_post_ops(attributes.get(), sum.get()));
  }
  return attributes;
}

std::string_view implementationOf(dnnl_primitive_desc_t description) {
  const char *name = nullptr;
  check(dnnl_primitive_desc_query(description, dnnl_query_impl_info_str, 0,
                                  static_cast<void *>(&name)));
  return name;
}

/// oneDNN's plain GEMM makes a heap buffer its stack, so a signal's frame would
/// overwrite what lies before that buffer.
static bool movesTheStack(dnnl_primitive_desc_t description) {
  std::string_view name = implementationOf(description);
  return name.find("gemm") != name.npos && name.find("brg") == name.npos;
}

Primitive::Primitive(dnnl_primitive_desc_t description,
                     std::initializer_list<int> operands, int workers)
    : names(operands), blocksSignals(movesTheStack(description)) {
  SerialScope serial;
  names.push_back(DNNL_ARG_SCRATCHPAD);
  auto memoryOf = [&](int name) {
    return dnnl_primitive_desc_query_md(description, dnnl_query_exec_arg_md,
                                        name);
  };
  primitive = make(dnnl_primitive_create, dnnl_primitive_destroy, description);
  scratchSize = dnnl_memory_desc_get_size(memoryOf(DNNL_ARG_SCRATCHPAD));
  for (int worker = 0; worker < workers; ++worker) {
    bindings.push_back({make(dnnl_stream_create, dnnl_stream_destroy, engine(),
                             dnnl_stream_default_flags),
                        {}});
    for (int name : names)
      bindings.back().operands.push_back(make(
          dnnl_memory_create, dnnl_memory_destroy, memoryOf(name), engine(),
          /*handle*/ nullptr));
  }
}

void Primitive::run(Worker worker,
                    std::initializer_list<const std::byte *> pointers) const {
  const Binding &binding = bindings[worker.index];
  std::array<dnnl_exec_arg_t, 4> arguments;
  for (size_t i = 0; i < names.size(); ++i) {
    const std::byte *pointer =
        i < pointers.size() ? std::data(pointers)[i] : worker.scratch;
    arguments[i] = {names[i], binding.operands[i].get()};
    check(dnnl_memory_set_data_handle(arguments[i].memory,
                                      const_cast<std::byte *>(pointer)));
  }
  sigset_t all, before;
  if (blocksSignals) {
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
  }
  dnnl_status_t status = dnnl_primitive_execute(
      primitive.get(), binding.stream.get(), names.size(), arguments.data());
  if (blocksSignals)
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  check(status);
}

} // namespace ampc::runtime::cpu
