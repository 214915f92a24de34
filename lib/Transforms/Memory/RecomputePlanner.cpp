// The search is greedy. It tries tensors by their cost for each byte, and drops
// one if that lowers the excess over the limit somewhere, and raises it
// nowhere.
//
// That rule also places the checkpoints. In a chain a -> b -> c -> d, dropping
// each link lengthens the run that is repeated at once. When the run would no
// longer fit, the next link is kept, and starts a new one.
//
// Where it ends above the limit, a cheap repeat often needs a large operand too
// early. Simulated annealing then goes on from there, with a fixed seed and a
// bounded number of trials. Last, the costliest drops that others have made
// needless are taken back.

#include "RecomputePlanner.h"

#include "ampc/Dialect/IR/Ops.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numeric>
#include <random>

using namespace mlir;
using namespace ampc;
using llvm::BitVector;

static int64_t multiplyAddsOf(Operation *op) {
  return llvm::TypeSwitch<Operation *, int64_t>(op)
      .Case<MatmulOp, LinearOp, AddProductOp, ScaledMatmulOp>([](auto product) {
        return sizeOf(product->getResult(0)) * shapeOf(product.getLhs()).back();
      })
      .Case([](ConvolutionOp convolution) {
        auto [input, weight, output] = convolution.getTensors();
        return sizeOf(output) / shapeOf(output).back() * sizeOf(weight);
      })
      .Case([](FlashAttentionOp attention) {
        return (sizeOf(attention.getQuery()) + sizeOf(attention.getOut())) *
               shapeOf(attention.getKey())[1];
      })
      .Case([](LoopOp loop) {
        return int64_t(loop.getCount()) *
               llvm::sum_of(llvm::map_range(
                   llvm::make_pointer_range(*loop.getBody()), multiplyAddsOf));
      })
      .Default(int64_t(0));
}

double ampc::arithmeticCostOf(Operation *op, Target target) {
  // The multiply-adds that take as long as one byte of memory traffic.
  double perByte = target.isGPU() ? 100 : 4;
  return double(multiplyAddsOf(op)) / perByte;
}

std::vector<unsigned> RecomputePlanner::findLastReaders() const {
  std::vector<unsigned> last;
  last.reserve(tensors.size());
  for (const Tensor &tensor : tensors)
    last.push_back(tensor.command);
  for (auto [position, command] : llvm::enumerate(commands))
    for (unsigned operand : command.operands)
      last[operand] = position;
  return last;
}

void RecomputePlanner::cutAtPeak() {
  std::vector<int64_t> change(commands.size() + 1);
  for (auto [tensor, last] : llvm::zip(tensors, findLastReaders())) {
    if (tensor.mayBeDropped) {
      change[tensor.command + 1] += tensor.bytes;
      change[last + 1] -= tensor.bytes;
    }
  }
  std::partial_sum(change.begin(), change.end(), change.begin());
  cut = llvm::max_element(change) - change.begin();
}

void RecomputePlanner::addRepeats(unsigned reader, BitVector &isRepeated,
                                  Outcome &outcome) const {
  SmallVector<unsigned> needed{reader};
  for (size_t next = 0; next < needed.size(); ++next) {
    for (unsigned operand : commands[needed[next]].operands) {
      unsigned source = tensors[operand].command;
      if (source >= cut)
        continue;
      if (!dropped[operand]) {
        outcome.isKept.set(operand);
      } else if (!isRepeated[source]) {
        isRepeated.set(source);
        needed.push_back(source);
      }
    }
  }
  llvm::sort(needed);
  for (unsigned command : ArrayRef(needed).drop_back()) {
    outcome.repeats.emplace_back(command, reader);
    outcome.cost += commands[command].cost;
  }
}

