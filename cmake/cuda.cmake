# Sets EAGERPIPE_HAS_CUDA and, if it is true, finds the toolkit, cuDNN and NCCL.
set(EAGERPIPE_HAS_CUDA OFF)
if(NOT EAGERPIPE_CUDA)
  return()
endif()

find_program(EAGERPIPE_NVCC nvcc HINTS $ENV{CUDA_HOME}/bin PATHS /usr/local/cuda/bin)
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  if(EAGERPIPE_NVCC)
    set(CMAKE_CUDA_COMPILER ${EAGERPIPE_NVCC})
  elseif(EAGERPIPE_CUDA STREQUAL "AUTO")
    message(STATUS "nvcc was not found: building for the CPU alone")
    return()
  endif()
endif()

# Ampere runs the sm_80 code, and Ada needs its own for FP8. Any other GPU compiles Hopper's PTX, which a driver
# older than the toolkit cannot do, so Blackwell gets its own code where nvcc has it.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90 CACHE STRING "GPU architectures")
  set(add_blackwell ON)
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CUDA)
if(add_blackwell AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  set_property(CACHE CMAKE_CUDA_ARCHITECTURES APPEND PROPERTY VALUE 100-real 120-real)
endif()
if(NOT "cuda_std_20" IN_LIST CMAKE_CUDA_COMPILE_FEATURES)  # CMake before 3.25.2 does not know that nvcc has it
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)
find_package(CUDAToolkit 12.4 REQUIRED)

set(toolkit ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_LIBRARY_DIR})
find_path(EAGERPIPE_cudnn_frontend_INCLUDE_DIR cudnn_frontend.h HINTS ${toolkit})
if(NOT EAGERPIPE_cudnn_frontend_INCLUDE_DIR AND EAGERPIPE_CUDA STREQUAL "AUTO" AND NOT PROJECT_IS_TOP_LEVEL)
  # Nobody runs launch/setup in a fetched copy.
  message(WARNING "cudnn_frontend.h was not found, so eagerpipe is built for the CPU alone. For GPUs, add "
                  "cudnn-frontend's folder to CMAKE_PREFIX_PATH; -DEAGERPIPE_CUDA=OFF silences this.")
  return()
elseif(NOT EAGERPIPE_cudnn_frontend_INCLUDE_DIR)
  message(FATAL_ERROR "cudnn_frontend.h was not found. Run launch/setup, add cudnn-frontend's folder to "
                      "CMAKE_PREFIX_PATH, or build for the CPU alone with -DEAGERPIPE_CUDA=OFF.")
endif()
eagerpipe_find_library(cudnn cudnn.h NAMES cudnn libcudnn.so.9 HINTS ${toolkit})
eagerpipe_find_library(nccl nccl.h NAMES nccl libnccl.so.2 HINTS ${toolkit})
target_include_directories(eagerpipe::cudnn INTERFACE ${EAGERPIPE_cudnn_frontend_INCLUDE_DIR})
target_compile_definitions(eagerpipe::cudnn INTERFACE CUDNN_FRONTEND_SKIP_JSON_LIB)
set(EAGERPIPE_HAS_CUDA ON)
