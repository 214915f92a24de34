add_executable(ampc-cpu-test
  Attention.cpp Commands.cpp Convolution.cpp Harness.cpp IntegerMatmul.cpp
  Matmul.cpp)
target_compile_options(ampc-cpu-test PRIVATE -O1)
target_link_libraries(ampc-cpu-test PRIVATE ampc-cpu -l:libgomp.so.1)

add_executable(test-memory-limit
  MemoryLimit.cpp ${PROJECT_SOURCE_DIR}/lib/Runtime/CPU/MemoryLimit.cpp)
target_include_directories(test-memory-limit PRIVATE ${PROJECT_SOURCE_DIR}/lib)
