# Finds MLIR, and defines how the parts of ampc that use it are built.

find_package(MLIR REQUIRED CONFIG)
list(APPEND CMAKE_MODULE_PATH ${MLIR_CMAKE_DIR} ${LLVM_CMAKE_DIR})
include(TableGen)
include(AddLLVM)
include(AddMLIR)
include_directories(SYSTEM ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS})

# The imported targets would pull in the shared libLLVM, whose symbols clash
# with other copies of LLVM in the host process. The linker takes from these
# archives only what is used.
file(GLOB AMPC_LLVM_ARCHIVES
     ${LLVM_LIBRARY_DIR}/libMLIR*.a ${LLVM_LIBRARY_DIR}/libLLVM*.a)

# The compiler's time goes to LLVM, so its own code is tuned for build time.
set(AMPC_COMPILER_OPTIONS -O1 -DNDEBUG -fno-exceptions
    "SHELL:-Xclang -fno-pch-timestamp")
if(AMPC_SANITIZE)
  # MLIR's inline code would poison memory that its archives then use.
  list(APPEND AMPC_COMPILER_OPTIONS -fno-sanitize=all)
endif()

add_custom_target(ampc-generated)

add_library(ampc-pch OBJECT ${PROJECT_SOURCE_DIR}/cmake/Precompiled.cpp)
target_compile_options(ampc-pch PRIVATE ${AMPC_COMPILER_OPTIONS})
target_precompile_headers(ampc-pch PRIVATE
  <mlir/Dialect/Arith/IR/Arith.h>
  <mlir/Dialect/Func/IR/FuncOps.h>
  <mlir/Dialect/Math/IR/Math.h>
  <mlir/IR/Builders.h>
  <mlir/IR/BuiltinOps.h>
  <mlir/IR/IRMapping.h>
  <mlir/IR/Matchers.h>
  <mlir/IR/PatternMatch.h>
  <mlir/IR/TypeUtilities.h>
  <mlir/Pass/Pass.h>
  <mlir/Pass/PassManager.h>
  <llvm/ADT/TypeSwitch.h>)

# Adds a part of libampc that uses MLIR.
function(ampc_compiler_library name)
  add_library(${name} OBJECT ${ARGN})
  target_compile_options(${name} PRIVATE ${AMPC_COMPILER_OPTIONS})
  target_precompile_headers(${name} REUSE_FROM ampc-pch)
  add_dependencies(${name} ampc-generated)
  set_property(GLOBAL APPEND PROPERTY AMPC_PARTS ${name})
endfunction()

# Adds a part of libampc that does not use MLIR.
function(ampc_plain_library name)
  add_library(${name} OBJECT ${ARGN})
  target_compile_options(${name} PRIVATE -O2)
  set_property(GLOBAL APPEND PROPERTY AMPC_PARTS ${name})
endfunction()
