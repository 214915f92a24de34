// Integer, bit and predicate instructions. Signed sums wrap, under -fwrapv.

#include "Opcodes.h"

#include <algorithm>

using namespace sim::ptx;
using std::string;

template <typename T>
constexpr unsigned kBits = 8 * sizeof(T);

template <typename T>
static void addLogic(Opcodes &opcodes, const string &type) {
  opcodes.define<T, T, T>("and." + type, std::bit_and<T>());
  opcodes.define<T, T, T>("or." + type, std::bit_or<T>());
  opcodes.define<T, T, T>("xor." + type, std::bit_xor<T>());
  opcodes.define<T, T>("not." + type, [](T a) { return T(a ^ T(-1)); });
}

template <typename T>
static void addMoves(Opcodes &opcodes, const string &type) {
  opcodes.define<T, T>("mov." + type, [](T a) { return a; });
  opcodes.define<T, T, T, bool>("selp." + type,
                                [](T a, T b, bool c) { return c ? a : b; });
}

template <typename T>
static void addCommon(Opcodes &opcodes, const string &type) {
  addMoves<T>(opcodes, type);
  opcodes.define<bool, T, T>("setp.eq." + type, std::equal_to<T>());
  opcodes.define<bool, T, T>("setp.ne." + type, std::not_equal_to<T>());
  // A shift by more than the width acts as one by the width.
  opcodes.define<T, T, uint32_t>("shr." + type, [](T a, uint32_t b) {
    return T(__int128(a) >> std::min(b, kBits<T>));
  });
}

template <typename T>
static void addBits(Opcodes &opcodes, const string &type) {
  addLogic<T>(opcodes, type);
  addCommon<T>(opcodes, type);
  opcodes.define<T, T, uint32_t>("shl." + type, [](T a, uint32_t b) {
    return b < kBits<T> ? T(uint64_t(a) << b) : T(0);
  });
  opcodes.define<uint32_t, T>("popc." + type,
                              [](T a) { return std::popcount(a); });
  opcodes.define<uint32_t, T>("clz." + type,
                              [](T a) { return std::countl_zero(a); });
  opcodes.define<T, T, T, uint8_t, uint8_t>(
      "bfi." + type, [](T field, T into, unsigned start, unsigned length) {
        for (unsigned i = 0; i < length && start + i < kBits<T>; ++i)
          into ^= ((into >> (start + i) ^ field >> i) & T(1)) << (start + i);
        return into;
      });
}

template <typename T>
static T extractField(T a, unsigned start, unsigned length) {
  if (length == 0)
    return 0;
  // Bits past the source's last are its sign, or zero.
  __int128 field = __int128(a) >> std::min(start, kBits<T>);
  unsigned unused = kBits<T> - std::min(length, kBits<T>);
  return T(T(uint64_t(field) << unused) >> unused);
}

template <typename T, typename Wide>
static void addArithmetic(Opcodes &opcodes, const string &type) {
  addCommon<T>(opcodes, type);
  auto binary = [&](const char *name, auto function) {
    opcodes.define<T, T, T>(name + type, function);
  };
  binary("add.", std::plus<T>());
  binary("sub.", std::minus<T>());
  binary("mul.lo.", std::multiplies<T>());
  binary("mul.hi.", [](T a, T b) { return T(Wide(a) * Wide(b) >> kBits<T>); });
  binary("min.", [](T a, T b) { return std::min(a, b); });
  binary("max.", [](T a, T b) { return std::max(a, b); });
  if constexpr (std::is_same_v<T, int32_t>) {
    binary("min.relu.", [](T a, T b) { return std::max(std::min(a, b), 0); });
    binary("max.relu.", [](T a, T b) { return std::max({a, b, 0}); });
  }
  // Division by zero gives an unspecified value.
  binary("div.", [](T a, T b) { return b ? T(Wide(a) / b) : T(-1); });
  binary("rem.", [](T a, T b) { return b ? T(Wide(a) % b) : T(-1); });
  opcodes.define<T, T, T, T>("mad.lo." + type,
                             [](T a, T b, T c) { return T(a * b + c); });
  if constexpr (kBits<T> < 64) {
    opcodes.define<Wide, T, T>("mul.wide." + type, std::multiplies<Wide>());
    opcodes.define<Wide, T, T, Wide>(
        "mad.wide." + type, [](Wide a, Wide b, Wide c) { return a * b + c; });
  }
  if constexpr (std::is_signed_v<T>) {
    opcodes.define<T, T>("neg." + type, std::negate<T>());
    opcodes.define<T, T>("abs." + type, [](T a) { return T(a < 0 ? -a : a); });
  }
  opcodes.define<T, T, uint8_t, uint8_t>(
      "bfe." + type, [](T a, unsigned start, unsigned length) {
        return extractField(a, start, length);
      });
  opcodes.define<bool, T, T>("setp.lt." + type, std::less<T>());
  opcodes.define<bool, T, T>("setp.le." + type, std::less_equal<T>());
  opcodes.define<bool, T, T>("setp.gt." + type, std::greater<T>());
  opcodes.define<bool, T, T>("setp.ge." + type, std::greater_equal<T>());
}

