# Each fuzzer holds an instrumented copy of one reader. `tools/dev fuzz` runs them.

function(ampc_fuzzer name)
  add_executable(fuzz-${name} EXCLUDE_FROM_ALL ${ARGN})
  set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
  target_compile_options(fuzz-${name} PRIVATE -O1 -g -DNDEBUG ${sanitizers})
  target_link_options(fuzz-${name} PRIVATE ${sanitizers} LINKER:--gc-sections)
  target_include_directories(fuzz-${name} PRIVATE
    ${PROJECT_SOURCE_DIR}/lib ${PROJECT_SOURCE_DIR}/lib/Transforms)
  target_link_libraries(fuzz-${name} PRIVATE ${AMPC_LLVM_ARCHIVES} -l:libzstd.a -l:libz.a)
  add_dependencies(fuzz-${name} ampc-generated)
endfunction()

set(storage NumPy.cpp Safetensors.cpp TensorFile.cpp)
list(TRANSFORM storage PREPEND ${PROJECT_SOURCE_DIR}/lib/Storage/)
ampc_fuzzer(tensors Tensors.cpp ${storage})
set(lib ${PROJECT_SOURCE_DIR}/lib)
ampc_fuzzer(nesting Nesting.cpp ${lib}/Transforms/Input/Limits.cpp)
ampc_fuzzer(symbolic Symbolic.cpp ${lib}/Transforms/Input/Limits.cpp
            ${lib}/Transforms/Input/Specialize.cpp ${lib}/Transforms/Input/SizeFormula.cpp)
ampc_fuzzer(formulas Formulas.cpp ${lib}/Transforms/Input/SizeFormula.cpp)
