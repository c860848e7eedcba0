# The plug-in libortrain_cuda.so, built where the CUDA toolkit, cuDNN and NCCL are found.
option(ORTRAIN_CUDA "Build the CUDA plug-in if its libraries are found" ON)
option(ORTRAIN_ALL_GPUS "Compile for every GPU from sm_75 to sm_120, and not just for sm_80 and sm_90" OFF)
if(NOT ORTRAIN_CUDA)
  return()
endif()

find_package(CUDAToolkit 12.8 QUIET)
if(CUDAToolkit_FOUND)
  find_library(CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${CUDAToolkit_BIN_DIR}/.. PATH_SUFFIXES lib64 lib)
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${CUDAToolkit_BIN_DIR}/.. PATH_SUFFIXES lib64 lib)
  find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
endif()
if(NOT (CUDAToolkit_NVCC_EXECUTABLE AND CUDNN_LIBRARY AND NCCL_LIBRARY AND CUDNN_INCLUDE_DIR AND NCCL_INCLUDE_DIR))
  message(STATUS "Building without GPUs: they need nvcc 12.8 or later, cuDNN 9 and NCCL (set CUDAToolkit_ROOT)")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
enable_language(CUDA)
# The CMake 3.25.1 of Debian 12 does not know that nvcc has C++20.
if(NOT DEFINED CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

# Host code. The tests link it to a stand-in for the GPU as well.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(ortrain_cuda_host OBJECT ${sources})
target_link_libraries(ortrain_cuda_host PUBLIC ortrain_ops ${CUDNN_LIBRARY} ${CMAKE_DL_LIBS})
target_include_directories(ortrain_cuda_host SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${CUDNN_INCLUDE_DIR}
                                                           ${NCCL_INCLUDE_DIR})

file(GLOB kernels CONFIGURE_DEPENDS device/*.cu)
add_library(ortrain_cuda SHARED ${kernels})
target_link_libraries(ortrain_cuda PRIVATE ortrain_cuda_host CUDA::cublas ${NCCL_LIBRARY})
target_link_options(ortrain_cuda PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
if(ORTRAIN_ALL_GPUS)
  set(architectures 75-real 80-real 86-real 89-real 90-real 100-real 120)
else()
  # Most of nvcc's time goes into making PTX, so sm_80 and sm_90 share theirs, which converts bf16 in one instruction.
  # The driver compiles it for later GPUs, and the other for Turing.
  set(architectures 75-virtual)
  target_compile_options(ortrain_cuda PRIVATE "--generate-code=arch=compute_80,code=[sm_80,sm_90,compute_80]")
endif()
set_target_properties(ortrain_cuda PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_STANDARD 20
                                              CUDA_RUNTIME_LIBRARY Static LINKER_LANGUAGE CXX)
add_dependencies(product ortrain_cuda)
