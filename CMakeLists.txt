cmake_minimum_required(VERSION 3.22)
project(eagerpipe VERSION 0.1.0 LANGUAGES C CXX)

set(EAGERPIPE_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO (if nvcc is found)")
set(EAGERPIPE_SANITIZER "" CACHE STRING "A value for -fsanitize=, such as thread or address,undefined")
option(EAGERPIPE_TESTS "Build the tests and the kernel benchmarks" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/targets.cmake)

foreach(folder IN ITEMS scheduler kernels comm models runtime launch)
  add_subdirectory(${folder})
endforeach()

if(EAGERPIPE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()
