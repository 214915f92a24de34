#include "Threads.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <exception>
#include <xmmintrin.h>

// Clang's pragmas would start LLVM's OpenMP runtime, a second pool that spins
// against the first. These are the entry points of GNU's.
extern "C" {
void GOMP_parallel(void (*function)(void *), void *data, unsigned threads,
                   unsigned flags);
int omp_get_max_threads();
int omp_get_thread_num();
void omp_set_num_threads(int threads);
}

namespace ampc::runtime::cpu {
namespace {

constexpr int kMaxWorkers = 512;
/// How long a waiting thread spins before it sleeps. That outlasts most waits
/// on an idle machine, where waking up would cost more than sleeping saves.
constexpr std::chrono::microseconds kSpinTime{300};

/// Rounds to nearest, traps nothing, and treats denormals as zero.
class FloatModeScope {
public:
  FloatModeScope() { _mm_setcsr(_MM_MASK_MASK | kFlushResults | kFlushInputs); }
  ~FloatModeScope() { _mm_setcsr(hostMode); }

private:
  static constexpr unsigned kFlushResults = 1 << 15, kFlushInputs = 1 << 6;
  unsigned hostMode = _mm_getcsr();
};

/// Returns the first value of `counter` that differs from `old`.
int awaitChange(const std::atomic<int> &counter, int old) {
  auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  int value;
  while ((value = counter) == old) {
    if (std::chrono::steady_clock::now() < deadline)
      _mm_pause();
    else
      counter.wait(old);
  }
  return value;
}

} // namespace

int availableWorkers() { return std::min(omp_get_max_threads(), kMaxWorkers); }

SerialScope::SerialScope() : threads(omp_get_max_threads()) {
  omp_set_num_threads(1);
}

SerialScope::~SerialScope() { omp_set_num_threads(threads); }

/// The tasks of one command. Each worker starts on its own run of tasks, and so
/// mostly reads the rows that it wrote in the previous command. Then it helps
/// the workers that are behind.
class Team::Job {
public:
  Job(int64_t tasks, int workers, Callback<int64_t, int> body)
      : tasks(tasks), workers(workers), body(body) {
    for (int worker = 0; worker < workers; ++worker)
      cursors[worker].next = firstTask(worker);
  }

  void work(int worker) noexcept {
    if (worker >= workers)
      return;
    try {
      for (int turn = 0; turn < workers; ++turn)
        drain((worker + turn) % workers, worker);
    } catch (...) {
      if (!failed.test_and_set())
        failure = std::current_exception();
    }
  }

  void rethrowFailure() const {
    if (failure)
      std::rethrow_exception(failure);
  }

private:
  struct alignas(64) Cursor {
    int64_t next;
  };

  int64_t firstTask(int owner) const { return tasks * owner / workers; }

  void drain(int owner, int worker) {
    std::atomic_ref next(cursors[owner].next);
    int64_t end = firstTask(owner + 1);
    while (next.load(std::memory_order_relaxed) < end)
      if (int64_t task = next.fetch_add(1); task < end)
        body(task, worker);
  }

  int64_t tasks;
  int workers;
  Callback<int64_t, int> body;
  std::atomic_flag failed;
  std::exception_ptr failure;
  std::array<Cursor, kMaxWorkers> cursors;
};

void Team::assemble(bool withHelpers, Callback<Team &> lead) {
  Team team(withHelpers ? availableWorkers() : 1);
  std::exception_ptr failure;
  auto join = [&](int worker) {
    SerialScope serial;
    FloatModeScope mode;
    if (worker > 0)
      return team.help(worker);
    try {
      lead(team);
    } catch (...) {
      failure = std::current_exception();
    }
    team.dismiss();
  };
  auto enter = [](void *data) {
    (*static_cast<decltype(join) *>(data))(omp_get_thread_num());
  };
  if (team.size() == 1)
    join(0);
  else
    GOMP_parallel(enter, &join, team.size(), /*flags=*/0);
  if (failure)
    std::rethrow_exception(failure);
}

void Team::announce() {
  ++announcements;
  announcements.notify_all();
}

void Team::dismiss() {
  dismissed = true;
  announce();
}

void Team::split(Callback<int, Team &> body) {
  int first = (members + 1) / 2, second = std::max(members / 2, 1);
  Team halves[]{Team(first), Team(second)};
  std::atomic<int> arrivals[2]{};
  forEachTask(first + second, members, [&](int64_t task, int) {
    int side = task >= first;
    Team &half = halves[side];
    // The first to arrive leads, so no helper waits for an absent thread.
    if (int worker = arrivals[side]++; worker > 0)
      return half.help(worker);
    try {
      body(side, half);
    } catch (...) {
      half.dismiss();
      throw;
    }
    half.dismiss();
  });
}

void Team::help(int worker) {
  for (int seen = 0; !dismissed;) {
    seen = awaitChange(announcements, seen);
    ++busy;
    if (Job *current = job)
      current->work(worker);
    if (--busy == 0)
      busy.notify_all();
  }
}

void Team::forEachTask(int64_t tasks, int workers,
                       Callback<int64_t, int> body) {
  workers = std::min<int64_t>({workers, members, tasks});
  if (workers <= 1) {
    for (int64_t task = 0; task < tasks; ++task)
      body(task, 0);
    return;
  }
  Job current(tasks, workers, body);
  job = &current;
  announce();
  current.work(0);
  // Every task is now taken. A helper that comes later finds no job.
  job = nullptr;
  for (int helpers = busy; helpers > 0;)
    helpers = awaitChange(busy, helpers);
  current.rethrowFailure();
}

} // namespace ampc::runtime::cpu
