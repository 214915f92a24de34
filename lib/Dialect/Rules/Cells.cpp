#include "Cells.h"

using namespace mlir;

namespace ampc {

static Tensor sigmoidOf(Tensor x) { return x.apply<SigmoidOp>(); }
static Tensor tanhOf(Tensor x) { return x.apply<math::TanhOp>(); }

// The derivatives of sigmoid and tanh, from the function's result `y`.
static Tensor sigmoidSlope(Tensor y) { return (1 - y) * y; }
static Tensor tanhSlope(Tensor y) { return 1 - y * y; }

namespace {
struct LongMemory {
  LongMemory(const Gates &sums, Tensor before)
      : before(before), admit(sigmoidOf(sums[0])), keep(sigmoidOf(sums[1])),
        candidate(tanhOf(sums[2])), reveal(sigmoidOf(sums[3])),
        after(keep * before + admit * candidate), squashed(tanhOf(after)) {}

  CellState advance() const { return {reveal * squashed, after}; }

  CellGradients retreat(CellState gradient) const {
    Tensor total =
        gradient.memory + gradient.hidden * reveal * tanhSlope(squashed);
    Gates sums{total * candidate * sigmoidSlope(admit),
               total * before * sigmoidSlope(keep),
               total * admit * tanhSlope(candidate),
               gradient.hidden * squashed * sigmoidSlope(reveal)};
    return {{sums, sums}, total * keep};
  }

  Tensor before, admit, keep, candidate, reveal, after, squashed;
};

/// The reset gate scales the candidate's hidden term alone, so the candidate's
/// two terms stay apart, as the last two sums.
struct GatedUnit {
  GatedUnit(const Gates &sums, Tensor before)
      : before(before), recalled(sums[3]), reset(sigmoidOf(sums[0])),
        keep(sigmoidOf(sums[1])),
        candidate(tanhOf(sums[2] + reset * recalled)) {}

  CellState advance() const {
    Tensor after = candidate + keep * (before - candidate);
    return {after, after};
  }

  CellGradients retreat(Tensor gradient) const {
    Tensor ofCandidate = gradient * (1 - keep) * tanhSlope(candidate);
    Tensor ofReset = ofCandidate * recalled * sigmoidSlope(reset);
    Tensor ofKeep = gradient * (before - candidate) * sigmoidSlope(keep);
    return {{{ofReset, ofKeep, ofCandidate},
             {ofReset, ofKeep, ofCandidate * reset}},
            gradient * keep};
  }

  Tensor before, recalled, reset, keep, candidate;
};
} // namespace

Gates sumTerms(Cell cell, const GateTerms &terms) {
  if (cell == Cell::GRU)
    return {terms.input[0] + terms.hidden[0], terms.input[1] + terms.hidden[1],
            terms.input[2], terms.hidden[2]};
  Gates sums;
  for (auto [input, hidden] : llvm::zip_equal(terms.input, terms.hidden))
    sums.push_back(input + hidden);
  return sums;
}

CellState advance(Cell cell, const Gates &sums, Tensor memory) {
  if (cell == Cell::LSTM)
    return LongMemory(sums, memory).advance();
  if (cell == Cell::GRU)
    return GatedUnit(sums, memory).advance();
  return {cell == Cell::Tanh ? tanhOf(sums[0]) : maximum(sums[0], 0), {}};
}

CellGradients retreat(Cell cell, const Gates &sums, Tensor memory,
                      CellState gradient) {
  if (cell == Cell::LSTM)
    return LongMemory(sums, memory).retreat(gradient);
  if (cell == Cell::GRU)
    return GatedUnit(sums, memory).retreat(gradient.hidden);
  Tensor ofSum = cell == Cell::Tanh
                     ? gradient.hidden * tanhSlope(tanhOf(sums[0]))
                     : select(less(0, sums[0]), gradient.hidden, 0);
  return {{{ofSum}, {ofSum}}, {}};
}

} // namespace ampc
