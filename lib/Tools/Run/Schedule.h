// Follows the tables of hyperparameters that step.export() took from a
// scheduler. docs/formats.md describes them.

#ifndef AMPC_LIB_TOOLS_RUN_SCHEDULE_H
#define AMPC_LIB_TOOLS_RUN_SCHEDULE_H

#include "Session.h"

namespace ampc::run {

class Schedule {
public:
  /// No hyperparameter changes.
  Schedule() = default;
  Schedule(std::span<const ampc_slot> hyperparameters,
           const storage::TensorFile &state);

  bool isEmpty() const { return tables.empty(); }
  /// Throws unless the tables have values for so many more updates.
  void requireUpdates(int64_t count) const;
  /// Writes the values for the next update.
  void write(Session &session) const;
  /// After an applied update.
  void advance(Session &session);
  /// Adds what is left of the tables, which borrows from this.
  void addTo(std::vector<ampc_named_tensor> &extras) const;

private:
  struct Table {
    std::string hyperparameter, name;
    std::vector<float> values;
  };

  std::vector<Table> tables;
  /// How many values at the end of each table are yet to be used.
  int64_t left = 0;
};

} // namespace ampc::run

#endif // AMPC_LIB_TOOLS_RUN_SCHEDULE_H
