# Only the headers are needed: the libraries are loaded at run time.
set(AMPC_VENV ${PROJECT_SOURCE_DIR}/.venv CACHE PATH
    "The virtual environment that holds NVIDIA's headers")
file(GLOB site_packages ${AMPC_VENV}/lib/python3*/site-packages)
find_path(AMPC_CUDA_INCLUDE_DIR cublasLt.h REQUIRED
          HINTS ${site_packages}/nvidia/cu13/include /usr/local/cuda/include
          DOC "The folder of cuda.h and cublasLt.h")

find_path(AMPC_CUDNN_INCLUDE_DIR cudnn.h REQUIRED
          HINTS ${site_packages}/nvidia/cudnn/include
          DOC "The folder of cuDNN 9's headers")
find_path(AMPC_CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h REQUIRED
          HINTS ${site_packages}/include
          DOC "The folder of the headers of NVIDIA's cudnn-frontend")

# The front end is large and runs only while a program loads, so it is not
# optimized. A test links this part to the real cuDNN.
add_library(ampc-cudnn OBJECT Library/AttentionProblem.cpp Library/CudnnPlan.cpp)
target_include_directories(ampc-cudnn PUBLIC .)
target_include_directories(ampc-cudnn SYSTEM
  PUBLIC ${AMPC_CUDA_INCLUDE_DIR} ${AMPC_CUDNN_INCLUDE_DIR}
  PRIVATE ${AMPC_CUDNN_FRONTEND_INCLUDE_DIR})

# The one kernel that is not generated. Clang compiles it for the GPU, so that it
# shares Random.h with the CPU.
find_program(AMPC_CLANG clang++ REQUIRED HINTS ${LLVM_TOOLS_BINARY_DIR}
             DOC "A Clang that can write PTX")
set(mask_kernel ${CMAKE_CURRENT_SOURCE_DIR}/Library/DropoutMaskKernel.cpp)
set(mask_ptx ${CMAKE_CURRENT_BINARY_DIR}/DropoutMaskKernel.ptx)
add_custom_command(OUTPUT ${mask_ptx}.inc
  COMMAND ${AMPC_CLANG} --target=nvptx64-nvidia-cuda -march=sm_80 -std=c++20 -O2
          -ffreestanding -I${PROJECT_SOURCE_DIR}/include -S ${mask_kernel} -o ${mask_ptx}
  COMMAND sed -e "1s/^/R\"ptx(/" -e "$s/$/)ptx\"/" ${mask_ptx} > ${mask_ptx}.inc
  DEPENDS ${mask_kernel} ${PROJECT_SOURCE_DIR}/include/ampc/ABI/Random.h VERBATIM)

add_library(ampc-cuda MODULE
  Backend.cpp
  Card.cpp
  Context.cpp
  DirectExecutable.cpp
  Executable.cpp
  Graph.cpp
  Launch.cpp
  Libraries.cpp
  Loop.cpp
  Transfers.cpp
  Library/Cudnn.cpp
  Library/DropoutMask.cpp
  Library/Gemm.cpp
  Library/Matmul.cpp
  Library/MatmulPlan.cpp
  ${mask_ptx}.inc
)
target_include_directories(ampc-cuda PRIVATE . ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(ampc-cuda PRIVATE -O1)
target_include_directories(ampc-cuda SYSTEM PRIVATE ${AMPC_CUDA_INCLUDE_DIR})
target_link_libraries(ampc-cuda PRIVATE ampc-cudnn ${CMAKE_DL_LIBS})
# PyTorch holds another version of the front end, whose symbols must not bind.
target_link_options(ampc-cuda PRIVATE LINKER:--no-undefined,--gc-sections
                    LINKER:--version-script=${PROJECT_SOURCE_DIR}/lib/exports.map)
