// Floating-point instructions. The approximate ones are computed exactly.

#include "Opcodes.h"

#include <limits>

using namespace sim::ptx;
using std::string;

template <typename T>
constexpr bool kIsNarrow = std::is_same_v<T, Half> || std::is_same_v<T, Brain>;

/// The type in which the host computes for a PTX type.
template <typename T>
using Value = decltype(Codec<T>::decode(0));

/// Defines `name.type`, and for the 16-bit types `name.typex2`.
template <typename T, typename... Sources, typename Function>
static void define(Opcodes &opcodes, const string &name, Function function) {
  opcodes.define<T, Sources...>(name, function);
  if constexpr (kIsNarrow<T>)
    opcodes.definePacked<T, Sources...>(name + "x2", function);
}

/// Passes over one NaN, and takes +0 to be above -0.
template <typename V>
static V larger(V a, V b) {
  return std::isnan(a) || b > a || (a == b && std::signbit(a)) ? b : a;
}

template <typename T, typename V = Value<T>>
static void addArithmetic(Opcodes &opcodes, const string &type) {
  auto unary = [&](const char *name, auto function) {
    define<T, T>(opcodes, name + type, function);
  };
  auto binary = [&](const string &name, auto function) {
    define<T, T, T>(opcodes, name + type, function);
  };
  for (string rounding : {"", "rn."}) {
    binary("add." + rounding, std::plus<V>());
    binary("sub." + rounding, std::minus<V>());
    binary("mul." + rounding, std::multiplies<V>());
  }
  define<T, T, T, T>(opcodes, "fma.rn." + type,
                     [](V a, V b, V c) { return std::fma(a, b, c); });
  for (const char *name : {"div.rn.", "div.full."})
    binary(name, std::divides<V>());
  // A product with a reciprocal that is flushed to zero.
  binary("div.approx.", [](V a, V b) {
    return std::abs(b) > 0x1p126 ? a * std::copysign(V(0), b) : a / b;
  });
  binary("max.", [](V a, V b) { return larger(a, b); });
  binary("min.", [](V a, V b) { return -larger(-a, -b); });
  binary("max.NaN.",
         [](V a, V b) { return std::isunordered(a, b) ? NAN : larger(a, b); });
  binary("min.NaN.", [](V a, V b) {
    return std::isunordered(a, b) ? NAN : -larger(-a, -b);
  });
  binary("copysign.", [](V a, V b) { return std::copysign(b, a); });
  unary("neg.", std::negate<V>());
  unary("abs.", [](V a) { return std::abs(a); });
  for (const char *name : {"rcp.rn.", "rcp.approx."})
    unary(name, [](V a) { return 1 / a; });
  for (const char *name : {"sqrt.rn.", "sqrt.approx."})
    unary(name, [](V a) { return std::sqrt(a); });
  unary("rsqrt.approx.", [](double a) { return 1 / std::sqrt(a); });
  unary("ex2.approx.", [](V a) { return std::exp2(a); });
  unary("lg2.approx.", [](V a) { return std::log2(a); });
  unary("tanh.approx.", [](V a) { return std::tanh(a); });
}

template <typename T, typename V = Value<T>>
static void addComparisons(Opcodes &opcodes, const string &type) {
  auto compare = [&](const string &name, auto function) {
    opcodes.define<bool, T, T>("setp." + name + "." + type, function);
  };
  // A "u" makes a comparison true of NaNs.
  auto bothWays = [&]<typename Ordered>(const string &name, Ordered) {
    compare(name, Ordered());
    compare(name + "u",
            [](V a, V b) { return std::isunordered(a, b) || Ordered()(a, b); });
  };
  bothWays("eq", std::equal_to<V>());
  bothWays("ne", [](V a, V b) { return std::islessgreater(a, b); });
  bothWays("lt", std::less<V>());
  bothWays("le", std::less_equal<V>());
  bothWays("gt", std::greater<V>());
  bothWays("ge", std::greater_equal<V>());
  compare("num", [](V a, V b) { return !std::isunordered(a, b); });
  compare("nan", [](V a, V b) { return std::isunordered(a, b); });
}

