ampc_compiler_library(ampc-analysis
  Activity.cpp
  IndexSpace.cpp
  LaunchBatches.cpp
  MaskFacts.cpp
  MaskStructure.cpp
  PrecisionSensitivity.cpp
  Ranges.cpp)
