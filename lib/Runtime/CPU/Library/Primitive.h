// oneDNN's primitives, each run on the calling thread.

#ifndef AMPC_LIB_RUNTIME_CPU_LIBRARY_PRIMITIVE_H
#define AMPC_LIB_RUNTIME_CPU_LIBRARY_PRIMITIVE_H

#include "Operation.h"

#include <oneapi/dnnl/dnnl.h>
#include <string_view>

namespace ampc::runtime::cpu {

/// The type in which this CPU multiplies tensors that are stored in `type`.
ampc_type computeType(ampc_type type);

template <typename Object>
using Owned = std::unique_ptr<Object, dnnl_status_t (*)(Object *)>;

void check(dnnl_status_t status);

template <typename Object, typename Create, typename... Arguments>
Owned<Object> make(Create create, dnnl_status_t (*destroy)(Object *),
                   Arguments... arguments) {
  Object *object = nullptr;
  check(create(&object, arguments...));
  return {object, destroy};
}

dnnl_engine_t engine();

/// For f32 or bf16.
inline dnnl_data_type_t convertType(ampc_type type) {
  return type == AMPC_F32 ? dnnl_f32 : dnnl_bf16;
}

/// Asks for exact f32 and the caller's scratch memory. A primitive that
/// `accumulates` adds to its result instead of overwriting it.
Owned<dnnl_primitive_attr> createAttributes(bool accumulates);

/// Such as "brgconv:avx2" or "ref:any".
std::string_view implementationOf(dnnl_primitive_desc_t description);

/// The thread that runs a primitive. `index` is below the number of workers
/// that the primitive was made for, and `scratch` has its `scratchBytes`.
struct Worker {
  int index;
  std::byte *scratch;
};

class Primitive {
public:
  /// `description` must have been made in a `SerialScope`. `operands` are up
  /// to three DNNL_ARG_ names.
  Primitive(dnnl_primitive_desc_t description,
            std::initializer_list<int> operands, int workers);

  int64_t scratchBytes() const { return scratchSize; }
  /// Takes a pointer for each operand.
  void run(Worker worker,
           std::initializer_list<const std::byte *> pointers) const;

private:
  /// oneDNN takes pointers through objects, so each worker has its own.
  struct Binding {
    Owned<dnnl_stream> stream;
    std::vector<Owned<dnnl_memory>> operands;
  };

  std::vector<int> names;
  Owned<dnnl_primitive> primitive{nullptr, dnnl_primitive_destroy};
  std::vector<Binding> bindings;
  int64_t scratchSize = 0;
  bool blocksSignals = false;
};

} // namespace ampc::runtime::cpu

#endif // AMPC_LIB_RUNTIME_CPU_LIBRARY_PRIMITIVE_H
