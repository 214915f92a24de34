#include "Schedule.h"

#include "llvm/Support/FormatVariadic.h"

#include <algorithm>
#include <cmath>

namespace ampc::run {

using storage::Error;

Schedule::Schedule(std::span<const ampc_slot> hyperparameters,
                   const storage::TensorFile &state) {
  for (const ampc_slot &slot : hyperparameters) {
    std::string name = slot.name + std::string(":schedule");
    const storage::StoredTensor *tensor = state.find(name);
    if (!tensor)
      continue;
    if (tensor->shape.size() != 1 || (!isEmpty() && tensor->shape[0] != left))
      throw Error("the state's \"" + name + "\" is " + tensor->describe() +
                  ", but schedules must be vectors of one length");
    left = tensor->shape[0];
    std::vector<float> values(left);
    tensor->convert(0, left, AMPC_F32,
                    reinterpret_cast<std::byte *>(values.data()));
    if (!std::ranges::all_of(values, [](float x) { return std::isfinite(x); }))
      throw Error("the state's \"" + name + "\" is not all finite");
    tables.push_back({slot.name, name, std::move(values)});
  }
}

void Schedule::requireUpdates(int64_t count) const {
  if (!isEmpty() && count > left)
    throw Error(llvm::formatv(
        "the run has {0} updates to go, but the exported schedule has only {1} "
        "left. Run fewer steps, export a longer schedule with "
        "step.export(..., updates=N), or give a constant --lr",
        count, left));
}

void Schedule::write(Session &session) const {
  for (const Table &table : tables)
    if (left > 0)
      session.write(table.hyperparameter.c_str(), table.values.end()[-left]);
}

void Schedule::advance(Session &session) {
  left = std::max<int64_t>(left - 1, 0);
  write(session);
}

void Schedule::addTo(std::vector<ampc_named_tensor> &extras) const {
  // An extra needs an address even if it is empty.
  static const float kNothing = 0;
  for (const Table &table : tables) {
    const float *rest = left > 0 ? &table.values.end()[-left] : &kNothing;
    extras.push_back(
        {table.name.c_str(), {const_cast<float *>(rest), AMPC_F32, 1, &left}});
  }
}

} // namespace ampc::run
