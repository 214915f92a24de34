#include "Loops.h"

#include "llvm/ADT/STLExtras.h"

using namespace ampc::runtime;

static std::vector<Address> addressesOf(const Launch &launch) {
  return launch.arguments;
}

static std::vector<Address> addressesOf(const Matmul &product) {
  return {product.lhs.address, product.rhs.address, product.out.address};
}

static std::vector<Address> addressesOf(const Copy &copy) {
  return {copy.from, copy.to};
}

/// Returns whether the commands are of this kind.
template <typename Kind>
static bool addMember(Loop &loop, const Command &first, const Command &second) {
  const auto *from = std::get_if<Kind>(&first);
  const auto *to = std::get_if<Kind>(&second);
  if (!from || !to)
    return false;
  std::vector<int64_t> steps;
  for (auto [before, after] :
       llvm::zip_equal(addressesOf(*from), addressesOf(*to)))
    steps.push_back(after.offset - before.offset);
  loop.body.push_back({*from, std::move(steps)});
  return true;
}

std::optional<Loop> ampc::repeatIterations(int64_t count,
                                           const std::vector<Command> &first,
                                           const std::vector<Command> &second) {
  Loop loop{.count = count, .body = {}};
  for (auto [now, next] : llvm::zip(first, second)) {
    const auto *product = std::get_if<Matmul>(&now);
    if ((product && product->bias) || !(addMember<Launch>(loop, now, next) ||
                                        addMember<Matmul>(loop, now, next) ||
                                        addMember<Copy>(loop, now, next)))
      return std::nullopt;
  }
  return loop;
}