template <typename To, typename... From>
static void addConversionsTo(Opcodes &opcodes) {
  auto name = []<typename T>(T) {
    return (std::is_signed_v<T> ? ".s" : ".u") + std::to_string(kBits<T>);
  };
  (opcodes.define<To, From>("cvt" + name(To()) + name(From()),
                            [](auto a) { return To(a); }),
   ...);
}

template <typename... Types>
static void addConversions(Opcodes &opcodes) {
  (addConversionsTo<Types, Types...>(opcodes), ...);
}

/// A mov with a vector operand. The parser appends its position and length.
template <typename Part, unsigned Count>
static void addPacking(Opcodes &opcodes) {
  string name = "mov.b" + std::to_string(Count * kBits<Part>);
  opcodes.add(name + " from " + std::to_string(Count), Count + 1,
              [](uint64_t *registers, const Instruction &self, auto &) {
                uint64_t whole = 0;
                for (unsigned i = 0; i < Count; ++i)
                  whole |= uint64_t(Part(registers[self.operands[1 + i]]))
                           << i * kBits<Part>;
                registers[self.operands[0]] = whole;
              });
  opcodes.add(name + " to " + std::to_string(Count), Count + 1,
              [](uint64_t *registers, const Instruction &self, auto &) {
                uint64_t whole = registers[self.operands[Count]];
                for (unsigned i = 0; i < Count; ++i)
                  registers[self.operands[i]] = Part(whole >> i * kBits<Part>);
              });
}

static uint64_t join(uint32_t low, uint32_t high) {
  return uint64_t(high) << 32 | low;
}

/// Each nibble of `selectors` picks a byte, or with its top bit a byte's sign.
static uint32_t permuteBytes(uint64_t bytes, uint32_t selectors) {
  uint32_t result = 0;
  for (unsigned i = 0; i < 4; ++i, selectors >>= 4) {
    auto byte = int8_t(bytes >> 8 * (selectors & 7));
    result |= uint32_t(uint8_t(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

static void addWordOpcodes(Opcodes &opcodes) {
  using Word = uint32_t;
  auto ternary = [&](const char *name, auto function) {
    opcodes.define<Word, Word, Word, Word>(name, function);
  };
  ternary("prmt.b32",
          [](Word a, Word b, Word c) { return permuteBytes(join(a, b), c); });
  ternary("shf.l.wrap.b32",
          [](Word a, Word b, Word c) { return join(a, b) << c % 32 >> 32; });
  ternary("shf.r.wrap.b32",
          [](Word a, Word b, Word c) { return join(a, b) >> c % 32; });
  ternary("shf.l.clamp.b32", [](Word a, Word b, Word c) {
    return join(a, b) << std::min(c, 32U) >> 32;
  });
  ternary("shf.r.clamp.b32", [](Word a, Word b, Word c) {
    return join(a, b) >> std::min(c, 32U);
  });
}

void sim::ptx::addIntegerOpcodes(Opcodes &opcodes) {
  addLogic<bool>(opcodes, "pred");
  addMoves<bool>(opcodes, "pred");
  addBits<uint16_t>(opcodes, "b16");
  addBits<uint32_t>(opcodes, "b32");
  addBits<uint64_t>(opcodes, "b64");
  addArithmetic<int16_t, int32_t>(opcodes, "s16");
  addArithmetic<uint16_t, uint32_t>(opcodes, "u16");
  addArithmetic<int32_t, int64_t>(opcodes, "s32");
  addArithmetic<uint32_t, uint64_t>(opcodes, "u32");
  addArithmetic<int64_t, __int128>(opcodes, "s64");
  addArithmetic<uint64_t, unsigned __int128>(opcodes, "u64");
  addConversions<int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t,
                 uint64_t>(opcodes);
  addPacking<uint16_t, 2>(opcodes);
  addPacking<uint16_t, 4>(opcodes);
  addPacking<uint32_t, 2>(opcodes);
  addWordOpcodes(opcodes);
  // These move floats as they are, a NaN's payload included.
  addMoves<uint32_t>(opcodes, "f32");
  addMoves<uint64_t>(opcodes, "f64");
}
