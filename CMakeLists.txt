cmake_minimum_required(VERSION 3.22)
project(eagerpipe VERSION 0.1.0 LANGUAGES CXX
  DESCRIPTION "Trains transformers across GPUs by pipeline, data and tensor parallelism")

set(EAGERPIPE_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO (if nvcc is found)")
set(EAGERPIPE_SANITIZER "" CACHE STRING "A value for -fsanitize=, such as thread or address,undefined")
option(EAGERPIPE_TESTS "Build the tests, the examples and the kernel benchmarks" OFF)
option(EAGERPIPE_INSTALL "Build the program by default, and add rules to install it" ${PROJECT_IS_TOP_LEVEL})

# These would reach beyond this folder, so they are left to a project that includes it.
if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(MPI_CXX_SKIP_MPICXX ON)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/targets.cmake)

foreach(folder IN ITEMS runtime/base scheduler kernels comm models runtime launch)
  add_subdirectory(${folder})
endforeach()

if(EAGERPIPE_INSTALL)
  include(cmake/install.cmake)
  if(PROJECT_IS_TOP_LEVEL)
    include(cmake/packages.cmake)
  endif()
endif()

if(EAGERPIPE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
  add_subdirectory(docs/examples)
endif()
