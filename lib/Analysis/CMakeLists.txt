ampc_compiler_library(ampc-analysis
  Activity.cpp
  Batches.cpp
  Digits.cpp
  IndexSpace.cpp
  Ranges.cpp)