template <typename Integer, typename V>
static Integer saturate(V value, bool fromDouble) {
  using Limits = std::numeric_limits<Integer>;
  if (std::isnan(value))
    return fromDouble || sizeof(Integer) == 8
               ? Integer(uint64_t(1) << (8 * sizeof(Integer) - 1))
               : 0;
  if (value <= V(Limits::min()))
    return Limits::min();
  return value >= V(Limits::max()) ? Limits::max() : Integer(value);
}

template <typename T, typename... Integers>
static void addIntegerConversions(Opcodes &opcodes, const string &type) {
  using V = Value<T>;
  auto name = []<typename I>(I) {
    return (std::is_signed_v<I> ? "s" : "u") + std::to_string(8 * sizeof(I));
  };
  (opcodes.define<T, Integers>("cvt.rn." + type + "." + name(Integers()),
                               [](auto a) { return V(a); }),
   ...);
  auto round = [&]<typename Round>(const string &mode, Round) {
    opcodes.define<T, T>(mode + type + "." + type, Round());
    auto toInteger = [&]<typename I>(I) {
      opcodes.define<I, T>(mode + name(I()) + "." + type, [](V a) {
        return saturate<I>(Round()(a), std::is_same_v<T, double>);
      });
    };
    (toInteger(Integers()), ...);
  };
  round("cvt.rni.", [](V a) { return std::nearbyint(a); });
  round("cvt.rzi.", [](V a) { return std::trunc(a); });
  round("cvt.rmi.", [](V a) { return std::floor(a); });
  round("cvt.rpi.", [](V a) { return std::ceil(a); });
}

template <typename T>
static void addType(Opcodes &opcodes, const string &type) {
  addArithmetic<T>(opcodes, type);
  addComparisons<T>(opcodes, type);
  addIntegerConversions<T, int16_t, uint16_t, int32_t, uint32_t, int64_t,
                        uint64_t>(opcodes, type);
}

template <typename T>
static void addNarrowType(Opcodes &opcodes, const string &type) {
  addType<T>(opcodes, type);
  opcodes.define<float, T>("cvt.f32." + type, std::identity());
  opcodes.define<T, float>("cvt.rn." + type + ".f32", std::identity());
  // The first source goes to the upper half.
  opcodes.define<uint32_t, float, float>(
      "cvt.rn." + type + "x2.f32", [](float a, float b) {
        return Codec<T>::encode(a) << 16 | Codec<T>::encode(b);
      });
}

template <bool IsE5M2>
static void addFp8Conversions(Opcodes &opcodes, const string &pair) {
  opcodes.define<uint16_t, float, float>(
      "cvt.rn.satfinite." + pair + ".f32", [](float a, float b) {
        return sim::roundToFp8(a, IsE5M2) << 8 | sim::roundToFp8(b, IsE5M2);
      });
  opcodes.define<uint32_t, uint16_t>(
      "cvt.rn.f16x2." + pair, [](uint16_t bytes) {
        return uint32_t(sim::fp8ToHalf(bytes >> 8, IsE5M2)) << 16 |
               sim::fp8ToHalf(bytes, IsE5M2);
      });
}

void sim::ptx::addFloatOpcodes(Opcodes &opcodes) {
  addType<float>(opcodes, "f32");
  addArithmetic<Flushed>(opcodes, "ftz.f32");
  addComparisons<Flushed>(opcodes, "ftz.f32");
  addType<double>(opcodes, "f64");
  opcodes.define<double, float>("cvt.f64.f32", std::identity());
  opcodes.define<float, double>("cvt.rn.f32.f64", std::identity());
  addNarrowType<Half>(opcodes, "f16");
  addNarrowType<Brain>(opcodes, "bf16");
  addFp8Conversions<false>(opcodes, "e4m3x2");
  addFp8Conversions<true>(opcodes, "e5m2x2");
}
