#include "ampc/Support/FatalErrors.h"

#include "llvm/Support/ErrorHandling.h"
#include "llvm/Support/thread.h"

#include <csignal>
#include <future>
#include <mutex>
#include <stdexcept>
#include <unistd.h>
#include <vector>

/// Our LLVM is hidden, so the host's own is not affected.
static void throwOnFatalErrors() {
  static std::once_flag once;
  std::call_once(once, [] {
    llvm::install_fatal_error_handler([](void *, const char *reason, bool) {
      throw std::runtime_error(std::string("error: LLVM cannot go on: ") +
                               reason);
    });
    llvm::install_bad_alloc_error_handler(
        [](void *, const char *, bool) { throw std::bad_alloc(); });
  });
}

[[noreturn]] static void sleepForever() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  while (true)
    pause();
}

void ampc::runIsolated(llvm::function_ref<void()> body) {
  constexpr std::optional<unsigned> kStackBytes = 64 << 20;
  throwOnFatalErrors();
  std::promise<void> promise;
  std::future<void> outcome = promise.get_future();
  llvm::thread thread(kStackBytes, [body, done = std::move(promise)]() mutable {
    try {
      body();
    } catch (...) {
      done.set_exception(std::current_exception());
      sleepForever();
    }
    done.set_value();
  });
  runOrAbandon([&] { outcome.get(); }, [&] { thread.detach(); });
  thread.join();
}

void ampc::runInParallel(size_t workers,
                         llvm::function_ref<void(size_t)> body) {
  std::vector<std::future<void>> others;
  for (size_t worker = 1; worker < workers; ++worker)
    others.push_back(std::async(std::launch::async,
                                [=] { runIsolated([&] { body(worker); }); }));
  body(0);
  for (std::future<void> &other : others)
    other.get();
}

void ampc::runOrAbandon(llvm::function_ref<void()> body,
                        llvm::function_ref<void()> abandon) {
  try {
    body();
  } catch (...) {
    abandon();
    throw;
  }
}
