# A project of its own: cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(eagerpipe_examples LANGUAGES CXX)

if(NOT TARGET eagerpipe::eagerpipe)
  find_package(eagerpipe 0.1 REQUIRED)
endif()

foreach(example IN ITEMS custom_schedule two_models)
  add_executable(${example} ${example}.cc)
  target_link_libraries(${example} PRIVATE eagerpipe::eagerpipe)
endforeach()
