find_path(AMPC_DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.h REQUIRED)
find_library(AMPC_DNNL_LIBRARY libdnnl.so.3 REQUIRED)
cmake_path(GET AMPC_DNNL_LIBRARY PARENT_PATH dnnl_folder)

add_library(ampc-cpu SHARED
  Backend.cpp
  Launch.cpp
  Loop.cpp
  MemoryLimit.cpp
  Threads.cpp
  Library/Attention/Attention.cpp
  Library/Attention/Softmax.cpp
  Library/Convolution/Convolution.cpp
  Library/Convolution/ConvolutionPieces.cpp
  Library/Convolution/Depthwise.cpp
  Library/Convolution/IntegerCall.cpp
  Library/Convolution/LibraryCall.cpp
  Library/Convolution/Winograd.cpp
  Library/Convolution/WinogradTiles.cpp
  Library/Matmul/Blocking.cpp
  Library/Matmul/IntegerProduct.cpp
  Library/Matmul/IntegerSums.cpp
  Library/Matmul/Matmul.cpp
  Library/Matmul/Product.cpp
  Library/Matmul/RegisterMatmul.cpp
  Library/Matmul/RegisterProduct.cpp
  Library/Matrix.cpp
  Library/Primitive.cpp
  Library/Sort.cpp)
target_include_directories(ampc-cpu PRIVATE .)
target_include_directories(ampc-cpu SYSTEM PRIVATE ${AMPC_DNNL_INCLUDE_DIR})
# Functions that take vectors are always inlined, so their ABI does not matter.
target_compile_options(ampc-cpu PRIVATE -O2 -Wno-psabi)
if(AMPC_SANITIZE)
  # That check reads a signature before each function, and JIT code has none.
  target_compile_options(ampc-cpu PRIVATE -fno-sanitize=function)
endif()
# The f16 conversions come from libgcc.a: the shared libgcc has them only from
# GCC 12.
target_link_libraries(ampc-cpu PRIVATE
  ${AMPC_DNNL_LIBRARY} -l:libgomp.so.1 -l:libgcc.a)
target_link_options(ampc-cpu PRIVATE
  LINKER:--gc-sections LINKER:--no-undefined
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/lib/exports.map)
# The wheel puts oneDNN beside the module.
set_target_properties(ampc-cpu PROPERTIES BUILD_RPATH "$ORIGIN;${dnnl_folder}")
