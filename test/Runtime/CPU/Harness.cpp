#include "Harness.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <iostream>
#include <sys/mman.h>
#include <termios.h>
#include <unistd.h>

namespace ampc::test {

void expect(bool condition, const std::string &what) {
  if (!condition)
    throw std::logic_error(what);
}

static int spacing = 1;

bool isEmulated() { return spacing > 1; }

bool isLeftOut() {
  static int cases = 0;
  return ++cases % spacing != 0;
}

double roundoff(ampc_type type) {
  return type == AMPC_BF16 ? 0x1p-8 : type == AMPC_F16 ? 0x1p-11 : 0x1p-24;
}

Harness::Harness() : backend(ampc_create_backend(0)) {}

Harness::~Harness() {
  for (std::span<std::byte> mapping : mappings)
    munmap(mapping.data(), mapping.size());
}

std::span<std::byte> Harness::mapGuarded(size_t bytes) {
  size_t page = getpagesize(), usable = (bytes + page - 1) / page * page;
  void *start = mmap(nullptr, usable + page, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  expect(start != MAP_FAILED, "out of memory");
  mappings.emplace_back(static_cast<std::byte *>(start), usable + page);
  std::memset(start, 0xff, usable);
  mprotect(mappings.back().data() + usable, page, PROT_NONE);
  return mappings.back().subspan(usable - bytes, bytes);
}

Address Harness::allocate(int64_t bytes) {
  buffers.push_back(mapGuarded(bytes));
  bases.push_back(buffers.back().data());
  return {uint32_t(bases.size() - 1), 0};
}

void Harness::prepare(std::vector<Command> commands) {
  executable.reset();
  program.train.commands = std::move(commands);
  executable = backend->prepare(program, program.train);
  workspace = mapGuarded(executable->workspaceBytes());
}

void Harness::run() {
  std::ranges::fill(workspace, std::byte(0xff));
  executable->run(bases, workspace.data());
}

std::vector<std::byte> Harness::snapshot() const {
  std::vector<std::byte> bytes;
  for (std::span<std::byte> buffer : buffers)
    bytes.insert(bytes.end(), buffer.begin(), buffer.end());
  return bytes;
}

double Harness::read(const std::byte *from, ampc_type type) {
  if (type == AMPC_F32)
    return *reinterpret_cast<const float *>(from);
  if (type == AMPC_F16)
    return *reinterpret_cast<const _Float16 *>(from);
  return std::bit_cast<float>(
      uint32_t(*reinterpret_cast<const uint16_t *>(from)) << 16);
}

void Harness::write(std::byte *to, ampc_type type, double value) {
  if (type == AMPC_F32)
    *reinterpret_cast<float *>(to) = value;
  else if (type == AMPC_F16)
    *reinterpret_cast<_Float16 *>(to) = float(value);
  else
    *reinterpret_cast<uint16_t *>(to) =
        std::bit_cast<uint32_t>(float(value)) >> 16;
}

} // namespace ampc::test

/// An emulator gives it a number n. It then runs one of every n costly cases.
int main(int argc, char **argv) {
  std::cout << "AVX-512 VNNI: " << bool(__builtin_cpu_supports("avx512vnni"))
            << '\n';
  try {
    if (argc > 1)
      ampc::test::spacing = std::max(std::stoi(argv[1]), 1);
    ampc::test::testCommands();
    ampc::test::testMatmul();
    ampc::test::testIntegerMatmul();
    ampc::test::testAttention();
    ampc::test::testConvolution();
  } catch (const std::exception &error) {
    std::cerr << "failed: " << error.what() << '\n';
    // An emulated kernel stops with this process, and would cut the line short.
    tcdrain(STDERR_FILENO);
    return 1;
  }
  std::cout << "passed\n";
}
