ampc_plain_library(ampc-runtime
  Device.cpp
  Diagnosis.cpp
  Regions.cpp
  Replay.cpp
  Tensors.cpp
  Trainer.cpp)
