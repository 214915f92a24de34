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
add_library(ampc-cudnn OBJECT AttentionProblem.cpp CudnnPlan.cpp)
target_include_directories(ampc-cudnn SYSTEM
  PUBLIC ${AMPC_CUDA_INCLUDE_DIR} ${AMPC_CUDNN_INCLUDE_DIR}
  PRIVATE ${AMPC_CUDNN_FRONTEND_INCLUDE_DIR})

add_library(ampc-cuda MODULE
  Backend.cpp
  Card.cpp
  Context.cpp
  Cudnn.cpp
  DirectExecutable.cpp
  Executable.cpp
  Gemm.cpp
  Graph.cpp
  Launch.cpp
  Libraries.cpp
  Loop.cpp
  Matmul.cpp
  MatmulPlan.cpp
  Transfers.cpp
)
target_compile_options(ampc-cuda PRIVATE -O1)
target_include_directories(ampc-cuda SYSTEM PRIVATE ${AMPC_CUDA_INCLUDE_DIR})
target_link_libraries(ampc-cuda PRIVATE ampc-cudnn ${CMAKE_DL_LIBS})
# PyTorch holds another version of the front end, whose symbols must not bind.
target_link_options(ampc-cuda PRIVATE LINKER:--no-undefined,--gc-sections
                    LINKER:--version-script=${PROJECT_SOURCE_DIR}/lib/exports.map)
