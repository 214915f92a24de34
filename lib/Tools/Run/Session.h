// One module in training, through the C API, with its overflows repaired.

#ifndef AMPC_LIB_TOOLS_RUN_SESSION_H
#define AMPC_LIB_TOOLS_RUN_SESSION_H

#include "ampc/Storage/TensorFile.h"

#include <functional>

namespace ampc::run {

/// Throws the error, if there is one.
void check(ampc_error *error);

class Session {
public:
  struct Settings {
    std::string source, name, options, device;
    bool repairs = true;
    /// Takes a line for the user.
    std::function<void(const std::string &)> report;
  };

  explicit Session(Settings settings);

  std::vector<ampc_slot> slotsWith(ampc_role role) const;
  /// Each parameter and buffer must be in the file.
  void loadWeights(const storage::TensorFile &file, const std::string &path);
  /// Draws each matrix that is all zeros uniformly, as Glorot and Bengio scale
  /// it.
  void randomizeWeights(uint64_t seed);
  /// Every other hyperparameter leaves its schedule too.
  void setLearningRate(float rate);
  /// Nothing if there is no schedule.
  std::optional<int64_t> scheduledUpdates() const;
  /// Of an f32 scalar, such as a hyperparameter.
  float read(const char *name) const;
  void restore(const std::string &path);
  void save(const std::string &path, std::span<const ampc_named_tensor> extras);

  /// `batch` is in host memory.
  ampc_verdict step(int64_t number, std::span<const ampc_tensor> batch);

private:
  template <typename T>
  using Handle = std::unique_ptr<T, void (*)(T *)>;

  Settings settings;
  Handle<ampc_trainer> trainer{nullptr, ampc_trainer_destroy};
  Handle<ampc_program> program{nullptr, ampc_program_destroy};
  Handle<ampc_overflow_policy> policy{nullptr, ampc_overflow_policy_destroy};
  size_t fallbacksReported = 0;
};

} // namespace ampc::run

#endif // AMPC_LIB_TOOLS_RUN_SESSION_H
