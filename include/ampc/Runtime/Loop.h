// The iterations of a loop, for the back ends.

#ifndef AMPC_RUNTIME_LOOP_H
#define AMPC_RUNTIME_LOOP_H

#include "ampc/Runtime/Backend.h"

namespace ampc::runtime {

/// A copy of a loop's member that can be moved to any iteration. An operation
/// that was prepared from `command`, and refers to it, moves along.
class LoopCursor {
public:
  explicit LoopCursor(const Loop::Member &member) : command(member.command) {
    std::vector<Address *> addresses;
    if (auto *launch = std::get_if<Launch>(&command)) {
      for (Address &argument : launch->arguments)
        addresses.push_back(&argument);
    } else if (auto *product = std::get_if<Matmul>(&command)) {
      addresses = {&product->lhs.address, &product->rhs.address,
                   &product->out.address};
    } else if (auto *copy = std::get_if<Copy>(&command)) {
      addresses = {&copy->from, &copy->to};
    }
    if (addresses.size() != member.steps.size())
      throw Error("a command in a loop needs one step for each address");
    for (size_t i = 0; i < addresses.size(); ++i)
      if (member.steps[i] != 0)
        moving.push_back({addresses[i], addresses[i]->offset, member.steps[i]});
  }
  LoopCursor(const LoopCursor &) = delete;

  void moveTo(int64_t iteration) {
    for (auto [address, first, step] : moving)
      address->offset = first + iteration * step;
  }

  /// Moves to no iteration, but to addresses as poorly aligned as any
  /// iteration's, for a library to plan with.
  void moveToLeastAligned() {
    for (auto [address, first, step] : moving)
      address->offset = first | (step & -step);
  }

  decltype(Loop::Member::command) command;

private:
  struct Moving {
    Address *address;
    int64_t first, step;
  };

  std::vector<Moving> moving;
};

} // namespace ampc::runtime

#endif // AMPC_RUNTIME_LOOP_H
