# The emulated GPU. Its objects come first in a link and define all that nvcc's objects and NVIDIA's libraries
# would, so the product's own libraries are linked as they are.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
eagerpipe_find_library(boost_context boost/context/fiber.hpp NAMES libboost_context.a boost_context)

add_library(eagerpipe_emulator OBJECT
  cublaslt.cc cudnn_attention.cc cutlass.cc gpus.cc grid.cc memory.cc nccl.cc rules.cc streams.cc)
target_link_libraries(eagerpipe_emulator
  PUBLIC eagerpipe_kernels eagerpipe::boost_context PRIVATE eagerpipe::openblas eagerpipe::nccl OpenMP::OpenMP_CXX)
target_include_directories(eagerpipe_emulator PUBLIC ${PROJECT_BINARY_DIR}/include/eagerpipe_test_support)
target_link_options(eagerpipe_emulator INTERFACE LINKER:--as-needed)
target_compile_options(eagerpipe_emulator PRIVATE -O2 -fno-strict-aliasing)

# Sets `variable` to the C++ of these CUDA files.
function(rewrite_cuda variable)
  set(rewritten "")
  foreach(source IN LISTS ARGN)
    file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
    string(REGEX REPLACE "\\.cu$" ".cc" name ${CMAKE_CURRENT_BINARY_DIR}/rewritten/${name})
    add_custom_command(OUTPUT ${name} DEPENDS ${source} rewrite_cuda.py VERBATIM
      COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/rewrite_cuda.py ${source} ${name})
    list(APPEND rewritten ${name})
  endforeach()
  set(${variable} ${rewritten} PARENT_SCOPE)
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cu ${PROJECT_SOURCE_DIR}/kernels/cuda/*.cuh)
list(FILTER sources EXCLUDE REGEX /vendor/cutlass/instances/)  # cutlass.cc stands in for them
rewrite_cuda(kernels ${sources})
rewrite_cuda(faulty_kernels ${CMAKE_CURRENT_SOURCE_DIR}/faulty_kernels.cu)
add_custom_target(rewritten_kernels DEPENDS ${kernels} ${faulty_kernels})

# add_kernels(NAME [COMPILE_OPTION...]): our kernels as host code, with the rest of the emulator.
function(add_kernels name)
  add_library(${name} OBJECT ${kernels} ${faulty_kernels})
  add_dependencies(${name} rewritten_kernels)
  target_include_directories(${name} BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/rewritten ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_options(${name} PRIVATE -include ${CMAKE_CURRENT_SOURCE_DIR}/cuda_language.h
    -w -fno-strict-aliasing -fno-math-errno ${ARGN})
  target_link_libraries(${name} PUBLIC eagerpipe_emulator INTERFACE $<TARGET_OBJECTS:eagerpipe_emulator>)
  set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF)
endfunction()

add_kernels(emulated_kernels -O3)

add_executable(eagerpipe-emulated ${PROJECT_SOURCE_DIR}/launch/main.cc)
target_link_libraries(eagerpipe-emulated PRIVATE emulated_kernels eagerpipe_launch)

add_library(emulator_tests OBJECT emulator_test.cc grouped_paths_test.cc vendor_faults_test.cc)
target_link_libraries(emulator_tests PUBLIC eagerpipe_test_main)

# add_emulated_test(NAME KERNELS): the tests of kernels and of whole runs, and the emulator's own.
function(add_emulated_test name kernels)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ${kernels} emulator_tests kernels_tests runtime_tests eagerpipe_test_main)
endfunction()

add_emulated_test(emulated_test emulated_kernels)
add_gtest(emulated_test "--gtest_filter=*Gpu:Emulator*-${slow_tests}")
set_tests_properties(emulated_test PROPERTIES COST 1000)  # the longest, so it starts first

# tests/sanitize builds and runs these two. Only the kernels are instrumented.
add_kernels(kernels_with_asan -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
add_emulated_test(emulated_asan_test kernels_with_asan EXCLUDE_FROM_ALL separate_tensors.cc)
set(arena_allocate _ZN9eagerpipe5Arena8AllocateENS_5DTypeEll)
target_compile_definitions(emulated_asan_test PRIVATE ARENA_ALLOCATE="${arena_allocate}")
target_link_options(emulated_asan_test PRIVATE -fsanitize=address,undefined LINKER:--wrap=${arena_allocate})

add_kernels(kernels_with_tsan -O1 -g1 -fsanitize=thread)
add_emulated_test(emulated_tsan_test kernels_with_tsan EXCLUDE_FROM_ALL)
target_link_options(emulated_tsan_test PRIVATE -fsanitize=thread)

set_target_properties(eagerpipe-emulated emulated_test emulated_asan_test emulated_tsan_test
  PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
