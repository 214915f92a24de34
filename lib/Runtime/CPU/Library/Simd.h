// Portable vectors, and the choice of instructions for them at run time.

#ifndef AMPC_LIB_RUNTIME_CPU_LIBRARY_SIMD_H
#define AMPC_LIB_RUNTIME_CPU_LIBRARY_SIMD_H

#include "ampc-c/ampc.h"

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <oneapi/dnnl/dnnl.h>

/// Put this on every function and lambda that `vectorized` calls. Inlining
/// gives it the caller's instruction set, and keeps vectors out of the calling
/// convention.
#define AMPC_INLINE __attribute__((always_inline))

namespace ampc::runtime::cpu {

/// Asks oneDNN, so that ONEDNN_MAX_CPU_ISA limits the whole back end.
inline bool supports(dnnl_cpu_isa_t isa) {
  static const dnnl_cpu_isa_t effective = dnnl_get_effective_cpu_isa();
  return (effective & isa) == isa;
}

template <typename Body>
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl"),
  clang::min_vector_width(512)]] auto
runWithAvx512(const Body &body) {
  return body();
}

template <typename Body>
[[gnu::target("avx2,fma,f16c")]] auto runWithAvx2(const Body &body) {
  return body();
}

/// Runs `body`, compiled for the widest vectors that this CPU has.
template <typename Body>
auto vectorized(const Body &body) {
  if (supports(dnnl_cpu_isa_avx512_core))
    return runWithAvx512(body);
  if (supports(dnnl_cpu_isa_avx2))
    return runWithAvx2(body);
  return body();
}

constexpr int64_t kLanes = 16;

template <typename Element>
using Vector [[clang::ext_vector_type(kLanes)]] = Element;
using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using HalfWords = Vector<uint16_t>;

/// Reads at most `bytes` bytes, and leaves the rest of the vector zero.
template <typename V>
AMPC_INLINE inline V load(const void *from, int64_t bytes = sizeof(V)) {
  if (bytes >= int64_t(sizeof(V))) [[likely]] {
    V whole;
    std::memcpy(&whole, from, sizeof(V));
    return whole;
  }
  V part = 0;
  std::memcpy(&part, from, bytes);
  return part;
}

/// Writes at most `bytes` bytes.
template <typename V>
AMPC_INLINE inline void store(void *to, V value, int64_t bytes = sizeof(V)) {
  if (bytes >= int64_t(sizeof(V))) [[likely]] {
    std::memcpy(to, &value, sizeof(V));
  } else {
    V part = value;
    std::memcpy(to, &part, bytes);
  }
}

/// Widens at most `count` elements of `Type`.
template <ampc_type Type>
AMPC_INLINE inline Floats loadFloats(const void *from, int64_t count = kLanes) {
  if constexpr (Type == AMPC_F32)
    return load<Floats>(from, count * 4);
  else if constexpr (Type == AMPC_F16)
    return __builtin_convertvector(load<Vector<_Float16>>(from, count * 2),
                                   Floats);
  else
    return Floats(
        __builtin_convertvector(load<HalfWords>(from, count * 2), Words) << 16);
}

/// Rounds each element to the nearest of `Type`, ties to even.
template <ampc_type Type>
AMPC_INLINE inline Floats roundTo(Floats value) {
  if constexpr (Type == AMPC_F32) {
    return value;
  } else if constexpr (Type == AMPC_F16) {
    return __builtin_convertvector(
        __builtin_convertvector(value, Vector<_Float16>), Floats);
  } else {
    Words bits = Words(value);
    Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000;
    // The carry could turn a NaN into a number.
    return Floats(value != value ? Words(0x7fc00000) : rounded);
  }
}

/// Rounds at most `count` elements to the nearest of `Type`, ties to even.
template <ampc_type Type>
AMPC_INLINE inline void storeFloats(void *to, Floats value,
                                    int64_t count = kLanes) {
  if constexpr (Type == AMPC_F32) {
    store(to, value, count * 4);
  } else if constexpr (Type == AMPC_F16) {
    store(to, __builtin_convertvector(value, Vector<_Float16>), count * 2);
  } else {
    Words bits = Words(value);
    Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    // The carry could turn a NaN into a number.
    rounded = value != value ? Words(0x7fc0) : rounded;
    store(to, __builtin_convertvector(rounded, HalfWords), count * 2);
  }
}

/// Calls `body.operator()<type>()` for a floating-point `type`.
template <typename Body>
AMPC_INLINE inline auto withFloatType(ampc_type type, const Body &body) {
  if (type == AMPC_BF16)
    return body.template operator()<AMPC_BF16>();
  if (type == AMPC_F16)
    return body.template operator()<AMPC_F16>();
  return body.template operator()<AMPC_F32>();
}

} // namespace ampc::runtime::cpu

#endif // AMPC_LIB_RUNTIME_CPU_LIBRARY_SIMD_H
