// Prints the limit of a machine with 1000 bytes of memory and 200 of swap, for
// each folder that stands for its root.

#include "Runtime/CPU/MemoryLimit.h"

#include <iostream>
#include <span>

int main(int argc, char **argv) {
  for (std::filesystem::path root : std::span(argv, argc).subspan(1))
    std::cout << root.filename().string() << ": "
              << ampc::runtime::cpu::limitByControlGroups(1000, 200, root)
              << '\n';
}