RecomputePlanner::Outcome RecomputePlanner::simulate() const {
  Outcome outcome;
  outcome.isKept.resize(tensors.size());
  BitVector isRepeated(commands.size());
  for (unsigned reader = cut; reader < commands.size(); ++reader)
    addRepeats(reader, isRepeated, outcome);
  for (unsigned kept : outcome.isKept.set_bits())
    outcome.keptBytes += tensors[kept].bytes;

  // From the end: a tensor comes alive at its last reader, and goes at its
  // command. A dropped one so lives twice.
  BitVector isLive(tensors.size());
  int64_t live = 0;
  if (holdsKept) {
    isLive = outcome.isKept;
    live = outcome.keptBytes;
  }
  auto runBackwards = [&](const Command &command, bool isRepeat) {
    int64_t during = command.scratchBytes;
    for (unsigned result : command.results) {
      bool isNeeded = isLive[result] && (!isRepeat || dropped[result]);
      if (isNeeded || !isRepeat || !command.repeatsInPart)
        during += tensors[result].bytes;
      if (isNeeded) {
        isLive.reset(result);
        live -= tensors[result].bytes;
      }
    }
    for (unsigned operand : command.operands)
      if (!isLive[operand]) {
        isLive.set(operand);
        live += tensors[operand].bytes;
      }
    return live + during;
  };
  outcome.live.resize(commands.size());
  auto repeat = outcome.repeats.rbegin();
  for (size_t position : llvm::reverse(llvm::seq(commands.size()))) {
    int64_t &most = outcome.live[position];
    most = runBackwards(commands[position], false);
    for (; repeat != outcome.repeats.rend() && repeat->second == position;
         ++repeat)
      most = std::max(most, runBackwards(commands[repeat->first], true));
  }
  return outcome;
}

/// Nothing behind the cut reads these yet. Should a repeated command come to,
/// it must not lengthen their lives.
void RecomputePlanner::dropUnread(const Outcome &outcome) {
  for (auto [index, tensor] : llvm::enumerate(tensors))
    if (tensor.mayBeDropped && tensor.command < cut && !outcome.isKept[index])
      dropped.set(index);
}

double RecomputePlanner::costOfDropping(unsigned tensor,
                                        const BitVector &isRepeated) const {
  llvm::SmallSetVector<unsigned, 8> needed;
  needed.insert(tensors[tensor].command);
  double cost = 0;
  for (size_t next = 0; next < needed.size(); ++next) {
    if (isRepeated[needed[next]])
      continue;
    cost += commands[needed[next]].cost;
    for (unsigned operand : commands[needed[next]].operands)
      if (dropped[operand])
        needed.insert(tensors[operand].command);
  }
  return cost;
}

int64_t RecomputePlanner::Outcome::peak() const {
  return *llvm::max_element(live);
}

bool RecomputePlanner::meetsLimits(const Outcome &outcome) const {
  return outcome.keptBytes <= limits.kept && outcome.peak() <= limits.live;
}

bool RecomputePlanner::helps(const Outcome &before,
                             const Outcome &after) const {
  if (holdsKept)
    return after.keptBytes < before.keptBytes &&
           after.peak() - after.keptBytes <= mostScratch;
  bool isLower = false;
  for (auto [old, now] : llvm::zip(before.live, after.live)) {
    if (now > std::max(old, limits.live))
      return false;
    isLower |= old > limits.live && now < old;
  }
  return isLower;
}

/// Drops the cheapest tensor that helps, and then those that cost little more.
/// Returns whether there was any.
bool RecomputePlanner::dropCheapest(Outcome &best) {
  constexpr double kSimilarCost = 1.5;
  BitVector isRepeated(commands.size());
  auto noteRepeats = [&] {
    for (unsigned command : llvm::make_first_range(best.repeats))
      isRepeated.set(command);
  };
  auto priceOf = [&](unsigned tensor) {
    return costOfDropping(tensor, isRepeated) / double(tensors[tensor].bytes);
  };
  noteRepeats();
  std::vector<std::pair<double, unsigned>> offers;
  for (unsigned kept : best.isKept.set_bits())
    if (tensors[kept].mayBeDropped)
      offers.emplace_back(priceOf(kept), kept);
  llvm::sort(offers);

  std::optional<double> highestPrice;
  for (auto [price, tensor] : offers) {
    if (meetsLimits(best) || price > highestPrice.value_or(price))
      break;
    if (highestPrice && priceOf(tensor) > *highestPrice)
      continue;
    dropped.set(tensor);
    Outcome trial = simulate();
    if (!helps(best, trial)) {
      dropped.reset(tensor);
      continue;
    }
    best = std::move(trial);
    noteRepeats();
    highestPrice = highestPrice.value_or(price * kSimilarCost);
  }
  return highestPrice.has_value();
}

