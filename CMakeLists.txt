cmake_minimum_required(VERSION 3.25)
project(ampc VERSION 0.1.0 LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_compile_options(-Wall -Wextra -Wno-unused-parameter
                    -ffunction-sections -fdata-sections)
add_link_options(-fuse-ld=lld)
option(AMPC_SANITIZE "Build all that does not use MLIR with ASan and UBSan" OFF)
if(AMPC_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options(${sanitizers})
  execute_process(OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE
    COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.asan-x86_64.so)
  cmake_path(GET runtime PARENT_PATH runtime_folder)
  add_link_options(${sanitizers} -shared-libsan LINKER:-rpath,${runtime_folder})
endif()
include_directories(include)
# Generated headers count as system headers, so that linters pass over them.
include_directories(SYSTEM ${PROJECT_BINARY_DIR}/include)

include(cmake/Compiler.cmake)

add_subdirectory(include/ampc/Dialect)
add_subdirectory(include/ampc/Transforms)
add_subdirectory(include/ampc/Codegen)
add_subdirectory(lib)
add_subdirectory(tools)
add_subdirectory(examples)
add_subdirectory(test)
include(cmake/Install.cmake)
