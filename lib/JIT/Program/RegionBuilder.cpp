// The entries of a region: its forward pass, and its backward pass in stages.

#include "ProgramBuilder.h"
#include "ampc/Dialect/IR/Names.h"
#include "ampc/Dialect/IR/Ops.h"

using namespace mlir;
using ampc::runtime::Address;
using ampc::runtime::CompiledRegion;

namespace ampc {
namespace {
/// Cuts the saved memory between tensors. The backward pass reads them in about
/// the reverse order, so the last bytes are the first part.
class SavedParts {
public:
  SavedParts(func::FuncOp forward, uint32_t firstBase) : firstBase(firstBase) {
    constexpr int64_t kUsualParts = 16, kFewestBytes = 1 << 20;
    SmallVector<int64_t> offsets;
    for (OpOperand &result : forward.front().getTerminator()->getOpOperands()) {
      if (std::optional<int64_t> offset =
              numberIn(forward.getResultAttrDict(result.getOperandNumber()),
                       names::kSavedAt)) {
        offsets.push_back(*offset);
        bytes = *offset + bytesOf(result.get());
      }
    }
    // The parts that are freed last are smaller, as all gradients exist by
    // then.
    for (int64_t offset : offsets)
      if (offset - starts.back() >=
          std::max(kFewestBytes, std::min(starts.back(), bytes / kUsualParts)))
        starts.push_back(offset);
    std::ranges::reverse(starts);
  }

  Address addressOf(int64_t offset) const {
    const int64_t *start = llvm::lower_bound(starts, offset, std::greater());
    return {uint32_t(firstBase + (start - starts.begin())), offset - *start};
  }

  std::vector<size_t> sizes() const {
    std::vector<size_t> found;
    for (int64_t end = bytes; int64_t start : starts)
      found.push_back(std::exchange(end, start) - start);
    return found;
  }

private:
  uint32_t firstBase;
  int64_t bytes = 0;
  SmallVector<int64_t> starts{0};
};
} // namespace

/// Ends each stage after the last command that reads its part.
static void cutIntoStages(const runtime::Entry &whole, const BaseLives &lives,
                          uint32_t firstPart, CompiledRegion &region) {
  size_t parts = region.partBytes.size();
  std::vector<size_t> ends;
  for (size_t begin = 0; runtime::Entry &stage : region.backward) {
    size_t end =
        ends.size() + 1 == parts
            ? whole.commands.size()
            : std::max(begin, lives.end.lookup(firstPart + ends.size()));
    stage.commands = ArrayRef(whole.commands).slice(begin, end - begin);
    stage.notes = ArrayRef(whole.notes).slice(begin, end - begin);
    ends.push_back(begin = end);
  }
  for (auto [input, stage] : llvm::enumerate(region.stageOfGradient))
    if (region.inputHasGradient[input])
      stage = llvm::upper_bound(ends,
                                lives.begin.lookup(firstPart + parts + input)) -
              ends.begin();
}

LogicalResult buildRegion(func::FuncOp forward, func::FuncOp backward,
                          const Numbering &numbering,
                          runtime::Program &program) {
  auto firstPart =
      uint32_t(1 + program.slots.size() + program.constants.size());
  SavedParts parts(forward, firstPart);
  CompiledRegion &region = program.region.emplace();
  region.partBytes = parts.sizes();
  region.forward.isDirect = true;
  region.backward.resize(region.partBytes.size(), region.forward);
  region.stageOfGradient.resize(numbering.arguments.size());
  region.inputIsRead.resize(numbering.arguments.size());
  region.inputHasGradient.resize(numbering.arguments.size());
  region.outputHasGradient.resize(numbering.results.size());

  Numbering own = numbering;
  for (unsigned i : llvm::seq(forward.getNumResults()))
    if (std::optional<int64_t> offset =
            numberIn(forward.getResultAttrDict(i), names::kSavedAt))
      own.results.push_back(parts.addressOf(*offset));
  if (failed(buildEntry(forward, own, region.forward)))
    return failure();
  if (!backward)
    return success();

  own.arguments.clear();
  own.results.clear();
  for (unsigned i : llvm::seq(backward.getNumArguments())) {
    DictionaryAttr attributes = backward.getArgAttrDict(i);
    if (std::optional<int64_t> input = numberIn(attributes, names::kInput)) {
      region.inputIsRead[*input] = true;
      own.arguments.push_back(numbering.arguments[*input]);
    } else if (std::optional<int64_t> output =
                   numberIn(attributes, names::kGradientOf)) {
      region.outputHasGradient[*output] = true;
      own.arguments.push_back(numbering.results[*output]);
    } else {
      own.arguments.push_back(
          parts.addressOf(numberIn(attributes, names::kSavedAt).value_or(0)));
    }
  }
  for (unsigned i : llvm::seq(backward.getNumResults())) {
    int64_t input =
        numberIn(backward.getResultAttrDict(i), names::kGradientOf).value_or(0);
    region.inputHasGradient[input] = true;
    own.results.push_back(
        {uint32_t(firstPart + region.partBytes.size() + input), 0});
  }
  runtime::Entry whole;
  std::optional<BaseLives> lives = buildEntry(backward, own, whole);
  if (lives)
    cutIntoStages(whole, *lives, firstPart, region);
  return success(lives.has_value());
}

} // namespace ampc
