ampc_plain_library(ampc-storage
  Checkpoint.cpp
  NumPy.cpp
  Safetensors.cpp
  TensorFile.cpp)
