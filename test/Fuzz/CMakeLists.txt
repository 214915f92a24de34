# Each fuzzer holds an instrumented copy of one reader. `tools/dev fuzz` runs them.

function(ampc_fuzzer name)
  add_executable(fuzz-${name} EXCLUDE_FROM_ALL ${ARGN})
  set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
  target_compile_options(fuzz-${name} PRIVATE -O1 -g -DNDEBUG ${sanitizers})
  target_link_options(fuzz-${name} PRIVATE ${sanitizers} LINKER:--gc-sections)
  target_include_directories(fuzz-${name} PRIVATE ${PROJECT_SOURCE_DIR}/lib)
  target_link_libraries(fuzz-${name} PRIVATE ${LLVM_LIBRARY_DIR}/libLLVMSupport.a
                        ${LLVM_LIBRARY_DIR}/libLLVMDemangle.a)
endfunction()

set(storage NumPy.cpp Safetensors.cpp TensorFile.cpp)
list(TRANSFORM storage PREPEND ${PROJECT_SOURCE_DIR}/lib/Storage/)
ampc_fuzzer(tensors Tensors.cpp ${storage})
ampc_fuzzer(formulas Formulas.cpp
            ${PROJECT_SOURCE_DIR}/lib/Transforms/SizeFormula.cpp)
