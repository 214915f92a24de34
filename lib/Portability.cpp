// Private definitions of the two functions for which LLVM's archives would need
// newer system libraries than manylinux_2_34 allows.

#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <pthread.h>
#include <random>

// New in glibc 2.36.
extern "C" uint32_t arc4random() noexcept { return std::random_device()(); }

// GCC 12's libstdc++ gave this old function a new version, GLIBCXX_3.4.30.
// GCC 11's headers declare it noexcept, and with them it needs no replacing.
#if _GLIBCXX_RELEASE >= 12
void std::condition_variable::wait(std::unique_lock<std::mutex> &lock) {
  pthread_cond_wait(native_handle(), lock.mutex()->native_handle());
}
#endif
