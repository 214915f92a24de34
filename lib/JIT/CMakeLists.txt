ampc_compiler_library(ampc-jit
  Budget.cpp
  Compiler.cpp
  Diagnostics.cpp
  Pipeline.cpp
  Explain/Explanation.cpp
  Explain/Json.cpp
  Program/EntryBuilder.cpp
  Program/Loops.cpp
  Program/Notes.cpp
  Program/ProgramBuilder.cpp
  Program/RegionBuilder.cpp)
target_include_directories(ampc-jit PRIVATE .)
