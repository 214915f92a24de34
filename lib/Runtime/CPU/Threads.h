// Shares tasks among the host's OpenMP threads, which are PyTorch's too.

#ifndef AMPC_LIB_RUNTIME_CPU_THREADS_H
#define AMPC_LIB_RUNTIME_CPU_THREADS_H

#include <atomic>
#include <cstdint>

namespace ampc::runtime::cpu {

/// The host's current thread count.
int availableWorkers();

/// Makes oneDNN see one thread, both when it builds and when it runs a kernel.
class SerialScope {
public:
  SerialScope();
  ~SerialScope();
  SerialScope(const SerialScope &) = delete;
  SerialScope &operator=(const SerialScope &) = delete;

private:
  int threads;
};

/// A reference to a lambda, which unlike `std::function` never allocates.
template <typename... Arguments>
class Callback {
public:
  template <typename Body>
  Callback(const Body &body)
      : body(&body), call([](const void *erased, Arguments... arguments) {
          (*static_cast<const Body *>(erased))(arguments...);
        }) {}

  void operator()(Arguments... arguments) const { call(body, arguments...); }

private:
  const void *body;
  void (*call)(const void *, Arguments...);
};

/// The calling thread and its helpers, held for a whole step. A parallel region
/// for each command would end in a barrier, and stall at every one of them
/// whenever another process has taken a core. A team waits only for tasks.
class Team {
public:
  /// Runs `lead` on this thread, with denormals flushed on every member.
  static void assemble(bool withHelpers, Callback<Team &> lead);

  int size() const { return members; }

  /// Calls `body(task, worker)` once for each task, with `worker` below
  /// `workers`. Any worker may get any task.
  void forEachTask(int64_t tasks, int workers, Callback<int64_t, int> body);

  /// Calls `body(side, half)` for sides 0 and 1 at once, each with a team of
  /// half the members. One member runs them in turn.
  void split(Callback<int, Team &> body);

private:
  class Job;

  explicit Team(int members) : members(members) {}
  void help(int worker);
  void announce();
  void dismiss();

  int members;
  std::atomic<Job *> job = nullptr;
  std::atomic<bool> dismissed = false;
  /// Rises with each job, and on dismissal.
  alignas(64) std::atomic<int> announcements = 0;
  /// The helpers that may be looking at `job`.
  alignas(64) std::atomic<int> busy = 0;
};

} // namespace ampc::runtime::cpu

#endif // AMPC_LIB_RUNTIME_CPU_THREADS_H
