// A program's state as a safetensors file. docs/formats.md describes it.

#ifndef AMPC_STORAGE_CHECKPOINT_H
#define AMPC_STORAGE_CHECKPOINT_H

#include "ampc/Runtime/Trainer.h"

namespace ampc::storage {

/// ampc.h says what these do.
void saveCheckpoint(runtime::Trainer &trainer, const runtime::Program &program,
                    std::span<const ampc_named_tensor> extras,
                    const std::string &path);
void restoreCheckpoint(runtime::Trainer &trainer,
                       const runtime::Program &program,
                       const std::string &path);
std::string optionsOfCheckpoint(const std::string &path);

} // namespace ampc::storage

#endif // AMPC_STORAGE_CHECKPOINT_H
