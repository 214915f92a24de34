// Counts calls to the allocator, from any library or thread, in steady steps.
// oneDNN allocates inside each product, which no setting avoids, so calls from
// within it are left out.

#include "Support.h"

#include <atomic>
#include <cerrno>
#include <cstring>
#include <dlfcn.h>
#include <execinfo.h>

static std::atomic<bool> counting;
static std::atomic<long> allocations;

static bool isInsideOneDnn() {
  void *frames[32];
  int depth = backtrace(frames, std::size(frames));
  for (int i = 0; i < depth; ++i)
    if (Dl_info info;
        dladdr(frames[i], &info) && std::strstr(info.dli_fname, "libdnnl.so"))
      return true;
  return false;
}

static void count() {
  // Walking the stack may allocate.
  static thread_local bool walking = false;
  if (!counting || walking)
    return;
  walking = true;
  allocations += !isInsideOneDnn();
  walking = false;
}

// These take the place of glibc's functions in the whole process.
#pragma GCC visibility push(default)
extern "C" {
void *__libc_malloc(size_t);
void *__libc_calloc(size_t, size_t);
void *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

void *malloc(size_t bytes) noexcept {
  count();
  return __libc_malloc(bytes);
}
void *calloc(size_t items, size_t bytes) noexcept {
  count();
  return __libc_calloc(items, bytes);
}
void *realloc(void *old, size_t bytes) noexcept {
  count();
  return __libc_realloc(old, bytes);
}
void *memalign(size_t alignment, size_t bytes) noexcept {
  count();
  return __libc_memalign(alignment, bytes);
}
void *aligned_alloc(size_t alignment, size_t bytes) noexcept {
  return memalign(alignment, bytes);
}
int posix_memalign(void **memory, size_t alignment, size_t bytes) noexcept {
  *memory = memalign(alignment, bytes);
  return *memory ? 0 : ENOMEM;
}
}
#pragma GCC visibility pop

int main(int argc, char **argv) {
  EXPECT(argc == 3);
  auto program = compile(readFile(argv[1]), argv[2]);
  counting = true;
  auto trainer = createTrainer();
  counting = false;
  EXPECT(allocations > 0); // So the count does see other libraries.
  check(ampc_trainer_load(trainer.get(), program.get()));

  std::vector<std::vector<std::byte>> buffers;
  std::vector<ampc_tensor> inputs, outputs;
  for (const ampc_slot &slot : slotsOf(program))
    if (slot.role == AMPC_ROLE_INPUT || slot.role == AMPC_ROLE_OUTPUT)
      (slot.role == AMPC_ROLE_INPUT ? inputs : outputs)
          .push_back({buffers.emplace_back(bytesOf(slot)).data(), slot.type,
                      slot.rank, slot.shape});

  auto train = [&](int steps) {
    int updates = 0;
    for (int i = 0; i < steps; ++i) {
      float rate = 1e-3F;
      check(ampc_trainer_write(trainer.get(), "a_long_optimizer_name:lr", &rate,
                               sizeof(rate)));
      ampc_trainer_refresh(trainer.get());
      check(ampc_trainer_step(trainer.get(), program.get(), inputs.data(),
                              inputs.size(), outputs.data(), outputs.size()));
      ampc_verdict status;
      check(ampc_trainer_verdict(trainer.get(), &status));
      updates += status.applied;
    }
    return updates;
  };
  train(2); // Threads start in the first window.
  allocations = 0;
  counting = true;
  int updates = train(4);
  counting = false;
  std::printf("%d updates, %ld allocations\n", updates, allocations.load());
}