double RecomputePlanner::excessOf(const Outcome &outcome) const {
  double squares = 0;
  for (int64_t bytes : outcome.live)
    squares += std::pow(double(std::max<int64_t>(bytes - limits.live, 0)), 2);
  return std::sqrt(squares);
}

void RecomputePlanner::anneal(Outcome &best) {
  // Each trial simulates every command.
  constexpr size_t kMostWork = 8 << 20, kTrialsForEach = 128;
  constexpr double kFirstTemperature = 0.02;
  std::vector<unsigned> choices;
  for (auto [index, tensor] : llvm::enumerate(tensors))
    if (tensor.mayBeDropped && tensor.command < cut)
      choices.push_back(index);
  size_t trials =
      std::min(kMostWork / commands.size(), kTrialsForEach * choices.size());
  std::mt19937 random; // NOLINT(bugprone-random-generator-seed): plans repeat.
  BitVector chosen = dropped;
  double excess = excessOf(best);
  for (size_t left = trials; left > 0 && !meetsLimits(best); --left) {
    unsigned tensor = choices[random() % choices.size()];
    dropped.flip(tensor);
    Outcome trial = simulate();
    double temperature = kFirstTemperature * double(limits.live) *
                         std::pow(double(left) / double(trials), 2);
    double slack = -temperature * std::log(double(random() + 1) / 0x1p32);
    if (excessOf(trial) > excess + slack) {
      dropped.flip(tensor);
      continue;
    }
    excess = excessOf(trial);
    if (trial.peak() < best.peak()) {
      best = std::move(trial);
      chosen = dropped;
    }
  }
  dropped = chosen;
}

void RecomputePlanner::takeBackNeedless(Outcome &best,
                                        const BitVector &required) {
  limits.live = std::max(limits.live, best.peak());
  limits.kept = std::max(limits.kept, best.keptBytes);
  std::vector<std::pair<double, unsigned>> drops;
  for (auto [command, reader] : best.repeats)
    for (unsigned result : commands[command].results)
      if (dropped[result] && !required[result])
        drops.emplace_back(
            commands[command].cost / double(tensors[result].bytes + 1), result);
  llvm::sort(drops, std::greater());
  for (auto [price, tensor] : drops) {
    dropped.reset(tensor);
    if (Outcome trial = simulate();
        trial.cost < best.cost && meetsLimits(trial))
      best = std::move(trial);
    else
      dropped.set(tensor);
  }
}

/// The peak if the tensors that may be dropped took no room at all.
int64_t RecomputePlanner::lowerBound() const {
  RecomputePlanner free = *this;
  free.dropped.reset();
  for (Tensor &tensor : free.tensors)
    if (tensor.mayBeDropped && tensor.command < cut)
      tensor.bytes = 0;
  return free.simulate().peak();
}

void RecomputePlanner::fit(Limits given) {
  limits = given;
  Outcome best = simulate();
  if (meetsLimits(best))
    return;
  BitVector required = dropped;
  dropUnread(best);
  // Where all that is kept stays, a first drop adds about what it saves. The
  // next layers' drops then share that room. An even split needs the least.
  mostScratch =
      std::max(limits.live / 2, (best.peak() - best.keptBytes) / 2 * 3);
  while (dropCheapest(best)) {
  }
  if (!holdsKept && limits.live >= lowerBound())
    anneal(best);
  takeBackNeedless(best, required);
}
