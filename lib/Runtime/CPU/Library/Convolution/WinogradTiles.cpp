#include "WinogradTiles.h"
#include "Library/Simd.h"

namespace ampc::runtime::cpu::winograd {
namespace {

// The transforms evaluate polynomials at 0, 1, -1, 2, -2 and infinity. The two
// transforms for the weight's gradient are the transposes of those for the
// outputs and for the weights.

struct OfInputs {
  static constexpr int64_t kFrom = kPoints, kTo = kPoints;
  AMPC_INLINE static void apply(const Floats *x, auto put) {
    Floats a = x[4] - 4 * x[2], b = x[3] - 4 * x[1];
    Floats c = x[4] - x[2], d = x[3] - x[1];
    put(0, 4 * (x[0] - x[2]) + c);
    put(1, a + b);
    put(2, a - b);
    put(3, c + 2 * d);
    put(4, c - 2 * d);
    put(5, x[5] - x[3] - 4 * d);
  }
};

struct OfWeights {
  static constexpr int64_t kFrom = kTaps, kTo = kPoints;
  AMPC_INLINE static void apply(const Floats *w, auto put) {
    Floats a = (w[0] + w[2]) * (-1.0F / 6);
    Floats b = (w[0] + 4 * w[2]) * (1.0F / 24);
    put(0, w[0] * 0.25F);
    put(1, a - w[1] * (1.0F / 6));
    put(2, a + w[1] * (1.0F / 6));
    put(3, b + w[1] * (1.0F / 12));
    put(4, b - w[1] * (1.0F / 12));
    put(5, w[2]);
  }
};

struct ToOutputs {
  static constexpr int64_t kFrom = kPoints, kTo = kOutputs;
  AMPC_INLINE static void apply(const Floats *p, auto put) {
    Floats a = p[1] + p[2], b = p[1] - p[2], c = p[3] + p[4], d = p[3] - p[4];
    put(0, p[0] + a + c);
    put(1, b + 2 * d);
    put(2, a + 4 * c);
    put(3, b + 8 * d + p[5]);
  }
};

struct OfOutputGradients {
  static constexpr int64_t kFrom = kOutputs, kTo = kPoints;
  AMPC_INLINE static void apply(const Floats *y, auto put) {
    Floats a = y[0] + y[2], b = y[1] + y[3];
    Floats c = y[0] + 4 * y[2], d = y[1] + 4 * y[3];
    put(0, y[0]);
    put(1, a + b);
    put(2, a - b);
    put(3, c + 2 * d);
    put(4, c - 2 * d);
    put(5, y[3]);
  }
};

struct ToWeightGradients {
  static constexpr int64_t kFrom = kPoints, kTo = kTaps;
  AMPC_INLINE static void apply(const Floats *p, auto put) {
    Floats a = (p[1] + p[2]) * (-1.0F / 6), b = (p[3] + p[4]) * (1.0F / 24);
    put(0, p[0] * 0.25F + a + b);
    put(1, (p[2] - p[1]) * (1.0F / 6) + (p[3] - p[4]) * (1.0F / 12));
    put(2, a + 4 * b + p[5]);
  }
};

/// Applies `Map` along each axis of a tile. `get` and `put` take an outer and
/// an inner position; with one axis, the outer is zero. Vectors are passed by
/// reference, so that the calling convention does not depend on the instruction
/// set.
template <typename Map>
AMPC_INLINE inline void transform(int axes, auto get, auto put) {
  Floats half[Map::kTo][Map::kFrom];
  for (int64_t inner = 0; inner < Map::kFrom; ++inner) {
    if (axes == 1) {
      half[0][inner] = get(0, inner);
      continue;
    }
    Floats column[Map::kFrom];
#pragma unroll
    for (int64_t outer = 0; outer < Map::kFrom; ++outer)
      column[outer] = get(outer, inner);
    Map::apply(column, [&](int64_t outer, const Floats &value)
                           AMPC_INLINE { half[outer][inner] = value; });
  }
  for (int64_t outer = 0; outer < (axes == 1 ? 1 : Map::kTo); ++outer)
    Map::apply(half[outer], [&](int64_t inner, const Floats &value)
                                AMPC_INLINE { put(outer, inner, value); });
}

AMPC_INLINE inline auto readerOf(Planes planes, int64_t side) {
  return [=](int64_t outer, int64_t inner) AMPC_INLINE {
    return load<Floats>(planes.at(outer * side + inner));
  };
}

AMPC_INLINE inline auto writerOf(Planes planes) {
  return [=](int64_t outer, int64_t inner, const Floats &value)
             AMPC_INLINE { store(planes.at(outer * kPoints + inner), value); };
}

template <typename Map>
void transformWindow(int axes, Matrix from, const Window &window,
                     int64_t channels, Planes to) {
  vectorized([&]() AMPC_INLINE {
    withFloatType(from.type, [=]<ampc_type Type>() AMPC_INLINE {
      Matrix source{from.data, Type, from.rowStride};
      for (int64_t channel = 0; channel < channels; channel += kLanes)
        transform<Map>(
            axes,
            [&](int64_t outer, int64_t inner) AMPC_INLINE {
              int64_t high = window.outer[outer], low = window.inner[inner];
              return (high | low) < 0
                         ? Floats(0)
                         : loadFloats<Type>(source.at(high + low, channel),
                                            channels - channel);
            },
            writerOf(to.from(0, channel)));
    });
  });
}

} // namespace

void transformInputs(int axes, Matrix from, const Window &window,
                     int64_t channels, Planes to) {
  transformWindow<OfInputs>(axes, from, window, channels, to);
}

void transformOutputGradients(int axes, Matrix from, const Window &window,
                              int64_t channels, Planes to) {
  transformWindow<OfOutputGradients>(axes, from, window, channels, to);
}

void recoverOutputs(int axes, Planes from, const Window &window,
                    int64_t channels, Matrix to) {
  vectorized([&]() AMPC_INLINE {
    withFloatType(to.type, [=]<ampc_type Type>() AMPC_INLINE {
      Matrix target{to.data, Type, to.rowStride};
      transform<ToOutputs>(
          axes, readerOf(from, kPoints),
          [&](int64_t outer, int64_t inner, const Floats &value) AMPC_INLINE {
            int64_t high = window.outer[outer], low = window.inner[inner];
            if ((high | low) >= 0)
              storeFloats<Type>(target.at(high + low), value, channels);
          });
    });
  });
}

void transformWeights(int axes, Planes from, int64_t rows, Planes to) {
  vectorized([=]() AMPC_INLINE {
    for (int64_t row = 0; row < rows; ++row)
      transform<OfWeights>(axes, readerOf(from.from(row), kTaps),
                           writerOf(to.from(row)));
  });
}

void recoverWeightGradients(int axes, Planes from, int64_t rows,
                            int64_t channels, Planes to, bool accumulates) {
  vectorized([=]() AMPC_INLINE {
    for (int64_t row = 0; row < rows; ++row)
      transform<ToWeightGradients>(
          axes, readerOf(from.from(row), kPoints),
          [&](int64_t outer, int64_t inner, const Floats &value) AMPC_INLINE {
            float *sum = to.at(outer * kTaps + inner, row);
            storeFloats<AMPC_F32>(
                sum,
                accumulates ? loadFloats<AMPC_F32>(sum, channels) + value
                            : value,
                channels);
          });
  });
}

} // namespace ampc::runtime::cpu::winograd
