/* Multiplies in registers alone, as fast as this CPU can. */

#include <immintrin.h>

enum { kChains = 12 };

#ifdef __AVX512F__
typedef __m512 Floats;
#else
typedef __m256 Floats;
#endif

/* Returns the FLOPs done. `sink` keeps the work from being optimised away. */
double multiply(long turns, float *sink) {
  Floats sums[kChains];
  for (int chain = 0; chain < kChains; ++chain)
    sums[chain] = (Floats){} + sink[0] * (float)chain;
  Floats factor = (Floats){} + sink[0];
  for (long turn = 0; turn < turns; ++turn) {
#pragma unroll
    for (int chain = 0; chain < kChains; ++chain)
#ifdef __AVX512BF16__
      sums[chain] =
          _mm512_dpbf16_ps(sums[chain], (__m512bh)factor, (__m512bh)factor);
#else
      sums[chain] = sums[chain] * factor + factor;
#endif
  }
  for (int chain = 0; chain < kChains; ++chain)
    sink[1] += __builtin_reduce_maximum(sums[chain]);
#ifdef __AVX512BF16__
  turns *= 2;
#endif
  return 2.0 * (double)turns * kChains * sizeof(Floats) / sizeof(float);
}
